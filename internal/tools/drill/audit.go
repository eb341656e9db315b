package drill

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sync/atomic"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

func only(calls []*call, keep func(*call) bool) []*call {
	return slices.DeleteFunc(slices.Clone(calls), func(c *call) bool { return !keep(c) })
}

// inOrder puts admissions first among the calls of one instant, as the store must have.
func inOrder(calls []*call) []*call {
	denied := func(c *call) int { return map[bool]int{false: 1}[c.admitted] }
	calls = only(calls, func(c *call) bool { return c.answered })
	slices.SortStableFunc(calls, func(a, b *call) int { return cmp.Or(cmp.Compare(a.at, b.at), denied(a)-denied(b)) })
	return calls
}

// compare gives the calls, each at its own instant, to one limiter that never
// fails. It says how many that refuses, and the most that the fleet was ever behind it.
func compare(ctx context.Context, p *policy.Policy, calls []*call) (refused, behind int) {
	var now atomic.Int64
	counters, _ := memory.Open(memory.Options{Clock: now.Load}) // only a snapshot can fail
	defer counters.Close()
	exact := engine.New(engine.Options{Store: counters, Policy: p, Clock: now.Load})
	lead := 0
	for _, c := range calls {
		now.Store(c.at)
		again := &engine.Call{Request: c.request}
		if exact.Decide(ctx, again) == nil && again.Decision.Allowed {
			lead++
		} else {
			refused++
		}
		if c.admitted {
			lead--
		}
		behind = max(behind, lead)
	}
	return refused, behind
}

// mostIn is all that a counter can admit in a span of microseconds, in requests of that cost.
func mostIn(r *algorithm.Rule, span int64, cost float64) float64 {
	at := max(capacity(r), cost)
	switch {
	case r.Closed:
		return 0
	case r.Kind == algorithm.LeakyBucket:
		return 1 + math.Floor((at+r.PerSecond()*float64(span)/1e6)/cost)
	case r.Kind == algorithm.TokenBucket:
		return math.Floor((at + float64(r.Spare)/float64(r.Den) + r.PerSecond()*float64(span)/1e6) / cost)
	case r.Kind == algorithm.FixedWindow || r.Kind == algorithm.SlidingWindow:
		return math.Floor(at/cost) * float64(span/r.Period+2)
	}
	return math.Floor(at/cost) * float64(span/r.Period+1)
}

// emergencyBound is what the failure modes let the flood's calls in a span admit
// without the store. It is infinite if they are all open.
func (t *traffic) emergencyBound(nodes int, span int64) float64 {
	bound := math.Inf(1)
	for _, a := range t.shared {
		switch a.Limit.OnFailure {
		case policy.FailClosed:
			return 0
		case policy.FailLocal:
			var most float64
			for _, rule := range rulesOf(&a) {
				most += mostIn(new(a.Limit.EmergencyRule(rule, nodes)), span, t.costFor(&a))
			}
			bound = min(bound, float64(nodes)*most)
		}
	}
	return bound
}

// leaseBound is what leases may admit beyond the exact answer.
func (t *traffic) leaseBound() (bound int) {
	for _, a := range t.shared {
		bound += int(math.Ceil(float64(a.Quota.Slack) / t.costFor(&a)))
	}
	return bound
}
