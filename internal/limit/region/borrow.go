package region

import (
	"context"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// tradeEvery is how often a node trades with each other region.
	tradeEvery = 250 * time.Millisecond
	// fastTradeEvery replaces tradeEvery while loans are changing.
	fastTradeEvery = 100 * time.Millisecond
	// leastChange is the smallest change of a loan that is worth making, since each change costs
	// every node of the region a call to its store.
	leastChange = whole / 400
)

// trade borrows from one region and returns loans to it, until ctx ends. It calls the region even
// when it has nothing to ask, and so serves as the health check of that region.
func (s *Store) trade(ctx context.Context, p *peer) {
	for ctx.Err() == nil {
		start := time.Now()
		pause := tradeEvery
		if s.tradeOnce(ctx, p) {
			pause = fastTradeEvery
		}
		_ = sleep.For(ctx, pause-time.Since(start)) // The loop's condition handles a cancellation.
	}
}

// deal is a lender's offer that calls for changing a loan, together with this region's state on the
// same counter.
type deal struct {
	*position
	offer *offer
}

// tradeOnce asks the region for non-binding offers on the counters that are due, and then sends a
// binding request for each counter whose loan should change. It reports whether any loan changed,
// or is about to.
func (s *Store) tradeOnce(ctx context.Context, p *peer) (isMoving bool) {
	positions := s.read(ctx, s.watched.due(p.name))
	start := time.Now()
	offers := s.ask(ctx, p, positions, false)
	// Another node of this region may have a binding request in flight. That request takes about as
	// long as the call above, and a later request from this node would void it.
	patience := 2 * time.Since(start).Microseconds()
	var deals []deal
	for i, at := range positions {
		if at == nil {
			continue
		}
		if s.watched.report(at, p.name, offers[i]) {
			isMoving = true
		}
		if offers[i] != nil && at.propose(p.name, offers[i]) != nil {
			deals = append(deals, deal{at, offers[i]})
		}
	}
	if len(deals) == 0 {
		return isMoving
	}
	// The ledger may have changed during the call, through a trade with any region.
	deals = slices.DeleteFunc(s.readAgain(ctx, p.name, deals), func(d deal) bool {
		return d.ledger.accountWith(p.name, d.now).isAwaited(d.now, patience)
	})
	deals = s.cutLoans(ctx, p.name, deals)
	if asked := s.beginRounds(ctx, p.name, deals); len(asked) > 0 {
		s.credit(ctx, p.name, asked, s.ask(ctx, p, asked, true))
	}
	return true
}

// readAgain reads the deals' counters from the store again, and returns the updated deals. It drops
// a deal whose account with the lender another node has changed meanwhile.
func (s *Store) readAgain(ctx context.Context, lender string, deals []deal) (fresh []deal) {
	charges := make([]store.Charge, len(deals))
	for i, d := range deals {
		charges[i] = d.charge
	}
	for i, at := range s.read(ctx, charges) {
		if at != nil && at.ledger.accountWith(lender, at.now) == deals[i].ledger.accountWith(lender, at.now) {
			fresh = append(fresh, deal{at, deals[i].offer})
		}
	}
	return fresh
}

// cutLoans records in the store that this region stops using what the lender no longer offers, and
// returns the deals that can go on to a binding request. Usage can grow until the smaller loan is
// written, so cutLoans then reads those counters again.
func (s *Store) cutLoans(ctx context.Context, lender string, deals []deal) (ready []deal) {
	var cut []deal
	var positions []*position
	var steps []*store.Step
	for _, d := range deals {
		account := d.ledger.accountWith(lender, d.now)
		if d.offer.Amount >= account.borrowed || !differEnough(d.offer.Amount, account.borrowed) {
			ready = append(ready, d)
			continue
		}
		account.borrowed = max(d.offer.Amount, 0)
		cut = append(cut, d)
		positions = append(positions, d.position)
		steps = append(steps, d.change(account, terms{}))
	}
	s.write(ctx, positions, steps)
	var written []deal
	for i, step := range steps {
		if step != nil {
			written = append(written, cut[i])
		}
	}
	return append(ready, s.readAgain(ctx, lender, written)...)
}

// beginRounds writes the number of a new round (a binding request to the lender) to each deal's
// ledger in the store. It returns the positions for which the write succeeded, whose requests may
// now be sent.
func (s *Store) beginRounds(ctx context.Context, lender string, deals []deal) (begun []*position) {
	positions := make([]*position, len(deals))
	steps := make([]*store.Step, len(deals))
	for i, d := range deals {
		positions[i] = d.position
		steps[i] = d.propose(lender, d.offer)
	}
	s.write(ctx, positions, steps)
	for i, step := range steps {
		if step != nil {
			begun = append(begun, positions[i])
		}
	}
	return begun
}

