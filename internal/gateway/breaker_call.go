package gateway

import (
	"sync"
	"time"

	"github.com/weirhq/weir/breaker"
)

// No client may keep a half-open breaker from closing. A client could hold a probe's place with a
// slow upload or a slow endpoint, or take it again and again and hang up. So such calls give up
// their places, and a few extra calls pass beside the probes.
const (
	// At most extraBurst extra calls begin at once, and then one in each extraSpacing.
	extraBurst   = 3
	extraSpacing = 100 * time.Millisecond
	// probeTime is how long an unanswered probe keeps its place where no call counts as slow. It is
	// also how long extra calls pass after a client has abandoned a probe.
	probeTime = 5 * time.Second
)

// breakerCall is one call's dealings with its upstream's breaker. It reports at once what cannot
// wait for the call's end.
type breakerCall struct {
	upstream *upstream

	mu   sync.Mutex
	pass breaker.Pass
	// isProbe says that the call holds a probe's place.
	isProbe  bool
	hasEnded bool
	timer    *time.Timer
}

// askBreaker returns nil if the call must not be made. isUpload says that its body is still to come.
func (u *upstream) askBreaker(isUpload bool) *breakerCall {
	pass, isAllowed := u.breaker.Allow()
	state := u.breaker.State()
	b := &breakerCall{upstream: u, pass: pass}
	if u.Breaker == nil || state != breaker.HalfOpen {
		// Without a breaker of its own, an upstream refuses calls only while it is forced open.
		if isAllowed || u.Breaker == nil && state != breaker.Open {
			return b
		}
		return nil
	}
	b.isProbe = isAllowed
	if isAllowed && !isUpload {
		return b
	}
	b.leavePlace()
	wasAbandoned := time.Since(time.UnixMilli(u.probeAbandoned.Load())) < probeTime
	if (isAllowed || wasAbandoned) && u.extras.Allow() {
		return b
	}
	return nil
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
	case b.isProbe:
		b.timer = time.AfterFunc(probeTime, b.leavePlace)
	}
}

// leavePlace lets another call be the probe. This one's result still counts.
func (b *breakerCall) leavePlace() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.hasEnded {
		b.pass.ReportTook(breaker.Neutral, 0)
		b.pass = b.upstream.breaker.Extra()
		b.isProbe = false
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

// end reports the call. isAbandoned says that its client has left.
func (b *breakerCall) end(verdict breaker.Result, took time.Duration, isAbandoned bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.hasEnded = true
	if b.timer != nil {
		b.timer.Stop()
	}
	if b.isProbe && isAbandoned {
		b.upstream.probeAbandoned.Store(time.Now().UnixMilli())
	}
	b.pass.ReportTook(verdict, took)
}
