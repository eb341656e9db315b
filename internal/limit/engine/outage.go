package engine

import (
	"context"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	upkeepEvery = 50 * time.Millisecond
	// An outage ends once nothing has failed for this long, so that a store that
	// flaps does not flood the log.
	quietFor    = time.Second
	remindEvery = 30 * time.Second
)

// outage counts the calls that the store did not answer.
type outage struct {
	admitted, denied, others atomic.Int64
	cause                    atomic.Pointer[error]
	// lasted sums all outages, in nanoseconds.
	lasted atomic.Int64

	// The rest is the upkeep's. began is zero between outages.
	began, lastFailure, reminded time.Time
}

func (o *outage) blame(cause error) {
	if o.cause.Load() == nil {
		o.cause.Store(new(cause))
	}
}

func (o *outage) count(cause error, peek, admitted bool) {
	o.blame(cause)
	switch {
	case peek:
		o.others.Add(1)
	case admitted:
		o.admitted.Add(1)
	default:
		o.denied.Add(1)
	}
}

// keepUp does the work that needs no store, so that a slow one does not delay it.
func (e *Engine) keepUp(ctx context.Context) {
	f := e.fallback
	for round := 0; sleep.For(ctx, upkeepEvery) == nil; round++ {
		f.seen.sweep(round, e.clock())
		f.ramp.sweep()
		e.reportOutage()
		e.reportLoss()
		e.saveWhatIsDue()
	}
}

// keepStoreUp gives the store what it has yet to get from this node.
func (e *Engine) keepStoreUp(ctx context.Context) {
	for sleep.For(ctx, upkeepEvery) == nil {
		e.tellOfRamp(ctx)
		e.repay(ctx)
		e.syncTablesIfDue(ctx)
	}
}

func (e *Engine) reportLoss() {
	if e.durable == nil {
		return
	}
	e.evictions.add(store.Evictions{Copies: e.durable.TakeEvictions()})
	if loss, ok := e.durable.TakeLoss(); ok {
		e.events.Emit(
			slog.LevelError,
			event.StoreLostData,
			slog.Int64("budget_counters", loss.Copied),
			slog.Int64("restored_by_this_node", loss.Restored),
		)
		e.tables.isStale.Store(true)
	}
}

func (e *Engine) reportOutage() {
	o := &e.fallback.outage
	now := time.Now()
	var cause error
	if failed := o.cause.Swap(nil); failed != nil {
		cause = *failed
	} else if e.shared != nil {
		cause = e.shared.Health().Down
	}
	switch {
	case cause != nil && o.began.IsZero():
		o.began = now
		o.lastFailure = now
		o.reminded = now
		o.lasted.Add(int64(upkeepEvery))
		e.events.Emit(
			slog.LevelError,
			event.StoreFailing,
			append(o.counts(), slog.Int("nodes", e.Nodes()), slog.Any("error", cause))...)
	case cause != nil:
		o.lasted.Add(int64(now.Sub(o.lastFailure)))
		o.lastFailure = now
		if now.Sub(o.reminded) >= remindEvery {
			o.reminded = now
			e.events.Emit(slog.LevelError, event.StoreStillFailing, append(o.counts(), slog.Any("error", cause))...)
		}
	case !o.began.IsZero() && now.Sub(o.lastFailure) >= quietFor:
		e.endOutage(slog.LevelInfo, event.StoreRecovered)
	}
}

func (o *outage) counts() []slog.Attr {
	return []slog.Attr{
		slog.Int64("admitted", o.admitted.Load()),
		slog.Int64("denied", o.denied.Load()),
		slog.Int64("other_failed_calls", o.others.Load()),
	}
}

func (e *Engine) endOutage(level slog.Level, kind event.Kind) {
	o := &e.fallback.outage
	repaid, lost := e.fallback.owed.tally(kind == event.StoppedInOutage)
	lasted := (o.lastFailure.Sub(o.began) + upkeepEvery).Round(time.Millisecond)
	e.events.Emit(
		level,
		kind,
		append(
			o.counts(),
			slog.Duration("lasted", lasted),
			slog.Int64("counters_charged_back", repaid),
			slog.Int64("counters_not_charged_back", lost),
		)...)
	o.began = time.Time{}
	o.admitted.Store(0)
	o.denied.Store(0)
	o.others.Store(0)
}
