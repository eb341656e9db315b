package region

import (
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// A borrower whose bucket is full would have to hold a recalled loan until its usage had drained.
// Meanwhile the borrower would admit nothing, and neither region could use the loan's rate. So the
// borrower returns the loan together with the usage that fills it, which is called a handover. The
// lender charges that usage in the same step that takes the loan back, and only then does the
// borrower refund it. If a message is lost, the usage stays counted in both regions.

// handover is a part of a loan that a borrower returns, with the usage that fills that part.
type handover struct {
	Share, Used int64
}

// handover returns the part of the account's loan to give back together with its usage: the part
// that this region no longer admits against, but that past usage still fills. It returns zero
// unless the limit is a token bucket.
func (p *position) handover(account loan) handover {
	if p.charge.Rule.Kind != algorithm.TokenBucket {
		return handover{}
	}
	idle := account.held - account.borrowed
	used := min(p.amountOf(idle), p.used)
	return handover{Share: min(p.shareFor(float64(used)), idle), Used: used}
}

// amountOf returns the usage that a share has room for.
func (p *position) amountOf(share int64) int64 { return partOf(p.charge.Rule, share).Limit }

// takeOver works out how the lender accepts a handover, in which the borrower returns part of a
// loan together with its usage. It returns the account's new loan, and the usage to charge. ok is
// false if there is nothing to take over, or if the ledger is new or was lost, and so cannot tell
// what it has taken over before.
func (p *position) takeOver(account loan, a ask) (lent, used int64, ok bool) {
	if a.Handover.Share == 0 || account.theirRound == 0 || p.charge.Rule.Kind != algorithm.TokenBucket {
		return 0, 0, false
	}
	lent = a.Held - a.Handover.Share
	if account.lent < lent {
		return 0, 0, false
	}
	// If an earlier response was lost, some or all of the share has already come back with its
	// usage, which must not be charged twice.
	return lent, max(a.Handover.Used-p.leastUsageOf(a.Held-account.lent), 0), true
}

// leastUsageOf returns the least usage that a borrower can have handed over along with that share.
// The borrower refunds all of that usage, so an estimate that is too high would create allowance.
func (p *position) leastUsageOf(share int64) int64 {
	if share <= 0 {
		return 0
	}
	// The borrower got the share from shareFor, which rounds up and may overshoot by one millionth.
	return min(p.amountOf(share), p.amountOf(max(share-2, 0))+1)
}

// refundAfter returns the step by which the borrower refunds the usage that it handed over, or nil
// if there is none to refund. Usage that may have drained here since readAt is not refunded, since
// new requests may have taken its place.
func (p *position) refundAfter(h handover, readAt int64) *store.Step {
	// The elapsed time is doubled to allow for the time that the refund itself takes.
	drained := int64(2 * p.charge.Rule.PerSecond() * float64(p.now-readAt) / second)
	amount := h.Used - max(drained-p.amountOf(p.share()), 0)
	if amount <= 0 {
		return nil
	}
	refund := p.usage(p.share(), store.Refund, amount)
	return &store.Step{Charges: []store.Charge{refund}}
}
