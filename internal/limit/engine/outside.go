package engine

import (
	"context"

	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// Apply runs a step that no policy made, and blocks until the store responds. No failure mode
// applies to the step. The error wraps decision.ErrStoreUnavailable, or is the context's error.
func (e *Engine) Apply(ctx context.Context, step *store.Step) error { return e.stores.Run(ctx, step) }

// Count is like Apply, for a step of forced charges and refunds whose budgets must stay bounded
// through an outage. If the store is down, Count still returns that error, but it also judges the
// step's budgets by mode, records what they admit as debts, and reports whether any of them denies.
// It then leaves every other charge as admitted.
func (e *Engine) Count(ctx context.Context, step *store.Step, mode policy.FailureMode) (budgetDenies bool, err error) {
	if e.failover == nil {
		return false, e.Apply(ctx, step)
	}
	return e.failover.Count(ctx, step, mode)
}

// SetOutsideTables names the tables that are charged through Apply and Count, once for each rule
// that they are charged under. They are then trimmed, and their budgets are copied, like the plan's
// tables. It may block for up to a second.
func (e *Engine) SetOutsideTables(tables []store.Counted) { e.stores.SetOutsideTables(tables) }
