package engine

import (
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// Beyond maxDebts, the smallest of debtSample gives way to a new one.
	maxDebts, debtSample = 200_000, 8
	// refundsUntil, in microseconds, is how long after a repayment a ticket may still refund it.
	refundsUntil = 6 * ticketLife
)

// debts is what budgets admitted without the store. It counts against what a node may admit in
// an outage, until it has been charged back. It is safe for concurrent use.
type debts struct {
	// count lets a decision skip the lock while nothing is owed.
	count atomic.Int64

	mu     sync.Mutex
	byName map[store.Counter]*debt
	// paid has what was charged back of late, which is the most that a refund may take off again.
	paid      map[store.Counter]payment
	paidUntil int64
	// repaid and lost count counters since the last tally.
	repaid, lost int64
	// file is nil without a data dir.
	file *journal.File
}

// debt is one counter's. Its amounts add up to what the node has admitted and the store may not have.
type debt struct {
	// charge has only the table, the key and the rule.
	charge store.Charge
	// ends is when the use no longer counts.
	ends int64
	// open has yet to be sent. It is below zero for a refund of what already was.
	open int64
	// unsure was admitted after a call that may have counted, so it is never sent.
	unsure int64
	// sealed is being sent under the name of its round, which is 0 if nothing is.
	sealed, round int64
	// held is for decisions in progress.
	held int64
}

type payment struct{ amount, ends int64 }

func (d *debt) total() int64 { return d.open + d.unsure + d.sealed + d.held }

func (d *debt) isEmpty() bool { return d.open == 0 && d.unsure == 0 && d.round == 0 && d.held == 0 }

// get gives the counter's debt in the current window, and adds an empty one if need be.
func (ds *debts) get(c *store.Charge, now int64) *debt {
	d := ds.byName[c.Counter()]
	if d == nil {
		if len(ds.byName) >= maxDebts {
			ds.dropSmallest()
		}
		if ds.byName == nil {
			ds.byName = map[store.Counter]*debt{}
		}
		d = &debt{}
		ds.byName[c.Counter()] = d
		ds.count.Add(1)
	}
	if d.ends <= now {
		*d = debt{held: d.held}
	}
	d.charge = store.Charge{Table: c.Table, Key: c.Key, Rule: c.Rule}
	d.ends = now + c.Rule.Period
	if c.Rule.Kind == algorithm.FixedWindow {
		d.ends = c.Rule.WindowEnd(now)
	}
	return d
}

// dropSmallest forgives a small share of a budget, so that a flood of new keys pushes out its own.
func (ds *debts) dropSmallest() {
	share := func(d *debt) float64 { return float64(d.total()) / float64(d.charge.Rule.Limit+1) }
	var smallest *debt
	sampled := 0
	for _, d := range ds.byName {
		if d.held == 0 && d.round == 0 && (smallest == nil || share(d) < share(smallest)) {
			smallest = d
		}
		sampled++
		if sampled == debtSample {
			break
		}
	}
	if smallest != nil {
		smallest.open = 0
		smallest.unsure = 0
		ds.lost++
		ds.changed(smallest)
	}
}

// changed writes a debt to the journal before any answer depends on it, and forgets an empty one.
func (ds *debts) changed(d *debt) {
	if ds.file != nil {
		_ = ds.file.Append(
			journal.Frame{Records: d.append(nil)},
		) // the next save writes the whole file, or reports why not
	}
	ds.forgetIfEmpty(d)
}

func (ds *debts) forgetIfEmpty(d *debt) {
	if name := d.charge.Counter(); d.isEmpty() && ds.byName[name] == d {
		delete(ds.byName, name)
		ds.count.Add(-1)
	}
}

// hold asks fits whether the charge fits beside what the counter already owes, and if so counts
// it until settle. No repayment of that counter can end while fits runs.
func (ds *debts) hold(c *store.Charge, now int64, fits func(owed int64) bool) bool {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	var owed int64
	if d := ds.byName[c.Counter()]; d != nil && d.ends > now {
		owed = d.total()
	}
	if !fits(owed) || c.Mode == store.Peek || c.Cost == 0 {
		return false
	}
	ds.get(c, now).held += c.Cost
	return true
}

// settle ends a hold. If the request was admitted, isSure says that the store has not charged it.
func (ds *debts) settle(c *store.Charge, now int64, admitted, isSure bool) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	d := ds.get(c, now)
	d.held -= c.Cost
	switch {
	case !admitted:
		ds.forgetIfEmpty(d)
		return
	case isSure:
		d.open = min(d.open+c.Cost, algorithm.MaxAmount)
	default:
		d.unsure = min(d.unsure+c.Cost, algorithm.MaxAmount)
	}
	ds.changed(d)
}

// correct takes a ticket's use beyond its estimate, which for a refund is below zero.
func (ds *debts) correct(c *store.Charge, extra, now int64) {
	if extra == 0 {
		return
	}
	ds.mu.Lock()
	defer ds.mu.Unlock()
	d := ds.get(c, now)
	sent := d.sealed
	if p := ds.paid[c.Counter()]; p.ends > now {
		sent += p.amount
	}
	d.open = min(max(d.open+extra, min(d.open, -sent)), algorithm.MaxAmount)
	ds.changed(d)
}

// unsent is what the store has yet to be charged for the counter.
func (ds *debts) unsent(c *store.Charge, now int64) int64 {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	if d := ds.byName[c.Counter()]; d != nil && d.ends > now {
		return max(d.open+d.sealed, 0)
	}
	return 0
}

// tally starts the counts anew. At a stop, what is still owed is lost unless there is a file.
func (ds *debts) tally(isStopping bool) (repaid, lost int64) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	repaid = ds.repaid
	lost = ds.lost
	if isStopping && ds.file == nil {
		lost += int64(len(ds.byName))
	}
	ds.repaid = 0
	ds.lost = 0
	return repaid, lost
}
