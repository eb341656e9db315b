package storestack

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/carry"
)

const (
	// newTableSignal is the lifetime of the flag in the store by which a node tells the others that
	// it has given a limit a new table.
	newTableSignal = 2 * time.Second
	// listenEvery is how often a node checks the store for the flag that announces a new table.
	listenEvery = 200 * time.Millisecond
	// newTableNotice is how long after a new table is announced the nodes begin to charge it.
	newTableNotice = 600 * time.Millisecond
	// SyncTablesEvery is how often a node reads the limits' tables from the store even if no new
	// table was announced, in case it has missed an announcement.
	SyncTablesEvery = 10 * time.Second
)

// tableSync tracks which tables the node charges, and when it last exchanged them with the store.
type tableSync struct {
	// isStale asks for a sync at the next chance.
	isStale atomic.Bool
	// mayHaveChanged is set whenever the limits' earlier tables may need saving again.
	mayHaveChanged atomic.Bool

	mu sync.Mutex
	// policies lists the policies whose tables are charged, with the enforced policy last.
	policies []*policy.Policy
	// counted lists the tables of the policies, and outside lists the tables that belong to no
	// policy.
	counted, outside     []store.Counted
	syncedAt, listenedAt time.Time
}

// SetPolicies names the policies whose tables the node is about to charge, with the enforced policy
// last. Call it before their first decision. If a budget or a limit in units is new or has changed,
// it blocks on the store, and may then sleep while the other nodes learn of a new table.
func (s *Stack) SetPolicies(policies []*policy.Policy) {
	t := &s.tables
	t.mu.Lock()
	defer t.mu.Unlock()
	previous := t.policies
	t.policies = policies
	t.counted = nil
	for _, p := range policies {
		for _, l := range p.AllLimits() {
			t.counted = append(t.counted, store.Counted{Table: l.Table, Rule: asIfOpen(&l.Quota.Rule)})
		}
	}

	// A limit that counts whole requests over less than a day gets no stored list of its tables,
	// unless requests had decimals in the previous policy.
	hadDecimals := len(previous) > 0 && previous[len(previous)-1].Decimals(amount.Requests) > 0
	inUse := carriedLimits(policies, func(l *policy.Limit) bool {
		return asIfOpen(&l.Quota.Rule).IsBudget() || l.Unit != amount.Requests || l.Decimals > 0 || hadDecimals
	})
	before := carriedLimits(previous, func(*policy.Limit) bool { return len(inUse) > 0 })
	if s.Carry.SetLimits(inUse, before) {
		s.syncTables(context.Background())
		s.awaitNotice()
		return
	}
	s.trackBudgets()
}

// carriedLimits lists the limits whose usage can be carried through an edit, which are windows and
// token buckets, and for which keep returns true.
func carriedLimits(policies []*policy.Policy, keep func(*policy.Limit) bool) (limits []carry.Limit) {
	for _, p := range policies {
		for _, l := range p.AllLimits() {
			rule := &l.Quota.Rule
			if (rule.Kind.IsWindow() || rule.Kind == algorithm.TokenBucket) && keep(l) {
				family := fmt.Sprintf("%q %q %q %q", l.Name, p.Per(l), l.Unit, l.Table.Home())
				limits = append(limits, carry.Limit{Family: family, Table: l.Table, Rule: rule, Decimals: l.Decimals})
			}
		}
	}
	return limits
}

// asIfOpen returns the rule with Closed cleared. A limit whose own rule denies everything may
// still have overrides, which count under such a rule.
func asIfOpen(rule *algorithm.Rule) *algorithm.Rule {
	if !rule.Closed {
		return rule
	}
	open := *rule
	open.Closed = false
	return &open
}

// SetOutsideTables registers the tables of counters that belong to no policy, such as those of
// Envoy config files. List a table once for each rule that it is charged under. As for a policy's
// tables, excess counters are then evicted, and budgets are copied in case the store loses data. It
// may block for up to a second.
func (s *Stack) SetOutsideTables(tables []store.Counted) {
	s.tables.mu.Lock()
	defer s.tables.mu.Unlock()
	s.tables.outside = tables
	s.trackBudgets()
}

// SyncTablesIfDue exchanges the limits' tables with the store if the last exchange failed or is
// old, or if another node has signalled a new table. It blocks on the store, and does nothing while
// the store is down.
func (s *Stack) SyncTablesIfDue(ctx context.Context) {
	if s.Down() != nil {
		return
	}
	t := &s.tables
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.isStale.Load() || time.Since(t.syncedAt) >= SyncTablesEvery || s.hearsOfNewTable(ctx) {
		s.syncTables(ctx)
	}
}

// TakeTablesChanged reports whether the result of Carry.Known may have changed since the last call.
func (s *Stack) TakeTablesChanged() bool { return s.tables.mayHaveChanged.Swap(false) }

// syncTables exchanges the limits' tables with the store, and signals any table that this node
// added. The caller must hold tables.mu.
func (s *Stack) syncTables(ctx context.Context) {
	t := &s.tables
	err := s.Carry.Sync(ctx)
	t.isStale.Store(err != nil)
	t.syncedAt = time.Now()
	if s.Carry.TakeIntroduced() && s.Shared != nil {
		s.Raise(ctx, signalNewTable, newTableSignal)
	}
	s.trackBudgets()
}

// awaitNotice asks the store when a new table was announced, and sleeps until the nodes that still
// run the previous version have had time to hear of it. Until they read that table too, they would
// admit again what is charged there.
func (s *Stack) awaitNotice() {
	if s.Shared != nil && s.Shared.Health().Nodes > 1 && !s.Carry.IsIdle() {
		time.Sleep(s.TimeLeft(context.Background(), signalNewTable) - (newTableSignal - newTableNotice))
	}
}

// hearsOfNewTable reports whether some node has recently announced a new table. It asks the store
// at most once in listenEvery, and reports false in between. The caller must hold tables.mu.
func (s *Stack) hearsOfNewTable(ctx context.Context) bool {
	if s.Shared == nil || !s.Carry.HasLimits() || time.Since(s.tables.listenedAt) < listenEvery {
		return false
	}
	s.tables.listenedAt = time.Now()
	return s.TimeLeft(ctx, signalNewTable) > 0
}

// trackBudgets tells a durable store which tables' budgets to copy. Call it, holding tables.mu,
// after any change to the tables or to the earlier tables that they inherit from.
func (s *Stack) trackBudgets() {
	s.tables.mayHaveChanged.Store(true)
	if s.Durable == nil {
		return
	}
	tables := slices.Concat(s.Carry.Earlier(), s.tables.counted, s.tables.outside)
	if s.Region != nil {
		tables = append(tables, s.Region.LoanTables()...)
	}
	s.Durable.Track(tables)
}

// everyRule lists each table that this node charges, once for each rule that its counters may have.
func (s *Stack) everyRule() []store.Counted {
	s.tables.mu.Lock()
	tables := slices.Clone(s.tables.outside)
	policies := s.tables.policies
	s.tables.mu.Unlock()
	for _, p := range policies {
		for _, l := range p.AllLimits() {
			for _, q := range p.Quotas(l) {
				tables = append(tables, store.Counted{Table: l.Table, Rule: &q.Rule})
			}
		}
	}
	return tables
}
