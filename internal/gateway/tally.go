package gateway

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/fallback"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/gateway/adaptive"
)

// source is where an answer came from.
type source string

const (
	fromOrigin  = source(fallback.Origin)
	fromCache   = source("cache")
	fromStale   = source(fallback.Stale)
	fromQueue   = source("queue")
	fromNowhere = source(fallback.Failed)
)

func sources() [7]source {
	return [...]source{
		fromOrigin,
		fromCache,
		fromStale,
		source(fallback.Backup),
		source(fallback.Static),
		fromQueue,
		fromNowhere,
	}
}

// causeOf is a word that end users may see.
func causeOf(err error) string {
	switch {
	case errors.Is(err, errLimited):
		return "limit"
	case errors.Is(err, fallback.ErrForced):
		return "forced"
	case errors.Is(err, breaker.ErrOpen):
		return "breaker_open"
	case errors.Is(err, adaptive.ErrShed):
		return "overloaded"
	case errors.Is(err, errTimeout) || errors.Is(err, context.DeadlineExceeded):
		return "timeout"
	case errors.Is(err, statusError(http.StatusTooManyRequests)):
		return "rate_limited"
	case errors.As(err, new(statusError)):
		return "upstream_error"
	}
	return "unreachable"
}

// episodeQuiet is how long a route must go without a degraded answer to have recovered.
const episodeQuiet = 10 * time.Second

// tally counts a route's answers, and tells the audit log of each run of degraded ones.
type tally struct {
	name    string
	events  *event.Sink
	answers [7]atomic.Int64

	mu sync.Mutex
	// counts are by source and by cause. They are nil between runs.
	counts      map[string]int64
	first, last time.Time
	// causes counts degraded answers since the start.
	causes map[string]int64
}

func (t *tally) count(s source, cause error) {
	all := sources()
	t.answers[slices.Index(all[:], s)].Add(1)
	if cause == nil {
		return
	}
	word := causeOf(cause)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last = time.Now()
	if t.counts == nil {
		t.counts = map[string]int64{}
		t.first = t.last
		t.events.Emit(
			slog.LevelWarn,
			event.RouteDegraded,
			slog.String(
				event.RouteKey,
				t.name,
			),
			slog.String("source", string(s)),
			slog.String("cause", word),
			slog.Any("error", cause),
		)
	}
	t.counts["from_"+string(s)]++
	t.counts["for_"+word]++
	if t.causes == nil {
		t.causes = map[string]int64{}
	}
	t.causes[word]++
}

func (t *tally) fallbacks() map[string]int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.causes)
}

func (t *tally) endEpisode(quiet time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.counts == nil || time.Since(t.last) < quiet {
		return
	}
	details := []slog.Attr{
		slog.String(event.RouteKey, t.name),
		slog.Duration("lasted", t.last.Sub(t.first).Round(time.Millisecond)),
	}
	for _, key := range slices.Sorted(maps.Keys(t.counts)) {
		details = append(details, slog.Int64(key, t.counts[key]))
	}
	if quiet == 0 {
		details = append(details, slog.Bool("stopped", true))
	}
	t.counts = nil
	t.events.Emit(slog.LevelInfo, event.RouteRecovered, details...)
}
