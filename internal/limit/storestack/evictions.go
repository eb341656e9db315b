package storestack

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

const (
	trimEvery = time.Second
	// trimRetryAfter is the pause after a trim that had to free memory and found only counters with
	// nothing left.
	trimRetryAfter = 30 * time.Second
	// trimFailuresToWarn is how many trims must fail in a row before a warning, so that a passing
	// fault is not logged.
	trimFailuresToWarn = 10
	// logEvictionsEvery is the least time between two log entries about evictions.
	logEvictionsEvery = time.Minute
)

// evictionLog sums the evictions from the store and from the emergency counters.
type evictionLog struct {
	mu       sync.Mutex
	total    store.Evictions
	loggedAt time.Time
}

// NoteEvictions adds to the node's totals, and logs the totals at most once a minute. It never
// blocks for long.
func (s *Stack) NoteEvictions(more store.Evictions) {
	if more == (store.Evictions{}) {
		return
	}
	log := &s.evictions
	log.mu.Lock()
	defer log.mu.Unlock()
	log.total.Add(more)
	if !log.loggedAt.IsZero() && time.Since(log.loggedAt) < logEvictionsEvery {
		return
	}
	log.loggedAt = time.Now()
	s.events.Emit(
		slog.LevelWarn,
		event.CountersEvicted,
		slog.Int64("dropped", log.total.Dropped),
		slog.Int64("spent", log.total.Spent),
		slog.Float64("largest_share", log.total.LargestShare),
		slog.Int64("condensed", log.total.Condensed),
		slog.Int64("tickets", log.total.Tickets),
		slog.Int64("copies", log.total.Copies),
	)
}

// Evictions returns the totals since the node started.
func (s *Stack) Evictions() store.Evictions {
	s.evictions.mu.Lock()
	defer s.evictions.mu.Unlock()
	return s.evictions.total
}

// ReportLoss logs any data that a durable store has lost since the last call, and counts the
// counters that were evicted from the node's copy. It does not call the store over the network.
func (s *Stack) ReportLoss() {
	if s.Durable == nil {
		return
	}
	s.NoteEvictions(store.Evictions{Copies: s.Durable.TakeEvictions()})
	if loss, ok := s.Durable.TakeLoss(); ok {
		s.events.Emit(
			slog.LevelError,
			event.StoreLostData,
			slog.Int64("budget_counters", loss.Copied),
			slog.Int64("restored_by_this_node", loss.Restored),
		)
		s.tables.isStale.Store(true)
	}
}

// KeepTrimmed trims the store every second, and blocks until the context ends. It goes on while the
// store is down, because a full store stays down until it has been trimmed.
func (s *Stack) KeepTrimmed(ctx context.Context, trimmer store.Trimmer, maxKeys int) {
	const stuck = "the store is short of room, and the counters of %s are all spent, so none can give way"
	warn := s.events.Warning(event.StoreWarning)
	failures := 0
	for pause := trimEvery; sleep.For(ctx, pause) == nil; {
		trimmed, err := trimmer.Trim(ctx, s.everyRule(), cmp.Or(maxKeys, memory.DefaultMaxKeys))
		s.NoteEvictions(store.Evictions{Dropped: trimmed.Dropped, LargestShare: trimmed.LargestShare})
		pause = trimEvery
		switch {
		case trimmed.Stuck != "":
			warn(fmt.Sprintf(stuck, trimmed.Stuck))
			pause = trimRetryAfter
		case err == nil || s.Down() != nil:
			failures = 0
		default:
			failures++
			if failures == trimFailuresToWarn {
				warn("a flood of keys could fill the store: " + err.Error())
			}
		}
	}
}
