package engine

import (
	"context"
	"errors"
	"sync"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// waitUnavailable is the wait of a charge that only the store could admit.
const waitUnavailable = algorithm.Never - 1

// briefWait, in microseconds, is the longest that a denial asks for when the node cannot tell
// when the store would admit it. An outage thus never lengthens a Retry-After.
const briefWait = 1e6

// fallback is what an engine needs for a store that can fail.
type fallback struct {
	// local has the emergency counters. They outlast an outage, so that a store
	// that flaps gives no fresh allowance.
	local    *memory.Store
	seen     lastSeen
	owed     debts
	outage   outage
	ramp     ramp
	kept     kept
	finished finishedTickets

	stop    context.CancelFunc
	running sync.WaitGroup
}

// localStep is a call's step on the emergency counters.
type localStep struct {
	store.Step
	rules []algorithm.Rule
	// from has each charge's index in the call's own step.
	from []int
}

func (l *localStep) reset(size int) {
	l.Charges = l.Charges[:0]
	l.from = l.from[:0]
	l.Ticket = store.Ticket{}
	l.rules = l.rules[:0]
	if cap(l.rules) < size {
		l.rules = make([]algorithm.Rule, 0, size)
	}
}

// add scales the floor as the rule is scaled.
func (l *localStep) add(from int, c *store.Charge, rule algorithm.Rule) {
	l.rules, l.from, l.Charges = append(l.rules, rule), append(l.from, from), append(l.Charges, *c)
	added := &l.Charges[len(l.Charges)-1]
	added.Rule = &l.rules[len(l.rules)-1]
	if c.Floor > 0 && rule.Kind != algorithm.Permits {
		added.Floor = int64(float64(c.Floor) * float64(rule.Limit) / float64(c.Rule.Limit))
	}
}

// Nodes is how many the node takes there to be.
func (e *Engine) Nodes() int {
	if e.nodes > 0 || e.shared == nil {
		return max(e.nodes, 1)
	}
	return max(e.shared.Health().Nodes, 1)
}

// isStoreDown reports whether the shared store, or a shard of it, is known to be down.
func (e *Engine) isStoreDown() bool { return e.shared != nil && e.shared.Health().Down != nil }

// ownRule is the charge's rule, or this region's part of it.
func (e *Engine) ownRule(charge *store.Charge) *algorithm.Rule {
	if e.region == nil {
		return charge.Rule
	}
	return e.region.Rule(charge)
}

// regionsSharing is how many regions' nodes answer for one of the limit's counters.
func (e *Engine) regionsSharing(l *policy.Limit) int {
	if e.region != nil && l.Sharing != nil && l.Sharing.Home != "" {
		return e.region.Count()
	}
	return 1
}

func (e *Engine) emergencyRule(l *policy.Limit, charge *store.Charge) algorithm.Rule {
	rule := l.EmergencyRule(e.ownRule(charge), e.Nodes()*e.regionsSharing(l))
	// A request that is larger than the share passes while the share is whole.
	if l.Emergency == nil && charge.Cost <= charge.Rule.Limit && charge.Cost > rule.Limit {
		rule.Limit = charge.Cost
		rule.Spare = 0
	}
	return rule
}

// beforeStore adds to a call's step what an earlier outage still bears on it. afterStore takes that off again.
func (e *Engine) beforeStore(c *Call) {
	c.unsent = c.unsent[:0]
	c.paced = c.paced[:0]
	if e.fallback == nil {
		return
	}
	c.unsent = e.setDebtsAside(&c.step, c.unsent)
	e.addPace(c)
}

// afterStore takes the store's answer or error. If it returns nil, the step has outcomes.
func (e *Engine) afterStore(c *Call, err error) error {
	f := e.fallback
	if f == nil {
		e.overload.Note(err)
		return err
	}
	pace := c.takePace()
	c.discountDebts()
	if err == nil {
		e.remember(c)
		e.overload.Note(nil)
		e.applyPace(c, pace)
		return nil
	}
	if !errors.Is(err, store.ErrOverloaded) {
		cause := err
		e.storeErrors.Add(1)
		err = e.decideLocally(c, errors.Is(cause, store.ErrNotApplied))
		f.outage.count(cause, c.peeks, err == nil && (c.Record || c.step.Admitted()))
	}
	if err != nil {
		e.overload.Note(err)
	}
	return err
}

// decideLocally gives each charge the outcome that its limit's failure mode does.
func (e *Engine) decideLocally(c *Call, notApplied bool) error {
	now := e.clock()
	c.local.reset(len(c.step.Charges))
	c.degraded = true
	c.step.Now = now
	c.ticket = ""
	if notApplied && e.region != nil {
		e.noteHomesFailed(c)
	}
	// These have the indexes of the budgets, and of those whose cost is held among the debts.
	var budgets, held []int
	refused := false
	for i, a := range c.owners {
		charge := &c.step.Charges[i]
		l := a.Limit
		charge.Mode = c.modeOf(a)
		charge.Outcome = store.Outcome{
			Remaining: charge.Rule.Limit,
			Skipped:   charge.Otherwise && l.OnFailure == policy.FailOpen,
		}
		isBudget := charge.Rule.IsBudget()
		switch {
		case l.OnFailure == policy.FailClosed:
			charge.Outcome = store.Outcome{Wait: waitUnavailable}
		case isBudget:
			budgets = append(budgets, i)
			if e.holdBudget(l, charge, now) {
				held = append(held, i)
			}
		}
		if l.OnFailure == policy.FailLocal && (!isBudget || l.Emergency != nil) {
			c.local.add(i, charge, e.emergencyRule(l, charge))
		}
		refused = refused || charge.Mode == store.Enforce && charge.Outcome.Wait != 0
	}
	err := e.chargeLocally(c, budgets, refused, now)

	admitted := err == nil && (c.Record || c.step.Admitted())
	for _, i := range held {
		charge := &c.step.Charges[i]
		charged := admitted && (c.Record || charge.Outcome.Wait == 0)
		// A charge that timed out may have counted, so it is not charged back.
		e.fallback.owed.settle(charge, now, charged, notApplied)
		if charged && c.owners[i].Limit.OnFailure == policy.FailLocal && c.owners[i].Limit.Emergency == nil {
			charge.Outcome.Remaining = max(charge.Outcome.Remaining-charge.Cost, 0)
		}
	}
	return err
}

// chargeLocally applies the call's step on the emergency counters, and only judges it if
// something else has refused the call.
func (e *Engine) chargeLocally(c *Call, budgets []int, refused bool, now int64) error {
	f := e.fallback
	local := &c.local
	var few [4]recollection
	recalled := few[:0]
	for i, from := range local.from {
		made := &local.Charges[i]
		charge := &c.step.Charges[from]
		if refused {
			made.Mode = store.Peek
		}
		var r recollection
		if !charge.Rule.IsBudget() {
			r = f.seen.hold(made, &local.rules[i], e.ownRule(charge), charge.Floor, now)
		}
		recalled = append(recalled, r)
	}
	if c.ticketed && !refused {
		c.issueLocalTicket(budgets)
	}
	err := f.local.Apply(context.Background(), &local.Step)
	for i, from := range local.from {
		made := &local.Charges[i]
		charge := &c.step.Charges[from]
		made.Outcome.Wait = min(made.Outcome.Wait, shortestWait(e.ownRule(charge), charge.Cost))
		f.seen.settle(made, recalled[i], err == nil && made.Outcome.Charged)
		if charge.Outcome.Wait != 0 {
			continue // a budget that is spent says so itself
		}
		if charge.Rule.IsBudget() {
			made.Outcome.Remaining = min(made.Outcome.Remaining, max(charge.Outcome.Remaining-charge.Cost, 0))
		}
		charge.Outcome = made.Outcome
		if charge.Outcome.Wait == algorithm.Never && !charge.Rule.Closed &&
			charge.Cost+charge.Floor <= charge.Rule.Limit {
			charge.Outcome.Wait = waitUnavailable
		}
		if charge.Outcome.Remaining > 0 && charge.Rule.Kind != algorithm.Permits {
			charge.Outcome.Remaining += charge.Floor - made.Floor
		}
	}
	return err
}

// shortestWait is what a denial asks for when only the emergency allowance stands in its way.
// A bucket that the store had just emptied would take no longer than this to admit the cost.
func shortestWait(rule *algorithm.Rule, cost int64) int64 {
	if rule.Closed || !rule.Kind.IsBucket() {
		return briefWait
	}
	return int64(min(1e6*float64(cost)/rule.PerSecond(), briefWait-1)) + 1
}
