package region

import (
	"context"
	"math"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// horizon is how many seconds of future demand a region plans for.
	horizon = 2.0
	// rateMargin multiplies the measured demand when a region works out the steady rate it needs.
	rateMargin = 1.1
	// horizonMargin multiplies the measured demand when a region works out what it needs for the
	// next horizon seconds.
	horizonMargin = 1.2
	// idleKeeps is the fraction of its configured share that an idle region keeps for its next
	// requests.
	idleKeeps = 0.02
	// nearEnd is how many seconds before a window's end a region starts to plan for the next
	// window.
	nearEnd = 5.0
)

// position is this region's state on one split counter at one instant: its usage, demand and loans.
type position struct {
	// charge names the counter and has the whole limit's rule. Its Cost is the largest recent cost
	// of a request.
	charge store.Charge
	split  *split
	now    int64
	// used is this region's usage of the counter.
	used int64
	// configured is the region's share before any loan.
	configured int64
	// demand is the cost requested per second, whether or not it was admitted.
	demand estimate
	// isIdle says that the counter has had no request for some seconds.
	isIdle bool
	view
}

// read returns this region's position on each charge's counter, from one batch of peeks at the
// store. A position is nil if the counter is not split, denies everything, or could not be read.
func (s *Store) read(ctx context.Context, charges []store.Charge) []*position {
	positions := make([]*position, len(charges))
	steps := make([]*store.Step, len(charges))
	var known []*store.Step
	for i, c := range charges {
		sp := s.splitOf(&c)
		if sp == nil || c.Rule.Closed || c.Rule.Limit <= 0 || c.Rule.Kind != sp.rule.Kind {
			continue
		}
		usage := c
		usage.Rule = c.Rule.Widened()
		usage.Mode = store.Peek
		usage.Cost = 0
		// The ledger is stored as a versioned text, whose version is never 1. So the version check
		// fails, and the store returns the text.
		anyLedger := &algorithm.Rule{Kind: algorithm.Note, Limit: 1}
		peeks := []store.Charge{
			usage,
			sp.noteCharge(&c, store.Peek, anyLedger),
			sp.demandCharge(&c, 0, store.Peek, 0),
			sp.demandCharge(&c, demandPeriod, store.Peek, 0),
		}
		steps[i] = &store.Step{Charges: sp.appendLentGuards(peeks, &c, store.Peek, nil, 0)}
		positions[i] = &position{charge: c, split: sp}
		known = append(known, steps[i])
	}
	s.local.ApplyEach(ctx, known)
	for i, step := range steps {
		if step == nil || step.Err != nil {
			positions[i] = nil
			continue
		}
		p := positions[i]
		p.now = step.Now
		p.used = algorithm.MaxAmount - step.Charges[0].Outcome.Remaining
		p.configured = p.split.allotted.Load().share(s.name, p.charge.Rule, p.now)
		demand := readingOf(step.Charges[2:4], step.Now)
		p.demand = s.trends.add(&p.charge, demand)
		p.isIdle = demand.average() == 0
		p.view = s.views.learn(p.charge.Counter(), &step.Charges[1].Outcome)
		p.ledger = p.split.current(p.ledger)
		p.repairLedger(step.Charges[4:])
		s.clock.set(step.Now)
	}
	return positions
}

// share returns the share that the region admits against, with its loans.
func (p *position) share() int64 { return p.ledger.share(p.configured, p.now) }

// window returns the end of the current fixed window, or 0 for a bucket. Regions compare it, since
// their clocks may not agree on which window is current.
func (p *position) window() int64 {
	if p.charge.Rule.Kind != algorithm.FixedWindow {
		return 0
	}
	return p.charge.Rule.WindowEnd(p.now)
}

// asShare converts a fraction to a share, rounded up and at most the whole.
func asShare(fraction float64) int64 { return int64(math.Ceil(min(fraction, 1) * whole)) }

// shareFor returns the least share that has room for the amount.
func (p *position) shareFor(amount float64) int64 {
	return asShare(amount / float64(p.charge.Rule.Limit))
}

// secondsLeft returns the time until the current fixed window ends.
func (p *position) secondsLeft() float64 { return float64(p.window()-p.now) / second }

// steady returns the share whose rate covers the demand, with rateMargin.
func (p *position) steady(demand float64) int64 {
	return asShare(rateMargin * demand / p.charge.Rule.PerSecond())
}

// need returns the share with which the region denies nothing for the next horizon seconds, if
// demand is the cost per second.
func (p *position) need(demand float64) int64 {
	rule := p.charge.Rule
	used := float64(p.used)
	if p.isIdle {
		return p.shareFor(used)
	}
	if rule.Kind == algorithm.TokenBucket {
		share := asShare((used + horizonMargin*demand*horizon) / (float64(rule.Limit) + rule.PerSecond()*horizon))
		return max(share, p.shareFor(max(used, float64(p.charge.Cost))))
	}
	expected := horizonMargin * demand * min(horizon, p.secondsLeft())
	share := p.shareFor(used + math.Ceil(max(expected, float64(p.charge.Cost))))
	if p.secondsLeft() < nearEnd {
		return max(share, p.steady(demand))
	}
	return share
}

