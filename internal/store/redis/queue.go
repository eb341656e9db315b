package redis

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/breaker"
	"github.com/weirhq/weir/internal/store"
)

const (
	// maxBatch charges hold Redis for about half a millisecond.
	maxBatch = 128
	// worthOverlap charges go out even while another call is in flight. Fewer wait
	// for it to end, and gather more, since each call has a cost of its own.
	worthOverlap = maxBatch * 3 / 4
	// maxQueued batches, over all lanes, bound the memory that a slow Redis can take.
	maxQueued = 512
)

// queue gathers the steps that arrive while earlier ones are in flight.
type queue struct {
	timeout time.Duration
	most    int
	// onSilence hears of a batch that Redis left without an answer.
	onSilence func(*batch)
	pool      sync.Pool

	mu      sync.Mutex
	arrived sync.Cond
	waiting []*batch // the last one takes new steps
	flying  []*batch
	blame   blame
	closed  bool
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
	if b == nil || max(len(b.charges), len(b.steps)) >= maxBatch || b.settled.Load() {
		q.dropSettled()
		if err := q.shed(); err != nil {
			return nil, 0, err
		}
		b = q.newBatch()
		q.waiting = append(q.waiting, b)
	}
	b.users.Add(1)
	if index = b.add(steps, charges); q.isDue() {
		q.arrived.Signal()
	}
	return b, index, nil
}

func (q *queue) newBatch() *batch {
	b, recycled := q.pool.Get().(*batch)
	if !recycled {
		b = &batch{}
	}
	b.steps, b.charges, b.done = b.steps[:0], b.charges[:0], make(chan struct{})
	b.created, b.sent, b.pass = time.Now(), time.Time{}, breaker.Pass{}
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
	return len(q.waiting) > 1 || len(q.waiting) == 1 && (len(q.flying) == 0 || len(q.waiting[0].charges) >= worthOverlap)
}

// next takes back the batch that a sender has sent, if any, and waits for one
// that admit lets go out. It returns nil once the queue is closed.
func (q *queue) next(sent *batch, admit func(*batch) error) *batch {
	q.mu.Lock()
	defer q.mu.Unlock()
	if sent != nil {
		q.flying = slices.DeleteFunc(q.flying, func(b *batch) bool { return b == sent })
		q.noteLanding(sent)
		q.release(sent)
	}
	for {
		switch q.dropSettled(); {
		case q.isDue():
			b := q.waiting[0]
			if err := admit(b); err != nil {
				b.settle(store.NotApplied(err))
				continue
			}
			b.sent, q.flying = time.Now(), append(q.flying, q.pop())
			return b
		case q.closed:
			return nil
		}
		q.arrived.Wait()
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
