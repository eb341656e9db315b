package region

import (
	"context"
	"errors"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/store"
)

// ask is a borrower's request for a loan on one counter.
type ask struct {
	// Charge is a packed store.Charge, which names the counter and has the whole limit's rule.
	Charge []byte
	// Window is the end of the borrower's current fixed window, or 0 for a bucket.
	Window int64
	// Want is the total loan that the borrower would like, including what it already has.
	Want int64
	// Short says that the borrower needs more than it has, so what it has lent should come back.
	Short bool
	// Round numbers the borrower's binding requests, and is zero in a non-binding one. In a binding
	// request, Held is all that the borrower holds of this lender's share.
	Round, Held int64
	// Handover is the part of Held that the borrower returns together with its usage, if the lender
	// accepts that usage.
	Handover handover `json:",omitzero"`
	// Reserves also asks for the small share that an idle lender keeps for its next requests.
	Reserves bool `json:",omitempty"`
	// Lent is what the sender's ledger shows as lent to the receiver.
	Lent int64 `json:",omitempty"`
}

func (a *ask) isValid() bool {
	return min(a.Want, a.Held, a.Round, a.Handover.Share, a.Handover.Used) >= 0 && max(a.Want, a.Held) <= whole &&
		a.Handover.Share <= a.Held
}

// offer is the lender's response to an ask. A lender makes no offer if it cannot read the counter,
// if the borrower has no share of the limit, or if the two regions are in different fixed windows.
type offer struct {
	// Amount is the total loan that the borrower may use, and Lent is what the lender's ledger
	// shows as lent to it.
	Amount, Lent int64
	// TookOver says that the lender has accepted the share and the usage in ask.Handover.
	TookOver bool `json:",omitempty"`
	// Short says that the lender needs more than it has.
	Short bool `json:",omitempty"`
	// Share, Used and Demand describe the lender's own counter, for Store.Usage.
	Share, Used int64
	Demand      float64
}

var errBadAsk = errors.New("an ask is malformed")

// lend returns an offer or nil for each of the borrower's asks. It records a binding offer in the
// ledger first, and withholds the offer if that write fails.
func (s *Store) lend(ctx context.Context, borrower string, asks []ask) ([]*offer, error) {
	charges := make([]store.Charge, len(asks))
	for i, a := range asks {
		var ok bool
		charges[i], ok = s.unpacker.Charge(binenc.NewReader(a.Charge))
		if !ok || !a.isValid() {
			return nil, errBadAsk
		}
		charges[i].Cost = s.watched.largestCost(charges[i].Counter())
	}
	positions := s.read(ctx, charges)
	offers := make([]*offer, len(asks))
	steps := make([]*store.Step, len(asks))
	for i, p := range positions {
		// The two regions must be in the same window, since a share that is free in one window may
		// have been spent in the window before.
		if p == nil || p.split.shares[borrower] == 0 || asks[i].Window != p.window() {
			continue
		}
		// Watching the counter makes this region trade it too. That trade returns a loan that the
		// other region now needs, or reports a loan that the other region's store has lost.
		isWanted := asks[i].Short && p.ledger.total(p.now).held > 0
		if isWanted || p.ledger.accountWith(borrower, p.now).held > asks[i].Lent {
			s.watched.add(&p.charge, true)
		}
		offers[i], steps[i] = p.makeOffer(borrower, asks[i])
	}
	s.write(ctx, positions, steps)
	for i, a := range asks {
		if a.Round != 0 && steps[i] == nil {
			offers[i] = nil
		}
	}
	return offers, nil
}

// makeOffer works out how much this region can lend. For a binding request that is newer than any
// before, it also returns the step that must succeed before the offer is sent.
func (p *position) makeOffer(borrower string, a ask) (*offer, *store.Step) {
	account := p.ledger.accountWith(borrower, p.now)
	spare := p.configured - p.retained(!a.Reserves) - (p.ledger.total(p.now).lent - account.lent)
	o := &offer{
		Amount: max(min(a.Want, spare), 0),
		Lent:   account.lent,
		Short:  p.isShort(),
		Share:  p.share(),
		Used:   p.used,
		Demand: p.demand.usual,
	}
	if a.Round <= account.theirRound {
		return o, nil
	}
	var with terms
	if lent, used, ok := p.takeOver(account, a); ok {
		// Any further reduction of the loan waits for the next trade, in which the borrower can
		// hand over the usage of that part too.
		o.Amount = lent
		o.Lent = lent
		o.TookOver = true
		with.takenOver = used
	} else {
		// Record what the borrower holds, even if this region's store has lost that loan.
		o.Lent = max(o.Amount, a.Held)
		with.unspent = o.Amount > min(a.Held, account.lent)
	}
	account.lent = o.Lent
	account.theirRound = a.Round
	account.lentUntil = usageExpiry(p.charge.Rule, p.split.shares[borrower], p.now+loanLife)
	return o, p.change(account, with)
}
