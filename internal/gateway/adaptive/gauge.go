package adaptive

import (
	"math"
	"time"
)

const (
	leastLimit = 2
	// Cohorts are small where speed matters, and large where the limit is steered by them.
	watchSize, probeSize, steerSize = 16, 128, 256
	// After cohortTime, watchSize calls are enough for any.
	cohortTime = 2 * time.Second

	// Less concurrency or latency than this is never taken for saturation.
	leastSaturation, leastLatency = 32, 0.02

	// The limit is steered to where latency is this many times that of an idle upstream, and a millisecond.
	tolerance, slack = 1.5, 0.001
	probeEvery       = 20 * time.Second
	// The limit is lifted once no call has had to wait for this long.
	liftAfter = 10 * time.Second
)

// gauge finds the limit, in three modes.
//
// With no limit, it watches for saturation: latency that twice in a row rises in
// step with a doubling of concurrency. A burst, or a slower endpoint, moves only
// one of the two. It then probes, halving the limit for as long as latency falls,
// which gives the latency of an idle upstream. By that it steers, until the next probe.
type gauge struct {
	// limit is 0 for none.
	limit      int
	throughput float64
	// needed is when a call last had to wait.
	needed time.Time

	enlisting        *cohort
	numbered, judged int
	// settling is how many calls are passed over after a jump of the limit, since they meet the old queue.
	settling int

	// mark is the point that the next is compared with.
	mark    point
	strikes int

	probing bool
	probeAt time.Time
	// idle is the latency without a queue, and aim the limit before rounding.
	idle, aim float64
}

// enlist gives the cohort of a call that meets that concurrency, or nil.
func (g *gauge) enlist(concurrency int) *cohort {
	if g.settling > 0 {
		g.settling--
		return nil
	}
	c := g.enlisting
	size := watchSize
	if c == nil || c.full && g.limit == 0 {
		g.numbered++
		c = &cohort{number: g.numbered, began: time.Now(), times: make([]time.Duration, 0, watchSize)}
		g.enlisting = c
	} else if c.full {
		return nil
	}
	if g.probing {
		size = probeSize
	} else if g.limit > 0 {
		size = steerSize
	}
	c.size = c.size + 1
	c.enlisted = c.enlisted + 1
	c.concurrency = c.concurrency + concurrency
	c.full = c.size >= size || c.size >= watchSize && time.Since(c.began) >= cohortTime
	return c
}

func (g *gauge) record(c *cohort, outcome Outcome, took time.Duration) {
	if c == nil || c.number <= g.judged {
		return
	}
	if outcome == Unmeasured || outcome == Abandoned && took.Seconds() < 2*g.mark.latency {
		c.size--
	} else {
		c.times = append(c.times, took)
		if outcome == TimedOut {
			c.timeouts++
		}
	}
	if c == g.enlisting && c.size < watchSize/2 {
		c.full = false // too few are left to judge by
	}
	p, ok := c.measure()
	if !ok || c.size < watchSize/2 {
		return
	}
	g.judged = c.number
	switch {
	case g.limit == 0:
		g.watch(p, c.timedOut())
	case g.probing:
		g.probe(p, c.timedOut())
	default:
		g.steer(p, c.timedOut())
	}
	if g.limit > 0 || c == g.enlisting {
		g.enlisting = nil
		g.judged = g.numbered
	}
}

func (g *gauge) watch(p point, timedOut bool) {
	switch rise := p.concurrency / g.mark.concurrency; {
	case g.mark.concurrency < watchSize/2 || rise < 0.7:
		g.mark = p
		g.strikes = 0
	case rise < 1.9:
		if p.latency > 2*rise*g.mark.latency || p.latency < g.mark.latency/2 {
			g.mark.latency = p.latency // it moved by itself
		}
	case !timedOut && p.latency < g.mark.latency*math.Pow(rise, 0.7):
		g.mark = p
		g.strikes = 0
	default:
		g.mark = p
		g.strikes = g.strikes + 1
		if g.strikes >= 2 && p.concurrency >= leastSaturation && p.latency >= leastLatency {
			g.idle, g.needed, g.throughput = 0, time.Now(), p.concurrency/p.latency
			g.halve(p, timedOut)
		}
	}
}

func (g *gauge) setLimit(limit float64) {
	g.aim = max(limit, leastLimit)
	g.limit = int(math.Ceil(g.aim))
}

func (g *gauge) halve(p point, timedOut bool) {
	g.mark = p
	g.probing = true
	if timedOut {
		g.mark.latency = math.Inf(1) // the true one is not known, so the next is a fall
	}
	g.setLimit(p.concurrency / 2)
	g.settling = g.limit
}

func (g *gauge) probe(p point, timedOut bool) {
	// Under a queue latency halves too, and without one it stays. Chance moves it by a fifth.
	agrees := p.latency > 0.7*g.idle && p.latency < 1.4*g.idle
	fell := p.latency < 0.7*g.mark.latency && (!agrees || p.latency < 0.55*g.mark.latency && g.mark.latency > 2*g.idle)
	g.throughput = max(g.throughput, p.concurrency/p.latency)
	if (fell || timedOut) && g.limit > leastLimit {
		g.halve(p, timedOut)
		return
	}
	// A finding is checked soon, until two agree, and is then more exact together with the last.
	pause := max(probeEvery, time.Duration(50*p.latency*float64(time.Second)))
	if agrees {
		p.latency = (p.latency + g.idle) / 2
	} else {
		p.latency = min(p.latency, (p.latency+g.mark.latency)/2)
		pause = pause / 3
	}
	g.idle, g.probing, g.probeAt = p.latency, false, time.Now().Add(pause)
	g.setLimit(g.mark.concurrency)
	g.settling = g.limit
}

func (g *gauge) steer(p point, timedOut bool) {
	g.throughput = p.concurrency / p.latency
	// If less concurrency has brought no less latency, the upstream has become slower by itself.
	if p.concurrency < 0.8*g.mark.concurrency && p.latency > 0.9*g.mark.latency && p.latency > tolerance*g.idle &&
		!timedOut {
		g.idle = p.latency
	}
	gain := (tolerance*g.idle + slack) / p.latency
	isBound := p.concurrency > 0.8*g.aim
	if gain >= 1 || p.concurrency < 0.8*g.mark.concurrency {
		g.mark = p
	}
	switch {
	case timedOut || isBound && p.latency > g.idle && time.Now().After(g.probeAt):
		g.halve(p, timedOut)
	case gain < 1 && (isBound || gain < 0.5):
		g.setLimit(g.aim * math.Cbrt(max(gain, 0.125)))
	case gain >= 1 && isBound:
		g.setLimit(g.aim * min(gain, 2))
	}
}
