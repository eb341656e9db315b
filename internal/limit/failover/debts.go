package failover

import (
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/ticket"
)

const (
	// MaxDebts is the most counters that a node keeps a debt for. A further debt evicts a small
	// one.
	MaxDebts = 200_000
	// debtSample is how many debts are compared in order to find a small one to evict.
	debtSample = 8
	// refundableFor is how long after a repayment a ticket may still refund part of it, in
	// microseconds.
	refundableFor = 6 * ticket.DefaultLife
)

// debts records what budgets admitted without the store. A debt counts against what the node may
// admit until it has been charged back to the store. The type is safe for concurrent use.
type debts struct {
	// count is the size of byName. It lets a decision skip the lock while nothing is owed.
	count atomic.Int64

	mu     sync.Mutex
	byName map[store.Counter]*debt
	// paid records how much was recently charged back to each counter, which is the most that a
	// refund may take off the counter again. The whole map is dropped at the time paidUntil.
	paid      map[store.Counter]payment
	paidUntil int64
	counts    debtCounts
	// file is the journal of debts, or nil if the node has no data dir.
	file *journal.File
}

// debt is what the node owes to one counter. Its amounts add up to the usage that the node has
// admitted, and that the store may lack.
type debt struct {
	// charge names the counter. Only its table, key and rule are set.
	charge store.Charge
	// ends is when the usage stops counting against the budget, in microseconds since the epoch.
	ends int64
	// open is the amount that has yet to be sent. It is negative for a refund of an amount that was
	// already sent.
	open int64
	// unsure is the amount that was admitted after calls to the store timed out. The store may have
	// applied those calls, so this amount is never sent.
	unsure int64
	// sending is the amount that is on its way to the store, and sendID is the random number that
	// lets the store recognise a retry of that amount. sendID is 0 if nothing is being sent.
	sending, sendID int64
	// held is the amount that decisions in progress have reserved.
	held int64
}

// payment is an amount that was charged back, and the time at which that usage stops counting.
type payment struct{ amount, ends int64 }

func (d *debt) total() int64 { return d.open + d.unsure + d.sending + d.held }

func (d *debt) isEmpty() bool { return d.open == 0 && d.unsure == 0 && d.sendID == 0 && d.held == 0 }

// get returns the counter's debt in the current window, and adds an empty debt if there is none.
// The caller must hold ds.mu.
func (ds *debts) get(c *store.Charge, now int64) *debt {
	d := ds.byName[c.Counter()]
	if d == nil {
		if len(ds.byName) >= MaxDebts {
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
	d.ends = countsUntil(c.Rule, now)
	return d
}

// countsUntil returns when usage from the given time stops counting against a budget.
func countsUntil(rule *algorithm.Rule, used int64) int64 {
	if rule.Kind == algorithm.FixedWindow {
		return rule.WindowEnd(used)
	}
	return used + rule.Period
}

// dropSmallest forgives, among a few debts picked at random, the one that is the smallest share of
// its budget. A flood of new keys thus evicts its own small debts, and not the large ones.
func (ds *debts) dropSmallest() {
	share := func(d *debt) float64 { return float64(d.total()) / float64(d.charge.Rule.Limit+1) }
	var smallest *debt
	sampled := 0
	for _, d := range ds.byName {
		if d.held == 0 && d.sendID == 0 && (smallest == nil || share(d) < share(smallest)) {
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
		ds.counts.lost++
		ds.changed(smallest)
	}
}

// changed appends a debt to the journal, before any decision depends on the change. It then forgets
// the debt if the debt is empty. The caller must hold ds.mu.
func (ds *debts) changed(d *debt) {
	if ds.file != nil {
		// If the append fails, the next save rewrites the whole file, or reports why it cannot.
		_ = ds.file.Append(journal.Frame{Records: d.appendRecord(nil)})
	}
	ds.forgetIfEmpty(d)
}

func (ds *debts) forgetIfEmpty(d *debt) {
	if name := d.charge.Counter(); d.isEmpty() && ds.byName[name] == d {
		delete(ds.byName, name)
		ds.count.Add(-1)
	}
}

// hold calls fits with the counter's present debt. If fits returns true, and the charge is neither
// a peek nor free, hold reserves the charge's cost until settle is called, and reports true. No
// repayment can finish while fits runs.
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

// settle releases the cost that hold reserved and, if the request was admitted, adds the cost to
// the debt. notApplied says that the store is certain not to have charged the cost already.
func (ds *debts) settle(c *store.Charge, now int64, admitted, notApplied bool) {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	d := ds.get(c, now)
	d.held -= c.Cost
	switch {
	case !admitted:
		ds.forgetIfEmpty(d)
		return
	case notApplied:
		d.open = min(d.open+c.Cost, algorithm.MaxAmount)
	default:
		d.unsure = min(d.unsure+c.Cost, algorithm.MaxAmount)
	}
	ds.changed(d)
}

// correct adds to a debt what a ticket used beyond its estimate. extra is negative for a refund,
// which takes back no more than the node owes or has recently sent.
func (ds *debts) correct(c *store.Charge, extra, now int64) {
	if extra == 0 {
		return
	}
	ds.mu.Lock()
	defer ds.mu.Unlock()
	d := ds.get(c, now)
	sent := d.sending
	if p := ds.paid[c.Counter()]; p.ends > now {
		sent += p.amount
	}
	d.open = min(max(d.open+extra, min(d.open, -sent)), algorithm.MaxAmount)
	ds.changed(d)
}

// unsent returns how much the node has yet to charge to the counter in the store.
func (ds *debts) unsent(c *store.Charge, now int64) int64 {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	if d := ds.byName[c.Counter()]; d != nil && d.ends > now {
		return max(d.open+d.sending, 0)
	}
	return 0
}

// debtCounts counts the counters whose debt was charged back, and those whose debt was dropped.
type debtCounts struct{ repaid, lost int64 }

// takeCounts returns the counts since its last call. If the node is stopping and has no journal,
// the debts that remain count as lost.
func (ds *debts) takeCounts(isStopping bool) debtCounts {
	ds.mu.Lock()
	defer ds.mu.Unlock()
	counts := ds.counts
	ds.counts = debtCounts{}
	if isStopping && ds.file == nil {
		counts.lost += int64(len(ds.byName))
	}
	return counts
}
