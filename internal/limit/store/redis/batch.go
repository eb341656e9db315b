package redis

import (
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/limit/store"
)

// batch is the steps of one script call. It holds copies, so that a caller can
// leave at any moment.
type batch struct {
	steps   []queuedStep
	charges []queuedCharge

	// users counts the callers and the sender; the last one recycles the batch.
	users atomic.Int32
	// One timer serves all callers. It starts with the first, so none waits longer.
	timer *time.Timer
	// sent is zero while the batch is in its queue, whose lock guards these three.
	created, sent time.Time
	pass          breaker.Pass

	settled atomic.Bool
	done    chan struct{}
	err     error
	now     int64
}

type queuedStep struct {
	start, end int // in batch.charges
	ticket     store.Ticket
	receipts   string
	// run is how many steps from this one on are the same, which the encoder finds.
	run int
}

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

// add takes steps with their charges, and returns the index of the first.
func (b *batch) add(steps []*store.Step, charges []queuedCharge) (index int) {
	index, start := len(b.steps), len(b.charges)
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

// answer gives the steps that were added at index their results.
func (b *batch) answer(steps []*store.Step, index int) {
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

// runAt counts the steps from i on that make one same enforced charge, as a hot key's do.
func (b *batch) runAt(i int) (run int) {
	for _, step := range b.steps[i:] {
		if step.end-step.start != 1 || step.ticket.Action != store.NoTicket {
			break
		}
		first := &b.charges[b.steps[i].start]
		c := &b.charges[step.start]
		if c.Mode != store.Enforce || c.Rule != first.Rule || c.Table != first.Table || c.Cost != first.Cost ||
			c.Floor != first.Floor ||
			c.Key != first.Key {
			break
		}
		run++
	}
	return max(run, 1)
}

// settle wakes the callers, and reports whether it was the first to.
func (b *batch) settle(err error) (first bool) {
	first = b.settled.CompareAndSwap(false, true)
	if first {
		b.err = err
		close(b.done)
	}
	return first
}
