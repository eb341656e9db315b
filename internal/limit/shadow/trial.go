package shadow

import (
	"bytes"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/reuse"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/ticket"
)

// byRequest takes the place of a limit's name in the counts, for a request that the candidate
// rejects as invalid.
const byRequest = "(invalid request)"

// Trial compares the decisions of the live policy with those of a policy in shadow. It is safe for
// concurrent use.
type Trial struct {
	runner *Runner
	// live is the policy that decides, and candidate is the policy in shadow. In a guard, live is
	// the canary, and candidate is the enforced version.
	live, candidate *policy.Policy
	// twins is keyed by the ID of the candidate's table.
	twins map[uint64]*twin
	tally *tally
	// since is when the stay in shadow began, in microseconds since the epoch.
	since int64
	// gather is how long a job waits for other jobs to share its batch.
	gather time.Duration
	// guard is nil unless the trial came from StartGuard.
	guard *guard
	// seedRules maps a live algorithm.Rule to its *seedRules.
	seedRules sync.Map
}

// twin describes the counters that stand in for one of the candidate's tables during a trial.
type twin struct {
	// table has the twin counters. seeded has a mark for each key whose live usage has been copied.
	table, seeded *store.Table
	// recounted says that the twin is charged even where the live policy charged the same counter.
	recounted bool
	// live is the table whose usage the candidate would continue from if it were enforced. liveRule
	// is the rule by which that table is counted, or nil if the rule is not known in advance.
	live     *store.Table
	liveRule *algorithm.Rule
	// isCarried says that live is an earlier table of the limit, and not the candidate's own table.
	// The candidate's table then has shift more decimals than live.
	isCarried bool
	shift     int
}

// newTrial builds a trial that counts into latest, which it replaces if the run is a new one.
// recounted names the limits that need twin counters for every request.
func (r *Runner) newTrial(rollout Rollout, latest *atomic.Pointer[tally], recounted map[string]bool) *Trial {
	t := &Trial{
		runner:    r,
		live:      rollout.Enforced,
		candidate: rollout.Candidate,
		twins:     map[uint64]*twin{},
		tally:     latest.Load(),
		since:     rollout.Since.UnixMicro(),
		gather:    longestGather,
	}
	if t.tally == nil || t.tally.run != rollout.Run {
		t.tally = newTally(rollout.Run)
		latest.Store(t.tally)
	}
	predecessors := policy.Predecessors(t.live, t.candidate)
	for _, l := range t.candidate.AllLimits() {
		for table, rule := range l.Tables() {
			if recounted[l.Name] {
				memory := time.Duration(memoryOf(rule)) * time.Microsecond
				t.gather = min(t.gather, max(memory/gatherParts, leastGather))
			}
			t.twins[table.ID] = &twin{
				table:     table.InTrial(l.Name, rollout.Run),
				seeded:    table.InTrial(l.Name, rollout.Run+" seeded"),
				recounted: recounted[l.Name],
				live:      table,
			}
		}
		if from := predecessors[l.Name]; from != nil {
			own := t.twins[l.Table.ID]
			own.live = from.Table
			own.liveRule = &from.Quota.Rule
			own.isCarried = true
			own.shift = l.Decimals - from.Decimals
		}
	}
	for _, l := range t.live.AllLimits() {
		for table, rule := range l.Tables() {
			// A region's share of a split limit changes, so only the request's own charge can tell
			// how much of the share is used.
			if own := t.twins[table.ID]; own != nil && !isSplit(l) {
				own.liveRule = rule
			}
		}
	}
	r.startQueue()
	return t
}

// isSplit reports whether the limit's quota is divided among regions.
func isSplit(l *policy.Limit) bool { return l.Sharing != nil && l.Sharing.Split != nil }

// Call is a request that the live policy has decided. Reuse one, so that Compare can reuse the
// memory in which it evaluates the candidate.
type Call struct {
	Request  *decision.Request
	Decision *decision.Decision
	// Charges has the live charges, with their outcomes.
	Charges []store.Charge
	// Caller tells apart the callers that a canary picks among. Only a guard reads it.
	Caller uint64

	evaluation policy.Evaluation
}

