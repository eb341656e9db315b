package engine

import (
	"context"
	"crypto/rand"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// A budget's counter does not tell what is spent from what is reserved and may be refunded. A claim
// is a permit beside the counter, by which a node tells the others that it has a reservation there.

var claimRule = algorithm.Rule{Kind: algorithm.Permits, Limit: 10_000, Period: ticketLife}

func claimOn(a *policy.Applied, mode store.Mode) *store.Step {
	table := store.NewTable(ownScope(a.Limit.Table), "claims", a.Limit.Table.Name)
	claim := store.Charge{Table: table, Rule: &claimRule, Cost: 1, Mode: mode}
	claim.Key.Set(a.Key)
	return &store.Step{Charges: []store.Charge{claim}}
}

// Claim tells all nodes that a part of a counter is only reserved, until release is called or for
// 10 minutes. Both block for one call to the store, and do nothing if that fails.
func (e *Engine) Claim(ctx context.Context, a *policy.Applied) (release func()) {
	step := claimOn(a, store.Enforce)
	step.Ticket = store.Ticket{Action: store.Open, Life: ticketLife}
	_, _ = rand.Read(step.Ticket.ID[:]) // it never fails
	if e.Apply(ctx, step) != nil || !step.Admitted() {
		return func() {}
	}
	return func() {
		step.Ticket.Action = store.Finish
		step.Ticket.Life = finishedLife
		step.Charges[0].Mode = store.Refund
		_ = e.Apply(ctx, step) // the claim lapses by itself
	}
}

// IsClaimed reports whether any node has a Claim on the counter. It blocks for one call to the store,
// and reports false if that fails.
func (e *Engine) IsClaimed(ctx context.Context, a *policy.Applied) bool {
	step := claimOn(a, store.Peek)
	return e.Apply(ctx, step) == nil && step.Charges[0].Outcome.Remaining < claimRule.Limit
}
