package failover

import (
	"context"
	"errors"
	"math/rand/v2"
	"slices"
	"strconv"

	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/storestack"
)

const (
	// repaidAtOnce is the size of a batch of repayments. It is small, so that decisions reach the
	// store between the batches.
	repaidAtOnce = 64
	// repaidMarkLife is how long the store remembers a repayment, in order to refuse a duplicate.
	// It is in microseconds.
	repaidMarkLife = 24 * 3600e6
)

// repayment is a debt on its way to the store.
type repayment struct {
	debt *debt
	// sent is a copy of the debt as it was when the amount to send was fixed. For a refund, the
	// only amount in the copy is the field open.
	sent debt
}

// repay charges the debts back to the store, if the store responds to a peek.
//
// Each charge is sent together with a mark that the store accepts only once, and the mark's name is
// saved to disk first. The charge can therefore be sent again after a timeout or a crash, and still
// counts once. A refund has no such mark, so it is sent at most once.
func (m *Manager) repay(ctx context.Context) {
	ds := &m.debts
	probe, ok := ds.probe(m.stores.Clock())
	if !ok {
		return
	}
	peek := &store.Step{Charges: []store.Charge{probe}}
	if err := m.stores.LayerForCorrection(&probe).Apply(ctx, peek); err != nil {
		return
	}
	due := ds.beginSending(m.stores.Clock())
	m.files.saveDebts()
	// The loop goes on after a failure, because each refund that is not sent must be put back among
	// the debts.
	var failure error
	for batch := range slices.Chunk(due, repaidAtOnce) {
		steps := make([]*store.Step, len(batch))
		for i := range batch {
			steps[i] = batch[i].step()
			steps[i].Err = failure
		}
		if failure == nil {
			m.sendRepayments(ctx, steps)
		}
		for i, step := range steps {
			if step.Err == nil && !m.stores.HasLocalCopy(&step.Charges[0]) {
				m.lastSeen.noteRepayment(&step.Charges[0], batch[i].sent.charge.Rule, m.stores.Clock())
			}
			ds.finish(&batch[i], step.Err, m.stores.Clock())
		}
		if ctx.Err() != nil || !slices.ContainsFunc(steps, func(s *store.Step) bool { return s.Err == nil }) {
			failure = store.ErrNotApplied
		}
	}
}

// sendRepayments applies the steps to the store, and waits for their results even if the context
// ends.
func (m *Manager) sendRepayments(ctx context.Context, steps []*store.Step) {
	byStore := map[store.Store][]*store.Step{}
	for _, step := range steps {
		to := m.stores.LayerForCorrection(&step.Charges[0])
		byStore[to] = append(byStore[to], step)
	}
	for to, steps := range byStore {
		to.ApplyEach(context.WithoutCancel(ctx), steps)
	}
}

// step returns the store step that makes the repayment or the refund.
func (r *repayment) step() *store.Step {
	c := r.sent.charge
	if r.sent.sendID == 0 {
		c.Rule = c.Rule.Widened()
		c.Mode = store.Refund
		c.Cost = -r.sent.open
		return &store.Step{Charges: []store.Charge{c}}
	}
	c.Cost = r.sent.sending
	return storestack.ChargeOnce(c, "repaid", strconv.FormatInt(r.sent.sendID, 10), repaidMarkLife)
}

// probe returns a peek at any one counter that has a debt, with which to test the store. It reports
// false if there are no debts. It also drops ds.paid once that has expired.
func (ds *debts) probe(now int64) (peek store.Charge, ok bool) {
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

// beginSending fixes the amount to send for each debt, and returns the repayments. A debt whose
// earlier repayment was never confirmed keeps its amount and its sendID, so that the store can
// recognise the retry.
func (ds *debts) beginSending(now int64) (due []repayment) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	sendID := rand.Int64() | 1
	for _, d := range ds.byName {
		switch {
		case d.ends <= now:
			*d = debt{charge: d.charge, held: d.held}
		case d.sendID != 0:
			due = append(due, repayment{d, *d})
			continue
		case d.open < 0:
			due = append(due, repayment{d, debt{charge: d.charge, ends: d.ends, open: d.open}})
			d.open = 0
		case d.open > 0 || d.unsure > 0:
			d.sending = d.open
			d.open = 0
			d.sendID = sendID
			due = append(due, repayment{d, *d})
		default:
			continue
		}
		ds.changed(d)
	}
	return due
}

// finish updates a debt with the result of its repayment, where err is the store's error.
func (ds *debts) finish(r *repayment, err error, now int64) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	d := r.debt
	sent := &r.sent
	switch {
	case sent.sendID == 0 && errors.Is(err, store.ErrNotApplied) && sent.ends > now:
		d = ds.get(&sent.charge, now)
		d.open += sent.open
	case sent.sendID == 0:
		ds.notePaid(sent, sent.open, now)
		return
	case err != nil || d.sendID != sent.sendID:
		return
	default:
		// The store has confirmed the repayment, so clear the amount that was being sent. Also drop
		// sent.unsure, the usage from earlier calls to the store that timed out: whatever the store
		// applied of it is included in the count that it has just returned.
		d.sending = 0
		d.sendID = 0
		d.unsure -= sent.unsure
		ds.notePaid(sent, sent.sending, now)
		if sent.sending > 0 {
			ds.counts.repaid++
		}
	}
	ds.changed(d)
}

// notePaid records an amount that reached the store, so that a later refund can be bounded by it.
func (ds *debts) notePaid(d *debt, amount, now int64) {
	if ds.paid == nil || len(ds.paid) >= MaxDebts {
		ds.paid = map[store.Counter]payment{}
	}
	name := d.charge.Counter()
	if earlier := ds.paid[name]; earlier.ends > now {
		amount += earlier.amount
	}
	ds.paid[name] = payment{max(amount, 0), d.ends}
	ds.paidUntil = now + refundableFor
}
