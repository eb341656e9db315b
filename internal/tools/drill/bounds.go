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

// filter returns a new slice of the calls for which keep is true.
func filter(calls []*call, keep func(*call) bool) []*call {
	return slices.DeleteFunc(slices.Clone(calls), func(c *call) bool { return !keep(c) })
}

// inDecisionOrder returns the calls that got a response, sorted by the time of their decision.
// Within one microsecond admissions come first, since the store must have made them first.
func inDecisionOrder(calls []*call) []*call {
	denied := func(c *call) int {
		if c.admitted {
			return 0
		}
		return 1
	}
	calls = filter(calls, func(c *call) bool { return c.answered })
	slices.SortStableFunc(calls, func(a, b *call) int { return cmp.Or(cmp.Compare(a.at, b.at), denied(a)-denied(b)) })
	return calls
}

// compareWithReference replays the calls, each at its own time, on a single limiter that never
// fails. refused is how many of the calls that limiter denies. behind is the most by which the
// nodes' admissions ever trailed that limiter's.
func compareWithReference(ctx context.Context, p *policy.Policy, calls []*call) (refused, behind int) {
	var now atomic.Int64
	counters, _ := memory.Open(memory.Options{Clock: now.Load}) // Without a snapshot, Open cannot fail.
	defer counters.Close()
	exact := engine.New(engine.Options{Store: counters, Policy: p, Clock: now.Load})
	lead := 0 // how many more calls the reference limiter has admitted than the nodes
	for _, c := range calls {
		now.Store(c.at)
		again := &engine.Call{Request: c.request}
		err := exact.Decide(ctx, again)
		if err == nil && again.Decision.Allowed {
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

// maxAdmissions returns the most requests of the given cost that one counter can admit in span
// microseconds.
func maxAdmissions(r *algorithm.Rule, span int64, cost float64) float64 {
	if r.Closed {
		return 0
	}
	at := max(capacity(r), cost)
	switch r.Kind {
	case algorithm.LeakyBucket:
		return 1 + math.Floor((at+r.PerSecond()*float64(span)/1e6)/cost)
	case algorithm.TokenBucket:
		return math.Floor((at + float64(r.Spare)/float64(r.Den) + r.PerSecond()*float64(span)/1e6) / cost)
	case algorithm.FixedWindow, algorithm.SlidingWindow:
		return math.Floor(at/cost) * float64(span/r.Period+2)
	case algorithm.SlidingLog, algorithm.Permits:
		return math.Floor(at/cost) * float64(span/r.Period+1)
	default:
		panic(r.Kind.Unhandled())
	}
}

// emergencyBound returns the most requests of the flood that the nodes may admit in span
// microseconds without the store. It is infinite if every shared limit fails open.
func (t *traffic) emergencyBound(nodes int, span int64) float64 {
	bound := math.Inf(1)
	for _, a := range t.shared {
		switch a.Limit.OnFailure {
		case policy.FailClosed:
			return 0
		case policy.FailLocal:
			var most float64
			for _, rule := range rulesOf(&a) {
				most += maxAdmissions(new(a.Limit.EmergencyRule(rule, nodes)), span, t.costFor(&a))
			}
			bound = min(bound, float64(nodes)*most)
		}
	}
	return bound
}

// leaseBound returns how many requests leases may admit beyond the exact limits.
func (t *traffic) leaseBound() (bound int) {
	for _, a := range t.shared {
		bound += int(math.Ceil(float64(a.Quota.Slack) / t.costFor(&a)))
	}
	return bound
}
