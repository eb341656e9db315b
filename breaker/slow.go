package breaker

import "time"

// keptWatches is the most that wait for their next use.
const keptWatches = 256

// slowWatch marks a call as slow when its time has passed. Watches are reused, so that a call
// allocates nothing.
type slowWatch struct {
	timer  *time.Timer
	pass   Pass
	marked chan Pass
}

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

// endWatch gives the pass to report on. The watch must not be used afterwards.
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
