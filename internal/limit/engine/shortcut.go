package engine

import (
	"math/rand/v2"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// Admission describes a request that Shortcut admitted.
type Admission struct {
	// Limit is the name of the policy's only limit, and Version is the policy's number.
	Limit   string
	Version int64
	// Remaining is what the bucket has left, and ResetAfter is the time until it is full again.
	Remaining  int64
	ResetAfter time.Duration
}

// Shortcut admits a request of cost 1 as Decide would, in half the time. It works only if the
// policy is a single token bucket in the node's memory, nothing observes the engine, and the key
// has room to spare. Otherwise it charges nothing and reports false, and the caller must use
// Decide. It does no I/O.
func (e *Engine) Shortcut(attributes []string) (Admission, bool) {
	plan := e.plan.Load()
	sole := plan.Enforced.Sole
	if e.shortcutStore == nil || sole == nil || plan.Candidate.Policy != nil || !e.stores.Carry.IsIdle() {
		return Admission{}, false
	}
	var space [64]byte
	text, ok := sole.AppendKey(space[:0], attributes)
	if !ok {
		return Admission{}, false
	}
	var key store.Key
	key.Set(text)
	now, remaining, reset, ok := e.shortcutStore.Spend(sole.Table, &key, &sole.Quota.Rule)
	if ok && e.hotKeys != nil {
		if weight := e.hotKeys.Weight(now, rand.Uint32()); weight > 0 {
			e.hotKeys.Add(sole.Table.ID, text, 0, weight, false)
		}
	}
	return Admission{sole.Name, plan.Enforced.Number, remaining, micros(reset)}, ok
}
