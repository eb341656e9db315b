package engine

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
	// A node that adds a table to a limit raises a signal for newTableSignal. The others look for that
	// every listenEvery, and no node charges the table before newTableNotice has passed.
	newTableSignal, listenEvery, newTableNotice = 2 * time.Second, 200 * time.Millisecond, 600 * time.Millisecond
	// syncTablesEvery is for a node that has missed the signal.
	syncTablesEvery = 10 * time.Second
)

// tableSync keeps the store told of the tables that the plan charges.
type tableSync struct {
	// isStale asks for a sync at once, and mayHaveChanged for a look at whether to save.
	isStale, mayHaveChanged atomic.Bool

	mu sync.Mutex
	// counted has the plan's tables, and outside those that are charged through Apply.
	counted, outside     []store.Counted
	syncedAt, listenedAt time.Time
}

// charging lists the policies whose own tables are charged. A candidate in shadow has twins instead.
func (p *Plan) charging() []*policy.Policy {
	switch {
	case p == nil:
		return nil
	case p.Canary == nil:
		return []*policy.Policy{p.Enforced.Policy}
	}
	return p.Policies()
}

// carriedLimits lists the limits that count amounts, and of those the ones that keep wants.
func (p *Plan) carriedLimits(keep func(*policy.Limit) bool) (limits []carry.Limit) {
	for _, version := range p.charging() {
		for _, l := range version.AllLimits() {
			rule := &l.Quota.Rule
			if (rule.Kind.IsWindow() || rule.Kind == algorithm.TokenBucket) && keep(l) {
				family := fmt.Sprintf("%q %q %q %q", l.Name, version.Per(l), l.Unit, l.Table.Home())
				limits = append(limits, carry.Limit{Family: family, Table: l.Table, Rule: rule, Decimals: l.Decimals})
			}
		}
	}
	return limits
}

// asIfOpen is the rule that a limit's overrides have, even if its own denies all.
func asIfOpen(rule *algorithm.Rule) *algorithm.Rule {
	if !rule.Closed {
		return rule
	}
	open := *rule
	open.Closed = false
	return &open
}

// announceTables comes before a plan's first decision. before is nil at the start. It waits for
// the store only if the plan has budgets, or limits in units, that the last one had not.
func (e *Engine) announceTables(next, before *Plan) {
	// A short limit on whole requests has no record in the store, unless requests just had decimals.
	hadDecimals := before != nil && before.Enforced.Decimals(amount.Requests) > 0
	inUse := next.carriedLimits(func(l *policy.Limit) bool {
		return asIfOpen(&l.Quota.Rule).IsBudget() || l.Unit != amount.Requests || l.Decimals > 0 || hadDecimals
	})
	var counted []store.Counted
	for _, version := range next.charging() {
		for _, l := range version.AllLimits() {
			counted = append(counted, store.Counted{Table: l.Table, Rule: asIfOpen(&l.Quota.Rule)})
		}
	}

	t := &e.tables
	t.mu.Lock()
	defer t.mu.Unlock()
	t.counted = counted
	if e.carry.SetLimits(inUse, before.carriedLimits(func(*policy.Limit) bool { return len(inUse) > 0 })) {
		e.syncTables(context.Background())
		e.awaitNotice()
		return
	}
	e.trackBudgets()
}

// SetOutsideTables names the tables that are charged through Apply, with each rule that they are
// charged under, so that they are trimmed and their budgets copied as the plan's are.
func (e *Engine) SetOutsideTables(tables []store.Counted) {
	e.tables.mu.Lock()
	defer e.tables.mu.Unlock()
	e.tables.outside = tables
	e.trackBudgets()
}

// syncTables needs the lock.
func (e *Engine) syncTables(ctx context.Context) {
	t := &e.tables
	t.isStale.Store(e.carry.Sync(ctx) != nil)
	t.syncedAt = time.Now()
	if e.carry.TakeIntroduced() && e.shared != nil {
		e.raise(ctx, signalNewTable, newTableSignal)
	}
	e.trackBudgets()
}

// awaitNotice gives the nodes that still run the version before time to hear of a new table.
// Until they read it too, they would admit again what is charged there.
func (e *Engine) awaitNotice() {
	if e.shared != nil && e.shared.Health().Nodes > 1 && !e.carry.IsIdle() {
		time.Sleep(e.timeLeft(context.Background(), signalNewTable) - (newTableSignal - newTableNotice))
	}
}

// hearsOfNewTable needs the lock.
func (e *Engine) hearsOfNewTable(ctx context.Context) bool {
	if e.shared == nil || !e.carry.HasLimits() || time.Since(e.tables.listenedAt) < listenEvery {
		return false
	}
	e.tables.listenedAt = time.Now()
	return e.timeLeft(ctx, signalNewTable) > 0
}

// trackBudgets comes after any change to what the tables inherit.
func (e *Engine) trackBudgets() {
	e.tables.mayHaveChanged.Store(true)
	if e.durable == nil {
		return
	}
	tables := slices.Concat(e.carry.Earlier(), e.tables.counted, e.tables.outside)
	if e.region != nil {
		tables = append(tables, e.region.LoanTables()...)
	}
	e.durable.Track(tables)
}

func (e *Engine) syncTablesIfDue(ctx context.Context) {
	if e.isStoreDown() {
		return
	}
	t := &e.tables
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.isStale.Load() || time.Since(t.syncedAt) >= syncTablesEvery || e.hearsOfNewTable(ctx) {
		e.syncTables(ctx)
	}
}
