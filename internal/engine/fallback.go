package engine

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/algorithm"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/store"
	"github.com/weirhq/weir/internal/store/memory"
)

// waitUnavailable is the wait of a charge that only the store could admit.
const waitUnavailable = algorithm.Never - 1

// longestEmergencyWait, in microseconds, is all that a spent emergency budget asks
// for, since the store may be back by then with room to spare.
const longestEmergencyWait = 10e6

// fallback is what an engine needs for a store that can fail.
type fallback struct {
	// local has the emergency counters. They outlast an outage, so that a store
	// that flaps gives no fresh allowance.
	local    *memory.Store
	seen     lastSeen
	owed     debts
	outage   outage
	ramp     time.Duration
	rampedAt atomic.Pointer[time.Time]

	stop    context.CancelFunc
	running sync.WaitGroup
}

// localStep is a call's step on the emergency counters.
type localStep struct {
	store.Step
	rules []algorithm.Rule
	// from has each charge's index in the call's own step.
	from []int
	// capping says that the step is the ramp's cap, and has been applied.
	capping bool
}

func (l *localStep) reset(size int) {
	l.Charges, l.from, l.Ticket, l.capping = l.Charges[:0], l.from[:0], store.Ticket{}, false
	if l.rules = l.rules[:0]; cap(l.rules) < size {
		l.rules = make([]algorithm.Rule, 0, size)
	}
}

// add scales the floor as the rule is scaled.
func (l *localStep) add(from int, c *store.Charge, rule algorithm.Rule) *store.Charge {
	l.rules, l.from, l.Charges = append(l.rules, rule), append(l.from, from), append(l.Charges, *c)
	added := &l.Charges[len(l.Charges)-1]
	if added.Rule = &l.rules[len(l.rules)-1]; c.Floor > 0 && rule.Kind != algorithm.Permits {
		added.Floor = int64(float64(c.Floor) * float64(rule.Limit) / float64(c.Rule.Limit))
	}
	return added
}

// Nodes is how many the node takes there to be.
func (e *Engine) Nodes() int {
	if e.nodes > 0 || e.shared == nil {
		return max(e.nodes, 1)
	}
	return max(e.shared.Health().Nodes, 1)
}

// ownRule is the charge's rule, or this region's part of it.
func (e *Engine) ownRule(charge *store.Charge) *algorithm.Rule {
	if e.region == nil {
		return charge.Rule
	}
	return e.region.Rule(charge)
}

func (e *Engine) emergencyRule(l *policy.Limit, charge *store.Charge) algorithm.Rule {
	nodes := e.Nodes()
	if e.region != nil && l.Sharing != nil && l.Sharing.Home != "" {
		nodes *= e.region.Count()
	}
	rule := l.EmergencyRule(e.ownRule(charge), nodes)
	// A request that is larger than the share passes while the share is whole.
	if l.Emergency == nil && charge.Cost <= charge.Rule.Limit && charge.Cost > rule.Limit {
		rule.Limit, rule.Spare = charge.Cost, 0
	}
	return rule
}

// afterStore takes the store's answer or error. If it returns nil, the step has outcomes.
func (e *Engine) afterStore(c *Call, err error) error {
	f := e.fallback
	if f == nil {
		e.overload.Note(err)
		return err
	}
	if err == nil {
		e.remember(c)
		e.overload.Note(nil)
		e.endCap(c)
		return nil
	}
	e.releaseCap(c)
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
	f, local, now := e.fallback, &c.local, e.clock()
	local.reset(len(c.step.Charges))
	c.degraded, c.step.Now, c.ticket = true, now, ""
	refused := false
	for i, a := range c.owners {
		charge := &c.step.Charges[i]
		switch charge.Mode = c.modeOf(a); a.Limit.OnFailure {
		case policy.FailOpen:
			charge.Outcome = store.Outcome{Remaining: charge.Rule.Limit, Skipped: charge.Otherwise}
		case policy.FailClosed:
			charge.Outcome, refused = store.Outcome{Wait: waitUnavailable}, refused || charge.Mode == store.Enforce
		default:
			local.add(i, charge, e.emergencyRule(a.Limit, charge))
		}
	}
	var few [4]recollection
	recalled := few[:0]
	for i := range local.Charges {
		if refused {
			local.Charges[i].Mode = store.Peek
		}
		recalled = append(recalled, f.seen.hold(&local.Charges[i], &local.rules[i], now))
	}
	// A charge that timed out may have counted, so it is not charged back.
	var owed []int
	for i := 0; notApplied && !c.peeks && i < len(c.step.Charges); i++ {
		if c.step.Charges[i].Rule.IsBudget() {
			owed = append(owed, i)
		}
	}
	if c.ticketed && !refused {
		c.issueLocalTicket(owed)
	}
	err := f.local.Apply(context.Background(), &local.Step)
	for i, from := range local.from {
		made, charge := &local.Charges[i], &c.step.Charges[from]
		made.Outcome.Wait = min(made.Outcome.Wait, longestEmergencyWait)
		f.seen.settle(made, recalled[i], err == nil && made.Outcome.Charged)
		charge.Outcome = made.Outcome
		if charge.Outcome.Wait == algorithm.Never && !charge.Rule.Closed && charge.Cost+charge.Floor <= charge.Rule.Limit {
			charge.Outcome.Wait = waitUnavailable
		}
		if charge.Outcome.Remaining > 0 && charge.Rule.Kind != algorithm.Permits {
			charge.Outcome.Remaining += charge.Floor - made.Floor
		}
	}
	for _, i := range owed {
		if charge := &c.step.Charges[i]; err == nil && (c.Record || c.step.Admitted() && charge.Outcome.Wait == 0) {
			f.owed.add(charge, charge.Cost, now)
		}
	}
	return err
}
