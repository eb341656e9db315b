package engine

import (
	"github.com/weirhq/weir/internal/algorithm"
	"github.com/weirhq/weir/internal/reuse"
	"github.com/weirhq/weir/internal/store"
)

func (c *Call) needsStore() bool {
	return len(c.step.Charges) > 0 || c.step.Ticket.Action != store.NoTicket
}

// prepare turns the request into a step, with a charge for each limit that
// applies and can be keyed.
func (e *Engine) prepare(c *Call) error {
	v := e.current.Load()
	var now int64
	if v.Timed() {
		now = e.clock()
	}
	c.evaluation.LoosePath, c.evaluation.OnlyCosts = c.LoosePath, c.Record
	if err := v.Evaluate(&c.evaluation, c.Attributes, c.Costs, now); err != nil {
		return InvalidError{err}
	}
	c.Decision.PolicyVersion = v.number
	applied := c.evaluation.Applied
	peek, needsTicket := c.Peek, false
	for i := range applied {
		a := &applied[i]
		peek = peek || a.Missing && !a.Limit.Shadow
		needsTicket = needsTicket || a.Limit.NeedsFinish()
	}

	c.step.Charges = c.step.Charges[:0]
	for i := range applied {
		a := &applied[i]
		if a.Missing {
			continue
		}
		charge := reuse.Next(&c.step.Charges)
		charge.Table, charge.Rule, charge.Cost, charge.Floor, charge.Mode = a.Limit.Table, &a.Quota.Rule, a.Cost, 0, store.Enforce
		if c.Ticket == TicketNever && a.Quota.Rule.Kind == algorithm.Permits {
			// A permit must be free, but none is taken, since nothing would free it.
			charge.Cost, charge.Floor = 0, 1
		}
		if charge.Key.Set(a.Key); c.Record {
			charge.Mode = store.Force
		} else if peek {
			charge.Mode = store.Peek
		} else if a.Limit.Shadow {
			charge.Mode = store.Shadow
		}
	}
	c.step.Ticket, c.step.Now, c.ticket = store.Ticket{}, 0, ""
	if !peek && c.Ticket != TicketNever && !c.evaluation.UnknownCaller && (needsTicket || c.wantsTicket()) {
		c.issueTicket()
	}
	return nil
}
