package redis

import (
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/limit/store"
)

// batch holds the steps of one script call. It holds copies of them, so that a caller can stop
// waiting at any moment.
type batch struct {
	steps   []queuedStep
	charges []queuedCharge

	// users counts the callers and the sender. The last of them to release the batch recycles it.
	users atomic.Int32
	// timer is the timeout of all the batch's callers. It starts with the first caller, so no
	// caller waits longer than the timeout.
	timer *time.Timer
	// created is when the first step arrived, and sent is zero while the batch is waiting. The
	// queue's lock guards created, sent and pass.
	created, sent time.Time
	pass          breaker.Pass

	// completed says that the batch has its result. err and now may be read once done is closed.
	completed atomic.Bool
	done      chan struct{}
	err       error
	now       int64
}

// queuedStep is a batch's copy of a step.
type queuedStep struct {
	start, end int // in batch.charges
	ticket     store.Ticket
	receipts   string
	// run is the number of consecutive equal steps from this step on, which are sent as one. The
	// encoder sets it.
	run int
}

// queuedCharge is a batch's copy of a charge, with the hashes of its key.
type queuedCharge struct {
	store.Charge
	shard uint8
	field field
}

func appendQueued(charges []queuedCharge, step *store.Step) []queuedCharge {
	for i := range step.Charges {
		c := &step.Charges[i]
		charges = append(charges, queuedCharge{*c, shardOf(&c.Key), fieldOf(&c.Key)})
	}
	return charges
}

// add appends the steps and their charges, and returns the index of the first step.
func (b *batch) add(steps []*store.Step, charges []queuedCharge) (index int) {
	index = len(b.steps)
	start := len(b.charges)
	for _, step := range steps {
		queued := queuedStep{start: start, end: start + len(step.Charges), ticket: step.Ticket}
		if step.Ticket.Action == store.Undo {
			queued.receipts = packReceipts(step.Receipts)
		}
		b.steps = append(b.steps, queued)
		start = queued.end
	}
	b.charges = append(b.charges, charges...)
	return index
}

// copyResults copies the results to the caller's steps, which add placed at index.
func (b *batch) copyResults(steps []*store.Step, index int) {
	for n, step := range steps {
		queued := &b.steps[index+n]
		for i := range step.Charges {
			step.Charges[i].Outcome = b.charges[queued.start+i].Outcome
		}
		step.Ticket.Found = queued.ticket.Found
		step.Now = b.now
		if step.Ticket.Action == store.Try {
			step.Receipts = appendReceipts(step.Receipts[:0], queued.receipts)
		}
	}
}

// runAt returns how many steps from i on make the same single enforced charge, as the steps of a
// hot key do. It returns at least 1.
func (b *batch) runAt(i int) (run int) {
	for _, step := range b.steps[i:] {
		if step.end-step.start != 1 || step.ticket.Action != store.NoTicket {
			break
		}
		first := &b.charges[b.steps[i].start]
		c := &b.charges[step.start]
		if c.Mode != store.Enforce || c.Rule != first.Rule || c.Table != first.Table || c.Cost != first.Cost ||
			c.Floor != first.Floor || c.Key != first.Key {
			break
		}
		run++
	}
	return max(run, 1)
}

// complete sets the batch's error and wakes its callers. Only the first call has any effect, and it
// reports true.
func (b *batch) complete(err error) (first bool) {
	first = b.completed.CompareAndSwap(false, true)
	if first {
		b.err = err
		close(b.done)
	}
	return first
}
