package event

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// recoveryDelay is how long a dependency must go without a failure before it counts as recovered,
// so that a flapping dependency does not flood the log.
const recoveryDelay = time.Second

// Health tracks the calls to one dependency. It emits one event when they start to fail, and
// another when they recover. Set the exported fields before first use. It is safe for concurrent
// use.
type Health struct {
	// Events receives the events.
	Events *Sink
	// Failing and Recovered are the kinds of the two events.
	Failing, Recovered Kind
	// Subject identifies the dependency. It comes first in the details of both events.
	Subject []slog.Attr

	failing     atomic.Bool
	mu          sync.Mutex
	failures    int64
	lastFailure time.Time
	cause       error
}

// Note records the outcome of one call, with nil for success. It takes no lock for a success while
// the dependency is healthy.
func (h *Health) Note(err error) {
	if err != nil || h.failing.Load() {
		h.update(err)
	}
}

// RecentError returns the latest failure if it happened within the given duration, or else nil.
func (h *Health) RecentError(within time.Duration) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if time.Since(h.lastFailure) > within {
		return nil
	}
	return h.cause
}

// update records an outcome under the lock, and emits an event if the state changes.
func (h *Health) update(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil {
		if !h.failing.Swap(true) {
			h.Events.Emit(slog.LevelError, h.Failing, append(slices.Clip(h.Subject), slog.Any("error", err))...)
		}
		h.failures++
		h.lastFailure = time.Now()
		h.cause = err
	} else if time.Since(h.lastFailure) >= recoveryDelay && h.failing.Swap(false) {
		details := append(slices.Clip(h.Subject), slog.Int64("failed_calls", h.failures))
		h.Events.Emit(slog.LevelInfo, h.Recovered, details...)
		h.failures = 0
	}
}
