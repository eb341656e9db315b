package breaker

import (
	"cmp"
	"errors"
	"time"
)

// maxDuration caps durations, so that their sums cannot overflow.
const maxDuration = 100 * 365 * 24 * time.Hour

// Options configure a [Breaker]. The zero value is usable.
//
// There are three rules: ErrorRatio, ErrorCount and SlowRatio. The breaker opens as soon as the
// calls within Window meet any of them. A rule that is zero is off, but if all three are zero,
// ErrorRatio is 0.5.
type Options struct {
	// ErrorRatio opens the breaker when at least this fraction of calls has failed. It is from 0 to
	// 1.
	ErrorRatio float64
	// ErrorCount opens the breaker when at least this many calls have failed.
	ErrorCount int
	// SlowRatio opens the breaker when at least this fraction of calls has been slow. It is from 0
	// to 1. If it is set, a slow probe counts as a failed one.
	SlowRatio float64
	// SlowAfter is the latency from which a call is slow. It must be set together with SlowRatio.
	SlowAfter time.Duration

	// MinCalls is the number of calls that Window must hold before any rule applies. By default the
	// two ratios need 10 calls, and ErrorCount has no minimum.
	MinCalls int
	// Window is the period over which calls are counted. It slides forward in steps of a tenth of
	// its length. The default is 10 seconds.
	Window time.Duration

	// OpenFor is how long the breaker stays open before it lets probes through. The default is 5
	// seconds.
	OpenFor time.Duration
	// Probes is the number of trial calls that must succeed for the breaker to close. The default
	// is 3.
	Probes int
	// ProbeTimeout is how long the breaker waits for probes to report before it lets new ones take
	// their place. The default is 30 seconds.
	ProbeTimeout time.Duration

	// OnChange, if not nil, is called with each new state, in order. It runs while the breaker's
	// lock is held, so it must return quickly and must not call the breaker.
	OnChange func(State)
}

// validateAndFill checks the options, and fills in the defaults.
func (o *Options) validateAndFill() error {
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
	o.Window = cmp.Or(o.Window, 10*time.Second)
	o.Probes = cmp.Or(o.Probes, 3)
	o.OpenFor = min(cmp.Or(o.OpenFor, 5*time.Second), maxDuration)
	o.ProbeTimeout = min(cmp.Or(o.ProbeTimeout, 30*time.Second), maxDuration)
	return nil
}

// trips reports whether the counts meet any of the rules for opening the breaker.
func (o *Options) trips(c counts) bool {
	if c.failures == 0 && c.slow == 0 {
		return false
	}
	// The count is divided, since multiplying the ratio would round wrongly: in floating point,
	// 0.07 × 100 is above 7.
	reaches := func(n int, ratio float64) bool {
		return ratio > 0 && c.calls >= cmp.Or(o.MinCalls, 10) && float64(n)/float64(c.calls) >= ratio
	}
	return reaches(c.failures, o.ErrorRatio) || reaches(c.slow, o.SlowRatio) ||
		o.ErrorCount > 0 && c.failures >= o.ErrorCount && c.calls >= o.MinCalls
}
