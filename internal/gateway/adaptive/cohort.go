package adaptive

import (
	"slices"
	"time"
)

// cohort is a group of calls that were admitted one after another, and are measured together.
// Grouping calls by when they began, and not by when they ended, keeps quick calls from hiding slow
// ones.
type cohort struct {
	number int
	began  time.Time
	// size is the number of calls that count toward the measurement.
	size int
	// joined is the number of calls that were assigned to the cohort, including those later left
	// out of the measurement.
	joined int
	// concurrency is the sum, over the calls that have joined, of the calls in flight at admission.
	concurrency int
	// full is true if the cohort takes no more calls.
	full bool
	// times holds the latency of each counted call that has ended.
	times    []time.Duration
	timeouts int
}

// sample is a cohort's mean concurrency, and its mean latency in seconds.
type sample struct{ concurrency, latency float64 }

// measure returns the cohort's sample, or false if too few of its calls have ended. It leaves out
// the slowest quarter of the calls, and so need not wait for them.
func (c *cohort) measure() (s sample, ok bool) {
	counted := (3*c.size + 3) / 4
	if !c.full || len(c.times) < counted || counted == 0 {
		return s, false
	}
	slices.Sort(c.times)
	for _, took := range c.times[:counted] {
		s.latency += took.Seconds() / float64(counted)
	}
	return sample{float64(c.concurrency) / float64(c.joined), max(s.latency, 1e-6)}, true
}

// timedOut reports whether more than 5% of the cohort's ended calls timed out, in which case its
// latency is an underestimate.
func (c *cohort) timedOut() bool { return 20*c.timeouts > len(c.times) }
