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
	// live is the policy that decides, and candidate is the policy in shadow. In a trial from
	// StartGuard, live is the canary, and candidate is the enforced version.
	live, candidate *policy.Policy
	// shadowTables maps the ID of each of the candidate's tables to the counters that stand in for
	// it.
	shadowTables map[uint64]*shadowTable
	tally        *tally
	// since is when the candidate began to run in shadow, in microseconds since the epoch.
	since int64
	// gather is how long a job waits for other jobs to share its batch.
	gather time.Duration
	// guard is nil unless the trial came from StartGuard.
	guard *guard
	// seedRules maps a live algorithm.Rule to its *seedRules.
	seedRules sync.Map
}

// shadowTable describes the counters that stand in for one of the candidate's tables during a
// trial.
type shadowTable struct {
	// table holds the shadow counters. seeded records each key whose live usage has been copied to
	// table.
	table, seeded *store.Table
	// recounted is true if every request is charged to the shadow counters. Otherwise a counter
	// that the live policy also charged keeps its live verdict.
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
// recounted names the limits that need shadow counters for every request.
func (r *Runner) newTrial(rollout Rollout, latest *atomic.Pointer[tally], recounted map[string]bool) *Trial {
	t := &Trial{
		runner:       r,
		live:         rollout.Enforced,
		candidate:    rollout.Candidate,
		shadowTables: map[uint64]*shadowTable{},
		tally:        latest.Load(),
		since:        rollout.Since.UnixMicro(),
		gather:       longestGather,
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
			t.shadowTables[table.ID] = &shadowTable{
				table:     table.InTrial(l.Name, rollout.Run),
				seeded:    table.InTrial(l.Name, rollout.Run+" seeded"),
				recounted: recounted[l.Name],
				live:      table,
			}
		}
		if from := predecessors[l.Name]; from != nil {
			own := t.shadowTables[l.Table.ID]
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
			if own := t.shadowTables[table.ID]; own != nil && !isSplit(l) {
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
	// Charges lists the live policy's charges, with their outcomes.
	Charges []store.Charge
	// Caller identifies the caller, as the canary does when it picks callers. Only a trial from
	// StartGuard reads it.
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
// already known to deny, and otherwise adds to the job a charge on each shadow counter that must be
// asked.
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
		own := t.shadowTables[a.Limit.Table.ID]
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
			t.addCharge(j, c, a, t.shadowTables[a.Own.Table.ID], &a.Own.Rule, 0)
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

// addCharge adds to the job a charge on a shadow counter, and a step that first copies the live
// usage if that counter may be new.
func (t *Trial) addCharge(
	j *job,
	c *Call,
	a *policy.Applied,
	own *shadowTable,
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

// Finish corrects the shadow counters by the part of a ticket that Compare added. It ignores an
// invalid usage and any failure, and never waits for a store that is outside the process.
func (t *Trial) Finish(added *ticket.Ticket, id store.TicketID, usage decision.Usage) {
	if step, err := added.FinishStep(id, usage); err == nil {
		t.submitStep(step)
	}
}

// Renew renews the part of a ticket that Compare added. It ignores any failure, and never waits for
// a store that is outside the process.
func (t *Trial) Renew(added *ticket.Ticket, id store.TicketID) { t.submitStep(added.RenewStep(id)) }

// submitStep submits a store step that only updates the shadow counters. Its result is left out of
// the counts that compare the candidate policy's decisions with the live policy's.
func (t *Trial) submitStep(step *store.Step) {
	j := t.newJob()
	j.step = *step
	t.runner.submit(j)
}