// ask makes one HTTP call to the region, with a loan request for each position, and returns the
// offers in the same order. An offer is nil if its position is nil, the region made no offer, or
// the call failed.
func (s *Store) ask(ctx context.Context, p *peer, positions []*position, binding bool) []*offer {
	var m peerRequest
	for _, at := range positions {
		if at == nil {
			continue
		}
		account := at.ledger.accountWith(p.name, at.now)
		a := ask{
			Charge:   at.charge.Pack(nil),
			Window:   at.window(),
			Want:     at.want(account, s.watched.isWanted(at.charge.Counter())),
			Short:    at.isShort(),
			Reserves: at.needsReserves(),
			Lent:     account.lent,
		}
		if binding {
			a.Round = account.round
			a.Held = account.held
			a.Handover = at.handover(account)
		}
		m.Asks = append(m.Asks, a)
	}
	offers := make([]*offer, len(positions))
	result, err := p.callInBackground(ctx, m)
	if err != nil {
		return offers
	}
	for i, at := range positions {
		if at != nil {
			offers[i] = result.Offers[0]
			result.Offers = result.Offers[1:]
		}
	}
	return offers
}

// want returns the total loan that this region would like from one lender. It keeps an existing
// loan for as long as there is any demand, but gives up the surplus if isWanted says that another
// region is short. The lender recalls what it needs for itself.
func (p *position) want(account loan, isWanted bool) int64 {
	if p.isIdle {
		return 0
	}
	// What this region has lent is not subtracted, since it can recall that without borrowing.
	has := p.configured + p.ledger.total(p.now).borrowed
	if lacking := p.need(p.demand.recent) - has; lacking > 0 {
		return min(account.borrowed+lacking, whole)
	}
	if !isWanted {
		return account.borrowed
	}
	surplus := max(has-max(p.need(p.demand.usual), p.steady(p.demand.usual)), 0)
	return max(account.borrowed-surplus, 0)
}

// differEnough reports whether a loan is worth changing from one size to the other: by at least
// leastChange, or to or from zero.
func differEnough(a, b int64) bool { return a != b && (min(a, b) == 0 || max(a-b, b-a) >= leastChange) }

// propose returns the step that records a new round (a binding request to the lender), or nil if
// the offer calls for none. A round is needed to change, return or renew a loan, or to correct the
// lender's record.
func (p *position) propose(lender string, o *offer) *store.Step {
	account := p.ledger.accountWith(lender, p.now)
	total := p.ledger.total(p.now)
	// If this region's store has lost its record of the loan, the lender's record takes its place.
	held := max(account.held, min(o.Lent, whole))
	has := max(p.configured-total.lent, 0) + total.held - account.held + held
	unused := has - max(p.shareFor(float64(p.used)), p.share())
	account.held = max(held-max(unused, 0), account.borrowed)
	isOld := account.held > 0 && account.borrowedUntil-p.now < loanLife-ledgerGrace
	grows := differEnough(o.Amount, account.borrowed) || o.Amount > account.borrowed && p.needsReserves()
	returns := differEnough(account.held, o.Lent) || p.handover(account).Share >= leastChange
	if !grows && !returns && account.held <= o.Lent && !isOld {
		return nil
	}
	account.round = max(account.round+1, p.now)
	return p.change(account, terms{})
}

// credit writes to the store the loans that binding offers grant, except where another node has
// since sent a later request. It then refunds the usage that the lender took over with a returned
// loan.
func (s *Store) credit(ctx context.Context, lender string, asked []*position, offers []*offer) {
	var charges []store.Charge
	var granted []int
	for i, o := range offers {
		if o != nil {
			charges = append(charges, asked[i].charge)
			granted = append(granted, i)
		}
	}
	positions := s.read(ctx, charges)
	steps := make([]*store.Step, len(charges))
	handed := make([]handover, len(charges))
	for n, at := range positions {
		then := asked[granted[n]]
		o := offers[granted[n]]
		told := then.ledger.accountWith(lender, then.now)
		if at == nil || at.ledger.accountWith(lender, at.now).round != told.round {
			continue
		}
		if o.TookOver {
			handed[n] = then.handover(told)
		}
		account := at.ledger.accountWith(lender, at.now)
		account.borrowed = min(max(o.Amount, 0), whole)
		account.held = max(account.held-handed[n].Share, account.borrowed)
		account.borrowedUntil = told.round + loanLife
		steps[n] = at.change(account, terms{})
	}
	s.write(ctx, positions, steps)
	var refunds []*store.Step
	for n, at := range positions {
		if steps[n] == nil {
			continue
		}
		if refund := at.refundAfter(handed[n], asked[granted[n]].now); refund != nil {
			refunds = append(refunds, refund)
		}
	}
	// A refund that fails leaves the usage counted twice, until it has drained.
	s.local.ApplyEach(ctx, refunds)
}