// Compare works out whether the candidate would have admitted the call, and counts any difference.
// It never waits for a store that is outside the process. Compare may extend the decision's ticket,
// so call it before the decision is handed to the caller.
func (t *Trial) Compare(c *Call) {
	request := c.Request
	d := c.Decision
	if d.Degraded {
		t.tally.skipped.Add(1)
		return
	}
	j := t.newJob()
	if !request.Record {
		j.noteLiveDecision(c)
	}
	var now int64
	if t.candidate.Timed() {
		now = t.runner.stores.Clock()
	}
	request.SetUpEvaluation(&c.evaluation, t.runner.stores.RegionName)
	err := t.candidate.Evaluate(&c.evaluation, request.Attributes, request.Costs, now)
	switch {
	case err != nil:
		j.shadowDenier.name = byRequest
	case c.evaluation.UnknownCaller:
		j.shadowDenier.name = decision.ByLookup
	default:
		t.judge(j, c)
	}
	mayHaveTicket := d.Allowed && !request.Record && request.Ticket != decision.TicketNever
	if j.shadowDenier.name != "" || len(j.step.Charges) == 0 {
		j.step.Charges = j.step.Charges[:0]
		j.seeds = j.seeds[:0]
	} else if mayHaveTicket && (j.needsFinish || d.Ticket != "") {
		j.addTicket(d)
	}
	t.runner.submit(j)
}

// judge goes through the candidate's limits that apply to the call. It stops at a limit that is
// already known to deny, and otherwise adds to the job a charge on each twin that must be asked.
func (t *Trial) judge(j *job, c *Call) {
	for i := range c.evaluation.Applied {
		a := &c.evaluation.Applied[i]
		if a.Limit.Shadow {
			continue
		}
		if t.guard != nil && !t.guard.hasPermit(c, a) {
			j.shadowDenier = j.limitKeyOf(a)
			return
		}
		own := t.twins[a.Limit.Table.ID]
		// A limit that both policies count in the same way keeps its live verdict.
		var live *decision.LimitResult
		if !own.recounted {
			live = c.liveResult(a)
		}
		if a.Missing || live != nil {
			if !c.Request.Record && (a.Missing || !live.Allowed) {
				j.shadowDenier = j.limitKeyOf(a)
				return
			}
			continue
		}
		if a.Own != nil {
			t.addCharge(j, c, a, t.twins[a.Own.Table.ID], &a.Own.Rule, 0)
		}
		t.addCharge(j, c, a, own, a.Rule(), a.Floor).Otherwise = a.Own != nil
	}
}

// liveResult returns the live decision's result for the counter that the candidate's limit names,
// or nil if the live policy did not charge that counter.
func (c *Call) liveResult(a *policy.Applied) *decision.LimitResult {
	for i := range c.Decision.Limits {
		l := &c.Decision.Limits[i]
		if l.Limit.Table.ID == a.Limit.Table.ID && bytes.Equal(l.Key, a.Key) {
			return l
		}
	}
	return nil
}

// addCharge adds to the job a charge on a twin counter, and a seed if the twin may need one.
func (t *Trial) addCharge(
	j *job,
	c *Call,
	a *policy.Applied,
	own *twin,
	rule *algorithm.Rule,
	floor int64,
) *store.Charge {
	charge := reuse.Next(&j.step.Charges)
	*charge = store.Charge{Table: own.table, Rule: rule, Cost: a.Cost, Floor: floor}
	charge.Key.Set(a.Key)
	if isSplit(a.Limit) {
		share := a.Limit.Sharing.Split[t.runner.stores.RegionName]
		charge.Rule = new(rule.Part(share, policy.Whole))
	}
	if c.Request.Record {
		charge.Mode = store.Force
	} else if rule.Kind == algorithm.Permits && (!c.Decision.Allowed || c.Request.Ticket == decision.TicketNever) {
		// A permit must be free, but none is taken, since no finish would free it again.
		charge.Cost = 0
		charge.Floor = 1
	}
	j.owners = append(j.owners, j.limitKeyOf(a))
	j.terms = append(j.terms, ticket.TermsOf(a.Limit))
	j.needsFinish = j.needsFinish || a.Limit.NeedsFinish() && charge.Cost > 0
	t.addSeed(j, c, charge, own)
	return charge
}

// Finish corrects the twin counters by the part of a ticket that Compare added. It ignores an
// invalid usage and any failure, and never waits for a store that is outside the process.
func (t *Trial) Finish(added *ticket.Ticket, id store.TicketID, usage decision.Usage) {
	if step, err := added.FinishStep(id, usage); err == nil {
		t.submitStep(step)
	}
}

// Renew renews the part of a ticket that Compare added. It ignores any failure, and never waits for
// a store that is outside the process.
func (t *Trial) Renew(added *ticket.Ticket, id store.TicketID) { t.submitStep(added.RenewStep(id)) }

// submitStep runs a step as a job that is not counted as a comparison.
func (t *Trial) submitStep(step *store.Step) {
	j := t.newJob()
	j.step = *step
	t.runner.submit(j)
}
