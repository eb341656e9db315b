package redis

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// maxBatch is the number of steps at which a batch is full. That many steps hold Redis for
	// about half a millisecond.
	maxBatch = 128
	// maxCharges is the number of charges at which a batch is full. It is larger than maxBatch
	// because each limit has hashes of its own, so a step with several limits needs as many other
	// steps to share the script's Redis commands with.
	maxCharges = 3 * maxBatch
	// worthOverlap is the number of steps at which a batch is sent even while another call is in
	// flight. A smaller batch waits for that call to end and gathers more steps, since each call
	// has a fixed cost.
	worthOverlap = maxBatch * 3 / 4
	// maxQueued is the most batches that may wait, over all lanes. It bounds the memory that a slow
	// Redis can make the node use.
	maxQueued = 512
	// A batch waits for the calls in flight for at most the timeout divided by patienceParts.
	patienceParts = 8
)

// queue gathers into batches the steps that arrive while earlier batches are in flight. It is safe
// for concurrent use. Methods that do not take mu themselves need it held, except submit, await
// and release.
type queue struct {
	timeout time.Duration
	// lanes is the number of the store's lanes.
	lanes int
	// maxWaiting is the most batches that may wait in this queue.
	maxWaiting int
	// onSilence is called for a batch that timed out because Redis did not reply.
	onSilence func(*batch)
	// onOverdue must send a batch that could not wait for a sender, without blocking, and then call
	// finishAside.
	onOverdue func(*batch)
	// lead, if set, sends the batch of a caller that found the queue idle, in that caller's goroutine.
	// It must return by the time that the batch is complete or the context has ended, and must see to
	// it that finishAside is called.
	lead func(context.Context, *batch)
	// admit is called for a batch that is about to be sent. It reports false if it has set the result
	// of every lane, so that nothing is left to send.
	admit func(*batch) bool
	pool  sync.Pool

	mu       sync.Mutex
	arrived  sync.Cond
	waiting  []*batch // oldest first; new steps join the last batch
	inFlight []*batch
	history  latencyHistory
	// overdueCheckSet says that a timer will run sendOverdue.
	overdueCheckSet, closed bool
}

// submit puts the steps in one batch, waits for their results, and sets each step's Err.
func (q *queue) submit(ctx context.Context, steps ...*store.Step) {
	if err := q.await(ctx, steps); err != nil {
		setErr(steps, err)
	}
}

func setErr(steps []*store.Step, err error) {
	for _, step := range steps {
		step.Err = err
	}
}

// await does the work of submit, but returns an error that applies to all the steps.
func (q *queue) await(ctx context.Context, steps []*store.Step) error {
	if err := ctx.Err(); err != nil {
		return store.NotApplied(err)
	}
	b, index, leads, err := q.add(steps)
	if err != nil {
		return store.NotApplied(err)
	}
	defer q.release(b)
	if leads {
		q.lead(ctx, b)
	}
	if cancelled := ctx.Done(); cancelled == nil || b.completed.Load() {
		<-b.done
	} else {
		select {
		case <-b.done:
		case <-cancelled:
			return q.contextError(ctx, b)
		}
	}
	if b.err == nil {
		b.copyResults(steps, index)
	}
	return b.err
}

// add appends the steps to the newest waiting batch, or to a new batch. It returns the batch and
// the index of the first step, and reports whether the caller must lead the batch. The caller must
// release the batch.
func (q *queue) add(steps []*store.Step) (b *batch, index int, leads bool, err error) {
	// Each caller hashes its own keys before it takes the lock.
	var few [4]keyHashes
	hashes := appendHashes(few[:0], steps)

	q.mu.Lock()
	defer q.mu.Unlock()
	if q.closed {
		return nil, 0, false, errClosed
	}
	if n := len(q.waiting); n > 0 {
		b = q.waiting[n-1]
	}
	if b == nil || len(b.steps) >= maxBatch || len(b.charges) >= maxCharges || b.completed.Load() {
		q.dropCompleted()
		if err := q.shed(); err != nil {
			return nil, 0, false, err
		}
		b = q.newBatch()
		q.waiting = append(q.waiting, b)
		leads = q.lead != nil && len(q.waiting) == 1 && len(q.inFlight) == 0
	}
	b.users.Add(1)
	index = b.add(steps, hashes, q.lanes)
	if leads {
		return b, index, q.dispatchOldest() != nil, nil
	}
	q.checkOverdueIn(q.timeout / patienceParts)
	if q.isDue() {
		q.arrived.Signal()
	}
	return b, index, false, nil
}

