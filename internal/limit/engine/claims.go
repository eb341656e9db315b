package engine

import (
	"context"
	"fmt"
	"strings"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// A budget's counter does not tell what is spent from what is reserved and may be refunded. A claim
// is a permit beside the counter, by which a node tells the others that it has a reservation there.

var claimRule = algorithm.Rule{Kind: algorithm.Permits, Limit: 10_000, Period: ticketLife}

func claimOn(table *store.Table, key store.Key, mode store.Mode) *store.Step {
	claims := store.NewTable(ownScope(table), "claims", table.Name)
	return &store.Step{Charges: []store.Charge{{Table: claims, Key: key, Rule: &claimRule, Cost: 1, Mode: mode}}}
}

// Claim tells all nodes that what a ticket has charged to budgets is only reserved, until Unclaim or
// for 10 minutes. It blocks for one call to the store for each budget, and ignores failures.
func (e *Engine) Claim(ctx context.Context, ticket string) {
	e.applyToClaims(ctx, ticket, store.Enforce, store.Ticket{Action: store.Open, Life: ticketLife})
}

// Unclaim ends a ticket's Claim. It blocks likewise, and may be repeated, also after a restart.
func (e *Engine) Unclaim(ctx context.Context, ticket string) {
	e.applyToClaims(ctx, ticket, store.Refund, store.Ticket{Action: store.Finish, Life: finishedLife})
}

func (e *Engine) applyToClaims(ctx context.Context, text string, mode store.Mode, record store.Ticket) {
	text, _, _ = strings.Cut(text, trialMark)
	t, _, err := e.decodeTicket(text)
	if err != nil {
		return
	}
	for i, c := range t.charges {
		if c.Rule.IsBudget() && t.terms[i].unit != amount.Requests {
			step := claimOn(c.Table, c.Key, mode)
			step.Ticket = record
			step.Ticket.ID = idOf(fmt.Append(nil, text, i))
			_ = e.Apply(ctx, step) // A claim is only advice, and lapses by itself.
		}
	}
}

// IsClaimed reports whether any node has a Claim on the counter. It blocks for one call to the store,
// and reports false if that fails.
func (e *Engine) IsClaimed(ctx context.Context, a *policy.Applied) bool {
	var key store.Key
	key.Set(a.Key)
	step := claimOn(a.Limit.Table, key, store.Peek)
	return e.Apply(ctx, step) == nil && step.Charges[0].Outcome.Remaining < claimRule.Limit
}
