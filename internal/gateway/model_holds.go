package gateway

import (
	"github.com/weirhq/weir/internal/limit/engine"
)

// A budget that denies a call may be spent, or only be held by calls in progress, which will be
// refunded what their answers do not use. SDKs give up on the first, and must retry on the second.

// claimShare says which reservations other nodes are told of: those that are at least one in this
// many parts of what they leave. Until a budget is nearly full, no call pays for that.
const claimShare = 16

// noteHolds takes the decision on a try. If that was admitted, settle releases what it holds.
func (m *modelCall) noteHolds(r *reservation) {
	d := &m.call.Decision
	for i := range d.Limits {
		l := &d.Limits[i]
		if !isSpendable(l.Applied) {
			continue
		}
		b := m.models.budget(l.Applied)
		b.left.Store(l.Remaining.Digits)
		if !d.Allowed {
			continue
		}
		if r.isOpenEnded {
			b.calls.Add(1)
			r.releases = append(r.releases, func() { b.calls.Add(-1) })
		}
		refundable := l.Cost - m.costOf(l.Limit, r, r.price.Estimate(m.request, m.input(), 0))
		b.held.Add(refundable)
		r.releases = append(r.releases, func() { b.held.Add(-refundable) })
		if refundable > l.Remaining.Digits/claimShare && !d.Degraded {
			r.isClaimed = true
		}
	}
}

// isOnlyHeld reports whether a budget that denies the call may have room for it once the calls in
// progress have ended. It may ask the store.
func (m *modelCall) isOnlyHeld(l *engine.LimitResult) bool {
	if l.Allowed || !isSpendable(l.Applied) {
		return false
	}
	if l.Remaining.Digits+m.models.budget(l.Applied).held.Load() >= l.Cost {
		return true
	}
	return !m.call.Decision.Degraded && m.Policy.Engine.IsClaimed(m.life, l.Applied)
}
