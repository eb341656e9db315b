package engine

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

const (
	trimEvery = time.Second
	// trimRetryAfter is the pause once trimming has proved to be of no use.
	trimRetryAfter = 30 * time.Second
	// trimFailuresToWarn keeps a passing fault out of the log.
	trimFailuresToWarn = 10
	// logEvictionsEvery bounds the log of a flood that goes on.
	logEvictionsEvery = time.Minute
)

// evictions sums what has given way in the store and among the emergency counters.
type evictions struct {
	events *event.Sink

	mu       sync.Mutex
	total    store.Evictions
	loggedAt time.Time
}

// add logs the totals, unless it has just done so. It never blocks for long.
func (v *evictions) add(more store.Evictions) {
	if more == (store.Evictions{}) {
		return
	}
	v.mu.Lock()
	defer v.mu.Unlock()
	v.total.Add(more)
	if !v.loggedAt.IsZero() && time.Since(v.loggedAt) < logEvictionsEvery {
		return
	}
	v.loggedAt = time.Now()
	v.events.Emit(
		slog.LevelWarn,
		event.CountersEvicted,
		slog.Int64(
			"dropped",
			v.total.Dropped,
		),
		slog.Int64("spent", v.total.Spent),
		slog.Float64("largest_share", v.total.LargestShare),
		slog.Int64(
			"condensed",
			v.total.Condensed,
		),
		slog.Int64("tickets", v.total.Tickets),
		slog.Int64("copies", v.total.Copies),
	)
}

func (v *evictions) sum() store.Evictions {
	v.mu.Lock()
	defer v.mu.Unlock()
	return v.total
}

// keepTrimmed runs until the context ends. It goes on while the store is down, since a full
// store is down until it has been trimmed.
func (e *Engine) keepTrimmed(ctx context.Context, trimmer store.Trimmer, maxKeys int) {
	warn := e.events.Warning(event.StoreWarning)
	failures := 0
	for pause := trimEvery; sleep.For(ctx, pause) == nil; {
		trimmed, err := trimmer.Trim(ctx, e.everyRule(), cmp.Or(maxKeys, memory.DefaultMaxKeys))
		e.evictions.add(store.Evictions{Dropped: trimmed.Dropped, LargestShare: trimmed.LargestShare})
		pause = trimEvery
		switch {
		case trimmed.Stuck != "":
			warn(
				fmt.Sprintf(
					"the store is short of room, and the counters of %s are all spent, so none can give way",
					trimmed.Stuck,
				),
			)
			pause = trimRetryAfter
		case err == nil || e.shared.Health().Down != nil:
			failures = 0
		default:
			failures++
			if failures == trimFailuresToWarn {
				warn("a flood of keys could fill the store: " + err.Error())
			}
		}
	}
}

// everyRule lists each table that this node charges, once for each rule that its counters may have.
func (e *Engine) everyRule() []store.Counted {
	e.tables.mu.Lock()
	tables := slices.Clone(e.tables.outside)
	e.tables.mu.Unlock()
	for _, version := range e.Plan().charging() {
		for _, l := range version.AllLimits() {
			for _, q := range version.Quotas(l) {
				tables = append(tables, store.Counted{Table: l.Table, Rule: &q.Rule})
			}
		}
	}
	return tables
}
