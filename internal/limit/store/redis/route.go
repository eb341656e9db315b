package redis

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/breaker"
)

// senders is the number of goroutines that send a route's batches. Two keep Redis busy with one
// batch while the node handles another.
const senders = 2

// route is the way to one server: a queue, and the senders that empty it. Which route a step takes
// affects only its speed, since Redis checks that each key is its own.
type route struct {
	queue
	store  *Store
	number int
	// primary is set while the route's server takes wide calls.
	primary atomic.Pointer[primary]
	// calls is the context of the route's script calls; see abandonCalls.
	calls atomic.Pointer[lifetime]
	line  directLine
	// spareSenders holds senders for the batches that are overdue.
	spareSenders sync.Pool
}

func newRoute(s *Store, number int) *route {
	r := &route{store: s, number: number}
	r.timeout = s.timeout
	r.lanes = len(s.lanes)
	r.makeRoomFor(1)
	r.calls.Store(newLifetime())
	r.arrived.L = &r.mu
	r.onSilence = r.noteSilence
	r.admit = r.admitLanes
	r.onOverdue = r.sendOverdueBatch
	r.lead = r.leadBatch
	r.line.sender.store = s
	r.spareSenders.New = func() any { return &sender{store: s} }
	return r
}

// makeRoomFor gives the queue the share of maxQueued that belongs to that many lanes.
func (r *route) makeRoomFor(lanes int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.maxWaiting = max(maxQueued*lanes/r.lanes, 64)
}

// abandonCalls cancels the calls in flight after one of the route's lanes has gone down, so that no
// sender stays on a dead connection. On a Cluster those calls may also carry lanes that are well, as
// while one slot is moving, so they are cancelled only when their callers have timed out.
func (r *route) abandonCalls() {
	calls := r.calls.Swap(newLifetime())
	if r.lanes == 1 {
		calls.end()
	} else {
		time.AfterFunc(r.timeout, calls.end)
	}
}

// admitLanes takes the lanes that are down out of b.lanes, and fails their steps, so that only probes
// wait on a Redis that has failed. It sets the passes of the other lanes, and reports whether there
// are any.
func (r *route) admitLanes(b *batch) bool {
	var admitted laneSet
	for number := range b.lanes.all {
		l := r.store.lanes[number]
		b.results[number].err = l.downError()
		if b.results[number].err == nil {
			b.passes[number], _ = l.breaker.Allow()
			admitted.add(number)
		}
	}
	b.lanes = admitted
	return admitted != 0
}

// noteSilence reports a batch that Redis has not answered in time to its lanes.
func (r *route) noteSilence(b *batch) {
	r.primary.Store(nil)
	for number := range b.lanes.all {
		var pass breaker.Pass
		if !b.sent.IsZero() {
			pass = b.passes[number]
		}
		r.store.lanes[number].fail(pass, errTimeout)
	}
}

// retire gives up the connections of a route that no lane uses. It leaves the direct connection open
// while a call may be using it.
func (r *route) retire() {
	r.primary.Store(nil)
	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.inFlight) == 0 {
		r.dropDirect()
	}
}

// sendBatches is a sender's loop. It returns when the queue is closed.
func (r *route) sendBatches() {
	s := &sender{store: r.store}
	for b := r.next(nil); b != nil; b = r.next(b) {
		r.send(s, b)
	}
}

// sendOverdueBatch sends a batch that could not wait for a sender, in a goroutine of its own.
func (r *route) sendOverdueBatch(b *batch) {
	r.store.running.Go(func() {
		s := r.spareSenders.Get().(*sender)
		r.send(s, b)
		r.spareSenders.Put(s)
		r.finishAside(b)
	})
}

// send makes a batch's calls, and completes the batch. It blocks on Redis.
func (r *route) send(s *sender, b *batch) {
	if !b.isOnly {
		r.sendByClient(s, b)
	} else if rest := r.tryDirect(context.Background(), s, b); rest != nil {
		rest()
	}
}

// sendByClient is like send, but never uses the direct connection.
func (r *route) sendByClient(s *sender, b *batch) {
	if !s.call(r.calls.Load(), b, r.primary.Load()) {
		r.primary.Store(nil)
	}
	r.conclude(b)
}

// conclude completes a batch whose lanes all have a result, and reports the results to the lanes.
func (r *route) conclude(b *batch) {
	var succeeded, failed laneSet
	for number := range b.lanes.all {
		result := &b.results[number]
		switch {
		case result.err == nil:
			succeeded.add(number)
		case errors.Is(result.err, context.Canceled):
			result.err = errTimeout
		case isMoving(result.err):
			r.store.lanes[number].isMigrating.Store(true)
			fallthrough
		case errors.As(result.err, new(refusal)):
			result.err = refusedCall{result.err, b.created}
			succeeded.add(number)
		default:
			failed.add(number)
		}
	}
	if hasTimedOut := !b.complete(nil); hasTimedOut {
		return
	}
	for number := range succeeded.all {
		b.passes[number].Report(breaker.Success)
	}
	for number := range failed.all {
		r.store.lanes[number].fail(b.passes[number], b.results[number].err)
	}
}
