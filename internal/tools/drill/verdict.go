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
	// latencyMargin is added to twice the store timeout to give the highest p99 latency that
	// passes. It allows for the load that the drill itself puts on the machine.
	latencyMargin = 50 * time.Millisecond
	// longQuota is the refill time, in seconds, from which a quota is worth persisting in Redis.
	longQuota = 3600
)

// judge returns the result for the run's limit. The emptied argument is the time in microseconds at
// which Redis restarted without its data, or 0 if it did not.
func (r *run) judge(ctx context.Context, emptied int64) Result {
	t := r.traffic
	calls := inDecisionOrder(r.calls)
	admitted := filter(calls, func(c *call) bool { return c.admitted })
	result := Result{
		Limit:    t.limit.Name,
		Verdict:  Pass,
		Cost:     r.calls[0].request.Costs[0].Amount,
		Unit:     t.limit.Unit,
		Findings: []string{},
		Requests: len(r.calls),
		Admitted: len(admitted),
		Degraded: len(filter(calls, func(c *call) bool { return c.degraded })),
	}
	r.checkResponses(&result, len(calls))
	if r.script.fault == badVersion {
		calls = r.fleet.versions.review(&result, calls)
	}
	result.OverAdmitted, _ = compareWithReference(ctx, r.Policy, admitted)
	_, result.FalseDenials = compareWithReference(ctx, r.Policy, calls)
	r.checkBounds(ctx, &result, admitted, emptied)
	if result.Degraded == 0 && result.FalseDenials > 0 && t.leaseBound() == 0 {
		result.addFinding(
			Fail,
			"%d requests were denied while the store answered and their limits had room",
			result.FalseDenials,
		)
	}
	r.reviewFailureModes(&result)
	if r.script.neighbour {
		r.reviewNeighbour(ctx, &result, filter(calls, func(c *call) bool { return c.quiet }))
	} else if !slices.ContainsFunc(calls, func(c *call) bool { return c.filled }) && r.script.burst {
		result.addFinding(Pass, "the traffic never filled this limit: another one is tighter, or it is too large")
	}
	if r.script.fault == noFault && result.Degraded > 0 {
		result.addFinding(
			Pass,
			"%d answers were degraded although the store was up, so this machine is too busy for exact figures",
			result.Degraded,
		)
	}
	if result.Verdict == Warn {
		result.Verdict = r.warningVerdict()
	}
	return result
}

// addFinding appends a finding, and worsens the verdict to v if it is better than that.
func (result *Result) addFinding(v Verdict, format string, args ...any) {
	result.Verdict = max(result.Verdict, v)
	result.Findings = append(result.Findings, fmt.Sprintf(format, args...))
}

func inMilliseconds(d time.Duration) float64 { return float64(d.Microseconds()/10) / 100 }

// checkResponses sets the latencies in result. It adds a failure if responses were slow or missing,
// or if a node did not recover.
func (r *run) checkResponses(result *Result, answered int) {
	var took []time.Duration
	for _, c := range r.calls {
		took = append(took, c.took)
	}
	slices.Sort(took)
	p99 := took[len(took)*99/100]
	most := 2*r.StoreTimeout + latencyMargin
	result.P50 = inMilliseconds(took[len(took)/2])
	result.P99 = inMilliseconds(p99)
	if p99 > most {
		result.addFinding(Fail, "1%% of answers took longer than %v", most)
	}
	if answered < len(r.calls) {
		result.addFinding(Fail, "%d requests got no answer", len(r.calls)-answered)
	}
	if !r.recovered {
		result.addFinding(Fail, "a node was still without its store %v after the traffic ended", waitTimeout)
	}
}

// checkBounds sets result.Bound, and adds a failure if too many requests were admitted. Admissions
// by the store must fit the policy, counted separately before and after an empty restart. Degraded
// admissions must fit the limits' failure modes.
func (r *run) checkBounds(ctx context.Context, result *Result, admitted []*call, emptied int64) {
	t := r.traffic
	bound := 0.0
	for _, isLater := range []bool{false, true} {
		life := filter(admitted, func(c *call) bool { return !c.degraded && (c.at >= emptied) == isLater })
		if over, _ := compareWithReference(ctx, r.Policy, life); over > t.leaseBound() {
			result.addFinding(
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
	offline := filter(admitted, func(c *call) bool { return c.degraded })
	if flood := filter(offline, func(c *call) bool { return !c.quiet }); len(flood) > 0 {
		// A node reads the clock shortly before it charges, so add the store timeout to the span.
		span := flood[len(flood)-1].at - flood[0].at + r.StoreTimeout.Microseconds()
		most := t.emergencyBound(r.Nodes, span)
		bound += most
		if float64(len(flood)) > most {
			result.addFinding(
				Fail,
				"%d were admitted without the store, and the failure modes allow %.0f",
				len(flood),
				most,
			)
		}
	}
	bound += float64(t.leaseBound())
	if !math.IsInf(bound, 1) {
		result.Bound = new(int(bound))
	}
}

// freshBound returns how many of the given calls, which follow a restart of Redis without its data,
// may be admitted only because the store forgot its counters.
func (r *run) freshBound(life []*call) (bound float64) {
	for _, a := range r.traffic.shared {
		bound = max(bound, math.Ceil(allowance(&a)/r.traffic.costFor(&a)))
	}
	return min(bound, float64(len(life)))
}

// reviewFailureModes warns of harm that a different setting in the policy, or in Redis, would
// avoid.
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
	refillRate := refill(&t.target)
	isLongQuota := refillRate > 0 && allowance(&t.target)/refillRate >= longQuota
	emergencyExceedsLimit := t.limit.Emergency != nil &&
		float64(r.Nodes)*t.limit.Emergency.Rule.PerSecond() > t.target.Quota.Rule.PerSecond()
	switch {
	case r.script.fault == emptyRestart && result.OverAdmitted > 0 && isLongQuota:
		result.addFinding(Warn, "a Redis that comes back empty hands out this quota again; run it with appendonly yes")
	case r.script.fault != partition:
		// The remaining warnings are about outages.
	case closed != "" && result.FalseDenials > 0:
		result.addFinding(
			Warn,
			"%s fails closed, so callers within their limits are denied; on_store_failure: local would serve them",
			closed,
		)
	case t.limit.OnFailure == policy.FailOpen && result.OverAdmitted > 0:
		result.addFinding(Warn, "it fails open, so it holds back nothing; on_store_failure: local would")
	case emergencyExceedsLimit && result.OverAdmitted > oneAllowance:
		result.addFinding(
			Warn,
			"its emergency_rate is for each node, and %d nodes together admit more than the limit",
			r.Nodes,
		)
	}
}

// reviewNeighbour warns if the quiet caller had requests denied that it would have had admitted
// without the flood, and counts those as false denials.
func (r *run) reviewNeighbour(ctx context.Context, result *Result, quiet []*call) {
	if _, behind := compareWithReference(ctx, r.Policy, quiet); behind > 0 {
		result.FalseDenials = max(result.FalseDenials, behind)
		const format = "the flood cost a quiet caller %d of its %d requests; " +
			"give each caller a limit of its own, a guarantee or a reserve"
		result.addFinding(Warn, format, behind, len(quiet))
	}
}
