package audit

import (
	"sync"
	"time"
)

// Within each RefusalSpan, an actor's first RefusalsInSpan refused calls get an entry each. One
// more entry then counts the rest. So no one can fill the disk without a token.
const (
	RefusalSpan    = 10 * time.Minute
	RefusalsInSpan = 60
)

// Throttle counts each actor's refused calls, to bound the entries that they cause. Its zero value
// is ready to use, and it is safe for concurrent use.
type Throttle struct {
	mu sync.Mutex
	// began is the time of the first refusal in the current RefusalSpan.
	began time.Time
	// byActor counts each actor's refusals since began. It is nil while no RefusalSpan is running.
	byActor map[string]int64
}

// Allow counts one refused call, and reports whether the call should get an entry of its own.
func (t *Throttle) Allow(actor string, now time.Time) bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byActor == nil {
		t.began = now
		t.byActor = map[string]int64{}
	}
	t.byActor[actor]++
	return t.byActor[actor] <= RefusalsInSpan
}

// EndSpan ends the current counting period if it has lasted for RefusalSpan, or if early is true.
// It returns how many of each actor's refusals got no audit entry, and when the period began. The
// map is empty if no period has ended.
func (t *Throttle) EndSpan(now time.Time, early bool) (skipped map[string]int64, began time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byActor == nil || !early && now.Sub(t.began) < RefusalSpan {
		return nil, time.Time{}
	}
	skipped = map[string]int64{}
	for actor, count := range t.byActor {
		if count > RefusalsInSpan {
			skipped[actor] = count - RefusalsInSpan
		}
	}
	t.byActor = nil
	return skipped, t.began
}
