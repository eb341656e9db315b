package gateway

import (
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/llm"
)

// settlement is the part of a reservation that ends it.
type settlement struct {
	// text is the ticket, and end finishes it. They are empty where no limit gave one.
	text string
	end  func(status int)
	// settled is what the call was charged in the end, and used the same as costs.
	settled llm.Usage
	used    []amount.Cost
	// isUndone says that the request itself is refunded too.
	isUndone, isRecorded bool
	// keepsNoDebt says that a budget fails closed, and so notes no charge during an outage.
	keepsNoDebt bool
	// mayHaveCounted says that a try to finish got no answer, and may have reached the store.
	mayHaveCounted bool
	// isClaimed says that other nodes are told of the reservation.
	isClaimed bool
}

// settle does so once. The usage has been recorded when it returns.
func (m *modelCall) settle(c charge, isReported bool, status int) {
	r := m.held
	if r == nil {
		return
	}
	m.held = nil
	r.settled, r.used = c.Usage, r.appendCosts(nil, c)
	if r.isUndone {
		r.used = append(r.used, amount.Cost{Unit: amount.Requests})
	}
	if r.end != nil {
		// A kill from here on leaves it open whether the finish was sent.
		r.noteEnd(status, true)
	}
	if !r.isRecorded {
		r.record(c.Bill, isReported)
	}
	if r.end != nil {
		r.end(status)
	}
	for _, release := range r.releases {
		release()
	}
	for _, b := range r.unseenIn {
		b.unseen.remove(r)
	}
}

func (m *modelCall) refund(status int) { m.settle(charge{}, true, status) }

// settleAsReserved is for a call whose output is not known. One with no cap keeps no more of the
// model's longest answer than there was time for, or a provider's fault would cost all of that.
func (m *modelCall) settleAsReserved(status int) {
	r := m.held
	if r == nil {
		return
	}
	kept := r.estimate
	if r.isOpenEnded {
		possible := int64(time.Since(r.began).Seconds()*hiddenRate) * m.request.Answers
		kept.Output = min(kept.Output, max(kept.usualOutput, possible))
	}
	m.settle(kept, false, status)
}

// undo refunds the request too, since the next try is decided as a whole.
func (m *modelCall) undo() {
	m.held.isUndone = true
	m.refund(0)
}

// record hands a bill to OnUsage. Only the first for a try counts as a call.
func (r *reservation) record(b llm.Bill, isReported bool) {
	if r.gateway.OnUsage == nil || b.Usage == (llm.Usage{}) {
		return
	}
	row := fleet.Usage{
		UsageKey:    r.account,
		UsageCounts: fleet.UsageCounts{Input: b.Input, Cached: b.Cached, CacheWrite: b.CacheWrite, Output: b.Output},
	}
	row.Hour = time.Now().Unix() / 3600
	if !r.isRecorded {
		row.Calls = 1
		if !isReported {
			row.Estimated = 1
		}
	}
	if r.price != nil {
		row.Unit = r.price.Unit
		row.Money, _ = r.price.Of(b).In(fleet.MoneyDecimals) // it rounds
	}
	r.isRecorded = true
	r.gateway.OnUsage(row)
}

// chargeSequel charges what a stream has used after the event that was taken for its last, such as
// usage that follows an error.
func (m *modelCall) chargeSequel(r *reservation, meter *llm.Meter) {
	all, isReported := meter.Bill(m.request, m.input())
	more := llm.Bill{Asked: all.Asked, Served: all.Served}
	more.Input = max(all.Input-r.settled.Input, 0)
	more.Output = max(all.Output-r.settled.Output, 0)
	if more.Usage == (llm.Usage{}) {
		return
	}
	r.addCharge(r.appendCosts(nil, chargeOf(more)))
	r.record(more, isReported)
}
