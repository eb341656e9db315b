package region

import (
	"slices"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/algorithm"
)

// Each region keeps a ledger of loans for each split counter, as a note (a versioned text) in its
// own store. The region admits requests against its configured share, less what it has lent, plus
// what it has borrowed. A round is one binding request from a borrower, and the lender's response.
// The regions together stay within the limit because:
//
//   - A lender records a loan before granting it, and grants only allowance that it has not spent.
//   - A borrower stops using a loan before it tells the lender. It goes on holding as much of the
//     loan as its usage still needs, or hands that usage over; see handover.go.
//   - A borrower numbers its rounds, and credits only the response to the latest. So it credits no
//     grant twice, and a lender that hears of a later round knows that no earlier grant is still
//     on its way.
//   - A loan that is not renewed lapses for the borrower first. It lapses for the lender only when
//     what was spent under it no longer counts.

// These times are in microseconds.
const (
	second = 1_000_000
	// loanLife is how long a loan lasts without renewal, and so how long a region that is cut off
	// keeps its last share.
	loanLife = 24 * 3600 * second
	// ledgerGrace is a safety margin, longer than any call between regions and any difference
	// between their clocks.
	ledgerGrace = 60 * second
)

// ledger is a region's record of the loans on one counter, with one account for each other region.
type ledger []loan

// loan is this region's account with one other region. Its shares are millionths of the limit.
type loan struct {
	region string

	// lent is the share lent to the other region, which lapses at lentUntil.
	lent, lentUntil int64
	// theirRound is the number of the latest binding request that the other region has sent as a
	// borrower.
	theirRound int64

	// borrowed is the share from the other region that this region admits against, until
	// borrowedUntil. held is the share that has not been returned to the lender, which may exceed
	// borrowed while past usage fills it.
	borrowed, held, borrowedUntil int64
	// round is the number of the latest binding request that this region has begun as a borrower.
	// The number is about the instant at which the request began.
	round int64
}

// readLedger decodes the result of ledger.text.
func readLedger(text string) (l ledger) {
	for r := binenc.NewReader([]byte(text)); r.More(); {
		l = append(l, loan{
			region:        string(r.Text()),
			lent:          r.Int(),
			lentUntil:     r.Int(),
			theirRound:    r.Int(),
			borrowed:      r.Int(),
			held:          r.Int(),
			borrowedUntil: r.Int(),
			round:         r.Int(),
		})
	}
	return l
}

// text encodes the ledger for the store. The encoding is a stored format.
func (l ledger) text() string {
	var b []byte
	for _, a := range l {
		b = binenc.Text(b, a.region)
		b = binenc.Ints(b, a.lent, a.lentUntil, a.theirRound, a.borrowed, a.held, a.borrowedUntil, a.round)
	}
	return string(b)
}

// accountWith returns the account with the region, without the loans that have lapsed. It returns
// an empty account if there is none.
func (l ledger) accountWith(region string, now int64) loan {
	if i := slices.IndexFunc(l, func(a loan) bool { return a.region == region }); i >= 0 {
		return l[i].at(now)
	}
	return loan{region: region}
}

// at returns the account without the loans that have lapsed by now.
func (a loan) at(now int64) loan {
	if now >= a.lentUntil {
		a.lent = 0
	}
	if now >= a.borrowedUntil {
		a.borrowed = 0
	}
	return a
}

// isAwaited reports whether a binding request to the lender began within the last span
// microseconds, and has had no response yet.
func (a loan) isAwaited(now, span int64) bool {
	return a.borrowedUntil < a.round+loanLife && now-a.round < span
}

// replacing returns a copy of the ledger with the account in place of that region's old one. It
// does not modify l, which others may be reading.
func (l ledger) replacing(account loan) ledger {
	return append(slices.DeleteFunc(slices.Clone(l), func(a loan) bool { return a.region == account.region }), account)
}

// total returns the sums of lent, borrowed and held over all accounts, without lapsed loans.
func (l ledger) total(now int64) (sum loan) {
	for _, a := range l {
		a = a.at(now)
		sum.lent += a.lent
		sum.borrowed += a.borrowed
		sum.held += a.held
	}
	return sum
}

// share returns the share that the region admits against: its configured share, less what it has
// lent, plus what it has borrowed.
func (l ledger) share(configured, now int64) int64 {
	sum := l.total(now)
	return min(max(configured-sum.lent, 0)+sum.borrowed, whole)
}

// expires returns the instant after which no loan in the ledger matters, so the store may drop it.
func (l ledger) expires(rule *algorithm.Rule, configured, now int64) int64 {
	last := now + ledgerGrace
	for _, a := range l {
		if a.lent > 0 {
			last = max(last, a.lentUntil)
		}
		if a.held > 0 {
			last = max(last, usageExpiry(rule, configured, a.borrowedUntil))
		}
	}
	return last
}

// usageExpiry returns the time by which a borrower's usage from before the given instant has
// stopped counting, if the borrower has only its configured share from then on.
func usageExpiry(rule *algorithm.Rule, configured, instant int64) int64 {
	instant += ledgerGrace
	if rule.Kind == algorithm.FixedWindow {
		return rule.WindowEnd(instant) + ledgerGrace
	}
	const longest = 50 * 365 * loanLife
	drainTime := second * float64(rule.Limit+1) / rule.PerSecond() * whole / float64(configured)
	return instant + int64(min(drainTime, longest))
}
