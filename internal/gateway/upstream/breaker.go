package upstream

import (
	"cmp"
	"log/slog"
	"sync"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/gateway/config"
)

// A half-open breaker has a fixed number of places for probes, and no client may keep it from
// closing. A client could occupy a place with a slow upload or a slow endpoint, or take one again
// and again and hang up. So such calls give up their places, and a few extra calls pass beside the
// probes.
const (
	// Beside a half-open breaker's probes, at most extraBurst extra calls begin at once, and then
	// one in each extraSpacing.
	extraBurst   = 3
	extraSpacing = 100 * time.Millisecond
	// ProbeTime is how long an unanswered probe keeps its place if the breaker has no rule for slow
	// calls. It is also how long extra calls pass after a client has abandoned a probe.
	ProbeTime = 5 * time.Second
)

// newBreaker returns the upstream's breaker, which logs when it opens and closes.
func newBreaker(settings *config.Upstream, events *event.Sink) (*breaker.Breaker, error) {
	name := slog.String(event.UpstreamKey, settings.Name)
	options := *cmp.Or(settings.Breaker, &breaker.Options{Probes: 1})
	// isOpen stays true while the breaker is half-open, so that a failed probe is not logged.
	isOpen := false
	options.OnChange = func(state breaker.State) {
		if state == breaker.Open && !isOpen {
			events.Emit(slog.LevelError, event.BreakerOpened, name)
		} else if state == breaker.Closed {
			events.Emit(slog.LevelInfo, event.BreakerClosed, name)
		}
		isOpen = state != breaker.Closed
	}
	return breaker.New(options)
}

// HasAbandonedProbe reports whether a client has hung up on a probe within the last ProbeTime.
func (u *Upstream) HasAbandonedProbe() bool {
	return time.Since(time.UnixMilli(u.probeAbandoned.Load())) < ProbeTime
}

// breakerCall reports one call to its upstream's breaker. Besides the final result, it reports what
// cannot wait for the call's end: that the call is slow, or gives up its place as a probe.
type breakerCall struct {
	upstream *Upstream

	mu   sync.Mutex
	pass breaker.Pass
	// isProbe is true if the call is one of a half-open breaker's limited number of probes.
	isProbe  bool
	hasEnded bool
	timer    *time.Timer
}

// askBreaker asks the breaker to admit a call, and returns the handle on which to report the
// result, or nil if the call is refused. isUpload is true if the call's body is still arriving from
// the client.
func (u *Upstream) askBreaker(isUpload bool) *breakerCall {
	pass, isAllowed := u.Circuit.Allow()
	state := u.Circuit.State()
	b := &breakerCall{upstream: u, pass: pass}
	if u.Breaker == nil || state != breaker.HalfOpen {
		// Without a configured breaker, an upstream refuses calls only while it is forced open.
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
	if (isAllowed || u.HasAbandonedProbe()) && u.extras.Allow() {
		return b
	}
	return nil
}

// watch starts a timer that marks the call as slow, if the breaker has SlowAfter set. Otherwise, if
// the call is one of a half-open breaker's few trial calls (probes), the timer lets another call
// become a probe once this one has run for ProbeTime.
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
		b.timer = time.AfterFunc(ProbeTime, b.leavePlace)
	}
}

// leavePlace lets another call be the probe. This call's result still counts.
func (b *breakerCall) leavePlace() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !b.hasEnded {
		b.pass.ReportTook(breaker.Neutral, 0)
		b.pass = b.upstream.Circuit.Extra()
		b.isProbe = false
	}
}

// markIfSlow counts the call as slow if it has been waiting on the upstream for SlowAfter.
// Otherwise it sets the timer for the time that is left.
func (b *breakerCall) markIfSlow(w *watchdog) {
	b.mu.Lock()
	defer b.mu.Unlock()
	left := b.upstream.Breaker.SlowAfter - w.upstreamTime()
	switch {
	case b.hasEnded:
	case left > 0:
		b.timer.Reset(left)
	default:
		b.pass = b.pass.MarkSlow()
	}
}

// end reports the call's result. isAbandoned is true if its client has hung up.
func (b *breakerCall) end(verdict breaker.Result, latency time.Duration, isAbandoned bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.hasEnded = true
	if b.timer != nil {
		b.timer.Stop()
	}
	if b.isProbe && isAbandoned {
		b.upstream.probeAbandoned.Store(time.Now().UnixMilli())
	}
	b.pass.ReportTook(verdict, latency)
}
