package engine

import (
	"context"
	"errors"
	"sync"

	"github.com/weirhq/weir/internal/algorithm"
	"github.com/weirhq/weir/internal/store"
)

const (
	maxDebts = 200_000
	// repaidAtOnce leaves the store to decisions between batches.
	repaidAtOnce = 128
)

// debts is what was admitted without the store, and is charged back when it returns.
type debts struct {
	mu     sync.Mutex
	byName map[store.Counter]debt
	// repaid and lost count counters since the last tally.
	repaid, lost int64
}

type debt struct {
	charge store.Charge
	// ends is when the use would no longer count.
	ends int64
}

// add takes an amount below zero for a refund, which can only cancel what is still owed.
func (d *debts) add(c *store.Charge, amount, now int64) {
	ends := now + c.Rule.Period
	if c.Rule.Kind == algorithm.FixedWindow {
		ends = c.Rule.WindowEnd(now)
	}
	d.put(debt{store.Charge{Table: c.Table, Key: c.Key, Rule: c.Rule, Cost: amount, Mode: store.Force}, ends}, now)
}

func (d *debts) put(next debt, now int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	name := next.charge.Counter()
	earlier, known := d.byName[name]
	if earlier.ends > now {
		next.charge.Cost, next.ends = min(earlier.charge.Cost+next.charge.Cost, algorithm.MaxAmount), max(earlier.ends, next.ends)
	}
	switch {
	case next.charge.Cost <= 0:
		delete(d.byName, name)
	case !known && len(d.byName) >= maxDebts:
		d.lost++
	case d.byName == nil:
		d.byName = map[store.Counter]debt{name: next}
	default:
		d.byName[name] = next
	}
}

func (d *debts) take(now int64) (taken []debt) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for name, next := range d.byName {
		if delete(d.byName, name); next.ends > now {
			taken = append(taken, next)
		}
		if len(taken) == repaidAtOnce {
			return taken
		}
	}
	d.byName = nil
	return taken
}

// repay goes on while the store takes any. It keeps only the debts that it is
// certain were not charged.
func (d *debts) repay(ctx context.Context, to store.Store, clock func() int64) {
	for progress := true; progress && ctx.Err() == nil; {
		taken := d.take(clock())
		steps := make([]*store.Step, len(taken))
		for i := range taken {
			steps[i] = &store.Step{Charges: []store.Charge{taken[i].charge}}
		}
		to.ApplyEach(context.WithoutCancel(ctx), steps)
		var repaid, lost int64
		for i, step := range steps {
			switch {
			case step.Err == nil:
				repaid++
			case errors.Is(step.Err, store.ErrNotApplied):
				d.put(taken[i], clock())
			default:
				lost++
			}
		}
		d.mu.Lock()
		d.repaid, d.lost, progress = d.repaid+repaid, d.lost+lost, repaid > 0
		d.mu.Unlock()
	}
}

// tally starts the counts anew. What is still owed counts as lost.
func (d *debts) tally() (repaid, lost int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	repaid, lost, d.repaid, d.lost = d.repaid, d.lost+int64(len(d.byName)), 0, 0
	return repaid, lost
}
