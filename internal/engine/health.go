package engine

import (
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/event"
)

// quietFor is how long the store must answer before it counts as recovered, so
// that a flapping one does not flood the log.
const quietFor = time.Second

// health reports when the store starts and stops failing.
type health struct {
	events  *event.Sink
	failing atomic.Bool

	mu       sync.Mutex
	failures int64
	last     time.Time
}

func (h *health) note(err error) {
	if err != nil || h.failing.Load() {
		h.update(err)
	}
}

func (h *health) update(err error) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if err != nil {
		if !h.failing.Swap(true) {
			h.events.Emit(slog.LevelError, event.StoreFailing, slog.Any("error", err))
		}
		h.failures, h.last = h.failures+1, time.Now()
	} else if time.Since(h.last) >= quietFor && h.failing.Swap(false) {
		h.events.Emit(slog.LevelInfo, event.StoreRecovered, slog.Int64("failed_calls", h.failures))
		h.failures = 0
	}
}
