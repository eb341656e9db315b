package lease

import (
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// Times are in microseconds on the node's monotonic clock.
const (
	// A slice is what the node is asked for in this long.
	demandSpan = 250_000
	// life is how long tokens are kept without a refill.
	life = 1_000_000
	// While the store is short of tokens, a node lets them gather between refills.
	// It waits longer only for a single request's worth, and then at most
	// longestDry, so that refunds show.
	longestGather = 100_000
	longestDry    = 1_000_000
	// afterFailure is how long a key is left to the store after a refill fails.
	afterFailure = 100_000
)

// demand is the cost asked for in this span and in the one before.
type demand struct{ span, current, previous int64 }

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

func (d *demand) add(now, cost int64) int64 {
	d.at(now)
	d.current = min(d.current+cost, algorithm.MaxAmount)
	return max(d.current, d.previous)
}

// lease is a node's slice of one counter. Its shard's lock guards it.
type lease struct {
	// charge names the counter, and has the cost of the latest request.
	charge store.Charge
	demand demand
	// held is paid for and not yet spent.
	held   int64
	refill *refill

	// What the store last said, and when.
	receipt   algorithm.Receipt
	outcome   store.Outcome
	heard     int64
	isNews    bool
	dryUntil  int64
	restUntil int64
}

// refill is a call to the store that is in flight.
type refill struct {
	asked int64
	done  chan struct{}
	err   error
}

// room is how much more the lease may hold.
func (l *lease) room(most int64) int64 {
	if l.refill != nil {
		most -= l.refill.asked
	}
	return max(most-l.held, 0)
}

// answer fills in the outcome of a charge that was decided here.
func (l *lease) answer(c *store.Charge, now, wait int64) {
	o := &c.Outcome
	*o = store.Outcome{}
	o.Wait = wait
	o.Charged = wait == 0
	o.Recalled = !l.isNews
	o.Remaining = l.outcome.Remaining + l.held
	o.Reset = max(l.heard+l.outcome.Reset-now, 0)
	l.isNews = false
}

// dueAt is when the store will have that many tokens, if no one else takes any.
func (l *lease) dueAt(tokens int64) int64 {
	r := l.charge.Rule
	rest := float64(r.Limit-tokens)*float64(r.Den) + float64(r.Spare)
	return l.heard + l.outcome.Reset - int64(rest/float64(r.Num))
}

// receive takes the store's answer to a refill.
func (l *lease) receive(step *store.Step, now int64) {
	l.outcome = step.Charges[0].Outcome
	l.heard = now
	l.isNews = true
	granted := step.Receipts[0]
	if granted.At == 0 {
		granted.Cost = 0
	} else {
		l.receipt = granted
		l.held = l.held + granted.Cost
	}
	if granted.Cost < l.refill.asked {
		gather := min(int64(1e6*float64(l.charge.Slack/2)/l.charge.Rule.PerSecond()), longestGather)
		l.dryUntil = min(max(now+gather, l.dueAt(max(l.charge.Cost-l.held, 1))), now+longestDry)
	}
}

// giveBack takes tokens out of the lease, as a step that returns those that the
// bucket has not made up for by itself.
func (l *lease) giveBack(tokens int64) *store.Step {
	// The latest receipt stands for earlier slices too.
	c := l.charge
	receipt := l.receipt
	c.Mode, c.Cost, receipt.Cost, l.held = store.Refund, tokens, l.held, l.held-tokens
	return &store.Step{
		Charges:  []store.Charge{c},
		Ticket:   store.Ticket{Action: store.Undo},
		Receipts: []algorithm.Receipt{receipt},
	}
}
