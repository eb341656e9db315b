package engine

import (
	"sync"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Burn is what a guarded canary has cost its callers.
type Burn struct {
	Run string `json:"run,omitempty"`
	// Requests were answered by the canary, and compared with the enforced version.
	Requests int64 `json:"requests"`
	// Extra counts the denials beyond those that the enforced version would have given.
	Extra int64 `json:"extra_denials"`
}

// maxBalances bounds the callers that a guard remembers.
const maxBalances = 20_000

// guard sums, over a canary's callers, how many more of each one's requests were denied. Two counters
// pick different requests from one flood, so a caller's differences cancel out. Those of different
// callers do not: one tenant's gain is no comfort to another.
type guard struct {
	mu       sync.Mutex
	extra    int64
	balances map[uint64]int64
	// spare is how many more requests the enforced version's permits would have carried, by caller and limit.
	spare map[uint64]float64
}

// newGuard puts the enforced version in shadow behind the canary.
func (e *Engine) newGuard(p *Plan) *trial {
	// A counter of the caller's own gets a twin even if its limit is unchanged, since a tighter one beside it keeps it
	// from filling. A twin of one that all share would see only the canary's part, so that keeps its live verdict.
	recounted := map[string]bool{}
	for _, l := range p.Enforced.AllLimits() {
		recounted[l.Name] = p.Canary.Owns(p.Enforced.Policy, l)
	}
	t := e.newTrial(
		&Plan{Enforced: p.Candidate, Candidate: p.Enforced, Run: p.Run, Since: p.Since},
		&e.guard,
		recounted,
	)
	t.guard = &t.tally.guard
	// Where the canary counts afresh or not at all, the old counter still has what was used before it.
	for _, l := range p.Enforced.AllLimits() {
		for table, rule := range l.Tables() {
			if own := t.twins[table.ID]; own.liveRule == nil && (l.Sharing == nil || l.Sharing.Split == nil) {
				own.liveRule = rule
			}
		}
	}
	return t
}

func withRoom[T any](m map[uint64]T, key uint64) map[uint64]T {
	if _, known := m[key]; !known && (m == nil || len(m) >= maxBalances) {
		return map[uint64]T{}
	}
	return m
}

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
	g.extra = g.extra + max(after, 0) - max(before, 0)
}

// hasPermit is false where the enforced version would have run out too. A denied request never runs, so no twin can
// hold its permit. But more permits carry more requests only in proportion, which bounds how many that version admits.
func (g *guard) hasPermit(c *Call, old *policy.Applied) bool {
	if old.Quota.Rule.Kind != algorithm.Permits || c.Record {
		return true
	}
	live := c.resultOnCounter(old)
	if live == nil || live.Quota.Rule.Limit == 0 || live.Quota.Rule.Limit >= old.Quota.Rule.Limit {
		return true
	}
	had := float64(old.Quota.Rule.Limit)
	has := float64(live.Quota.Rule.Limit)
	key := c.caller ^ old.Limit.Table.ID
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
	case spare < 1:
		return false
	default:
		spare--
	}
	g.spare[key] = spare
	return true
}

// Burn is this node's part for the latest guarded canary. It has no Run if there was none.
func (e *Engine) Burn() Burn {
	t := e.guard.Load()
	if t == nil {
		return Burn{}
	}
	t.guard.mu.Lock()
	defer t.guard.mu.Unlock()
	return Burn{t.run, t.compared.Load(), t.guard.extra}
}
