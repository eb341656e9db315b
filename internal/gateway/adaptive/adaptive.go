// Package adaptive is an adaptive concurrency limiter. It infers from latency how many calls an
// upstream can handle at once, queues the calls beyond that limit, and sheds the excess by
// priority.
//
// adaptive.go has the Limiter and its wait queues, estimator.go finds the limit, and cohort.go
// takes the latency samples.
package adaptive

import (
	"container/list"
	"context"
	"errors"
	"sync"
	"time"
)

// MaxPriority is the highest priority, whose calls are admitted first. Calls of priority 0 are shed
// first.
const MaxPriority = 9

const (
	// For sheddingLasts after a call is shed, the queue holds at most shortWait's worth of calls,
	// since a standing queue only adds delay.
	sheddingLasts = time.Second
	shortWait     = 100 * time.Millisecond
	// If manyLeaving callers give up waiting within sheddingLasts, the queue is too long for them,
	// and is shortened as if a call had been shed.
	manyLeaving = 20
	// maxWaiting is the most calls that may wait.
	maxWaiting = 10_000
)

// ErrShed is returned by Acquire for a call that is turned away because the upstream is overloaded.
var ErrShed = errors.New("the upstream is overloaded")

// Limiter limits the calls in flight to one upstream. It sets no limit until the upstream's latency
// shows that it is saturated, and lifts the limit once calls no longer have to wait. It is safe for
// concurrent use.
type Limiter struct {
	maxWait time.Duration

	mu                sync.Mutex
	estimator         estimator
	inFlight, waiting int
	// queues holds a FIFO queue of waiters for each priority.
	queues [MaxPriority + 1]list.List
	// shedAt is when a call was last shed, or when too many callers last gave up.
	shedAt time.Time
	// left counts the callers that have given up waiting since leftSince.
	left      int
	leftSince time.Time
}

// New returns a Limiter at which a call waits for at most maxWait.
func New(maxWait time.Duration) *Limiter { return &Limiter{maxWait: maxWait} }

// Permit is the permission for one call. Call End exactly once when the call is over. End does
// nothing on the zero Permit.
type Permit struct {
	limiter *Limiter
	cohort  *cohort
	// unlimited is true if there was no limit when the call was admitted.
	unlimited bool
}

// waiter is a call that waits for a permit.
type waiter struct {
	queue *list.List
	// element is the waiter's place in its queue, or nil once it has been removed.
	element *list.Element
	// result receives the permit, or the zero Permit if the call is shed.
	result chan Permit
}

// Acquire returns a permit for a call whose response is due at the time by. If the limit has been
// reached, it blocks for at most maxWait, and at most half of the time until by. It returns ErrShed
// if the wait runs out or the queue overflows, and ctx.Err() if ctx ends. The priority is clamped
// to the range from 0 to MaxPriority.
func (l *Limiter) Acquire(ctx context.Context, priority int, by time.Time) (Permit, error) {
	l.mu.Lock()
	l.liftIfIdle()
	if l.hasRoom() && l.waiting == 0 {
		defer l.mu.Unlock()
		return l.admit(), nil
	}
	w := &waiter{queue: &l.queues[min(max(priority, 0), MaxPriority)], result: make(chan Permit, 1)}
	w.element = w.queue.PushBack(w)
	l.waiting++
	l.estimator.lastWait = time.Now()
	for l.waiting > l.queueCapacity() {
		l.shedOne()
	}
	l.mu.Unlock()

	timer := time.NewTimer(min(l.maxWait, time.Until(by)/2))
	defer timer.Stop()
	var p Permit
	select {
	case p = <-w.result:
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

// liftIfIdle removes the limit if no call has had to wait for liftAfter. The caller must hold l.mu.
func (l *Limiter) liftIfIdle() {
	e := &l.estimator
	if e.limit > 0 && l.waiting == 0 && time.Since(e.lastWait) > liftAfter {
		*e = estimator{numbered: e.numbered, judged: e.numbered}
	}
}

func (l *Limiter) hasRoom() bool { return l.estimator.limit == 0 || l.inFlight < l.estimator.limit }

// admit counts a call as in flight, and returns its permit. The caller must hold l.mu.
func (l *Limiter) admit() Permit {
	l.inFlight++
	return Permit{l, l.estimator.assignCohort(l.inFlight), l.estimator.limit == 0}
}

// queueCapacity returns how many calls may wait: as many as the upstream completes within the time
// that a call may wait. The caller must hold l.mu.
func (l *Limiter) queueCapacity() int {
	wait := l.maxWait
	if time.Since(l.shedAt) < sheddingLasts {
		wait = min(wait/10, shortWait)
	}
	return min(max(int(l.estimator.throughput*wait.Seconds()), l.estimator.limit), maxWaiting)
}

// shedOne sheds the oldest waiter of the lowest priority. Taking the oldest means that the calls
// which are admitted have waited little. The caller must hold l.mu.
func (l *Limiter) shedOne() {
	for i := range l.queues {
		if first := l.queues[i].Front(); first != nil {
			l.shedAt = time.Now()
			l.dequeue(first.Value.(*waiter), Permit{})
			return
		}
	}
}

// dequeue removes a waiter from its queue, and sends it p. The caller must hold l.mu.
func (l *Limiter) dequeue(w *waiter, p Permit) {
	w.queue.Remove(w.element)
	w.element = nil
	l.waiting--
	w.result <- p
}

// leave removes a waiter that has given up. It returns the permit if one was granted at the last
// moment, and otherwise the zero Permit.
func (l *Limiter) leave(w *waiter) Permit {
	l.mu.Lock()
	defer l.mu.Unlock()
	if w.element != nil {
		l.dequeue(w, Permit{})
		if time.Since(l.leftSince) > sheddingLasts {
			l.left = 0
			l.leftSince = time.Now()
		}
		l.left++
		if l.left >= manyLeaving {
			l.shedAt = time.Now()
		}
	}
	return <-w.result
}

// Outcome says how a call ended, which decides how its latency is used.
type Outcome uint8

// These are the outcomes of a call.
const (
	// Completed means that the upstream responded.
	Completed Outcome = iota
	// TimedOut means that the upstream did not respond within the timeout.
	TimedOut
	// Abandoned means that the client gave up, so the true latency is longer than the time
	// measured.
	Abandoned
	// Unmeasured means that the call says nothing about the upstream's latency.
	Unmeasured
)

// End releases the permit, records the call's outcome and latency, and admits waiting calls. It
// does not block. It reports whether the call was admitted without a limit and a limit has been set
// since. Such a call was part of the overload, so its timeout says nothing about the upstream's
// health.
func (p Permit) End(outcome Outcome, took time.Duration) (inFlood bool) {
	l := p.limiter
	if l == nil {
		return false
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inFlight--
	if l.waiting > 0 {
		l.estimator.lastWait = time.Now()
	}
	l.estimator.record(p.cohort, outcome, took)
	for i := MaxPriority; l.waiting > 0 && l.hasRoom(); {
		if first := l.queues[i].Front(); first != nil {
			l.dequeue(first.Value.(*waiter), l.admit())
		} else {
			i--
		}
	}
	return p.unlimited && l.estimator.limit > 0
}

// Status returns the current limit, which is 0 if there is none, and the number of calls in flight.
func (l *Limiter) Status() (limit, inFlight int) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.liftIfIdle()
	return l.estimator.limit, l.inFlight
}
