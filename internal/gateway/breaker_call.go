package gateway

import (
	"sync"
	"time"

	"github.com/weirhq/weir/breaker"
)

// breakerCall is one call's dealings with its upstream's breaker. Its timers report what cannot
// wait for the call's end.
type breakerCall struct {
	upstream *upstream

	mu   sync.Mutex
	pass breaker.Pass
	// gaveWay says that the call was a probe, and has left its place to others.
	gaveWay, hasEnded      bool
	slowTimer, uploadTimer *time.Timer
}

// watch starts the timers that the call needs, if any.
func (b *breakerCall) watch(w *watchdog, isUpload bool) {
	settings := b.upstream.Breaker
	if settings == nil {
		return
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if settings.SlowAfter > 0 {
		b.slowTimer = time.AfterFunc(settings.SlowAfter, func() { b.markIfSlow(w) })
	}
	if isUpload && b.upstream.breaker.State() == breaker.HalfOpen {
		b.uploadTimer = time.AfterFunc(slowUpload, func() { b.giveWayIfUploading(w) })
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
		b.slowTimer.Reset(left)
	default:
		b.pass = b.pass.MarkSlow()
	}
}

// giveWayIfUploading keeps a client that sends slowly from holding a probe.
func (b *breakerCall) giveWayIfUploading(w *watchdog) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.hasEnded && w.isUploading() {
		b.pass.ReportTook(breaker.Neutral, 0)
		b.pass, b.gaveWay = breaker.Pass{}, true
	}
}

// end reports the call. One that gave way still counts if there is a place for it now, so that
// an upstream which gets only uploads can close its breaker too.
func (b *breakerCall) end(verdict breaker.Result, took time.Duration) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.hasEnded = true
	for _, timer := range [...]*time.Timer{b.slowTimer, b.uploadTimer} {
		if timer != nil {
			timer.Stop()
		}
	}
	if b.gaveWay && verdict != breaker.Neutral {
		b.pass, _ = b.upstream.breaker.Allow()
	}
	b.pass.ReportTook(verdict, took)
}
