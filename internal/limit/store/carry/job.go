package carry

import (
	"slices"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// job applies one step in two stages. It first reads the earlier tables, and then sends a copy of
// the step that leaves room for their usage.
type job struct {
	// whole is the caller's step.
	whole      *store.Step
	read, sent store.Step
	// parts has an element for each charge of the caller's step.
	parts []part
}

// part is the usage that one charge inherits.
type part struct {
	// inheritance is nil unless the charge must leave room for usage in earlier tables.
	inheritance  *inheritance
	used, freeIn int64
}

// newJob prepares the read of the earlier tables, and the copy of the step to send after it. A
// reset is extended to the earlier tables.
func (s *Store) newJob(step *store.Step, now int64) *job {
	j := &job{whole: step, parts: make([]part, len(step.Charges))}
	j.sent = store.Step{Charges: slices.Clone(step.Charges), Ticket: step.Ticket, Receipts: step.Receipts}
	for i := range step.Charges {
		c := &step.Charges[i]
		h := s.inheritanceOf(c)
		if h == nil {
			continue
		}
		j.sent.Charges[i].Rule = h.rule(c.Rule, now)
		switch {
		case c.Mode == store.Reset:
			for _, e := range h.earlier {
				reset := store.Charge{Table: e.table, Key: c.Key, Rule: e.widened, Mode: store.Reset}
				j.sent.Charges = append(j.sent.Charges, reset)
			}
		case c.Mode != store.Refund && !step.Ticket.Action.Redeems():
			j.parts[i].inheritance = h
			// This call only collects the peeks. setAside repeats it with their outcomes.
			h.sum(c, now, func(peek *store.Charge) (_, _ int64) {
				j.read.Charges = append(j.read.Charges, *peek)
				return 0, 0
			})
			// A lease takes as much as is left, so its cost must be lowered by the inherited usage.
			if c.Mode == store.Partial {
				peek := store.Charge{Table: c.Table, Key: c.Key, Rule: c.Rule, Mode: store.Peek}
				j.read.Charges = append(j.read.Charges, peek)
			}
		}
	}
	return j
}

// setAside makes each charge leave room for the usage that the read found. It consumes the read's
// outcomes in the order in which newJob added the peeks.
func (j *job) setAside(now int64) {
	answers := j.read.Charges
	next := func() *store.Outcome {
		outcome := &answers[0].Outcome
		answers = answers[1:]
		return outcome
	}
	for i := range j.parts {
		p := &j.parts[i]
		c := &j.sent.Charges[i]
		if p.inheritance == nil {
			continue
		}
		p.used, p.freeIn = p.inheritance.sum(c, now, func(*store.Charge) (used, reset int64) {
			outcome := next()
			return algorithm.MaxAmount - outcome.Remaining, outcome.Reset
		})
		c.SetAside(p.used)
		if c.Mode == store.Partial {
			c.Cost = min(c.Cost, max(next().Remaining-p.used, 1))
		}
	}
}

// conclude copies the results to the caller's step, corrected for the inherited usage.
func (j *job) conclude() {
	step := j.whole
	step.Err = j.sent.Err
	step.Now = j.sent.Now
	step.Ticket.Found = j.sent.Ticket.Found
	step.Receipts = j.sent.Receipts
	for i, p := range j.parts {
		c := &j.sent.Charges[i]
		c.Discount(p.used, p.freeIn)
		step.Charges[i].Outcome = c.Outcome
	}
}
