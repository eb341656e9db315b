package gateway

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/store"
)

// maxUnsettled is how many settlements may wait for the store.
const maxUnsettled = 10_000

// addCharge charges costs that are already spent, apart from the ticket. In an outage, those of
// budgets become debts in the data dir. It reports whether they were taken.
func (r *reservation) addCharge(costs []amount.Cost) bool {
	e := r.gateway.Policy.Engine
	c := e.NewCall()
	defer e.Recycle(c)
	c.Attributes = append(c.Attributes, r.attributes...)
	c.Costs = append(c.Costs, costs...)
	c.LoosePath = true
	c.Record = true
	c.Ticket = engine.TicketNever
	return e.Decide(context.Background(), c) == nil && c.Decision.Allowed
}

// chargeExcess charges budgets for the use above the estimate, which then no longer depends on the
// ticket. It takes that out of what the ticket settles, so a second call charges nothing.
func (r *reservation) chargeExcess() {
	if r.attributes == nil {
		return // an earlier run made the reservation, and attributes are never stored
	}
	var excess []amount.Cost
	limits := map[int]*amount.Decimal{}
	for i, reserved := range r.appendCosts(nil, r.estimate) {
		held := *cmp.Or(reserved.ForBudgets, &reserved.Amount)
		used := *cmp.Or(r.used[i].ForBudgets, &r.used[i].Amount)
		if used.Digits > held.Digits {
			reserved.Amount = amount.Decimal{}
			reserved.ForBudgets = &amount.Decimal{Digits: used.Digits - held.Digits, Decimals: used.Decimals}
			excess = append(excess, reserved)
			limits[i] = &held
		}
	}
	if excess == nil || !r.addCharge(excess) {
		return
	}
	for i, held := range limits {
		r.used[i].ForBudgets = held
	}
}

// Finish settles the ticket. While the store is down it goes on trying in the background, and after
// a restart too.
func (r *reservation) Finish(ctx context.Context, status int) {
	g := r.gateway
	err := r.tryToFinish(ctx, status)
	if !errors.Is(err, engine.ErrStoreUnavailable) {
		r.conclude(err)
		return
	}
	if g.unsettled.Add(1) > maxUnsettled {
		g.unsettled.Add(-1)
		r.conclude(err)
		return
	}
	g.running.Go(func() {
		defer g.unsettled.Add(-1)
		for pause := 50 * time.Millisecond; errors.Is(err, engine.ErrStoreUnavailable); pause = min(2*pause, 2*time.Second) {
			if sleep.For(g.life, pause) != nil {
				return
			}
			err = r.tryToFinish(ctx, status)
		}
		r.conclude(err)
	})
}

func (r *reservation) tryToFinish(ctx context.Context, status int) error {
	usage := engine.Usage{Used: r.used, Status: status}
	if !r.mayHaveCounted {
		usage.FirstSince = r.began
	}
	_, err := r.gateway.Policy.Engine.Finish(ctx, r.text, usage)
	if errors.Is(err, engine.ErrStoreUnavailable) {
		r.mayHaveCounted = r.mayHaveCounted || !errors.Is(err, store.ErrNotApplied)
		if !r.mayHaveCounted && !r.keepsNoDebt {
			r.chargeExcess()
		}
	}
	// A try that the store has answered must not be taken for the first after a restart.
	r.noteEnd(status, r.mayHaveCounted || !errors.Is(err, engine.ErrStoreUnavailable))
	return err
}

// conclude takes the outcome of the last try to finish. If that failed, only the refund is lost.
func (r *reservation) conclude(err error) {
	r.gateway.pending.retire(r.text)
	if r.isClaimed && !errors.Is(err, engine.ErrStoreUnavailable) {
		r.gateway.Policy.Engine.Unclaim(r.gateway.life, r.text)
	}
	// An earlier run has most likely finished such a ticket.
	isStale := r.attributes == nil && r.mayHaveCounted && errors.Is(err, engine.ErrTicketGone)
	if err == nil || isStale {
		return
	}
	r.chargeExcess()
	r.gateway.Events.Emit(
		slog.LevelWarn,
		event.UsageUnsettled,
		slog.String(
			"model",
			r.account.Model,
		),
		slog.Int64("reserved_tokens", r.estimate.Input+r.estimate.Output),
		slog.Any("error", err),
	)
}
