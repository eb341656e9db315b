package drill

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// The slowest answers may take twice the store timeout and this, since the drill shares the machine.
	latencyMargin = 50 * time.Millisecond
	// A quota that takes this many seconds to fill again is worth keeping on disk.
	longQuota = 3600
)

// judge takes the instant at which the store came back empty, or 0.
func (r *run) judge(ctx context.Context, emptied int64) Result {
	t := r.traffic
	calls := inOrder(r.calls)
	admitted := only(calls, func(c *call) bool { return c.admitted })
	result := Result{
		Limit:    t.limit.Name,
		Verdict:  Pass,
		Cost:     r.calls[0].request.Costs[0].Amount,
		Unit:     t.limit.Unit,
		Findings: []string{},
		Requests: len(
			r.calls,
		),
		Admitted: len(admitted),
		Degraded: len(only(calls, func(c *call) bool { return c.offline })),
	}
	r.checkAnswers(&result, len(calls))
	if r.script.fault == badVersion {
		calls = r.fleet.versions.review(&result, calls)
	}
	result.OverAdmitted, _ = compare(ctx, r.Policy, admitted)
	_, result.FalseDenials = compare(ctx, r.Policy, calls)
	r.checkBounds(ctx, &result, admitted, emptied)
	if result.Degraded == 0 && result.FalseDenials > 0 && t.leaseBound() == 0 {
		result.add(
			Fail,
			"%d requests were denied while the store answered and their limits had room",
			result.FalseDenials,
		)
	}
	r.reviewFailureModes(&result)
	if r.script.neighbour {
		r.reviewNeighbour(ctx, &result, only(calls, func(c *call) bool { return c.quiet }))
	} else if !slices.ContainsFunc(calls, func(c *call) bool { return c.filled }) && r.script.surge {
		result.add(Pass, "the traffic never filled this limit: another one is tighter, or it is too large")
	}
	if r.script.fault == noFault && result.Degraded > 0 {
		result.add(
			Pass,
			"%d answers were degraded although the store was up, so this machine is too busy for exact figures",
			result.Degraded,
		)
	}
	if result.Verdict == Warn {
		result.Verdict = r.warning()
	}
	return result
}

func (result *Result) add(v Verdict, format string, args ...any) {
	result.Verdict, result.Findings = max(result.Verdict, v), append(result.Findings, fmt.Sprintf(format, args...))
}

func inMilliseconds(d time.Duration) float64 { return float64(d.Microseconds()/10) / 100 }

func (r *run) checkAnswers(result *Result, answered int) {
	var took []time.Duration
	for _, c := range r.calls {
		took = append(took, c.took)
	}
	slices.Sort(took)
	p99 := took[len(took)*99/100]
	most := 2*r.StoreTimeout + latencyMargin
	result.P50, result.P99 = inMilliseconds(took[len(took)/2]), inMilliseconds(p99)
	if p99 > most {
		result.add(Fail, "1%% of answers took longer than %v", most)
	}
	if answered < len(r.calls) {
		result.add(Fail, "%d requests got no answer", len(r.calls)-answered)
	}
	if !r.recovered {
		result.add(Fail, "a node was still without its store %v after the traffic ended", patience)
	}
}

// checkBounds holds the store's admissions to the policy, in each of its lives, and the others to the failure modes.
func (r *run) checkBounds(ctx context.Context, result *Result, admitted []*call, emptied int64) {
	t := r.traffic
	bound := 0.0
	for _, isLater := range []bool{false, true} {
		life := only(admitted, func(c *call) bool { return !c.offline && c.at >= emptied == isLater })
		if over, _ := compare(ctx, r.Policy, life); over > t.leaseBound() {
			result.add(
				Fail,
				"the store admitted %d more than the policy allows, of which leases explain %d",
				over,
				t.leaseBound(),
			)
		}
		if isLater && emptied > 0 {
			bound += r.freshBound(life)
		}
	}
	offline := only(admitted, func(c *call) bool { return c.offline })
	if flood := only(offline, func(c *call) bool { return !c.quiet }); len(flood) > 0 {
		// A node reads the clock a moment before it charges.
		most := t.emergencyBound(r.Nodes, flood[len(flood)-1].at-flood[0].at+r.StoreTimeout.Microseconds())
		bound += most
		if float64(len(flood)) > most {
			result.add(Fail, "%d were admitted without the store, and the failure modes allow %.0f", len(flood), most)
		}
	}
	bound += float64(t.leaseBound())
	if !math.IsInf(bound, 1) {
		result.Bound = new(int(bound))
	}
}

// freshBound is what a store that has forgotten everything admits a second time.
func (r *run) freshBound(life []*call) (bound float64) {
	for _, a := range r.traffic.shared {
		bound = max(bound, math.Ceil(allowance(&a)/r.traffic.costFor(&a)))
	}
	return min(bound, float64(len(life)))
}

// reviewFailureModes warns of what the policy chose, and could choose otherwise.
func (r *run) reviewFailureModes(result *Result) {
	t := r.traffic
	first := func(is func(*policy.Limit) bool) string {
		if i := slices.IndexFunc(t.shared, func(a policy.Applied) bool { return is(a.Limit) }); i >= 0 {
			return policy.Printable(t.shared[i].Limit.Name)
		}
		return ""
	}
	closed := first(func(l *policy.Limit) bool {
		return l.OnFailure == policy.FailClosed || l.Emergency != nil && l.Emergency.Rule.Closed
	})
	oneAllowance := int(allowance(&t.target)/t.costFor(&t.target)) + r.Nodes
	switch {
	case r.script.fault == emptyRestart && result.OverAdmitted > 0 && refill(&t.target) > 0 && allowance(&t.target)/refill(&t.target) >= longQuota:
		result.add(Warn, "a Redis that comes back empty hands out this quota again; run it with appendonly yes")
	case r.script.fault != silence:
	case closed != "" && result.FalseDenials > 0:
		result.add(
			Warn,
			"%s fails closed, so callers within their limits are denied; on_store_failure: local would serve them",
			closed,
		)
	case t.limit.OnFailure == policy.FailOpen && result.OverAdmitted > 0:
		result.add(Warn, "it fails open, so it holds back nothing; on_store_failure: local would")
	case t.limit.Emergency != nil && float64(r.Nodes)*t.limit.Emergency.Rule.PerSecond() > t.target.Quota.Rule.PerSecond() && result.OverAdmitted > oneAllowance:
		result.add(
			Warn,
			"its emergency_rate is for each node, and %d nodes together admit more than the limit",
			r.Nodes,
		)
	}
}

// reviewNeighbour counts as false the denials that the quiet caller would not have had alone.
func (r *run) reviewNeighbour(ctx context.Context, result *Result, quiet []*call) {
	if _, behind := compare(ctx, r.Policy, quiet); behind > 0 {
		result.FalseDenials = max(result.FalseDenials, behind)
		result.add(
			Warn,
			"the flood cost a quiet caller %d of its %d requests; give each caller a limit of its own, a guarantee or a reserve",
			behind,
			len(quiet),
		)
	}
}
