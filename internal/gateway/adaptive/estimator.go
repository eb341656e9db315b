package adaptive

import (
	"math"
	"time"
)

const (
	minLimit = 2
	// These are the numbers of calls in one latency sample: while there is no limit, while probing
	// for the idle latency, and while adjusting the limit. A sample is small where a quick reaction
	// matters, and large where the limit is adjusted by its latency.
	watchSize = 16
	probeSize = 128
	steerSize = 256
	// After cohortTime, a group of sampled calls is complete in any mode once it has watchSize
	// calls.
	cohortTime = 2 * time.Second

	// An upstream is never considered saturated below this concurrency, or below this latency in
	// seconds.
	minSaturation = 32
	minLatency    = 0.02

	// The target latency is tolerance times the latency of the idle upstream, plus slack seconds.
	tolerance = 1.5
	slack     = 0.001
	// probeEvery is the usual time between two probes for the idle latency.
	probeEvery = 20 * time.Second
	// The limit is lifted once no call has had to wait for this long.
	liftAfter = 10 * time.Second
)

// estimator finds the concurrency limit from latency samples, each of which covers a cohort: a
// group of consecutive calls. The Limiter's mutex guards it. It is in one of three modes.
//
// While there is no limit, it watches for saturation: latency that twice in a row rises in step
// with a doubling of concurrency. A burst, or a slower endpoint, changes only one of the two.
//
// It then probes: it halves the limit for as long as latency falls, which reveals the latency of
// the idle upstream.
//
// Until the next probe, it steers: it adjusts the limit to keep latency near tolerance times the
// idle latency.
type estimator struct {
	// limit is the most calls in flight, or 0 for no limit.
	limit int
	// throughput is the number of calls that the upstream completes in a second.
	throughput float64
	// lastWait is when a call last had to wait.
	lastWait time.Time

	// current is the group of sampled calls that new calls join, or nil.
	current *cohort
	// numbered is the number of the newest cohort, or group of sampled calls. Cohorts up to the
	// number judged have been evaluated, and their remaining results are ignored.
	numbered, judged int
	// settling is the number of calls to leave unmeasured after a jump in the limit, since they
	// still meet the upstream's old queue.
	settling int

	// reference is the sample that the next one is compared with.
	reference sample
	// strikes counts the consecutive signs of saturation.
	strikes int

	probing bool
	probeAt time.Time
	// idle is the upstream's latency without a queue, in seconds.
	idle float64
	// aim is the limit before it is rounded up.
	aim float64
}

// assignCohort adds a call to the group of calls that is being sampled and returns that group, or
// nil if the call is not measured. concurrency is the number of calls in flight, including this
// one.
func (e *estimator) assignCohort(concurrency int) *cohort {
	if e.settling > 0 {
		e.settling--
		return nil
	}
	c := e.current
	size := watchSize
	if c == nil || c.full && e.limit == 0 {
		e.numbered++
		c = &cohort{number: e.numbered, began: time.Now(), times: make([]time.Duration, 0, watchSize)}
		e.current = c
	} else if c.full {
		return nil
	}
	if e.probing {
		size = probeSize
	} else if e.limit > 0 {
		size = steerSize
	}
	c.size++
	c.joined++
	c.concurrency += concurrency
	c.full = c.size >= size || c.size >= watchSize && time.Since(c.began) >= cohortTime
	return c
}

// record adds an ended call to c, the group that it is sampled with. Once enough of the group's
// calls have ended, it passes their sample to watch, probe or steer.
func (e *estimator) record(c *cohort, outcome Outcome, took time.Duration) {
	if c == nil || c.number <= e.judged {
		return
	}
	if outcome == Unmeasured || outcome == Abandoned && took.Seconds() < 2*e.reference.latency {
		c.size--
	} else {
		c.times = append(c.times, took)
		if outcome == TimedOut {
			c.timeouts++
		}
	}
	if c == e.current && c.size < watchSize/2 {
		c.full = false // too few calls still count, so the cohort takes more
	}
	s, ok := c.measure()
	if !ok || c.size < watchSize/2 {
		return
	}
	e.judged = c.number
	switch {
	case e.limit == 0:
		e.watch(s, c.timedOut())
	case e.probing:
		e.probe(s, c.timedOut())
	default:
		e.steer(s, c.timedOut())
	}
	if e.limit > 0 || c == e.current {
		e.current = nil
		e.judged = e.numbered
	}
}

