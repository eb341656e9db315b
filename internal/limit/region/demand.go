package region

import (
	"math"
	"sync"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// A region measures the demand on each counter, which is the cost requested whether or not it was
// admitted, in a sliding window. That average takes seconds to follow a change, during which the
// allowance would be in the wrong region. So a node also compares its own successive readings.

// These times are in microseconds.
const (
	// demandPeriod is the length of the sliding window that measures demand.
	demandPeriod = 2 * second
	// shortestSpan is the least time between two readings from which a rate is worked out.
	shortestSpan = second / 10
	// steadyEnough is how long demand must have been steady before a fall in demand lowers the
	// estimate at once. Otherwise the fall may be only the pause between two bursts.
	steadyEnough = second
)

// demandRule is the rule of the counters that measure demand. Its limit is never reached in
// practice.
var demandRule = algorithm.Rule{Kind: algorithm.SlidingWindow, Limit: algorithm.MaxAmount, Period: demandPeriod}

// demandCharge returns a charge on the demand counter for c, in the period that contains the
// instant at. Periods alternate between two tables, so that a reader can tell this period's count
// from the last period's.
func (sp *split) demandCharge(c *store.Charge, at int64, mode store.Mode, cost int64) store.Charge {
	return store.Charge{Table: sp.demands[at/demandPeriod%2], Key: c.Key, Rule: &demandRule, Mode: mode, Cost: cost}
}

// reading is the demand on a counter, as read at one instant.
type reading struct {
	at int64
	// current is the count of this period, and fading is the part of the last period's count that
	// is still within the sliding window.
	current, fading float64
}

// readingOf makes a reading from peeks at the two demand tables, given in the order of
// split.demands.
func readingOf(peeks []store.Charge, now int64) reading {
	count := func(period int64) float64 { return float64(algorithm.MaxAmount - peeks[period%2].Outcome.Remaining) }
	return reading{at: now, current: count(now / demandPeriod), fading: count(now/demandPeriod + 1)}
}

// average returns the cost requested per second, over the sliding window.
func (r reading) average() float64 { return (r.current + r.fading) * second / demandPeriod }

// since returns a lower and an upper bound on the cost per second since an earlier reading. The
// bounds allow for random variation in the number of requests, each of the given cost.
func (r reading) since(earlier reading, cost float64) (low, high float64) {
	amount := r.current - earlier.current
	if r.at/demandPeriod != earlier.at/demandPeriod {
		amount += r.fading * demandPeriod / float64(demandPeriod-r.at%demandPeriod)
	}
	amount = max(amount, 0)
	chance := math.Sqrt(amount*cost) + cost
	seconds := float64(r.at-earlier.at) / second
	return max(amount-chance, 0) / seconds, (amount + chance) / seconds
}

// trend is one node's recent history of the demand on one counter.
type trend struct {
	// readings has the readings of about the last second, oldest first.
	readings []reading
	// steadyFor is how long demand has continued since it last jumped, in microseconds.
	steadyFor int64
	// lastHigh is the upper bound on the rate between the last two readings.
	lastHigh float64
}

// estimate is the estimated demand on a counter, in cost per second.
type estimate struct {
	// recent is the average over the sliding window, corrected by the latest readings.
	recent float64
	// usual is like recent, but ignores a fall that may be only a pause.
	usual float64
}

// add records a reading and returns the new estimate. cost is the largest recent cost of a request.
func (t *trend) add(r reading, cost float64) estimate {
	for len(t.readings) > 0 && (r.at-t.readings[0].at > demandPeriod/2 || r.at < t.readings[0].at) {
		t.readings = t.readings[1:]
	}
	if len(t.readings) == 0 {
		// Each period's count starts at zero, so the period's start serves as a first reading.
		*t = trend{readings: []reading{{at: r.at - r.at%demandPeriod}}}
	}
	if last := t.readings[len(t.readings)-1]; r.at-last.at >= shortestSpan {
		low, high := r.since(last, cost)
		switch {
		case low > 2*t.lastHigh:
			t.steadyFor = 0
		case low > 0 && high >= r.average()/2:
			t.steadyFor += r.at - last.at
		}
		t.lastHigh = high
		t.readings = append(t.readings, r)
	}
	rate := r.average()
	for _, earlier := range t.readings {
		if r.at-earlier.at >= shortestSpan {
			low, high := r.since(earlier, cost)
			rate = min(max(rate, low), high)
		}
	}
	if t.steadyFor >= steadyEnough {
		return estimate{recent: rate, usual: rate}
	}
	return estimate{recent: rate, usual: max(rate, r.average())}
}

// trends stores the history of demand for each counter that this node has read lately. It is safe
// for concurrent use.
type trends struct {
	mu     sync.Mutex
	byName map[store.Counter]*trend
}

func (all *trends) add(c *store.Charge, r reading) estimate {
	all.mu.Lock()
	defer all.mu.Unlock()
	t := all.byName[c.Counter()]
	if t == nil {
		if all.byName == nil || len(all.byName) >= 2*maxWatched {
			all.byName = map[store.Counter]*trend{}
		}
		t = &trend{}
		all.byName[c.Counter()] = t
	}
	return t.add(r, float64(max(c.Cost, 1)))
}
