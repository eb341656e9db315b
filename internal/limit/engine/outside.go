package engine

import (
	"context"

	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// Apply sends the store a step that the caller built without a policy, and blocks until the store
// responds. No failure mode applies to the step. The error wraps decision.ErrStoreUnavailable, or
// is the context's error.
func (e *Engine) Apply(ctx context.Context, step *store.Step) error { return e.stores.Run(ctx, step) }

// Count is like Apply, for a step of forced charges and refunds whose budgets must stay bounded
// through an outage. If the store is down, Count still returns that error. It then also decides the
// step's budgets by the failure mode, records what they admit so that the store is charged later,
// and reports whether any budget denies. Every other charge is left as admitted.
func (e *Engine) Count(ctx context.Context, step *store.Step, mode policy.FailureMode) (budgetDenies bool, err error) {
	if e.failover == nil {
		return false, e.Apply(ctx, step)
	}
	return e.failover.Count(ctx, step, mode)
}

// SetOutsideTables names the tables that are charged through Apply and Count, once for each rule
// that they are charged under. They then get the same upkeep as the policy's tables: excess keys
// are evicted, and budgets are copied in case the store loses data. It may block for up to a
// second.
func (e *Engine) SetOutsideTables(tables []store.Counted) { e.stores.SetOutsideTables(tables) }
