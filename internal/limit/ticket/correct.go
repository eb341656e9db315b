package ticket

import (
	"errors"
	"fmt"
	"slices"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/carry"
)

// RoundUp returns a copy of used that is rounded up to the ticket's decimals, in each unit that has
// more decimals in the current policy than it had when the ticket was issued.
func (t *Ticket) RoundUp(used []amount.Cost, current *policy.Policy) []amount.Cost {
	used = slices.Clone(used)
	for i, cost := range used {
		at := slices.IndexFunc(t.Terms, func(terms Terms) bool { return terms.Unit == cost.Unit })
		if at < 0 {
			continue
		}
		then := t.Terms[at].Decimals
		now := current.Decimals(cost.Unit)
		if parts, err := cost.In(now); err == nil && now > then {
			used[i].Amount = amount.Decimal{Digits: carry.Convert(parts, then-now), Decimals: then}
		}
	}
	return used
}

// correct replaces each charge by the refund, or the further charge, that brings the estimate to
// what was really used.
func (t *Ticket) correct(usage decision.Usage) error {
	if usage.Status != decision.KnownStatus(usage.Status) {
		return fmt.Errorf("%d is not an HTTP status", usage.Status)
	}
	if usage.PermitsOnly && (usage.Status != 0 || len(usage.Used) > 0) {
		return errors.New("permits_only cannot go with used or status")
	}
	for i := range t.Charges {
		c := &t.Charges[i]
		terms := &t.Terms[i]
		used := c.Cost
		for _, cost := range usage.Used {
			if cost.Unit == terms.Unit && c.Rule.Kind != algorithm.Permits {
				var err error
				used, err = cost.Against(c.Rule).In(terms.Decimals)
				if err != nil {
					return err
				}
			}
		}
		if c.Rule.Kind == algorithm.Permits || !terms.counts(usage) {
			used = 0
		}
		if used > c.Cost {
			c.Mode = store.Force
			c.Cost = used - c.Cost
		} else {
			c.Mode = store.Refund
			c.Cost -= used
		}
	}
	return nil
}

// counts reports whether the limit's count_if, if it has one, counts a request that ended this way.
func (t *Terms) counts(usage decision.Usage) bool {
	lists := func(from, to int) bool {
		return slices.ContainsFunc(t.CountIf, func(r policy.StatusRange) bool { return r.From <= to && from <= r.To })
	}
	status := usage.Status
	if usage.IsUnanswered && lists(200, 299) {
		status = 503
	}
	return status == 0 || len(t.CountIf) == 0 || lists(status, status)
}

// ExtraUse returns what a correction from FinishStep adds to the estimate. It is negative for a
// refund.
func ExtraUse(correction *store.Charge) int64 {
	if correction.Mode == store.Refund {
		return -correction.Cost
	}
	return correction.Cost
}
