package engine

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/algorithm"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/store"
)

// DefaultRamp is how long the cap takes to rise after an outage.
const DefaultRamp = 10 * time.Second

// rampLeft is zero unless the store has just come back. Only then does it read the clock.
func (e *Engine) rampLeft() time.Duration {
	if e.shared == nil {
		return 0
	}
	f, returned := e.fallback, e.shared.Health().Returned
	if returned.IsZero() || f.rampedAt.Load().Equal(returned) {
		return 0
	}
	left := f.ramp - time.Since(returned)
	if left <= 0 {
		f.rampedAt.Store(new(returned))
	}
	return max(left, 0)
}

// mayFlood leaves out what an outage does not refill, and count_if, whose charges mostly come back.
func mayFlood(l *policy.Limit, r *algorithm.Rule) bool {
	return r.Kind != algorithm.Permits && r.Kind != algorithm.LeakyBucket && !r.IsBudget() && len(l.CountIf) == 0
}

// beginCap charges local counters before the store, under rules that rise from the
// emergency rate to the full one. If they refuse, the store only judges.
func (e *Engine) beginCap(c *Call) {
	local := &c.local
	if local.capping = false; e.rampLeft() == 0 {
		return
	}
	local.reset(len(c.step.Charges))
	for i, a := range c.owners {
		charge := &c.step.Charges[i]
		risen := float64(time.Since(e.shared.Returned(charge))) / float64(e.fallback.ramp)
		if risen < 1 && charge.Mode == store.Enforce && mayFlood(a.Limit, charge.Rule) {
			from, to := e.emergencyRule(a.Limit, charge), e.ownRule(charge)
			// A table of its own leaves the emergency budget for the next outage.
			local.add(i, charge, between(&from, to, risen, charge.Cost)).Table = &store.Table{ID: charge.Table.ID ^ 2}
		}
	}
	local.Ticket.Action = store.Try
	if local.capping = e.fallback.local.Apply(context.Background(), &local.Step) == nil; local.capping && !local.Admitted() {
		for i := range c.step.Charges {
			c.step.Charges[i].Mode = store.Peek
		}
		c.step.Ticket = store.Ticket{}
	}
}

func between(from, to *algorithm.Rule, risen float64, cost int64) algorithm.Rule {
	if to.PerSecond() == 0 {
		return *to
	}
	// A few steps, since each new rate costs a bucket a little rounding.
	const steps = 100
	risen = float64(int(risen*steps)) / steps
	start := from.PerSecond() / to.PerSecond()
	rule := to.Part(max(int64(policy.Whole*(start+(1-start)*risen)), 1), policy.Whole)
	if to.Kind == algorithm.TokenBucket || from.Period == to.Period {
		rule.Limit, rule.Spare = from.Limit+int64(float64(to.Limit-from.Limit)*risen), 0
	}
	rule.Limit = max(rule.Limit, cost)
	return rule
}

// endCap adds the cap's verdict to the store's.
func (e *Engine) endCap(c *Call) {
	local := &c.local
	switch {
	case !local.capping:
	case local.Admitted():
		if !c.step.Admitted() {
			e.releaseCap(c)
		}
	default:
		left := e.rampLeft().Microseconds() + 1
		c.degraded = true
		for i, from := range local.from {
			wait, outcome := local.Charges[i].Outcome.Wait, &c.step.Charges[from].Outcome
			if wait == algorithm.Never || wait > left {
				wait = left
			}
			if wait != 0 && outcome.Wait != algorithm.Never {
				outcome.Wait, outcome.Remaining, outcome.Skipped = max(outcome.Wait, wait), 0, false
			}
		}
	}
}

// releaseCap takes back the cap's charges for a request that did not pass through it.
func (e *Engine) releaseCap(c *Call) {
	local := &c.local
	if !local.capping || !local.Admitted() {
		return
	}
	for i := range local.Charges {
		local.Charges[i].Mode = store.Refund
	}
	local.Ticket.Action, local.capping = store.Undo, false
	_ = e.fallback.local.Apply(context.Background(), &local.Step) // a refund needs no room
}
