package engine

import (
	"context"
	"errors"
	"fmt"

	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// Apply runs a step that no policy made. Its error is ErrStoreUnavailable, or
// that of the context.
func (e *Engine) Apply(ctx context.Context, step *store.Step) error {
	return e.applyOn(ctx, e.store, step)
}

func (e *Engine) applyOn(ctx context.Context, target store.Store, step *store.Step) error {
	err := target.Apply(ctx, step)
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	if err == nil || errors.Is(err, store.ErrOverloaded) || e.fallback == nil {
		e.overload.Note(err)
	} else {
		e.storeErrors.Add(1)
		e.fallback.outage.blame(err)
		e.fallback.outage.others.Add(1)
	}
	if err != nil {
		return fmt.Errorf("%w: %w", ErrStoreUnavailable, err)
	}
	return nil
}

// Count is Apply for a step of forced charges and refunds, whose budgets keep their bound through
// an outage. If the store is down, it judges those by the failure mode, notes what they admit as
// debts, and reports whether any of them denies. All other charges are then left as admitted.
func (e *Engine) Count(ctx context.Context, step *store.Step, mode policy.FailureMode) (budgetDenies bool, err error) {
	if e.fallback == nil {
		return false, e.Apply(ctx, step)
	}
	unsent := e.setDebtsAside(step, nil)
	err = e.Apply(ctx, step)
	for i, amount := range unsent {
		step.Charges[i].Discount(amount, briefWait)
	}
	if !errors.Is(err, ErrStoreUnavailable) {
		return false, err
	}
	limit := &policy.Limit{OnFailure: mode}
	now := e.clock()
	for i := range step.Charges {
		c := &step.Charges[i]
		c.Outcome = store.Outcome{Remaining: c.Rule.Limit}
		if !c.Rule.IsBudget() || c.Mode != store.Force {
			continue
		}
		// A hit that is denied for want of the store is no use of the budget.
		c.Mode = store.Enforce
		if e.holdBudget(limit, c, now) {
			e.fallback.owed.settle(
				c,
				now,
				true,
				errors.Is(err, store.ErrNotApplied) || errors.Is(err, store.ErrOverloaded),
			)
		}
		c.Mode = store.Force
		budgetDenies = budgetDenies || c.Outcome.Wait != 0
	}
	return budgetDenies, err
}