// isShort reports whether the region needs a larger share than it has.
func (p *position) isShort() bool { return p.retainedAt(p.demand.recent, true) > p.share() }

// needsReserves reports whether the largest recent cost can never fit in the region's share by
// waiting, or not for hours. Only then do idle regions lend what they keep for their next requests.
func (p *position) needsReserves() bool {
	room := p.amountOf(p.share())
	if p.charge.Rule.IsBudget() {
		room -= p.used
	}
	return !p.isIdle && p.charge.Cost > room
}

// retained returns the share that the region does not lend. If demand has only paused, the region
// keeps what it has, but recalls no loan. With withReserve, the region also keeps at least the
// idleKeeps fraction of its configured share.
func (p *position) retained(withReserve bool) int64 {
	own := p.configured - p.ledger.total(p.now).lent
	return max(p.retainedAt(p.demand.recent, withReserve), min(p.retainedAt(p.demand.usual, withReserve), own))
}

// retainedAt returns the share that a region with that demand does not lend. While the demand is
// within the rate of its configured share, the region keeps enough to serve it indefinitely.
func (p *position) retainedAt(demand float64, withReserve bool) int64 {
	configured := p.configured
	kept := p.need(demand)
	if withReserve {
		kept = max(kept, p.shareFor(math.Floor(idleKeeps*float64(configured)/whole*float64(p.charge.Rule.Limit))))
	}
	switch {
	case float64(p.steady(demand)) > rateMargin*float64(configured):
		return kept
	case p.charge.Rule.Kind == algorithm.TokenBucket:
		return max(kept, p.steady(demand))
	}
	return max(kept, p.shareFor(float64(p.used)+math.Ceil(rateMargin*demand*p.secondsLeft())))
}

// usage returns a charge on the limit's own counter, under the rule for that share.
func (p *position) usage(share int64, mode store.Mode, cost int64) store.Charge {
	return store.Charge{
		Table: p.charge.Table,
		Key:   p.charge.Key,
		Rule:  new(partOf(p.charge.Rule, share)),
		Mode:  mode,
		Cost:  cost,
	}
}

// terms are the extra conditions and charges that a change to the ledger puts on the limit's own
// counter.
type terms struct {
	// unspent makes the change fail unless the new share has room for the current usage.
	unspent bool
	// takenOver is usage to charge, which a borrower has handed over along with its loan.
	takenOver int64
}

// change returns a step that writes the account to the ledger. The store refuses the step if the
// ledger has changed since it was read.
func (p *position) change(account loan, with terms) *store.Step {
	next := p.ledger.replacing(account)
	configured := p.configured
	note := p.split.noteCharge(&p.charge, store.Enforce, &algorithm.Rule{
		Kind:   algorithm.Note,
		Limit:  p.guard.Limit,
		Period: next.expires(p.charge.Rule, configured, p.now) - p.now,
		Text:   next.text(),
	})
	note.Cost = 1
	step := &store.Step{Charges: []store.Charge{note}}
	share := next.share(configured, p.now)
	step.Charges = p.appendLentRecord(step.Charges, account)
	if with.unspent {
		step.Charges = append(step.Charges, p.usage(share, store.Enforce, 0))
	}
	// A bucket drains at the rate of its last charge, so a new share needs a charge to take effect.
	// A lower rate must apply at once. A higher rate must not have to wait for the next admitted
	// request if the bucket is too full to admit any.
	raised := p.usage(share, store.Enforce, max(with.takenOver, 1))
	switch {
	case p.charge.Rule.Kind != algorithm.TokenBucket:
	case share < p.share():
		step.Charges = append(step.Charges, p.usage(share, store.Force, 1), p.usage(share, store.Refund, 1))
	case with.takenOver > 0, share > p.share() && !with.unspent && p.used > 0 && p.used >= raised.Rule.Limit:
		raised.Rule.Limit = algorithm.MaxAmount
		step.Charges = append(step.Charges, raised)
	}
	return step
}

// write applies to the store the non-nil steps, which come from position.change, and updates their
// positions' ledgers. It sets to nil each step that did not certainly succeed.
func (s *Store) write(ctx context.Context, positions []*position, steps []*store.Step) {
	var given []*store.Step
	for _, step := range steps {
		if step != nil {
			given = append(given, step)
		}
	}
	s.local.ApplyEach(ctx, given)
	for i, step := range steps {
		if step == nil || step.Err != nil || !step.Admitted() {
			steps[i] = nil
			continue
		}
		note := &step.Charges[0]
		note.Outcome.Note = note.Rule.Text
		positions[i].view = s.views.learn(positions[i].charge.Counter(), &note.Outcome)
	}
}
