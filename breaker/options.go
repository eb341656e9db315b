package breaker

import (
	"cmp"
	"errors"
	"time"
)

// longest keeps sums of times far from overflow.
const longest = 100 * 365 * 24 * time.Hour

// Options configure a [Breaker]. It opens when any of its three rules is met by
// the calls within Window. With no rule set, ErrorRatio is 0.5.
type Options struct {
	// ErrorRatio is the share of calls that failed, from 0 to 1.
	ErrorRatio float64
	// ErrorCount is how many failed.
	ErrorCount int
	// SlowRatio is the share that took SlowAfter or longer. A slow probe then counts as a failed one.
	SlowRatio float64
	SlowAfter time.Duration

	// MinCalls is how many calls a rule needs. By default a ratio needs 10, and ErrorCount no more than itself.
	MinCalls int
	// Window is 10 seconds by default, and slides by a tenth of itself.
	Window time.Duration

	// After OpenFor (5 seconds) it lets Probes (3) calls through, and closes if all succeed.
	OpenFor time.Duration
	Probes  int
	// ProbeTimeout (30 seconds) is when probes that have not reported are replaced.
	ProbeTimeout time.Duration

	// OnChange hears of each new state, in order. It must be quick, and must not call the breaker.
	OnChange func(State)
}

func (o *Options) complete() error {
	isShare := func(ratio float64) bool { return ratio >= 0 && ratio <= 1 }
	switch {
	case !isShare(o.ErrorRatio) || !isShare(o.SlowRatio):
		return errors.New("breaker: ErrorRatio and SlowRatio must be from 0 to 1")
	case min(o.ErrorCount, o.MinCalls, o.Probes) < 0 || min(o.SlowAfter, o.Window, o.OpenFor, o.ProbeTimeout) < 0:
		return errors.New("breaker: no count or time can be negative")
	case (o.SlowRatio == 0) != (o.SlowAfter == 0):
		return errors.New("breaker: SlowRatio and SlowAfter must be given together")
	}
	if o.ErrorRatio == 0 && o.ErrorCount == 0 && o.SlowRatio == 0 {
		o.ErrorRatio = 0.5
	}
	o.Window, o.Probes = cmp.Or(o.Window, 10*time.Second), cmp.Or(o.Probes, 3)
	o.OpenFor, o.ProbeTimeout = min(
		cmp.Or(o.OpenFor, 5*time.Second),
		longest,
	), min(
		cmp.Or(o.ProbeTimeout, 30*time.Second),
		longest,
	)
	return nil
}

func (o *Options) trips(c counts) bool {
	if c.failures == 0 && c.slow == 0 {
		return false
	}
	// Dividing is exact where multiplying is not: 0.07 × 100 is above 7.
	reaches := func(n int, ratio float64) bool {
		return ratio > 0 && c.calls >= cmp.Or(o.MinCalls, 10) && float64(n)/float64(c.calls) >= ratio
	}
	return reaches(c.failures, o.ErrorRatio) || reaches(c.slow, o.SlowRatio) ||
		o.ErrorCount > 0 && c.failures >= o.ErrorCount && c.calls >= o.MinCalls
}
