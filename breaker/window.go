package breaker

import "time"

// numBuckets is the number of steps in which a window slides.
const numBuckets = 10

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

// window counts calls over a sliding period, as a ring of buckets.
type window struct {
	// step is the period that one bucket covers.
	step time.Duration
	// ends is when the newest bucket ends, and latest is that bucket's number since the breaker
	// began.
	ends    time.Duration
	latest  int64
	buckets [numBuckets]counts
	total   counts
}

func newWindow(span time.Duration) window { return window{step: max(span/numBuckets, 1)} }

// add drops the buckets that have left the window, counts a call, and returns the window's totals.
func (w *window) add(now time.Duration, call counts) counts {
	if now >= w.ends {
		number := int64(now / w.step)
		for n := max(w.latest+1, number-numBuckets+1); n <= number; n++ {
			old := &w.buckets[n%numBuckets]
			w.total = counts{w.total.calls - old.calls, w.total.failures - old.failures, w.total.slow - old.slow}
			*old = counts{}
		}
		w.latest = number
		w.ends = time.Duration(number+1) * w.step
	}
	w.buckets[w.latest%numBuckets].add(call)
	w.total.add(call)
	return w.total
}
