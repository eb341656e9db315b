package region

import (
	"context"
	"maps"
	"slices"

	"github.com/weirhq/weir/internal/limit/store"
)

// When a store loses its data, its ledgers are gone, but the counters of budgets are restored. So
// what a region has lent of a budget is also recorded in budget counters, one for each borrower. A
// ledger that shows less than those counters is repaired before any request is decided by it.

// lentCounters is the table whose counters record the share of a budget that is lent to one
// borrower.
type lentCounters struct {
	borrower string
	table    *store.Table
}

// keepLoansDurable adds a table that records loans for each region other than own, if the limit is
// a budget.
func (sp *split) keepLoansDurable(table *store.Table, own string) {
	rule := *sp.rule
	rule.Closed = false
	rule.Limit = whole
	rule.Spare = 0
	if !rule.IsBudget() {
		return
	}
	sp.lentRule = &rule
	for _, region := range slices.Sorted(maps.Keys(sp.shares)) {
		if region != own {
			sp.lent = append(sp.lent, lentCounters{region, store.TableNamed(table.Name + ":lent." + region)})
		}
	}
}

// LoanTables returns the tables that record what this region has lent of its budgets. The store
// must back them up along with the budgets' own counters. LoanTables does no I/O.
func (s *Store) LoanTables() (tables []store.Counted) {
	for _, sp := range *s.splits.Load() {
		for _, lent := range sp.lent {
			tables = append(tables, store.Counted{Table: lent.table, Rule: sp.lentRule})
		}
	}
	return tables
}

// appendLentGuards appends a charge of no cost on each borrower's loan counter. The charge fits
// only if the known ledger shows at least the loan that the counter records.
func (sp *split) appendLentGuards(
	charges []store.Charge,
	c *store.Charge,
	mode store.Mode,
	known ledger,
	now int64,
) []store.Charge {
	for _, lent := range sp.lent {
		floor := whole - known.accountWith(lent.borrower, now).lent
		guard := store.Charge{Table: lent.table, Key: c.Key, Rule: sp.lentRule, Mode: mode, Floor: floor}
		charges = append(charges, guard)
	}
	return charges
}

// repairLedger raises the loans in the position's ledger to what the loan counters record. guards
// are the applied charges from appendLentGuards.
func (p *position) repairLedger(guards []store.Charge) {
	for i, lent := range p.split.lent {
		account := p.ledger.accountWith(lent.borrower, p.now)
		if recorded := whole - guards[i].Outcome.Remaining; recorded > account.lent {
			account.lent = recorded
			account.lentUntil = max(account.lentUntil, usageExpiry(p.charge.Rule, p.split.shares[lent.borrower], p.now))
			p.ledger = p.ledger.replacing(account)
		}
	}
}

// appendLentRecord appends the charges that set the account's loan counter to account.lent. They
// take effect only if their step is admitted.
func (p *position) appendLentRecord(charges []store.Charge, account loan) []store.Charge {
	for _, lent := range p.split.lent {
		if lent.borrower != account.region ||
			account.lent == 0 && p.ledger.accountWith(account.region, p.now).lent == 0 {
			continue
		}
		reset := store.Charge{Table: lent.table, Key: p.charge.Key, Rule: p.split.lentRule.Widened(), Mode: store.Reset}
		record := reset
		record.Mode = store.Shadow
		record.Cost = account.lent
		charges = append(charges, reset, record)
	}
	return charges
}

// repairLedgers stores the ledgers of the charges' counters again, after adding back the loans that
// the budget's loan counters show and the ledgers had lost. It blocks on the store.
func (s *Store) repairLedgers(ctx context.Context, charges []store.Charge) {
	if len(charges) == 0 {
		return
	}
	positions := s.read(ctx, charges)
	steps := make([]*store.Step, len(positions))
	for i, p := range positions {
		if p != nil && len(p.ledger) > 0 {
			steps[i] = p.change(p.ledger[0], terms{})
		}
	}
	s.write(ctx, positions, steps)
}
