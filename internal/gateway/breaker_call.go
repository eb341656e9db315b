package gateway

import (
	"sync"
	"time"

	"github.com/weirhq/weir/breaker"
)

// breakerCall is one call's dealings with its upstream's breaker. It reports at once what cannot
// wait for the call's end.
type breakerCall struct {
	upstream *upstream

	mu   sync.Mutex
	pass breaker.Pass
	// gaveWay says that the call was given a probe's place, and has left it to others.
	gaveWay, hasEnded bool
	timer             *time.Timer
}

// While a breaker is half open, so many uploads may begin at once, and then one at each spacing.
const halfOpenUploads, uploadSpacing = 3, 100 * time.Millisecond

// probeTime is how long a probe that is not answered keeps its place, where no call counts as slow.
// A client could otherwise hold it by asking for something that takes long.
const probeTime = 5 * time.Second

// giveWay is for a call whose body is still to come, and reports whether it may go ahead. Its client
// decides how long that takes, so it holds no probe's place meanwhile.
func (b *breakerCall) giveWay() bool {
	u := b.upstream
	if u.Breaker == nil || u.breaker.State() != breaker.HalfOpen {
		return true
	}
	b.leavePlace()
	return u.uploads.Allow()
}

// watch starts the timer for a slow call if the breaker has that rule, and otherwise for a probe.
func (b *breakerCall) watch(w *watchdog) {
	settings := b.upstream.Breaker
	if settings == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	switch {
	case settings.SlowAfter > 0:
		b.timer = time.AfterFunc(settings.SlowAfter, func() { b.markIfSlow(w) })
	case b.upstream.breaker.State() == breaker.HalfOpen:
		b.timer = time.AfterFunc(probeTime, b.leavePlace)
	}
}

// leavePlace lets another call be the probe.
func (b *breakerCall) leavePlace() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.hasEnded {
		b.pass.ReportTook(breaker.Neutral, 0)
		b.pass = breaker.Pass{}
		b.gaveWay = true
	}
}

// markIfSlow counts a call as slow once the upstream has had it for that long, and else looks again.
func (b *breakerCall) markIfSlow(w *watchdog) {
	b.mu.Lock()
	defer b.mu.Unlock()
	left := b.upstream.Breaker.SlowAfter - w.upstreamsTime()
	switch {
	case b.hasEnded:
	case left > 0:
		b.timer.Reset(left)
	default:
		b.pass = b.pass.MarkSlow()
	}
}

// end reports the call. One that gave way still counts if there is a place for it now, so that
// an upstream which gets only uploads can close its breaker too.
func (b *breakerCall) end(verdict breaker.Result, took time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.hasEnded = true
	if b.timer != nil {
		b.timer.Stop()
	}
	if b.gaveWay && verdict != breaker.Neutral {
		var hasPlace bool
		b.pass, hasPlace = b.upstream.breaker.Allow()
		// The places of an upstream that hangs are always taken.
		if !hasPlace && verdict == breaker.Failure {
			b.upstream.breaker.Trip()
		}
	}
	b.pass.ReportTook(verdict, took)
}
