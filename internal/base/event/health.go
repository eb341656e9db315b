package event

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// quietFor is how long calls must succeed before they count as recovered, so
// that a flapping dependency does not flood the log.
const quietFor = time.Second

// Health reports when calls to a dependency start and stop failing.
type Health struct {
	Events             *Sink
	Failing, Recovered Kind
	// Subject goes before the details of both.
	Subject []slog.Attr

	failing  atomic.Bool
	mu       sync.Mutex
	failures int64
	last     time.Time
	cause    error
}

// Note takes the outcome of a call.
func (h *Health) Note(err error) {
	if err != nil || h.failing.Load() {
		h.update(err)
	}
}

// Lately gives the last failure, if it was within that time.
func (h *Health) Lately(within time.Duration) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if time.Since(h.last) > within {
		return nil
	}
	return h.cause
}

func (h *Health) update(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil {
		if !h.failing.Swap(true) {
			h.Events.Emit(slog.LevelError, h.Failing, append(slices.Clip(h.Subject), slog.Any("error", err))...)
		}
		h.failures, h.last, h.cause = h.failures+1, time.Now(), err
	} else if time.Since(h.last) >= quietFor && h.failing.Swap(false) {
		h.Events.Emit(
			slog.LevelInfo,
			h.Recovered,
			append(slices.Clip(h.Subject), slog.Int64("failed_calls", h.failures))...)
		h.failures = 0
	}
}
