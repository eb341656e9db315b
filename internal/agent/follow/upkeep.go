package follow

import (
	"context"
	"log/slog"
	"time"

	"github.com/weirhq/weir/internal/base/event"
)

// upkeepEvery is the longest time between two calls to upkeep. It is also the time between reports
// after a failed report, and while a candidate's decisions are being counted.
const upkeepEvery = time.Second

// upkeepLoop does the follower's timed work until ctx ends. It never calls the control plane, so it
// keeps running during an outage.
func (f *Follower) upkeepLoop(ctx context.Context) {
	for {
		f.resetCounters(ctx)
		f.outbox.retry()
		select {
		case <-ctx.Done():
			return
		case <-f.upkeepNow:
		case <-time.After(f.upkeep()):
		}
	}
}

// upkeep retries a failed save, enforces a scheduled version that is due, emits the use of
// exemptions, and checks whether the policy is stale. It returns the time until it should run
// again.
func (f *Follower) upkeep() (next time.Duration) {
	f.mu.Lock()
	defer f.unlock()
	f.retrySave()
	next = upkeepEvery
	if at := scheduledAt(f.saved.Release); !at.IsZero() && time.Until(at) > 0 {
		next = min(next, time.Until(at))
	} else if !at.IsZero() {
		f.adopt()
	}
	f.exemptions.emit(f.Events, f.policy.Engine.Plan(), false)
	age := time.Since(f.lastContact)
	isStale := age > f.StaleAfter
	if isStale != f.stale {
		f.stale = isStale
		if f.stale {
			f.Events.Emit(
				slog.LevelError,
				event.PolicyStale,
				slog.Int64("version", f.enforcedVersion()),
				slog.Duration("age", age.Round(time.Second)),
			)
		} else {
			f.Events.Emit(slog.LevelInfo, event.PolicyFresh, slog.Int64("version", f.enforcedVersion()))
		}
	}
	return next
}

// resetCounters carries out the operators' counter resets that are neither done nor expired. If the
// store fails, the reset is retried at the next upkeep.
func (f *Follower) resetCounters(ctx context.Context) {
	f.mu.Lock()
	orders := f.wanted.Resets
	f.mu.Unlock()
	done := map[string]bool{}
	for _, order := range orders {
		if f.resetsDone[order.ID] || time.Now().After(order.Expires) {
			done[order.ID] = true
			continue
		}
		err := f.policy.Engine.Reset(ctx, order.ID, order.Counter)
		done[order.ID] = err == nil
	}
	f.resetsDone = done
}
