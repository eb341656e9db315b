// Package adaptive limits the calls in progress to an upstream to what it can
// take, which it finds from their latency, and sheds the rest by priority.
package adaptive

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"time"
)

// MaxPriority is served first, and 0 is shed first.
const MaxPriority = 9

const (
	// For this long after shedding, the line is kept short, since a standing one only adds delay.
	sheddingLasts, shortWait = time.Second, 100 * time.Millisecond
	// So many callers leaving the line within that time say that it is too long for them.
	manyLeaving = 20
	maxWaiting  = 10_000
)

// ErrShed says that the upstream has no room for a call.
var ErrShed = errors.New("the upstream is overloaded")

// Limiter holds no call back until the upstream shows that it is saturated. It is safe for concurrent use.
type Limiter struct {
	maxWait time.Duration

	mu                sync.Mutex
	gauge             gauge
	inFlight, waiting int
	lines             [MaxPriority + 1]list.List
	shedAt, leftSince time.Time
	left              int
}

// New gives a limiter at which a call waits for no longer than maxWait.
func New(maxWait time.Duration) *Limiter { return &Limiter{maxWait: maxWait} }

// Permit is the leave for one call. End it once. The zero Permit can be ended, to no effect.
type Permit struct {
	limiter *Limiter
	cohort  *cohort
	// unlimited says that there was no limit when it was given.
	unlimited bool
}

type waiter struct {
	line   *list.List
	place  *list.Element
	answer chan Permit
}

// Acquire waits for no more than half of the time until the call must be answered.
// It fails with ErrShed, or the context's error.
func (l *Limiter) Acquire(ctx context.Context, priority int, by time.Time) (Permit, error) {
	l.mu.Lock()
	l.liftIfIdle()
	if l.hasRoom() && l.waiting == 0 {
		defer l.mu.Unlock()
		return l.admit(), nil
	}
	w := &waiter{line: &l.lines[min(max(priority, 0), MaxPriority)], answer: make(chan Permit, 1)}
	w.place, l.waiting, l.gauge.needed = w.line.PushBack(w), l.waiting+1, time.Now()
	for l.waiting > l.lineRoom() {
		l.shedOne()
	}
	l.mu.Unlock()

	timer := time.NewTimer(min(l.maxWait, time.Until(by)/2))
	defer timer.Stop()
	var p Permit
	select {
	case p = <-w.answer:
	case <-timer.C:
		p = l.leave(w)
	case <-ctx.Done():
		l.leave(w).End(Unmeasured, 0)
		return Permit{}, ctx.Err()
	}
	if p.limiter == nil {
		return p, ErrShed
	}
	return p, nil
}

func (l *Limiter) liftIfIdle() {
	if g := &l.gauge; g.limit > 0 && l.waiting == 0 && time.Since(g.needed) > liftAfter {
		*g = gauge{numbered: g.numbered, judged: g.numbered}
	}
}

func (l *Limiter) hasRoom() bool { return l.gauge.limit == 0 || l.inFlight < l.gauge.limit }

func (l *Limiter) admit() Permit {
	l.inFlight++
	return Permit{l, l.gauge.enlist(l.inFlight), l.gauge.limit == 0}
}

// lineRoom is how many calls the upstream gets through in the time that they may wait.
func (l *Limiter) lineRoom() int {
	wait := l.maxWait
	if time.Since(l.shedAt) < sheddingLasts {
		wait = min(wait/10, shortWait)
	}
	return min(max(int(l.gauge.throughput*wait.Seconds()), l.gauge.limit), maxWaiting)
}

// shedOne takes the oldest of the lowest priority, so that those who are served have waited little.
func (l *Limiter) shedOne() {
	for i := range l.lines {
		if first := l.lines[i].Front(); first != nil {
			l.shedAt = time.Now()
			l.answer(first.Value.(*waiter), Permit{})
			return
		}
	}
}

func (l *Limiter) answer(w *waiter, p Permit) {
	w.line.Remove(w.place)
	w.place = nil
	l.waiting = l.waiting - 1
	w.answer <- p
}

// leave gives any permit that came at the last moment.
func (l *Limiter) leave(w *waiter) Permit {
	l.mu.Lock()
	defer l.mu.Unlock()
	if w.place != nil {
		l.answer(w, Permit{})
		if time.Since(l.leftSince) > sheddingLasts {
			l.left, l.leftSince = 0, time.Now()
		}
		l.left++
		if l.left >= manyLeaving {
			l.shedAt = time.Now()
		}
	}
	return <-w.answer
}

// Outcome is how a call ended.
type Outcome uint8

// Unmeasured says nothing of the upstream's speed, and Abandoned only that the call would have taken longer.
const (
	Answered Outcome = iota
	TimedOut
	Abandoned
	Unmeasured
)

// End frees the permit. It reports whether the call was let into a flood that has
// since been stemmed, so that its timeout says nothing of the upstream's health.
func (p Permit) End(outcome Outcome, took time.Duration) (inFlood bool) {
	l := p.limiter
	if l == nil {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inFlight--
	if l.waiting > 0 {
		l.gauge.needed = time.Now()
	}
	l.gauge.record(p.cohort, outcome, took)
	for i := MaxPriority; l.waiting > 0 && l.hasRoom(); {
		if first := l.lines[i].Front(); first != nil {
			l.answer(first.Value.(*waiter), l.admit())
		} else {
			i--
		}
	}
	return p.unlimited && l.gauge.limit > 0
}

// Status gives a limit of 0 while there is none.
func (l *Limiter) Status() (limit, inFlight int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.liftIfIdle()
	return l.gauge.limit, l.inFlight
}
