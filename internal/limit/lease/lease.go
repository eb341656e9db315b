package lease

import (
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// These times are in microseconds, on the node's monotonic clock.
const (
	// demandSpan is the span over which demand is measured. A node leases about as many tokens as
	// it is asked for in one span.
	demandSpan = 250_000
	// life is how long a lease keeps its tokens without a refill, before it returns them.
	life = 1_000_000
	// longestGather is the longest that a node pauses its refills to let tokens build up in the
	// store, after the store had fewer tokens than the node asked for.
	longestGather = 100_000
	// longestDry is the longest that a node goes without a refill when the store lacks the tokens
	// for even one request. It is bounded so that the node notices refunds.
	longestDry = 1_000_000
	// failureBackoff is how long a lease starts no refill after a refill has failed. The store
	// decides the requests that the lease cannot cover meanwhile.
	failureBackoff = 100_000
)

// demand sums the cost that was asked for in the current demandSpan, and in the previous one.
type demand struct{ span, current, previous int64 }

// at advances to the span of now, and returns the larger of the two sums.
func (d *demand) at(now int64) int64 {
	switch span := now / demandSpan; span - d.span {
	case 0:
	case 1:
		d.span = span
		d.previous = d.current
		d.current = 0
	default:
		*d = demand{span: span}
	}
	return max(d.current, d.previous)
}

// add adds a cost to the current span, and returns the larger of the two sums.
func (d *demand) add(now, cost int64) int64 {
	d.at(now)
	d.current = min(d.current+cost, algorithm.MaxAmount)
	return max(d.current, d.previous)
}

// lease holds the tokens that this node has taken in advance from one counter. The lock of the
// lease's shard guards it.
type lease struct {
	// charge names the counter, and has the cost of the latest request.
	charge store.Charge
	demand demand
	// held is the number of tokens that the node has paid for and not yet spent.
	held int64
	// refill is nil unless a refill is in flight.
	refill *refill

	// receipt is the store's receipt for the last refill that got any tokens.
	receipt algorithm.Receipt
	// outcome is the store's response to the last refill, and refilledAt is when it came.
	outcome    store.Outcome
	refilledAt int64
	// isFresh says that no decision has been based on outcome yet.
	isFresh bool
	// dryUntil is when the next refill may start, after a refill that got less than it asked for.
	// Until then, the node itself denies the requests that the lease cannot cover.
	dryUntil int64
	// backoffUntil is when the next refill may start, after a refill that failed.
	backoffUntil int64
}

// refill is an in-flight call to the store for more tokens. err is set before done is closed.
type refill struct {
	asked int64
	done  chan struct{}
	err   error
}

// room returns how many more tokens the lease may take, allowing for an in-flight refill.
func (l *lease) room(maxHeld int64) int64 {
	if l.refill != nil {
		maxHeld -= l.refill.asked
	}
	return max(maxHeld-l.held, 0)
}

// fillOutcome sets the outcome of a charge that the lease decided. A wait of 0 admits it.
func (l *lease) fillOutcome(c *store.Charge, now, wait int64) {
	o := &c.Outcome
	*o = store.Outcome{}
	o.Wait = wait
	o.Charged = wait == 0
	o.Recalled = !l.isFresh
	o.Remaining = l.outcome.Remaining + l.held
	o.Reset = max(l.refilledAt+l.outcome.Reset-now, 0)
	l.isFresh = false
}

// dueAt returns when the store's bucket will have that many tokens, if no other node takes any.
func (l *lease) dueAt(tokens int64) int64 {
	r := l.charge.Rule
	rest := float64(r.Limit-tokens)*float64(r.Den) + float64(r.Spare)
	return l.refilledAt + l.outcome.Reset - int64(rest/float64(r.Num))
}

// receive adds the tokens that a refill got. If the refill got fewer than it asked for, receive
// sets dryUntil.
func (l *lease) receive(step *store.Step, now int64) {
	l.outcome = step.Charges[0].Outcome
	l.refilledAt = now
	l.isFresh = true
	granted := step.Receipts[0]
	if granted.At == 0 {
		granted.Cost = 0
	} else {
		l.receipt = granted
		l.held += granted.Cost
	}
	if granted.Cost < l.refill.asked {
		gather := min(int64(1e6*float64(l.charge.Slack/2)/l.charge.Rule.PerSecond()), longestGather)
		l.dryUntil = min(max(now+gather, l.dueAt(max(l.charge.Cost-l.held, 1))), now+longestDry)
	}
}

// giveBack takes tokens out of the lease, and returns the step that refunds them. The store refunds
// only the tokens that the bucket has not already refilled by itself.
func (l *lease) giveBack(tokens int64) *store.Step {
	c := l.charge
	// The latest receipt stands in for those of earlier refills too.
	receipt := l.receipt
	c.Mode = store.Refund
	c.Cost = tokens
	receipt.Cost = l.held
	l.held -= tokens
	return &store.Step{
		Charges:  []store.Charge{c},
		Ticket:   store.Ticket{Action: store.Undo},
		Receipts: []algorithm.Receipt{receipt},
	}
}
