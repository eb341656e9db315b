package redis

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/base/reuse"
	"github.com/weirhq/weir/internal/limit/store"
)

// batch holds the steps of one round trip to a server. It holds copies of them, so that a caller can
// stop waiting at any moment.
type batch struct {
	steps   []queuedStep
	charges []queuedCharge
	// lanes is the set of the steps' lanes. narrow is the set of those that have a budget, or a
	// counter that is a key by itself, and so cannot be part of a wide call.
	lanes, narrow laneSet

	// users counts the callers and the sender. The last of them to release the batch recycles it.
	users atomic.Int32
	// timer is the timeout of all the batch's callers. It starts with the first caller, so no
	// caller waits longer than the timeout.
	timer *time.Timer
	// created is when the first step arrived, and sent is zero while the batch is waiting. The
	// queue's lock guards created, sent and passes.
	created, sent time.Time
	// isOnly says that no other batch was in flight when this one was sent.
	isOnly bool
	// direct is the direct connection while a goroutine waits on it for this batch's reply.
	direct atomic.Pointer[direct]
	// passes has, for each lane, what reports the batch's result to the lane's circuit breaker.
	passes [shardCount]breaker.Pass

	// completed says that the batch has its result. err may be read once done is closed. It is set if
	// the whole batch has failed, and otherwise the sender has set the results of all its lanes.
	completed atomic.Bool
	done      chan struct{}
	err       error
	results   [shardCount]laneResult
}

// laneResult is how the script call for a lane's steps ended.
type laneResult struct {
	err error
	// now is the time in Redis, in microseconds.
	now int64
}

// queuedStep is a batch's copy of a step.
type queuedStep struct {
	start, end int // in batch.charges
	lane       int
	ticket     store.Ticket
	receipts   string
	// run is the number of consecutive equal steps from this step on, which are sent as one. The
	// encoder sets it.
	run int
}

// queuedCharge is a batch's copy of a charge, with the hashes of its key.
type queuedCharge struct {
	store.Charge
	keyHashes
}

// keyHashes says where a key's counters are.
type keyHashes struct {
	shard uint8
	field field
}

// appendHashes appends the hashes of the key of each of the steps' charges.
func appendHashes(hashes []keyHashes, steps []*store.Step) []keyHashes {
	hashes = slices.Grow(hashes, len(steps)*len(steps[0].Charges))
	for _, step := range steps {
		for i := range step.Charges {
			key := &step.Charges[i].Key
			hashes = append(hashes, keyHashes{shardOf(key), fieldOf(key)})
		}
	}
	return hashes
}

// add appends the steps and their charges, and returns the index of the first step. hashes comes
// from appendHashes, and lanes is the number of the store's lanes. Each step must have all its charges
// in one lane.
func (b *batch) add(steps []*store.Step, hashes []keyHashes, lanes int) (index int) {
	index = len(b.steps)
	start := len(b.charges)
	for _, step := range steps {
		for i := range step.Charges {
			c := reuse.Next(&b.charges)
			c.Charge = step.Charges[i]
			c.keyHashes = hashes[0]
			hashes = hashes[1:]
		}
		queued := queuedStep{start: start, end: start + len(step.Charges), ticket: step.Ticket}
		if lanes > 1 {
			queued.lane = b.noteLane(&queued)
		}
		b.lanes.add(queued.lane)
		if step.Ticket.Action == store.Undo {
			queued.receipts = packReceipts(step.Receipts)
		}
		b.steps = append(b.steps, queued)
		start = queued.end
	}
	return index
}

// noteLane returns the lane of a step on a Cluster, and adds it to b.narrow if the step requires
// that.
func (b *batch) noteLane(step *queuedStep) int {
	charges := b.charges[step.start:step.end]
	if len(charges) == 0 {
		return int(step.ticket.ID[0] % shardCount)
	}
	lane := int(charges[0].shard)
	for i := range charges {
		if c := &charges[i].Charge; c.Rule.Kind.HasEntries() || isBudget(c) {
			b.narrow.add(lane)
		}
	}
	return lane
}

// copyResults copies the results and errors to the caller's steps, which add placed at index.
func (b *batch) copyResults(steps []*store.Step, index int) {
	for n, step := range steps {
		queued := &b.steps[index+n]
		result := &b.results[queued.lane]
		step.Err = result.err
		if step.Err != nil {
			continue
		}
		for i := range step.Charges {
			step.Charges[i].Outcome = b.charges[queued.start+i].Outcome
		}
		step.Ticket.Found = queued.ticket.Found
		step.Now = result.now
		if step.Ticket.Action == store.Try {
			step.Receipts = appendReceipts(step.Receipts[:0], queued.receipts)
		}
	}
}

// runAt returns how many steps from i on make the same single enforced charge, as the steps of a
// hot key do. It returns at least 1.
func (b *batch) runAt(i int) (run int) {
	for next := i; next < len(b.steps); next++ {
		step := &b.steps[next]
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
		if d := b.direct.Load(); d != nil {
			d.interrupt()
		}
	}
	return first
}
