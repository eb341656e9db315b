package engine

import (
	"bytes"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/reuse"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// trial runs a candidate in shadow, once the enforced version has answered. The
// limits that policy.Recounted names have twin counters, which are charged as if
// the candidate were enforced. The others keep their live verdicts.
type trial struct {
	*Plan
	// twins is by the ID of the candidate's table.
	twins map[uint64]*twin
	tally *tally
	since int64
	// gather is how long its jobs wait for others.
	gather time.Duration
	// guard is nil unless the candidate is the enforced version, in shadow behind a canary.
	guard *guard
	// seedRules is by the live rule.
	seedRules sync.Map
}

type twin struct {
	// seeded marks the keys whose live usage has been copied into table.
	table, seeded *store.Table
	recounted     bool
	// live is the table whose usage the candidate would go on from, and liveRule what the enforced
	// version counts there by, or nil.
	live     *store.Table
	liveRule *algorithm.Rule
	// isCarried says that live is not the candidate's own table, which has shift more decimals.
	isCarried bool
	shift     int
}

func (e *Engine) newTrial(p *Plan, latest *atomic.Pointer[tally], recounted map[string]bool) *trial {
	t := &trial{
		Plan:   p,
		twins:  map[uint64]*twin{},
		tally:  latest.Load(),
		since:  p.Since.UnixMicro(),
		gather: longestGather,
	}
	if t.tally == nil || t.tally.run != p.Run {
		t.tally = newTally(p.Run)
		latest.Store(t.tally)
	}
	predecessors := policy.Predecessors(p.Enforced.Policy, p.Candidate.Policy)
	for _, l := range p.Candidate.AllLimits() {
		for table, rule := range l.Tables() {
			if recounted[l.Name] {
				t.gather = min(t.gather, max(micros(memoryOf(rule))/gatherParts, leastGather))
			}
			t.twins[table.ID] = &twin{
				table:     table.InTrial(l.Name, p.Run),
				seeded:    table.InTrial(l.Name, p.Run+" seeded"),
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
	for _, l := range p.Enforced.AllLimits() {
		for table, rule := range l.Tables() {
			// What is left of a region's share says nothing without the request's own charge.
			if own := t.twins[table.ID]; own != nil && (l.Sharing == nil || l.Sharing.Split == nil) {
				own.liveRule = rule
			}
		}
	}
	e.startTrials()
	return t
}

// Names under which a verdict is counted when no limit gave it.
const (
	ByLookup  = "(lookup)"
	byRequest = "(invalid request)"
)

// compare must come before the call's answer is read, since it may add to its ticket.
func (e *Engine) compare(t *trial, c *Call) {
	d := &c.Decision
	if d.Degraded {
		t.tally.skipped.Add(1)
		return
	}
	if c.candidate == nil {
		c.candidate = new(policy.Evaluation)
	}
	theirs := c.candidate
	e.setUp(theirs, c)
	j := e.newJob(t, c)
	switch {
	case t.Candidate.Evaluate(theirs, c.Attributes, c.Costs, e.timeFor(&t.Candidate)) != nil:
		j.refuser.name = byRequest
	case theirs.UnknownCaller:
		j.refuser.name = ByLookup
	default:
		t.judge(j, c)
	}
	if j.refuser.name != "" || len(j.step.Charges) == 0 {
		j.step.Charges = j.step.Charges[:0]
		j.seeds = j.seeds[:0]
	} else if d.Allowed && !c.Record && c.Ticket != TicketNever && (j.needsFinish || d.Ticket != "") {
		j.addTicket(d)
	}
	e.submit(j)
}

// judge finds a limit that is already known to refuse, or else the charges to make.
func (t *trial) judge(j *job, c *Call) {
	for i := range c.candidate.Applied {
		a := &c.candidate.Applied[i]
		if a.Limit.Shadow {
			continue
		}
		own := t.twins[a.Limit.Table.ID]
		if t.guard != nil && !t.guard.hasPermit(c, a) {
			j.refuser = j.suspect(a)
			return
		}
		if result := c.sameResult(a, own); a.Missing || result != nil {
			if !c.Record && (a.Missing || !result.Allowed) {
				j.refuser = j.suspect(a)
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

// sameResult is the live verdict of a limit that the candidate applies just as the enforced version did.
func (c *Call) sameResult(a *policy.Applied, own *twin) *LimitResult {
	if own.recounted {
		return nil
	}
	return c.resultOnCounter(a)
}

func (c *Call) resultOnCounter(a *policy.Applied) *LimitResult {
	for i := range c.Decision.Limits {
		if l := &c.Decision.Limits[i]; l.Limit.Table.ID == a.Limit.Table.ID && bytes.Equal(l.Key, a.Key) {
			return l
		}
	}
	return nil
}

func (t *trial) addCharge(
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
	if s := a.Limit.Sharing; s != nil && s.Split != nil {
		charge.Rule = new(rule.Part(s.Split[j.engine.regionName], policy.Whole))
	}
	if c.Record {
		charge.Mode = store.Force
	} else if rule.Kind == algorithm.Permits && (!c.Decision.Allowed || c.Ticket == TicketNever) {
		charge.Cost = 0
		charge.Floor = 1 // nothing would free it
	}
	j.owners, j.terms, j.needsFinish = append(
		j.owners,
		j.suspect(a),
	), append(
		j.terms,
		termsOf(a),
	), j.needsFinish ||
		a.Limit.NeedsFinish() && charge.Cost > 0
	t.seed(j, c, charge, own)
	return charge
}
