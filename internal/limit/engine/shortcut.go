package engine

import (
	"math/rand/v2"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// Admission is all that there is to say of a request that took the shortcut.
type Admission struct {
	Limit              string
	Version, Remaining int64
	ResetAfter         time.Duration
}

// Shortcut admits a request of cost 1 as Decide would, in half the time, if the policy is one token bucket in this
// process and the key has room to spare. Otherwise it charges nothing, and gives false.
func (e *Engine) Shortcut(attributes []string) (Admission, bool) {
	plan := e.current.Load()
	sole := plan.Enforced.Sole
	if e.unobserved == nil || sole == nil || plan.Candidate.Policy != nil || !e.carry.IsIdle() {
		return Admission{}, false
	}
	var space [64]byte
	text, ok := sole.AppendKey(space[:0], attributes)
	if !ok {
		return Admission{}, false
	}
	var key store.Key
	key.Set(text)
	now, remaining, reset, ok := e.unobserved.Spend(sole.Table, &key, &sole.Quota.Rule)
	if ok && e.hotKeys != nil {
		if weight := e.hotKeys.Weight(now, rand.Uint32()); weight > 0 {
			e.hotKeys.Add(sole.Table.ID, text, 0, weight, false)
		}
	}
	return Admission{sole.Name, plan.Enforced.Number, remaining, micros(reset)}, ok
}
