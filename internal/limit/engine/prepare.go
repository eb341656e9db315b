package engine

import (
	"cmp"

	"github.com/weirhq/weir/internal/base/reuse"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

func (c *Call) needsStore() bool {
	return len(c.step.Charges) > 0 || c.step.Ticket.Action != store.NoTicket
}

// Applying finds the limits that would decide the call, and asks no store. They last until its next use.
func (e *Engine) Applying(c *Call) ([]policy.Applied, error) {
	e.setUp(&c.evaluation, c)
	plan := e.current.Load()
	if len(c.Costs) > 0 {
		if err := e.checkUnits(plan, c); err != nil {
			return nil, InvalidError{err}
		}
	}
	v := plan.versionFor(c)
	if err := v.Evaluate(&c.evaluation, c.Attributes, c.Costs, e.timeFor(v)); err != nil {
		return nil, InvalidError{err}
	}
	c.Decision.PolicyVersion = v.Number
	c.policy = v.Policy
	c.trial = plan.trial
	c.canary = 0
	if plan.Canary != nil {
		c.canary = plan.Candidate.Number
		if v != &plan.Candidate {
			c.trial = nil
		}
	}
	return c.evaluation.Applied, nil
}

func (e *Engine) setUp(evaluation *policy.Evaluation, c *Call) {
	evaluation.LoosePath, evaluation.OnlyCosts, evaluation.TakesDigests, evaluation.Region = c.LoosePath, c.Record, c.TakesDigests, cmp.Or(
		c.region,
		e.regionName,
	)
}

// prepare turns the request into a step, with a charge for each limit that
// applies and can be keyed, and before it one for the caller's guarantee.
func (e *Engine) prepare(c *Call) error {
	applied, err := e.Applying(c)
	if err != nil {
		return err
	}
	peek := c.Peek
	needsTicket := false
	for i := range applied {
		a := &applied[i]
		peek = peek || a.Missing && !a.Limit.Shadow
		needsTicket = needsTicket || a.Limit.NeedsFinish()
	}

	c.step.Charges = c.step.Charges[:0]
	c.owners = c.owners[:0]
	c.peeks = peek && !c.Record
	c.degraded = false
	for i := range applied {
		if a := &applied[i]; a.Own != nil && !a.Missing {
			c.addCharge(a, a.Own.Table, &a.Own.Rule, 0)
			c.addCharge(a, a.Limit.Table, a.Rule(), a.Floor).Otherwise = true
		} else if !a.Missing {
			c.addCharge(a, a.Limit.Table, a.Rule(), a.Floor)
		}
	}
	c.step.Ticket = store.Ticket{}
	c.step.Now = 0
	c.ticket = ""
	c.ticketed = !peek && c.Ticket != TicketNever && !c.evaluation.UnknownCaller && (needsTicket || c.wantsTicket())
	if c.ticketed {
		c.issueTicket()
	}
	return nil
}

func (e *Engine) timeFor(v *Version) int64 {
	if v.Timed() {
		return e.clock()
	}
	return 0
}

func (c *Call) addCharge(a *policy.Applied, table *store.Table, rule *algorithm.Rule, floor int64) *store.Charge {
	charge := reuse.Next(&c.step.Charges)
	charge.Table = table
	charge.Rule = rule
	charge.Cost = a.Cost
	charge.Floor = floor
	charge.Slack = a.Quota.Slack
	charge.Mode = c.modeOf(a)
	charge.Otherwise = false
	c.owners = append(c.owners, a)
	charge.Key.Set(a.Key)
	if c.Ticket == TicketNever && rule.Kind == algorithm.Permits {
		// A permit must be free, but none is taken, since nothing would free it.
		charge.Cost = 0
		charge.Floor = 1
	}
	return charge
}

func (c *Call) modeOf(a *policy.Applied) store.Mode {
	switch {
	case c.Record:
		return store.Force
	case c.peeks:
		return store.Peek
	case a.Limit.Shadow:
		return store.Shadow
	}
	return store.Enforce
}
