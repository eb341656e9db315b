package breaker

import "time"

// keptWatches is the most idle slow-call timers that a breaker keeps for reuse.
const keptWatches = 256

// slowWatch is a timer that marks a running call as slow once SlowAfter has passed. Watches are
// reused, so that a call allocates nothing.
type slowWatch struct {
	timer  *time.Timer
	pass   Pass
	marked chan Pass
}

// watchForSlow starts a timer that marks the call as slow after SlowAfter. The caller must stop the
// timer with endWatch.
func (b *Breaker) watchForSlow(pass Pass) *slowWatch {
	select {
	case w := <-b.watches:
		w.pass = pass
		w.timer.Reset(b.options.SlowAfter)
		return w
	default:
	}
	w := &slowWatch{pass: pass, marked: make(chan Pass, 1)}
	w.timer = time.AfterFunc(b.options.SlowAfter, func() { w.marked <- w.pass.MarkSlow() })
	return w
}

// endWatch stops a watch, and returns the Pass on which to report the call. The watch must not be
// used afterwards.
func (b *Breaker) endWatch(w *slowWatch) Pass {
	pass := w.pass
	if !w.timer.Stop() {
		pass = <-w.marked
	}
	select {
	case b.watches <- w:
	default:
	}
	return pass
}