// watch looks for saturation while there is no limit, and starts to probe when it finds it.
func (e *estimator) watch(s sample, timedOut bool) {
	rise := s.concurrency / e.reference.concurrency
	switch {
	case e.reference.concurrency < watchSize/2 || rise < 0.7:
		e.reference = s
		e.strikes = 0
	case rise < 1.9:
		if s.latency > 2*rise*e.reference.latency || s.latency < e.reference.latency/2 {
			e.reference.latency = s.latency // the latency changed for a reason other than concurrency
		}
	case !timedOut && s.latency < e.reference.latency*math.Pow(rise, 0.7):
		e.reference = s
		e.strikes = 0
	default:
		e.reference = s
		e.strikes++
		if e.strikes >= 2 && s.concurrency >= minSaturation && s.latency >= minLatency {
			e.idle = 0
			e.lastWait = time.Now()
			e.throughput = s.concurrency / s.latency
			e.halve(s, timedOut)
		}
	}
}

func (e *estimator) setLimit(limit float64) {
	e.aim = max(limit, minLimit)
	e.limit = int(math.Ceil(e.aim))
}

// halve starts or continues the search for the upstream's idle latency, by setting the limit to
// half of the sample's concurrency.
func (e *estimator) halve(s sample, timedOut bool) {
	e.reference = s
	e.probing = true
	if timedOut {
		e.reference.latency = math.Inf(1) // the true latency is unknown, so any next sample counts as a fall
	}
	e.setLimit(s.concurrency / 2)
	e.settling = e.limit
}

// probe halves the limit again if the last halving lowered the latency. Otherwise it records the
// idle latency, undoes the last halving, and starts to steer.
func (e *estimator) probe(s sample, timedOut bool) {
	// If the upstream was queueing, halving the limit halves the latency too. Otherwise the latency
	// stays the same, apart from noise of about a fifth.
	agrees := s.latency > 0.7*e.idle && s.latency < 1.4*e.idle
	fell := s.latency < 0.7*e.reference.latency &&
		(!agrees || s.latency < 0.55*e.reference.latency && e.reference.latency > 2*e.idle)
	e.throughput = max(e.throughput, s.concurrency/s.latency)
	if (fell || timedOut) && e.limit > minLimit {
		e.halve(s, timedOut)
		return
	}
	// The next probe comes sooner until two in a row agree on the idle latency. Two that agree are
	// averaged, which is more exact than either.
	pause := max(probeEvery, time.Duration(50*s.latency*float64(time.Second)))
	if agrees {
		s.latency = (s.latency + e.idle) / 2
	} else {
		s.latency = min(s.latency, (s.latency+e.reference.latency)/2)
		pause /= 3
	}
	e.idle = s.latency
	e.probing = false
	e.probeAt = time.Now().Add(pause)
	e.setLimit(e.reference.concurrency)
	e.settling = e.limit
}

// steer moves the limit toward the target latency. It starts a probe after timeouts, or when one is
// due.
func (e *estimator) steer(s sample, timedOut bool) {
	e.throughput = s.concurrency / s.latency
	// If lower concurrency has not lowered the latency, the upstream itself has become slower.
	if s.concurrency < 0.8*e.reference.concurrency && s.latency > 0.9*e.reference.latency &&
		s.latency > tolerance*e.idle &&
		!timedOut {
		e.idle = s.latency
	}
	gain := (tolerance*e.idle + slack) / s.latency
	isBound := s.concurrency > 0.8*e.aim
	if gain >= 1 || s.concurrency < 0.8*e.reference.concurrency {
		e.reference = s
	}
	switch {
	case timedOut || isBound && s.latency > e.idle && time.Now().After(e.probeAt):
		e.halve(s, timedOut)
	case gain < 1 && (isBound || gain < 0.5):
		e.setLimit(e.aim * math.Cbrt(max(gain, 0.125)))
	case gain >= 1 && isBound:
		e.setLimit(e.aim * min(gain, 2))
	}
}
