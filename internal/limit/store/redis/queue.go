package redis

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// A batch is full at maxBatch steps, which hold Redis for about half a millisecond, or at maxCharges.
	// Each limit has hashes of its own, so steps of several limits share calls within the script no sooner.
	maxBatch, maxCharges = 128, 3 * 128
	// worthOverlap steps go out even while another call is in flight. Fewer wait
	// for it to end, and gather more, since each call has a cost of its own.
	worthOverlap = maxBatch * 3 / 4
	// maxQueued batches, over all lanes, bound the memory that a slow Redis can take.
	maxQueued = 512
	// A batch waits for the calls in flight for at most this part of the timeout.
	patienceParts = 8
)

// queue gathers the steps that arrive while earlier ones are in flight.
type queue struct {
	timeout time.Duration
	most    int
	// onSilence hears of a batch that Redis left without an answer.
	onSilence func(*batch)
	// onHurry must send a batch that could not wait for a sender, and then land it.
	onHurry func(*batch)
	// admit may refuse a batch that is about to go out.
	admit func(*batch) error
	pool  sync.Pool

	mu      sync.Mutex
	arrived sync.Cond
	waiting []*batch // the last one takes new steps
	flying  []*batch
	blame   blame
	// hurrying says that hurry is going to run.
	hurrying, closed bool
}

// submit puts the steps in one batch, and waits for their results.
func (q *queue) submit(ctx context.Context, steps ...*store.Step) error {
	if err := ctx.Err(); err != nil {
		return store.NotApplied(err)
	}
	b, index, err := q.add(steps)
	if err != nil {
		return store.NotApplied(err)
	}
	defer q.release(b)
	if cancelled := ctx.Done(); cancelled == nil {
		<-b.done
	} else {
		select {
		case <-b.done:
		case <-cancelled:
			return q.giveUp(ctx, b)
		}
	}
	if b.err == nil {
		b.answer(steps, index)
	}
	return b.err
}

func (q *queue) add(steps []*store.Step) (b *batch, index int, err error) {
	// Hashing is done before the lock, by each caller.
	var few [4]queuedCharge
	charges := few[:0]
	for _, step := range steps {
		charges = appendQueued(charges, step)
	}

	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil, 0, errClosed
	}
	if n := len(q.waiting); n > 0 {
		b = q.waiting[n-1]
	}
	if b == nil || len(b.steps) >= maxBatch || len(b.charges) >= maxCharges || b.settled.Load() {
		q.dropSettled()
		if err := q.shed(); err != nil {
			return nil, 0, err
		}
		b = q.newBatch()
		q.waiting = append(q.waiting, b)
		q.hurryIn(q.timeout / patienceParts)
	}
	b.users.Add(1)
	index = b.add(steps, charges)
	if q.isDue() {
		q.arrived.Signal()
	}
	return b, index, nil
}

func (q *queue) newBatch() *batch {
	b, recycled := q.pool.Get().(*batch)
	if !recycled {
		b = &batch{}
	}
	b.steps = b.steps[:0]
	b.charges = b.charges[:0]
	b.done = make(chan struct{})
	b.created = time.Now()
	b.sent = time.Time{}
	b.pass = breaker.Pass{}
	b.settled.Store(false)
	b.users.Store(1)
	if recycled {
		b.timer.Reset(q.timeout)
	} else {
		b.timer = time.AfterFunc(q.timeout, func() { q.expire(b) })
	}
	return b
}

// release recycles no batch whose timer has fired, since that may still be running.
func (q *queue) release(b *batch) {
	if b.users.Add(-1) == 0 && b.timer.Stop() {
		q.pool.Put(b)
	}
}

// dropSettled forgets the batches that timed out before they could be sent.
func (q *queue) dropSettled() {
	for len(q.waiting) > 0 && q.waiting[0].settled.Load() {
		q.release(q.pop())
	}
}

func (q *queue) pop() *batch {
	b := q.waiting[0]
	q.waiting = slices.Delete(q.waiting, 0, 1)
	return b
}

func (q *queue) isDue() bool {
	return len(q.waiting) > 1 || len(q.waiting) == 1 && (len(q.flying) == 0 || len(q.waiting[0].steps) >= worthOverlap)
}

// next lands the batch that a sender has sent, if any, and waits for one to send.
// It returns nil once the queue is closed.
func (q *queue) next(sent *batch) *batch {
	q.mu.Lock()
	defer q.mu.Unlock()
	if sent != nil {
		q.land(sent)
	}
	for {
		q.dropSettled()
		switch {
		case q.isDue():
			if b := q.takeOff(); b != nil {
				return b
			}
		case q.closed:
			return nil
		default:
			q.arrived.Wait()
		}
	}
}

// takeOff gives the oldest batch, or fails it and gives nil.
func (q *queue) takeOff() *batch {
	b := q.waiting[0]
	if err := q.admit(b); err != nil {
		b.settle(store.NotApplied(err))
		return nil
	}
	b.sent, q.flying = time.Now(), append(q.flying, q.pop())
	return b
}

func (q *queue) land(sent *batch) {
	q.flying = slices.DeleteFunc(q.flying, func(b *batch) bool { return b == sent })
	q.noteLanding(sent)
	q.release(sent)
}

func (q *queue) landHurried(sent *batch) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.land(sent)
	if q.isDue() {
		q.arrived.Signal()
	}
}

func (q *queue) hurryIn(wait time.Duration) {
	if !q.hurrying {
		q.hurrying = true
		time.AfterFunc(wait, q.hurry)
	}
}

// hurry is for a Redis that is far away or slow, where two round trips would not
// fit in the timeout. A backlog is left to be shed, since more calls would only slow Redis.
func (q *queue) hurry() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.hurrying = false
	q.dropSettled()
	if len(q.waiting) == 0 {
		return
	}
	patience := q.timeout / patienceParts
	if left := patience - time.Since(q.waiting[0].created); left > 0 {
		q.hurryIn(left)
		return
	}
	if len(q.waiting) <= senders && len(q.flying) < senders+patienceParts {
		if b := q.takeOff(); b != nil {
			q.onHurry(b)
		}
	}
	if len(q.waiting) > 0 {
		q.hurryIn(patience)
	}
}

func (q *queue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	for _, b := range q.waiting {
		b.settle(store.NotApplied(errClosed))
	}
	q.arrived.Broadcast()
}
