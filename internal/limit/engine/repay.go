package engine

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// repaidAtOnce leaves the store to decisions between batches.
	repaidAtOnce = 64
	// repaidMarkLife, in microseconds, is how long the store knows that a round was paid.
	repaidMarkLife = 24 * 3600e6
)

// repayment is a debt on its way to the store.
type repayment struct {
	debt *debt
	// sent is the debt as it was sealed. For a refund, only its open part is set.
	sent debt
}

// repay charges the debts back, if the store answers.
//
// A charge is sent together with a mark that the store takes only once, and the name of that
// mark is on disk first. So it can be sent again after a timeout or a crash, and still counts
// once. A refund has no such mark, and is sent at most once.
func (e *Engine) repay(ctx context.Context) {
	ds := &e.fallback.owed
	probe, ok := ds.any(e.clock())
	if !ok || e.storeOf(&probe).Apply(ctx, &store.Step{Charges: []store.Charge{probe}}) != nil {
		return
	}
	due := ds.seal(e.clock())
	e.fallback.saveDebts()
	// A refund that is not sent now must go back among the debts, so every batch is settled.
	var failure error
	for batch := range slices.Chunk(due, repaidAtOnce) {
		steps := make([]*store.Step, len(batch))
		for i := range batch {
			steps[i] = batch[i].step()
			steps[i].Err = failure
		}
		if failure == nil {
			e.sendRepayments(ctx, steps)
		}
		for i, step := range steps {
			if step.Err == nil && !e.recalls(&step.Charges[0]) {
				e.fallback.seen.repaid(&step.Charges[0], batch[i].sent.charge.Rule, e.clock())
			}
			ds.finish(&batch[i], step.Err, e.clock())
		}
		if ctx.Err() != nil || !slices.ContainsFunc(steps, func(s *store.Step) bool { return s.Err == nil }) {
			failure = store.ErrNotApplied
		}
	}
}

// storeOf leaves out the region's part for a counter here, which would take a debt for demand.
func (e *Engine) storeOf(c *store.Charge) store.Store {
	if c.Table.Home() == "" {
		return e.carry
	}
	return e.store
}

func (e *Engine) sendRepayments(ctx context.Context, steps []*store.Step) {
	byStore := map[store.Store][]*store.Step{}
	for _, step := range steps {
		to := e.storeOf(&step.Charges[0])
		byStore[to] = append(byStore[to], step)
	}
	for to, steps := range byStore {
		to.ApplyEach(context.WithoutCancel(ctx), steps)
	}
}

func (r *repayment) step() *store.Step {
	c := r.sent.charge
	if r.sent.round == 0 {
		c.Rule = c.Rule.Widened()
		c.Mode = store.Refund
		c.Cost = -r.sent.open
		return &store.Step{Charges: []store.Charge{c}}
	}
	c.Cost = r.sent.sealed
	return chargingOnce(c, "repaid", strconv.FormatInt(r.sent.round, 10), repaidMarkLife)
}

// chargingOnce is a step that makes the charge even beyond its limit. For span microseconds after
// that, a step with the same kind and name is denied, and charges nothing.
func chargingOnce(c store.Charge, kind, name string, span int64) *store.Step {
	c.Rule = c.Rule.Widened()
	c.Mode = store.Shadow
	// With the same key and home, the mark is in the same atomic step.
	marks := store.NewTable(ownScope(c.Table), kind, name+c.Table.Name)
	return &store.Step{Charges: []store.Charge{c, {Table: marks, Key: c.Key, Rule: onceIn(span), Cost: 1}}}
}

// onceIn admits a cost of 1, and then no other for that many microseconds.
func onceIn(span int64) *algorithm.Rule {
	once := algorithm.NewBucket(algorithm.TokenBucket, 1, span)
	once.Limit = 1
	return &once
}

// any gives a peek at one of the counters that are owed.
func (ds *debts) any(now int64) (peek store.Charge, ok bool) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	if now > ds.paidUntil {
		ds.paid = nil
	}
	for _, d := range ds.byName {
		peek = d.charge
		peek.Mode = store.Peek
		return peek, true
	}
	return peek, false
}

// seal fixes what is to be sent of each debt. What an earlier round sealed stays as it is.
func (ds *debts) seal(now int64) (due []repayment) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	round := rand.Int64() | 1
	for _, d := range ds.byName {
		switch {
		case d.ends <= now:
			*d = debt{charge: d.charge, held: d.held}
		case d.round != 0:
			due = append(due, repayment{d, *d})
			continue
		case d.open < 0:
			due = append(due, repayment{d, debt{charge: d.charge, ends: d.ends, open: d.open}})
			d.open = 0
		case d.open > 0 || d.unsure > 0:
			d.sealed = d.open
			d.open = 0
			d.round = round
			due = append(due, repayment{d, *d})
		default:
			continue
		}
		ds.changed(d)
	}
	return due
}

// finish takes the store's answer to a repayment.
func (ds *debts) finish(r *repayment, err error, now int64) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	d := r.debt
	sent := &r.sent
	switch {
	case sent.round == 0 && errors.Is(err, store.ErrNotApplied) && sent.ends > now:
		d = ds.get(&sent.charge, now)
		d.open += sent.open
	case sent.round == 0:
		ds.notePaid(sent, sent.open, now)
		return
	case err != nil || d.round != sent.round:
		return
	default:
		// The node has now seen the counter with whatever the unsure calls did to it.
		d.sealed = 0
		d.round = 0
		d.unsure = d.unsure - sent.unsure
		ds.notePaid(sent, sent.sealed, now)
		if sent.sealed > 0 {
			ds.repaid++
		}
	}
	ds.changed(d)
}

func (ds *debts) notePaid(d *debt, amount, now int64) {
	if ds.paid == nil || len(ds.paid) >= maxDebts {
		ds.paid = map[store.Counter]payment{}
	}
	name := d.charge.Counter()
	if earlier := ds.paid[name]; earlier.ends > now {
		amount += earlier.amount
	}
	ds.paid[name] = payment{max(amount, 0), d.ends}
	ds.paidUntil = now + refundsUntil
}
