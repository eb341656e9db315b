// Package carry preserves a limit's usage through an edit that gives the limit a new table, such as
// a change of its unit's decimals or of its timezone.
//
// Nothing is copied. For as long as an earlier table's counters still count, a charge first reads
// them, and then leaves room for the usage that they hold. Each request is thus recorded in one
// table only, so a rollback, a canary and a fleet that runs both versions all count it once.
//
// carry.go has the Store, and job.go applies one step. family.go records which tables a limit has
// had, and sync.go shares that record with the other nodes.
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

// Store wraps a store.Store, and adds the usage in a limit's earlier tables to the usage in its
// current table. It is safe for concurrent use.
type Store struct {
	store.Store
	timeout time.Duration
	clock   func() int64
	// inheritances records, by table ID, what each table inherits from other tables of its limit.
	// It is nil if no table inherits anything.
	inheritances atomic.Pointer[map[uint64]*inheritance]

	mu sync.Mutex
	// families records the present and past tables of each limit in use, by Limit.Family. mu guards
	// it and the fields below.
	families map[string]*family
	// unused holds the encoded lists of tables of the limits that the node knows from an earlier
	// run or policy version, but does not use now.
	unused        map[string][]byte
	hasIntroduced bool
	unpacker      store.Unpacker
}

// New wraps a store whose steps take at most timeout, which is 0 for a store in memory. The clock
// returns microseconds since the epoch.
func New(inner store.Store, timeout time.Duration, clock func() int64) *Store {
	return &Store{Store: inner, timeout: timeout, clock: clock}
}

// inheritance describes what one table inherits from the other tables of its limit.
type inheritance struct {
	earlier []earlier
	// After a change of timezone, the current window still ends at its old time, oldEnd. The few
	// hours from there to newEnd join the next window, so that they give no allowance of their own.
	// Both are 0 if no window needs that.
	oldEnd, newEnd int64
	// rules caches the adjusted copy of each rule. Charges then share one pointer, so a batch sends
	// the rule only once.
	rules sync.Map
}

// earlier is a table whose usage another table inherits.
type earlier struct {
	table *store.Table
	// widened is the table's rule with the largest allowance, so that what remains tells what was
	// used.
	widened *algorithm.Rule
	// shift is how many more decimals the inheriting table's unit has.
	shift int
	// until is the instant from which the table's usage no longer counts.
	until int64
}

// Convert returns the usage in a unit that has shift more decimals, or fewer if shift is negative.
// It rounds up, so that no usage is forgiven, and does not scale up beyond algorithm.MaxAmount.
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

// rule adjusts a rule after a change of timezone. The current window still ends at oldEnd, and the
// hours up to newEnd join the next window. From newEnd on, it returns the rule unchanged.
func (h *inheritance) rule(rule *algorithm.Rule, now int64) *algorithm.Rule {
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

// IsIdle reports whether no table has anything to inherit, so that steps pass straight through. It
// takes no lock.
func (s *Store) IsIdle() bool { return s.inheritances.Load() == nil }

func (s *Store) inheritanceOf(c *store.Charge) *inheritance {
	if inheritances := s.inheritances.Load(); inheritances != nil {
		return (*inheritances)[c.Table.ID]
	}
	return nil
}

// Inherits reports whether any of the step's charges is on a table that inherits usage.
func (s *Store) Inherits(step *store.Step) bool {
	for i := range step.Charges {
		if s.inheritanceOf(&step.Charges[i]) != nil {
			return true
		}
	}
	return false
}

// Earlier returns the tables whose usage other tables inherit, each with a rule that has the
// largest allowance. A table may be listed more than once.
func (s *Store) Earlier() (tables []store.Counted) {
	if inheritances := s.inheritances.Load(); inheritances != nil {
		for _, h := range *inheritances {
			for _, e := range h.earlier {
				tables = append(tables, store.Counted{Table: e.table, Rule: e.widened})
			}
		}
	}
	return tables
}

// Inherited returns what the charge's key has used in earlier tables, in the charge's own decimals,
// and for how many more microseconds that usage counts. It calls usageOf for each of those
// counters, in a fixed order, and does no I/O itself.
func (s *Store) Inherited(
	c *store.Charge,
	now int64,
	usageOf func(*store.Charge) (used, reset int64),
) (used, freeIn int64) {
	return s.inheritanceOf(c).sum(c, now, usageOf)
}

// sum does the work of Inherited. A nil receiver inherits nothing.
func (h *inheritance) sum(
	c *store.Charge,
	now int64,
	usageOf func(*store.Charge) (used, reset int64),
) (sum, freeIn int64) {
	if h == nil {
		return 0, 0
	}
	for i := range h.earlier {
		e := &h.earlier[i]
		if now >= e.until {
			continue
		}
		peek := &store.Charge{Table: e.table, Key: c.Key, Rule: e.widened, Mode: store.Peek}
		used, reset := usageOf(peek)
		if used > 0 {
			sum = min(sum+Convert(used, e.shift), algorithm.MaxAmount)
			freeIn = max(freeIn, min(reset, e.until-now))
		}
	}
	return sum, freeIn
}

// Apply implements store.Store. A step that inherits usage takes two round trips, of which the
// first reads the earlier tables.
func (s *Store) Apply(ctx context.Context, step *store.Step) error {
	if s.IsIdle() || !s.Inherits(step) {
		return s.Store.Apply(ctx, step)
	}
	s.ApplyEach(ctx, []*store.Step{step})
	return step.Err
}

// ApplyEach implements store.Store. If there is only one step, its two round trips share one
// timeout.
func (s *Store) ApplyEach(ctx context.Context, steps []*store.Step) {
	if s.IsIdle() || !slices.ContainsFunc(steps, s.Inherits) {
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