// newBatch returns an empty batch, recycled if possible, whose timeout has started.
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
	b.lanes = 0
	b.narrow = 0
	b.completed.Store(false)
	b.users.Store(1)
	if recycled {
		b.timer.Reset(q.timeout)
	} else {
		b.timer = time.AfterFunc(q.timeout, func() { q.expire(b) })
	}
	return b
}

// release gives up one use of a batch, and recycles the batch after the last use. A batch whose
// timer has fired is not recycled, since the timer's function may still be running.
func (q *queue) release(b *batch) {
	if b.users.Add(-1) == 0 && b.timer.Stop() {
		q.pool.Put(b)
	}
}

// dropCompleted removes the oldest batches if they timed out before they could be sent.
func (q *queue) dropCompleted() {
	for len(q.waiting) > 0 && q.waiting[0].completed.Load() {
		q.release(q.pop())
	}
}

func (q *queue) pop() *batch {
	b := q.waiting[0]
	q.waiting = slices.Delete(q.waiting, 0, 1)
	return b
}

// isDue reports whether the oldest waiting batch should be sent now.
func (q *queue) isDue() bool {
	if len(q.waiting) != 1 {
		return len(q.waiting) > 1
	}
	b := q.waiting[0]
	return len(q.inFlight) == 0 || len(b.steps) >= worthOverlap || len(b.charges) >= maxCharges
}

// next finishes the batch that a sender has just sent, if any, and blocks until there is another
// batch to send. It returns nil once the queue is closed.
func (q *queue) next(sent *batch) *batch {
	q.mu.Lock()
	defer q.mu.Unlock()
	if sent != nil {
		q.finish(sent)
	}
	for {
		q.dropCompleted()
		switch {
		case q.isDue():
			if b := q.dispatchOldest(); b != nil {
				return b
			}
		case q.closed && len(q.inFlight) == 0:
			// Until then a leader may start a goroutine, which the store must be there to wait for.
			q.arrived.Broadcast()
			return nil
		default:
			q.arrived.Wait()
		}
	}
}

// dispatchOldest marks the oldest waiting batch as in flight and returns it. If admit leaves
// nothing to send, it completes the batch and returns nil.
func (q *queue) dispatchOldest() *batch {
	b := q.waiting[0]
	if !q.admit(b) {
		b.complete(nil)
		return nil
	}
	b.sent = time.Now()
	b.isOnly = len(q.inFlight) == 0
	q.inFlight = append(q.inFlight, q.pop())
	return b
}

// finish removes a batch whose call has ended from the batches in flight.
func (q *queue) finish(sent *batch) {
	q.inFlight = slices.DeleteFunc(q.inFlight, func(b *batch) bool { return b == sent })
	q.noteLatency(sent)
	q.release(sent)
}

// finishAside finishes a batch that lead or onOverdue sent, and wakes a sender if another batch is
// due.
func (q *queue) finishAside(sent *batch) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.finish(sent)
	if q.closed {
		q.arrived.Broadcast()
	} else if q.isDue() {
		q.arrived.Signal()
	}
}

// checkOverdueIn makes sendOverdue run after the wait, unless it is already going to run.
func (q *queue) checkOverdueIn(wait time.Duration) {
	if !q.overdueCheckSet {
		q.overdueCheckSet = true
		time.AfterFunc(wait, q.sendOverdue)
	}
}

// sendOverdue sends the oldest batch without a sender, if the batch has waited too long for the
// calls in flight. That serves a Redis that is far away or slow, where two round trips would not
// fit in the timeout. It sends nothing if there is a long backlog, since more calls would only slow
// Redis down.
func (q *queue) sendOverdue() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.overdueCheckSet = false
	q.dropCompleted()
	if len(q.waiting) == 0 {
		return
	}
	patience := q.timeout / patienceParts
	if left := patience - time.Since(q.waiting[0].created); left > 0 {
		q.checkOverdueIn(left)
		return
	}
	if len(q.waiting) <= senders && len(q.inFlight) < senders+patienceParts {
		if b := q.dispatchOldest(); b != nil {
			q.onOverdue(b)
		}
	}
	if len(q.waiting) > 0 {
		q.checkOverdueIn(patience)
	}
}

// close fails the waiting batches, refuses new steps, and makes the senders stop.
func (q *queue) close() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.closed = true
	for _, b := range q.waiting {
		b.complete(store.NotApplied(errClosed))
	}
	q.arrived.Broadcast()
}
