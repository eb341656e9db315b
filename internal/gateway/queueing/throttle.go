package queueing

import (
	"sync"
	"time"
)

// throttleEvery is the least time between two events of one throttle.
const throttleEvery = 10 * time.Second

// throttle keeps a flood of similar events out of the log. It emits only the latest, with the
// number of events that this stands for. The zero value is ready, and is safe for concurrent use.
type throttle struct {
	mu      sync.Mutex
	emitted time.Time
	// count is the number of events since emitted, and emit logs the latest of them.
	count int64
	emit  func(count int64)
}

// add takes a function that logs one event, and calls it at once if throttleEvery has passed.
func (t *throttle) add(emit func(count int64)) {
	t.mu.Lock()
	t.count++
	t.emit = emit
	t.mu.Unlock()
	t.flushIfDue()
}

func (t *throttle) flushIfDue() { t.flushAfter(throttleEvery) }

func (t *throttle) flush() { t.flushAfter(0) }

// flushAfter emits the event that is held back, if the last one was emitted at least gap ago.
func (t *throttle) flushAfter(gap time.Duration) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.count > 0 && time.Since(t.emitted) >= gap {
		t.emit(t.count)
		t.emitted = time.Now()
		t.count = 0
	}
}
