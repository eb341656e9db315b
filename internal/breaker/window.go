package breaker

import "time"

const slices = 10

// window counts calls over a span that slides by a tenth of itself.
type window struct {
	start  time.Time
	step   time.Duration
	counts [slices]struct{ number, calls, failures int }
}

func newWindow(span time.Duration) window {
	return window{start: time.Now(), step: max(span/slices, 1)}
}

// add counts a call, and gives the totals.
func (w *window) add(failed bool) (calls, failures int) {
	number := int(time.Since(w.start) / w.step)
	current := &w.counts[number%slices]
	if current.number != number {
		current.number, current.calls, current.failures = number, 0, 0
	}
	if current.calls++; failed {
		current.failures++
	}
	for _, c := range w.counts {
		if c.number > number-slices {
			calls, failures = calls+c.calls, failures+c.failures
		}
	}
	return calls, failures
}
