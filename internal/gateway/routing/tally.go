package routing

import (
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/fallback"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/gateway/upstream"
)

// Source says where a response came from. Clients see it in the Weir-Source header.
type Source string

// The sources of a response. FromNowhere marks the gateway's own errors.
const (
	FromOrigin  = Source(fallback.Origin)
	FromCache   = Source("cache")
	FromStale   = Source(fallback.Stale)
	FromBackup  = Source(fallback.Backup)
	FromStatic  = Source(fallback.Static)
	FromQueue   = Source("queue")
	FromNowhere = Source(fallback.Failed)
)

var sources = [...]Source{FromOrigin, FromCache, FromStale, FromBackup, FromStatic, FromQueue, FromNowhere}

// ErrLimited is the cause of a fallback response that is given in place of a 429.
var ErrLimited = errors.New("the request is over a limit")

// CauseOf returns one word for why a response is degraded. Clients see it in the Weir-Cause header.
func CauseOf(err error) string {
	switch {
	case errors.Is(err, ErrLimited):
		return "limit"
	case errors.Is(err, fallback.ErrForced):
		return "forced"
	}
	return upstream.CauseOf(err)
}

// Tally counts a route's responses. It also logs the start and the end of each episode, which is a
// run of degraded responses. It is safe for concurrent use.
type Tally struct {
	route     string
	events    *event.Sink
	responses [len(sources)]atomic.Int64

	mu sync.Mutex
	// episode counts the current run of degraded responses by source and by cause. It is nil while
	// the route is healthy.
	episode map[string]int64
	// first and last are the times of the first and latest responses in the current run of degraded
	// ones.
	first, last time.Time
	// causes counts all degraded responses by cause.
	causes map[string]int64
}

// Count records one response. cause is nil unless the response is degraded.
func (t *Tally) Count(source Source, cause error) {
	t.responses[slices.Index(sources[:], source)].Add(1)
	if cause == nil {
		return
	}
	word := CauseOf(cause)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.last = time.Now()
	if t.episode == nil {
		t.episode = map[string]int64{}
		t.first = t.last
		t.events.Emit(
			slog.LevelWarn,
			event.RouteDegraded,
			slog.String(event.RouteKey, t.route),
			slog.String("source", string(source)),
			slog.String("cause", word),
			slog.Any("error", cause),
		)
	}
	t.episode["from_"+string(source)]++
	t.episode["for_"+word]++
	if t.causes == nil {
		t.causes = map[string]int64{}
	}
	t.causes[word]++
}

// BySource returns the number of responses from each source, including the sources with none.
func (t *Tally) BySource() map[string]int64 {
	counts := map[string]int64{}
	for i, source := range sources {
		counts[string(source)] = t.responses[i].Load()
	}
	return counts
}

// ByCause returns the number of degraded responses for each cause, or nil if there were none.
func (t *Tally) ByCause() map[string]int64 {
	t.mu.Lock()
	defer t.mu.Unlock()
	return maps.Clone(t.causes)
}

// EndEpisode logs that the route has recovered, if it is degraded and has had no degraded response
// for the time quiet. A quiet of 0 means that the route has been stopped.
func (t *Tally) EndEpisode(quiet time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.episode == nil || time.Since(t.last) < quiet {
		return
	}
	details := []slog.Attr{
		slog.String(event.RouteKey, t.route),
		slog.Duration("lasted", t.last.Sub(t.first).Round(time.Millisecond)),
	}
	for _, key := range slices.Sorted(maps.Keys(t.episode)) {
		details = append(details, slog.Int64(key, t.episode[key]))
	}
	if quiet == 0 {
		details = append(details, slog.Bool("stopped", true))
	}
	t.episode = nil
	t.events.Emit(slog.LevelInfo, event.RouteRecovered, details...)
}
