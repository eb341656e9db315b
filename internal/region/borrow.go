package region

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/store"
)

const (
	tradeEvery = 250 * time.Millisecond
	// A loan is not changed by less than this, since each change costs every node a call.
	leastChange = whole / 400
)

// trade borrows from one region, and gives back. It calls even with nothing to
// ask, and so finds out whether the region is there.
func (s *Store) trade(ctx context.Context, p *peer) {
	ticker := time.NewTicker(tradeEvery)
	defer ticker.Stop()
	for {
		s.tradeOnce(ctx, p)
		select {
		case <-ctx.Done():
			return
		case <-ticker.C:
		}
	}
}

func (s *Store) tradeOnce(ctx context.Context, p *peer) {
	positions := s.read(ctx, s.watched.due(p.name))
	offers := s.ask(ctx, p, positions, false)

	steps, binding := make([]*store.Step, len(positions)), make([]*position, len(positions))
	for i, at := range positions {
		if at != nil {
			s.watched.report(at, p.name, offers[i])
		}
		if offers[i] != nil {
			steps[i], binding[i] = at.propose(p.name, offers[i])
		}
	}
	s.write(ctx, positions, steps)
	some := false
	for i := range binding {
		if steps[i] == nil {
			binding[i] = nil
		}
		some = some || binding[i] != nil
	}
	if some {
		s.credit(ctx, p.name, binding, s.ask(ctx, p, binding, true))
	}
}

// ask gives an offer or nil for each position, which may be nil too.
func (s *Store) ask(ctx context.Context, p *peer, positions []*position, binding bool) []*offer {
	var m message
	for _, at := range positions {
		if at == nil {
			continue
		}
		account := at.ledger.with(p.name, at.now)
		a := ask{Charge: at.charge.Pack(nil), Window: at.window(), Want: at.want(account), Short: at.need() > at.share() || at.keeps() > at.share()}
		if binding {
			a.Round, a.Held = account.round, account.held
		}
		m.Asks = append(m.Asks, a)
	}
	offers := make([]*offer, len(positions))
	if answer, err := p.callInBackground(ctx, m); err == nil {
		for i, at := range positions {
			if at != nil {
				offers[i], answer.Offers = answer.Offers[0], answer.Offers[1:]
			}
		}
	}
	return offers
}

// want keeps a loan for as long as there is any demand. The lender recalls what it needs.
func (p *position) want(account loan) int64 {
	if p.demand == 0 {
		return 0
	}
	// What the region has lent comes back to it without a loan.
	lacking := p.need() - p.split.configured - p.ledger.total(p.now).borrowed
	return account.borrowed + max(lacking, 0)
}

func differ(a, b int64) bool { return a != b && (min(a, b) == 0 || max(a-b, b-a) >= leastChange) }

// propose gives the step that follows from an offer, if any, and the position
// again if that step starts a round.
func (p *position) propose(lender string, o *offer) (*store.Step, *position) {
	account, total := p.ledger.with(lender, p.now), p.ledger.total(p.now)
	if o.Amount < account.borrowed && differ(o.Amount, account.borrowed) {
		// Usage can grow until this is written, so what is held falls only next time.
		account.borrowed = max(o.Amount, 0)
		return p.change(account, false), nil
	}
	unused := max(p.split.configured-total.lent, 0) + total.held - max(p.shareFor(float64(p.used)), p.share())
	held := max(account.held-max(unused, 0), account.borrowed)
	isOld := held > 0 && account.borrowedUntil-p.now < loanLife-ledgerGrace
	if !differ(o.Amount, account.borrowed) && !differ(held, o.Lent) && held <= o.Lent && !isOld {
		return nil, nil
	}
	account.held, account.round = held, max(account.round+1, p.now)
	return p.change(account, false), p
}

// credit takes binding offers, unless another node has begun a later round.
func (s *Store) credit(ctx context.Context, lender string, asked []*position, offers []*offer) {
	var charges []store.Charge
	var granted []loan
	for i, o := range offers {
		if o != nil {
			at := asked[i]
			account := at.ledger.with(lender, at.now)
			account.borrowed, account.borrowedUntil = min(max(o.Amount, 0), whole), at.now+loanLife
			charges, granted = append(charges, at.charge), append(granted, account)
		}
	}
	positions, steps := s.read(ctx, charges), make([]*store.Step, len(charges))
	for i, at := range positions {
		if at == nil {
			continue
		}
		if account, g := at.ledger.with(lender, at.now), granted[i]; account.round == g.round {
			account.borrowed, account.held, account.borrowedUntil = g.borrowed, max(account.held, g.borrowed), g.borrowedUntil
			steps[i] = at.change(account, false)
		}
	}
	s.write(ctx, positions, steps)
}
