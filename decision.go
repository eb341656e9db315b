package weir

import (
	"time"

	"github.com/weirhq/weir/internal/limit/engine"
)

// Reason says why a request was admitted or denied. Later versions may add more.
type Reason string

// The reasons.
const (
	ReasonOK     Reason = "ok"
	ReasonExempt Reason = "exempt"

	ReasonLimitExceeded Reason = "limit_exceeded"
	// ReasonCostTooLarge is for a cost that can never fit.
	ReasonCostTooLarge Reason = "cost_too_large"
	// ReasonMissingAttribute comes from a limit with if_missing: deny.
	ReasonMissingAttribute Reason = "missing_attribute"
	// ReasonUnknownCaller comes from a lookup with unknown: deny.
	ReasonUnknownCaller Reason = "unknown_caller"
	// ReasonStoreUnavailable says that the store, or every node, gave no answer.
	ReasonStoreUnavailable Reason = "store_unavailable"
	// ReasonOverloaded says that the limiter had no room or no time for the request.
	ReasonOverloaded Reason = "overloaded"
)

// Decision is the answer to a request. Its methods are safe on any value, the
// zero one included, and on copies.
type Decision struct {
	Allowed bool
	// Degraded says that the answer is not that of the shared counters: the store
	// was down or has just come back, or the limiter is overloaded.
	Degraded bool
	Reason   Reason
	// Limit names the enforced limit that decided: on a denial the one with the
	// longest wait, else the one with least left. It is empty if none did.
	Limit string
	// Remaining is what is left of that limit, in its unit.
	Remaining float64
	// ResetAfter is when that limit is whole again.
	ResetAfter time.Duration
	// RetryAfter is when a denied request would pass. It is zero if it never would.
	RetryAfter time.Duration
	// Delay is how long an admitted caller must wait for its turn.
	Delay time.Duration
	// ShadowLimit names the first limit in shadow that would have denied, if any.
	ShadowLimit string
	// PolicyVersion is the version that decided, which in a canary depends on the request.
	PolicyVersion int64

	ticket *ticket
	http   *httpAnswer
}

func (d *Decision) fill(from *engine.Decision, l *Limiter) {
	d.Allowed, d.Degraded, d.Reason = from.Allowed, from.Degraded, Reason(from.Reason)
	d.RetryAfter = from.RetryAfter
	d.Delay = from.Delay
	d.PolicyVersion = from.PolicyVersion
	if deciding := from.Deciding; deciding != nil {
		d.Limit, d.Remaining, d.ResetAfter = deciding.Limit.Name, deciding.Remaining.Float(), deciding.ResetAfter
	}
	for i := range from.Limits {
		if result := &from.Limits[i]; !result.Allowed && result.Limit.Shadow {
			d.ShadowLimit = result.Limit.Name
			break
		}
	}
	if from.Ticket != "" {
		d.ticket = &ticket{at: l.tickets, text: from.Ticket, hold: from.Hold, permits: from.HoldsPermits}
	}
}
