package breaker

import "time"

// slowWatch marks a call as slow when its time has passed. Watches are reused, so that a call
// allocates nothing.
type slowWatch struct {
	timer  *time.Timer
	pass   Pass
	marked chan Pass
}

func (b *Breaker) watchForSlow(pass Pass) *slowWatch {
	if w, ok := b.watches.Get().(*slowWatch); ok {
		w.pass = pass
		w.timer.Reset(b.options.SlowAfter)
		return w
	}
	w := &slowWatch{pass: pass, marked: make(chan Pass, 1)}
	w.timer = time.AfterFunc(b.options.SlowAfter, func() { w.marked <- w.pass.MarkSlow() })
	return w
}

// stop gives the pass to report on. The watch must not be used afterwards.
func (w *slowWatch) stop() Pass {
	pass := w.pass
	if !w.timer.Stop() {
		pass = <-w.marked
	}
	if pass.breaker != nil {
		pass.breaker.watches.Put(w)
	}
	return pass
}
