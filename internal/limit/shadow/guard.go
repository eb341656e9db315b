package shadow

import (
	"sync"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
)

// maxBalances bounds the number of callers that a guard remembers.
const maxBalances = 20_000

// guard counts how many more requests a canary denied than the enforced version would have.
//
// It keeps a balance for each caller, because two counters deny different requests out of one
// flood, and such differences should cancel out. The balances of different callers do not cancel
// out, since one tenant's gain does not make up for another tenant's loss.
type guard struct {
	mu sync.Mutex
	// extra is the sum of the positive balances.
	extra int64
	// balances holds, for each caller, the canary's denials minus those of the enforced version.
	balances map[uint64]int64
	// spare holds, for each caller and limit, how many more requests the enforced version's permits
	// would have admitted.
	spare map[uint64]float64
}

// withRoom returns m if key is in m or fits in it, and otherwise a new, empty map.
func withRoom[T any](m map[uint64]T, key uint64) map[uint64]T {
	if _, known := m[key]; !known && (m == nil || len(m) >= maxBalances) {
		return map[uint64]T{}
	}
	return m
}

// count updates the caller's balance with the two verdicts on one request.
func (g *guard) count(caller uint64, canaryDenies, enforcedDenies bool) {
	if canaryDenies == enforcedDenies {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	g.balances = withRoom(g.balances, caller)
	before := g.balances[caller]
	after := before - 1
	if canaryDenies {
		after = before + 1
	}
	g.balances[caller] = after
	g.extra += max(after, 0) - max(before, 0)
}

// hasPermit reports false if old, a concurrency limit of the enforced version, would have run out
// of permits just as the canary's lower limit did.
//
// A shadow counter cannot tell that, because a request that the canary denies never runs, and so
// holds no permit on the shadow counter. hasPermit instead assumes that the number of requests
// admitted grows in proportion to the number of permits.
func (g *guard) hasPermit(c *Call, old *policy.Applied) bool {
	if old.Quota.Rule.Kind != algorithm.Permits || c.Request.Record {
		return true
	}
	live := c.liveResult(old)
	if live == nil || live.Quota.Rule.Limit == 0 || live.Quota.Rule.Limit >= old.Quota.Rule.Limit {
		return true
	}
	had := float64(old.Quota.Rule.Limit)
	has := float64(live.Quota.Rule.Limit)
	key := c.Caller ^ old.Limit.Table.ID
	g.mu.Lock()
	defer g.mu.Unlock()
	g.spare = withRoom(g.spare, key)
	spare, known := g.spare[key]
	if !known {
		spare = had - has
	}
	switch {
	case c.Decision.Allowed:
		spare = min(spare+had/has-1, had)
	case live.Allowed:
		// Another limit denied the request, so no spare permit is used.
	case spare < 1:
		return false
	default:
		spare--
	}
	g.spare[key] = spare
	return true
}
