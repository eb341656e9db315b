package jobs

import (
	"context"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"
)

// Pacer holds all the workers of a queue to one rate and one concurrency. A call of the handler
// needs a permit, and then a turn, which is a start time, for each of its jobs. It keeps the permit
// until the handler returns. So however late jobs arrive at the upstream, the upstream sees at most
// the rate plus the concurrency in any span of time.
//
// A worker calls its Pacer from one goroutine at a time, but releases permits from others.
type Pacer interface {
	// Interval returns the time between the starts of two jobs, or zero if there is no rate.
	Interval() time.Duration
	// TakeTurns reserves start times for count consecutive jobs and returns the first, without
	// waiting for it. If it reserves none, it returns the zero time and how long to wait before
	// asking again.
	TakeTurns(ctx context.Context, count int) (first time.Time, retryAfter time.Duration)
	// TakePermit takes a permit, which is held until release is called. ok is false if no permit is
	// free.
	TakePermit(ctx context.Context) (release func(), ok bool)
	// Close frees the Pacer's resources. The worker calls it last, after releasing every permit.
	Close()
}

// unpaced is the Pacer of a worker that has no rate, and shares its concurrency with no other.
type unpaced struct{}

func (unpaced) Interval() time.Duration { return 0 }

func (unpaced) TakeTurns(context.Context, int) (time.Time, time.Duration) { return time.Now(), 0 }

func (unpaced) TakePermit(context.Context) (func(), bool) { return func() {}, true }

func (unpaced) Close() {}

const (
	// A worker reuses a permit for between one and two times permitReuse, so that most jobs need no
	// call to the Pacer for a permit.
	permitReuse = time.Second
	// permitRest is how long a worker leaves a released permit to other workers.
	permitRest = 25 * time.Millisecond
	// askEvery is the least time before a worker asks the Pacer again after a refusal.
	askEvery = 10 * time.Millisecond
)

// permitPool holds the permits that one worker has taken from its Pacer, and reuses them. Any
// goroutine may call put, but only the dispatcher may call the other methods.
type permitPool struct {
	pacer Pacer
	// held counts the permits that are in use, idle or just released, and never exceeds maxHeld.
	held      atomic.Int32
	maxHeld   int32
	idle      chan *permit
	releasing sync.WaitGroup
	// nextAsk is the earliest time to ask the Pacer for another permit.
	nextAsk time.Time
}

// permit is the right to make one call of the handler at a time.
type permit struct {
	reuseUntil time.Time
	release    func()
}

func newPermitPool(pacer Pacer, concurrency int) *permitPool {
	return &permitPool{pacer: pacer, maxHeld: int32(concurrency), idle: make(chan *permit, concurrency)}
}

// tryGet returns an idle permit, or else a new one from the Pacer, or nil if neither is available.
func (p *permitPool) tryGet(ctx context.Context) *permit {
	select {
	case idle := <-p.idle:
		return idle
	default:
	}
	if p.held.Load() >= p.maxHeld || time.Now().Before(p.nextAsk) {
		return nil
	}
	release, ok := p.pacer.TakePermit(ctx)
	if !ok {
		p.nextAsk = time.Now().Add(askEvery)
		return nil
	}
	p.held.Add(1)
	return &permit{reuseUntil: time.Now().Add(permitReuse + rand.N(permitReuse)), release: release}
}

// get is like tryGet, but waits up to askEvery for a permit to become idle before it returns nil.
func (p *permitPool) get(ctx context.Context) *permit {
	if got := p.tryGet(ctx); got != nil {
		return got
	}
	select {
	case idle := <-p.idle:
		return idle
	case <-time.After(askEvery):
		return nil
	}
}

// put keeps a permit for reuse, or releases it if the worker has had it long enough.
func (p *permitPool) put(x *permit) {
	if time.Now().Before(x.reuseUntil) {
		p.idle <- x
	} else {
		p.release(x, permitRest)
	}
}

// release gives a permit back to the Pacer in the background. The permit still counts against
// maxHeld for the duration rest, so that this worker does not take it again at once.
func (p *permitPool) release(x *permit, rest time.Duration) {
	p.releasing.Go(func() {
		x.release()
		time.Sleep(rest)
		p.held.Add(-1)
	})
}

// releaseExpired releases the idle permits that the worker has had long enough.
func (p *permitPool) releaseExpired() {
	for range len(p.idle) {
		p.put(<-p.idle)
	}
}

// releaseIdle releases every permit that is not in use.
func (p *permitPool) releaseIdle() {
	for range len(p.idle) {
		p.release(<-p.idle, 0)
	}
}

// close releases the idle permits, and waits until every release has ended.
func (p *permitPool) close() {
	p.releaseIdle()
	p.releasing.Wait()
}
