package engine

import (
	"math"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// outageParts is how many times smaller a budget is in an outage, for all nodes together.
// A node cannot know what the others spent just before it, so even a budget that it last saw
// whole may be spent. What the fleet admits blindly is therefore all that it can overshoot by.
const outageParts = 100

// recalls reports whether the store keeps a copy of the charge's counter on this node.
func (e *Engine) recalls(c *store.Charge) bool {
	return e.durable != nil && c.Rule.IsBudget() && !e.isAbroad(c)
}

// recall gives what the node knows of a budget's counter, with what it inherits from earlier tables.
func (e *Engine) recall(c *store.Charge, now int64) store.Recalled {
	if !e.recalls(c) {
		return e.fallback.seen.recall(c, e.ownRule(c), now)
	}
	r := e.durable.Recall(c)
	inherited, freeIn := e.carry.Inherited(c, now, func(earlier *store.Charge) (used, reset int64) {
		if !earlier.Rule.IsBudget() {
			return 0, 0
		}
		known := e.durable.Recall(earlier)
		r.IsExact = r.IsExact && known.IsExact
		return known.Used, known.Reset
	})
	r.Used += inherited
	if r.Wait == 0 && r.Used+c.Cost > c.Rule.Limit && c.Rule.Kind == algorithm.FixedWindow {
		r.Wait = freeIn
	}
	return r
}

// budgetShare is the most that this node admits of one counter while it cannot tell what is left.
func (e *Engine) budgetShare(l *policy.Limit, rule *algorithm.Rule) int64 {
	nodes := e.nodes
	switch {
	case e.durable != nil:
		nodes = max(nodes, e.durable.Roster())
	case e.shared == nil || e.shared.Health().Nodes > 0:
		nodes = e.Nodes()
	}
	if nodes == 0 {
		// A node that has never been counted cannot know its part, and gets the least: one request.
		return l.EmergencyRule(rule, math.MaxInt).Limit
	}
	return l.EmergencyRule(rule, outageParts*nodes*e.regionsSharing(l)).Limit
}

// holdBudget judges a budget's charge without the store, and fills in its outcome. If it reports
// that it holds the cost, the caller must settle that with the debts.
func (e *Engine) holdBudget(l *policy.Limit, c *store.Charge, now int64) (holds bool) {
	if l.OnFailure == policy.FailOpen {
		return e.fallback.owed.hold(c, now, func(int64) bool { return true })
	}
	rule := e.ownRule(c)
	return e.fallback.owed.hold(c, now, func(owed int64) bool {
		known := e.recall(c, now)
		share := int64(algorithm.MaxAmount)
		if l.Emergency == nil && (!known.IsExact || e.nodes > 1) {
			share = e.budgetShare(l, rule)
		}
		left := rule.Limit - known.Used
		room := min(left, share) - owed
		c.Outcome = store.Outcome{Remaining: max(room, 0), Reset: known.Reset}
		switch {
		case c.Cost <= room:
		case c.Cost > c.Rule.Limit:
			c.Outcome.Wait = algorithm.Never
		case known.Wait > 0:
			c.Outcome.Wait = known.Wait
		case c.Cost > share && c.Cost <= left:
			c.Outcome.Wait = waitUnavailable
		default:
			c.Outcome.Wait = briefWait
		}
		return c.Outcome.Wait == 0 || c.Mode == store.Force
	})
}

// setDebtsAside makes a step leave room for what this node has admitted and not yet charged back.
// It appends that amount for each charge, unless the node owes nothing at all.
func (e *Engine) setDebtsAside(step *store.Step, amounts []int64) []int64 {
	if e.fallback.owed.count.Load() == 0 {
		return amounts
	}
	now := e.clock()
	for i := range step.Charges {
		var unsent int64
		if charge := &step.Charges[i]; charge.Rule.IsBudget() {
			unsent = e.fallback.owed.unsent(charge, now)
			charge.SetAside(unsent)
		}
		amounts = append(amounts, unsent)
	}
	return amounts
}

// discountDebts undoes that. The debt may have reached the store meanwhile and so counted twice,
// which is why the answer is degraded, and a denial asks for only a brief wait.
func (c *Call) discountDebts() {
	for i, unsent := range c.unsent {
		charge := &c.step.Charges[i]
		charge.Discount(unsent, briefWait)
		if unsent > 0 {
			charge.Outcome.Wait = min(charge.Outcome.Wait, briefWait)
			c.degraded = true
		}
	}
	c.unsent = c.unsent[:0]
}
