package redis

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/store"
)

const (
	// maxBatch charges hold Redis for about half a millisecond.
	maxBatch = 128
	// worthOverlap charges go out even while another call is in flight. Fewer wait
	// for it to end, and gather more, since each call has a cost of its own.
	worthOverlap = maxBatch * 3 / 4
	// maxQueued batches bound the memory that a slow Redis can take.
	maxQueued = 512
)

// batch is the steps of one script call. It holds copies, so that a caller can
// leave at any moment.
type batch struct {
	steps   []queuedStep
	charges []queuedCharge

	// users counts the callers and the sender; the last one recycles the batch.
	users atomic.Int32
	// One timer serves all callers. It starts with the first, so none waits longer.
	timer   *time.Timer
	settled atomic.Bool
	done    chan struct{}
	err     error
	now     int64
}

type queuedStep struct {
	start, end int // in batch.charges
	ticket     store.Ticket
	// run is how many steps from this one on are the same, which the encoder finds.
	run int
}

type queuedCharge struct {
	store.Charge
	shard uint8
	field field
}

// runAt counts the steps from i on that make one same enforced charge, as a hot key's do.
func (b *batch) runAt(i int) (run int) {
	for _, step := range b.steps[i:] {
		if step.end-step.start != 1 || step.ticket.Action != store.NoTicket {
			break
		}
		first, c := &b.charges[b.steps[i].start], &b.charges[step.start]
		if c.Mode != store.Enforce || c.Rule != first.Rule || c.Table != first.Table || c.Cost != first.Cost || c.Floor != first.Floor || c.Key != first.Key {
			break
		}
		run++
	}
	return max(run, 1)
}

// settle wakes the callers, once.
func (b *batch) settle(err error) {
	if b.settled.CompareAndSwap(false, true) {
		b.err = err
		close(b.done)
	}
}

// queue gathers the steps that arrive while earlier ones are in flight.
type queue struct {
	timeout time.Duration
	pool    sync.Pool

	mu       sync.Mutex
	arrived  sync.Cond
	waiting  []*batch // the last one takes new steps
	inFlight int
	closed   bool
}

func newQueue(timeout time.Duration) *queue {
	q := &queue{timeout: timeout}
	q.arrived.L = &q.mu
	return q
}

// submit puts the steps in one batch, and waits for their results.
func (q *queue) submit(ctx context.Context, steps ...*store.Step) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	b, index, err := q.add(steps)
	if err != nil {
		return err
	}
	defer q.release(b)
	if cancelled := ctx.Done(); cancelled == nil {
		<-b.done
	} else {
		select {
		case <-b.done:
		case <-cancelled:
			return ctx.Err()
		}
	}
	if b.err != nil {
		return b.err
	}
	for n, step := range steps {
		queued := &b.steps[index+n]
		for i := range step.Charges {
			step.Charges[i].Outcome = b.charges[queued.start+i].Outcome
		}
		step.Ticket.Found, step.Now = queued.ticket.Found, b.now
	}
	return nil
}

func (q *queue) add(steps []*store.Step) (b *batch, index int, err error) {
	// Hashing is done before the lock, by each caller.
	var few [4]queuedCharge
	charges := few[:0]
	for _, step := range steps {
		for i := range step.Charges {
			c := &step.Charges[i]
			charges = append(charges, queuedCharge{*c, shardOf(&c.Key), fieldOf(&c.Key)})
		}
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
		if q.dropSettled(); len(q.waiting) >= maxQueued {
			return nil, 0, store.ErrOverloaded
		}
		b = q.newBatch()
		q.waiting = append(q.waiting, b)
	}
	b.users.Add(1)
	index, start := len(b.steps), len(b.charges)
	for _, step := range steps {
		b.steps = append(b.steps, queuedStep{start: start, end: start + len(step.Charges), ticket: step.Ticket})
		start += len(step.Charges)
	}
	if b.charges = append(b.charges, charges...); q.isDue() {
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
	b.settled.Store(false)
	b.users.Store(1)
	if recycled {
		b.timer.Reset(q.timeout)
	} else {
		b.timer = time.AfterFunc(q.timeout, func() { b.settle(errTimeout) })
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
	q.waiting = append(q.waiting[:0], q.waiting[1:]...)
	return b
}

func (q *queue) isDue() bool {
	return len(q.waiting) > 1 || len(q.waiting) == 1 && (q.inFlight == 0 || len(q.waiting[0].charges) >= worthOverlap)
}

// next takes back the batch that a sender has sent, if any, and waits for one to
// send. It returns nil once the queue is closed.
func (q *queue) next(sent *batch) *batch {
	q.mu.Lock()
	defer q.mu.Unlock()
	if sent != nil {
		q.inFlight--
		q.release(sent)
	}
	for {
		if q.dropSettled(); q.isDue() {
			q.inFlight++
			return q.pop()
		}
		if q.closed {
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
		b.settle(errClosed)
	}
	q.arrived.Broadcast()
}
