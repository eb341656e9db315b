package engine

import (
	"bytes"
	"time"

	"github.com/weirhq/weir/internal/algorithm"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/reuse"
	"github.com/weirhq/weir/internal/store"
)

// trial runs a candidate in shadow, once the enforced version has answered. A
// limit that counts as it did keeps its live verdict. Any other has twin
// counters, which are charged as if the candidate were enforced.
type trial struct {
	*Plan
	// twins is by the ID of the candidate's table.
	twins map[uint64]*twin
	tally *tally
	since int64
}

type twin struct {
	// seeded marks the keys whose live usage has been copied into table.
	table, seeded *store.Table
	recounted     bool
}

func (e *Engine) newTrial(p *Plan) *trial {
	t := &trial{Plan: p, twins: map[uint64]*twin{}, tally: e.tally.Load(), since: p.Since.UnixMicro()}
	if t.tally == nil || t.tally.run != p.Run {
		t.tally = newTally(p.Run)
		e.tally.Store(t.tally)
	}
	recounted := policy.Recounted(p.Enforced.Policy, p.Candidate.Policy)
	for _, l := range p.Candidate.AllLimits() {
		for _, table := range l.Tables() {
			t.twins[table.ID] = &twin{table.InTrial(l.Name, p.Run), table.InTrial(l.Name, p.Run+" seeded"), recounted[l.Name]}
		}
	}
	e.startTrials()
	return t
}

// Names under which a verdict is counted when no limit gave it.
const (
	byLookup  = "(lookup)"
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
	theirs.LoosePath, theirs.OnlyCosts, theirs.Region = c.LoosePath, c.Record, e.regionName
	j := e.newJob(t, c)
	switch {
	case t.Candidate.Evaluate(theirs, c.Attributes, c.Costs, e.timeFor(&t.Candidate)) != nil:
		j.refuser.name = byRequest
	case theirs.UnknownCaller:
		j.refuser.name = byLookup
	default:
		t.judge(j, c)
	}
	if j.refuser.name != "" || len(j.step.Charges) == 0 {
		j.step.Charges, j.seeds = j.step.Charges[:0], j.seeds[:0]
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
		if result := c.sameResult(a, own); a.Missing || result != nil {
			if !c.Record && (a.Missing || !result.Allowed) {
				j.refuser = j.suspect(a)
				return
			}
			continue
		}
		if a.Own != nil {
			t.addCharge(j, c, a, a.Own.Table, t.twins[a.Own.Table.ID], &a.Own.Rule, 0)
		}
		t.addCharge(j, c, a, a.Limit.Table, own, a.Rule(), a.Floor).Otherwise = a.Own != nil
	}
}

// sameResult is the live verdict of a limit that the candidate applies just as the enforced version did.
func (c *Call) sameResult(a *policy.Applied, own *twin) *LimitResult {
	if own.recounted {
		return nil
	}
	for i := range c.Decision.Limits {
		if l := &c.Decision.Limits[i]; l.Limit.Table.ID == a.Limit.Table.ID && bytes.Equal(l.Key, a.Key) {
			return l
		}
	}
	return nil
}

func (t *trial) addCharge(j *job, c *Call, a *policy.Applied, table *store.Table, own *twin, rule *algorithm.Rule, floor int64) *store.Charge {
	charge := reuse.Next(&j.step.Charges)
	*charge = store.Charge{Table: own.table, Rule: rule, Cost: a.Cost, Floor: floor}
	charge.Key.Set(a.Key)
	if s := a.Limit.Sharing; s != nil && s.Split != nil {
		charge.Rule = new(rule.Part(s.Split[j.engine.regionName], policy.Whole))
	}
	if c.Record {
		charge.Mode = store.Force
	} else if rule.Kind == algorithm.Permits && (!c.Decision.Allowed || c.Ticket == TicketNever) {
		charge.Cost, charge.Floor = 0, 1 // nothing would free it
	}
	j.owners, j.terms, j.needsFinish = append(j.owners, j.suspect(a)), append(j.terms, termsOf(a)), j.needsFinish || a.Limit.NeedsFinish() && charge.Cost > 0
	for i := range c.step.Charges {
		if live := &c.step.Charges[i]; live.Table.ID == table.ID && live.Key == charge.Key {
			t.seed(j, live, charge, own, c.Decision.ID.Time)
		}
	}
	return charge
}

const (
	// A shadow has reached every node this long after it began.
	spreadTime = 5e6
	// clockSlack is how far the control plane's clock may be ahead of the store's.
	clockSlack = 60e6
	// longestMemory keeps a mark's rule within what a bucket can count.
	longestMemory = float64(2 * 366 * 24 * time.Hour / time.Microsecond)
)

// seed copies a counter's live usage into its twin, once among all nodes. After
// the longest that earlier usage can count, there is nothing left to copy.
func (t *trial) seed(j *job, live, charge *store.Charge, own *twin, now int64) {
	memory := memoryOf(live.Rule)
	if memory == 0 || now > t.since+memory+spreadTime || live.Outcome.Skipped {
		return
	}
	name := t.tally.nameOf(charge)
	if t.tally.isSeeded(name) {
		return
	}
	rule := j.engine.ownRule(live)
	used := rule.Limit - live.Outcome.Remaining
	if live.Outcome.Charged {
		used -= live.Cost
	}
	// Under the live rule, a bucket drains at the old rate until its next charge, as it would if the candidate were enforced.
	s := &seed{name: name, once: algorithm.NewBucket(algorithm.TokenBucket, 1, memory+spreadTime+clockSlack), roomy: *rule}
	s.once.Limit, s.roomy.Limit, s.roomy.Spare = 1, algorithm.MaxAmount, 0
	s.charges = [2]store.Charge{
		{Table: own.seeded, Key: charge.Key, Rule: &s.once, Cost: 1},
		{Table: own.table, Key: charge.Key, Rule: &s.roomy, Cost: max(used, 0), Mode: store.Shadow},
	}
	s.Charges = s.charges[:]
	j.seeds = append(j.seeds, s)
}

// seed is a step that charges the usage only if it can also take the mark.
type seed struct {
	store.Step
	name        uint64
	once, roomy algorithm.Rule
	charges     [2]store.Charge
}

// memoryOf is 0 for permits and turns, which soon pass and cannot be copied as an amount.
func memoryOf(r *algorithm.Rule) int64 {
	switch {
	case r.Closed || r.Kind == algorithm.Permits || r.Kind == algorithm.LeakyBucket:
		return 0
	case r.Kind == algorithm.TokenBucket:
		return int64(min(float64(r.Limit+1)*float64(r.Den)/float64(r.Num), longestMemory)) + 1
	case r.Kind == algorithm.SlidingWindow:
		return 2 * r.Period
	}
	return r.Period + r.Period/16 // a calendar's day or month may be longer
}
