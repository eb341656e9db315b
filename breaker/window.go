package breaker

import "time"

const slices = 10

type counts struct{ calls, failures, slow int }

func (c *counts) add(more counts) {
	c.calls += more.calls
	c.failures += more.failures
	c.slow += more.slow
}

func oneIf(holds bool) int {
	if holds {
		return 1
	}
	return 0
}

// window counts calls over a span that slides by a tenth of itself.
type window struct {
	step time.Duration
	// ends is when the slice with the number latest does.
	ends   time.Duration
	latest int64
	parts  [slices]counts
	total  counts
}

func newWindow(span time.Duration) window { return window{step: max(span/slices, 1)} }

// add counts a call, and gives the totals.
func (w *window) add(now time.Duration, call counts) counts {
	if now >= w.ends {
		number := int64(now / w.step)
		for n := max(w.latest+1, number-slices+1); n <= number; n++ {
			old := &w.parts[n%slices]
			w.total = counts{w.total.calls - old.calls, w.total.failures - old.failures, w.total.slow - old.slow}
			*old = counts{}
		}
		w.latest, w.ends = number, time.Duration(number+1)*w.step
	}
	w.parts[w.latest%slices].add(call)
	w.total.add(call)
	return w.total
}
