package adaptive

import (
	"slices"
	"time"
)

// cohort is a run of calls that were admitted one after another. Judging calls by
// when they began, not by when they ended, keeps quick ones from hiding slow ones.
type cohort struct {
	number int
	began  time.Time
	// size is how many of its calls count, and concurrency the sum of what each met.
	size, enlisted, concurrency int
	full                        bool
	times                       []time.Duration
	timeouts                    int
}

// point is a cohort's mean concurrency, and its latency in seconds.
type point struct{ concurrency, latency float64 }

// measure leaves out the slowest quarter, and so need not wait for it.
func (c *cohort) measure() (p point, ok bool) {
	counted := (3*c.size + 3) / 4
	if !c.full || len(c.times) < counted || counted == 0 {
		return p, false
	}
	slices.Sort(c.times)
	for _, took := range c.times[:counted] {
		p.latency += took.Seconds() / float64(counted)
	}
	return point{float64(c.concurrency) / float64(c.enlisted), max(p.latency, 1e-6)}, true
}

// timedOut says that the timeout has cut its latency short.
func (c *cohort) timedOut() bool { return 20*c.timeouts > len(c.times) }
