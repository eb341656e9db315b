// Package carry keeps a limit's usage through an edit that gives it a new table, such as a
// change of its unit's decimals or of its timezone.
//
// Nothing is copied. For as long as an earlier table's counters still count, a charge first
// reads them, and then leaves room for what they hold. Each request is thus in one table only,
// so a rollback, a canary and a fleet that runs both versions all count it once.
package carry

import (
	"context"
	"math"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// Store is a store.Store that adds the usage in a limit's earlier tables to that in its own.
// It is safe for concurrent use.
type Store struct {
	store.Store
	timeout time.Duration
	clock   func() int64
	// heirs has, by its ID, each table whose limit has others that count. It is nil if none has.
	heirs atomic.Pointer[map[uint64]*heir]

	mu       sync.Mutex
	families map[string]*family
	// unused has the text of each family that the node knows from an earlier run or version.
	unused        map[string][]byte
	hasIntroduced bool
	unpacker      store.Unpacker
}

// New wraps a store whose steps take at most timeout, which is 0 for one in memory. The clock
// gives microseconds since the epoch.
func New(inner store.Store, timeout time.Duration, clock func() int64) *Store {
	return &Store{Store: inner, timeout: timeout, clock: clock}
}

// heir is what a table inherits.
type heir struct {
	earlier []earlier
	// After a change of timezone, the window that is running ends when it was going to, at
	// oldEnd. The few hours from there to newEnd join the next window, so that they give no
	// allowance of their own. Both are 0 where that is not needed.
	oldEnd, newEnd int64
	// rules lets the charges of one rule share its changed copy, which a batch then sends once.
	rules sync.Map
}

type earlier struct {
	table *store.Table
	// roomy is its rule with the largest allowance, so that what remains tells what was used.
	roomy *algorithm.Rule
	// shift is how many decimals the heir has more.
	shift int
	// until is when its usage no longer counts.
	until int64
}

// Convert gives usage in a unit with shift more decimals. It rounds up, so that none is forgiven.
func Convert(used int64, shift int) int64 {
	if shift < 0 {
		divisor := int64(math.Pow10(-shift))
		return (used + divisor - 1) / divisor
	}
	factor := int64(math.Pow10(shift))
	if used > algorithm.MaxAmount/factor {
		return algorithm.MaxAmount
	}
	return used * factor
}

func (h *heir) rule(rule *algorithm.Rule, now int64) *algorithm.Rule {
	if now >= h.newEnd || rule.Closed {
		return rule
	}
	changed := *rule
	changed.End = h.oldEnd
	if now >= h.oldEnd {
		changed.End = rule.WindowEnd(h.newEnd)
	}
	shared, _ := h.rules.LoadOrStore(changed, &changed)
	return shared.(*algorithm.Rule)
}

// IsIdle reports whether no table has anything to inherit.
func (s *Store) IsIdle() bool { return s.heirs.Load() == nil }

func (s *Store) heirOf(c *store.Charge) *heir {
	if heirs := s.heirs.Load(); heirs != nil {
		return (*heirs)[c.Table.ID]
	}
	return nil
}

func (s *Store) inherits(step *store.Step) bool {
	for i := range step.Charges {
		if s.heirOf(&step.Charges[i]) != nil {
			return true
		}
	}
	return false
}

// Earlier lists the tables that others inherit from.
func (s *Store) Earlier() (tables []store.Counted) {
	if heirs := s.heirs.Load(); heirs != nil {
		for _, h := range *heirs {
			for _, e := range h.earlier {
				tables = append(tables, store.Counted{Table: e.table, Rule: e.roomy})
			}
		}
	}
	return tables
}

// Inherited sums what the charge's key has used in earlier tables, in the charge's own decimals,
// and says for how long that counts. It asks usageOf for each of those counters, in a fixed order.
func (s *Store) Inherited(
	c *store.Charge,
	now int64,
	usageOf func(*store.Charge) (used, reset int64),
) (used, freeIn int64) {
	return s.heirOf(c).sum(c, now, usageOf)
}

func (h *heir) sum(c *store.Charge, now int64, usageOf func(*store.Charge) (used, reset int64)) (sum, freeIn int64) {
	if h == nil {
		return 0, 0
	}
	for i := range h.earlier {
		e := &h.earlier[i]
		if now >= e.until {
			continue
		}
		if used, reset := usageOf(
			&store.Charge{Table: e.table, Key: c.Key, Rule: e.roomy, Mode: store.Peek},
		); used > 0 {
			sum = min(sum+Convert(used, e.shift), algorithm.MaxAmount)
			freeIn = max(freeIn, min(reset, e.until-now))
		}
	}
	return sum, freeIn
}

// Apply implements store.Store.
func (s *Store) Apply(ctx context.Context, step *store.Step) error {
	if s.IsIdle() || !s.inherits(step) {
		return s.Store.Apply(ctx, step)
	}
	s.ApplyEach(ctx, []*store.Step{step})
	return step.Err
}

// ApplyEach implements store.Store. Both round trips of a lone step fit in one timeout.
func (s *Store) ApplyEach(ctx context.Context, steps []*store.Step) {
	if s.IsIdle() || !slices.ContainsFunc(steps, s.inherits) {
		s.Store.ApplyEach(ctx, steps)
		return
	}
	if s.timeout > 0 && len(steps) == 1 {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, s.timeout)
		defer cancel()
	}
	now := s.clock()
	jobs := make([]*job, len(steps))
	reads := make([]*store.Step, 0, len(steps))
	for i, step := range steps {
		jobs[i] = s.newJob(step, now)
		if len(jobs[i].read.Charges) > 0 {
			reads = append(reads, &jobs[i].read)
		}
	}
	s.Store.ApplyEach(ctx, reads)

	sent := make([]*store.Step, 0, len(steps))
	for _, j := range jobs {
		if j.read.Err != nil {
			j.whole.Err = store.NotApplied(j.read.Err)
			continue
		}
		j.setAside(now)
		sent = append(sent, &j.sent)
	}
	s.Store.ApplyEach(ctx, sent)
	for _, j := range jobs {
		if j.read.Err == nil {
			j.conclude()
		}
	}
}
