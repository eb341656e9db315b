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
	demandPeriod = 2 * second
	// Readings that are closer than this say too little.
	shortestSpan = second / 10
	// A fall is believed at once only if demand was steady for this long before. Otherwise
	// it may be the pause between two bursts.
	steadyEnough = second
)

var demandRule = algorithm.Rule{Kind: algorithm.SlidingWindow, Limit: algorithm.MaxAmount, Period: demandPeriod}

// demandCharge is for the period that holds the instant. Periods take turns in two tables,
// so that a reader can tell the count of this period from that of the last.
func (sp *split) demandCharge(c *store.Charge, at int64, mode store.Mode, cost int64) store.Charge {
	return store.Charge{Table: sp.demands[at/demandPeriod%2], Key: c.Key, Rule: &demandRule, Mode: mode, Cost: cost}
}

// reading is a counter's demand at an instant.
type reading struct {
	at int64
	// current is the count of this period, and fading what still counts of the last.
	current, fading float64
}

// readingOf takes the outcomes of peeks at both tables, in their order.
func readingOf(peeks []store.Charge, now int64) reading {
	count := func(period int64) float64 { return float64(algorithm.MaxAmount - peeks[period%2].Outcome.Remaining) }
	return reading{at: now, current: count(now / demandPeriod), fading: count(now/demandPeriod + 1)}
}

// average is the cost asked for each second.
func (r reading) average() float64 { return (r.current + r.fading) * second / demandPeriod }

// since bounds the rate after an earlier reading, within the chance of so few requests.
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

// trend is what a node has read of one counter's demand.
type trend struct {
	// readings are those of the last second or so, the oldest first.
	readings []reading
	// steadyFor is how long demand has gone on since it last jumped.
	steadyFor int64
	// lastHigh bounds the rate between the last two readings.
	lastHigh float64
}

// estimate is a demand, in cost for each second.
type estimate struct {
	// recent is the average, corrected by the latest readings.
	recent float64
	// usual is the same, but leaves out a fall that may be only a pause.
	usual float64
}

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

// trends has those of the counters that a node has read of late.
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
