package redeem

import (
	"context"
	"fmt"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/storestack"
	"github.com/weirhq/weir/internal/limit/ticket"
)

// A budget's counter does not tell what is spent from what is only reserved and may be refunded. A
// claim is a permit on a second counter with the same key, by which a node tells the other nodes
// that it has a reservation on the budget.

var claimRule = algorithm.Rule{Kind: algorithm.Permits, Limit: 10_000, Period: ticket.DefaultLife}

// claimStep returns a step with one charge on the counter that tracks the claims (notices of
// reservations) on a budget's key.
func claimStep(table *store.Table, key store.Key, mode store.Mode) *store.Step {
	claims := store.NewTable(storestack.OwnScope(table), "claims", table.Name)
	return &store.Step{Charges: []store.Charge{{Table: claims, Key: key, Rule: &claimRule, Cost: 1, Mode: mode}}}
}

// Claim tells the other nodes that the ticket's estimated charges on budgets are only reserved.
// text is the text that t was decoded from. Claim blocks for one call to the store for each budget,
// and ignores failures.
func (r *Redeemer) Claim(ctx context.Context, text string, t *ticket.Ticket) {
	r.applyToClaims(ctx, text, t, store.Enforce, store.Ticket{Action: store.Open, Life: ticket.DefaultLife})
}

// Unclaim frees the claims that Claim took for the ticket. It blocks as Claim does.
func (r *Redeemer) Unclaim(ctx context.Context, text string, t *ticket.Ticket) {
	r.applyToClaims(ctx, text, t, store.Refund, store.Ticket{Action: store.Finish, Life: ticket.FinishedLife})
}

// applyToClaims charges the claims of each of the ticket's budgets in the given mode. The ID of a
// claim's record comes from the ticket's text, so any node can free the claim.
func (r *Redeemer) applyToClaims(
	ctx context.Context,
	text string,
	t *ticket.Ticket,
	mode store.Mode,
	record store.Ticket,
) {
	for i, c := range t.Charges {
		if c.Rule.IsBudget() && t.Terms[i].Unit != amount.Requests {
			step := claimStep(c.Table, c.Key, mode)
			step.Ticket = record
			step.Ticket.ID = ticket.IDOf(fmt.Append(nil, text, i))
			_ = r.stores.Run(ctx, step) // A claim is only advice, and lapses by itself.
		}
	}
}

// IsClaimed reports whether any node has announced a reservation on the applied limit's counter,
// through Claim. It blocks for one call to the store, and reports false if that call fails.
func (r *Redeemer) IsClaimed(ctx context.Context, a *policy.Applied) bool {
	var key store.Key
	key.Set(a.Key)
	step := claimStep(a.Limit.Table, key, store.Peek)
	return r.stores.Run(ctx, step) == nil && step.Charges[0].Outcome.Remaining < claimRule.Limit
}
