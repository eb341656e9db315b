package policy

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
)

// inUnits converts a count of the unit's smallest parts to a decimal amount of the unit.
func (l *Limit) inUnits(parts int64) amount.Decimal {
	return amount.Decimal{Digits: parts, Decimals: l.Decimals}
}

// failureWords describes what the limit does while the store is down.
func (l *Limit) failureWords() string {
	switch {
	case l.OnFailure == FailOpen:
		return "while the store is down: admits everything"
	case l.OnFailure == FailClosed:
		return "while the store is down: denies everything"
	case l.Emergency == nil && l.Quota.Rule.IsBudget():
		return "while the store is down: a lone node admits what is left, and a fleet at most 1% of the budget"
	case l.Emergency == nil:
		return "while the store is down: each node admits an equal share"
	case l.emergencyExceedsRate():
		return "while the store is down: each node admits the limit's whole rate"
	case l.Quota.Rule.Kind == algorithm.Permits:
		return fmt.Sprintf("while the store is down: each node admits %d at a time", l.Emergency.Rule.Limit)
	}
	return fmt.Sprintf(
		"while the store is down: each node admits %s every %s",
		l.Emergency.Rate.Amount,
		l.Emergency.Rate.periodWords(),
	)
}

// sharingWords describes the limit's leases, guarantees, reserves and regions, in one note each.
func (l *Limit) sharingWords() (notes []string) {
	const listed = 10
	s := l.Sharing
	if s == nil {
		return nil
	}
	note := func(format string, args ...any) { notes = append(notes, fmt.Sprintf(format, args...)) }
	if s.leased {
		note("leased: in any span, up to %s more than that", l.inUnits(l.Quota.Slack))
	}
	for _, g := range s.ordered[:min(len(s.ordered), listed)] {
		note(
			"%s is guaranteed %s at once, then %s every %s",
			Printable(strings.Join(g.values, "/")),
			l.inUnits(g.Rule.Limit),
			g.rate.Amount,
			g.rate.periodWords(),
		)
	}
	if len(s.ordered) > listed {
		note("%d more guarantees are not listed", len(s.ordered)-listed)
	}
	if s.Pool != nil && s.Pool.Closed {
		note("the guarantees leave no pool, so all others are denied")
	} else if s.Pool != nil {
		refill, _ := s.Pool.Drained(l.Quota.Rate.Period)
		note(
			"the pool that all share has %s at once, then %s every %s",
			l.inUnits(s.Pool.Limit),
			l.inUnits(refill),
			l.Quota.Rate.periodWords(),
		)
	}
	var above int64
	for _, r := range s.reserves {
		above += r.share
		floor := reserved(cmp.Or(s.Pool, &l.Quota.Rule), above)
		note("where %s has priority: traffic below it must leave %s", r.match, l.inUnits(floor))
	}
	if s.Home != "" {
		note("region %s decides for all", s.Home)
	}
	if s.Split != nil {
		var shares []string
		for _, region := range slices.Sorted(maps.Keys(s.Split)) {
			shares = append(shares, region+" "+percentWords(s.Split[region]))
		}
		note("that is for all regions together, which start from %s", strings.Join(shares, ", "))
	}
	return notes
}
