package gateway

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/weirhq/weir/internal/amount"
	"github.com/weirhq/weir/internal/engine"
	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/fleet"
	"github.com/weirhq/weir/internal/llm"
	"github.com/weirhq/weir/internal/sleep"
	"github.com/weirhq/weir/internal/store"
)

// So many settlements may wait for the store, each for as long as a ticket lasts.
const (
	maxUnsettled  = 10_000
	unsettledTime = 10 * time.Minute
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
		r.end(status)
	}
	for _, hold := range r.holds {
		hold.release()
	}
	for _, b := range r.unseenIn {
		b.unseen.remove(r)
	}
	if !r.isRecorded {
		m.record(r, c.Bill, isReported)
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
func (m *modelCall) record(r *reservation, b llm.Bill, isReported bool) {
	if m.OnUsage == nil || b.Usage == (llm.Usage{}) {
		return
	}
	row := fleet.Usage{
		UsageKey:    fleet.UsageKey{Hour: time.Now().Unix() / 3600, Tenant: m.tenant, Model: r.model, Route: m.route.Name, Upstream: r.upstream.Name},
		UsageCounts: fleet.UsageCounts{Input: b.Input, Cached: b.Cached, CacheWrite: b.CacheWrite, Output: b.Output},
	}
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
	m.OnUsage(row)
}

// chargeSequel charges what a stream has used after the event that was taken for its last, such as
// usage that follows an error.
func (m *modelCall) chargeSequel(r *reservation, meter *llm.Meter) {
	all, isReported := meter.Bill(m.request, m.input())
	more := llm.Bill{Asked: all.Asked, Served: all.Served}
	more.Input, more.Output = max(all.Input-r.settled.Input, 0), max(all.Output-r.settled.Output, 0)
	if more.Usage == (llm.Usage{}) {
		return
	}
	r.addCharge(r.appendCosts(nil, chargeOf(more)))
	m.record(r, more, isReported)
}

// addCharge charges costs that are already spent, apart from the ticket. In an outage, those of
// budgets become debts in the data dir. It reports whether they were taken.
func (r *reservation) addCharge(costs []amount.Cost) bool {
	e := r.gateway.Policy.Engine
	c := e.NewCall()
	defer e.Recycle(c)
	c.Attributes, c.Costs = append(c.Attributes, r.attributes...), append(c.Costs, costs...)
	c.LoosePath, c.Record, c.Ticket = true, true, engine.TicketNever
	return e.Decide(context.Background(), c) == nil && c.Decision.Allowed
}

// chargeExcess charges budgets for the use above the estimate, which then no longer depends on the
// ticket. It takes that out of what the ticket settles, so a second call charges nothing.
func (r *reservation) chargeExcess() {
	var excess []amount.Cost
	limits := map[int]*amount.Decimal{}
	for i, reserved := range r.appendCosts(nil, r.estimate) {
		held := *cmp.Or(reserved.ForBudgets, &reserved.Amount)
		used := *cmp.Or(r.used[i].ForBudgets, &r.used[i].Amount)
		if used.Digits > held.Digits {
			reserved.Amount = amount.Decimal{}
			reserved.ForBudgets = &amount.Decimal{Digits: used.Digits - held.Digits, Decimals: used.Decimals}
			excess, limits[i] = append(excess, reserved), &held
		}
	}
	if excess == nil || !r.addCharge(excess) {
		return
	}
	for i, held := range limits {
		r.used[i].ForBudgets = held
	}
}

// Finish goes on trying in the background while the store is down.
func (r *reservation) Finish(ctx context.Context, status int) {
	g := r.gateway
	var err error
	mayHaveCounted := false
	isOwed := func() bool {
		_, err = g.Policy.Engine.Finish(ctx, r.text, engine.Usage{Used: r.used, Status: status})
		if !errors.Is(err, engine.ErrStoreUnavailable) {
			return false
		}
		mayHaveCounted = mayHaveCounted || !errors.Is(err, store.ErrNotApplied)
		if !mayHaveCounted && !r.keepsNoDebt {
			r.chargeExcess()
		}
		return true
	}
	if !isOwed() {
		r.giveUpAfter(err)
		return
	}
	if g.unsettled.Add(1) > maxUnsettled {
		g.unsettled.Add(-1)
		r.giveUpAfter(err)
		return
	}
	g.running.Go(func() {
		defer g.unsettled.Add(-1)
		pause := 50 * time.Millisecond
		for began := time.Now(); time.Since(began) < unsettledTime && sleep.For(g.life, pause) == nil && isOwed(); {
			pause = min(2*pause, 2*time.Second)
		}
		r.giveUpAfter(err)
	})
}

// giveUpAfter takes the outcome of the last try to finish. If that failed, only the refund is lost.
func (r *reservation) giveUpAfter(err error) {
	if err == nil {
		return
	}
	r.chargeExcess()
	r.gateway.Events.Emit(slog.LevelWarn, event.UsageUnsettled,
		slog.String("model", r.model), slog.Int64("reserved_tokens", r.estimate.Input+r.estimate.Output), slog.Any("error", err))
}
