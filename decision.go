package weir

import (
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
)

// Reason says why a request was admitted or denied. Later releases may add reasons, so use
// [Decision.Allowed] to tell the two outcomes apart.
type Reason string

// ReasonOK and ReasonExempt are the reasons for an admission. The others are reasons for a denial.
const (
	// ReasonOK means that no enforced limit denied the request.
	ReasonOK Reason = "ok"
	// ReasonExempt means that the request matched an exemption.
	ReasonExempt Reason = "exempt"

	// ReasonLimitExceeded means that a limit has no room for the request now.
	ReasonLimitExceeded Reason = "limit_exceeded"
	// ReasonCostTooLarge means that the request costs more than a limit can ever admit, so a retry
	// cannot succeed.
	ReasonCostTooLarge Reason = "cost_too_large"
	// ReasonMissingAttribute means that the request lacks an attribute that a limit with
	// "if_missing: deny" needs.
	ReasonMissingAttribute Reason = "missing_attribute"
	// ReasonUnknownCaller means that the caller is not in the table of a lookup with "unknown:
	// deny".
	ReasonUnknownCaller Reason = "unknown_caller"
	// ReasonStoreUnavailable means that the store did not respond or, for a limiter made by
	// [Connect], that no node did.
	ReasonStoreUnavailable Reason = "store_unavailable"
	// ReasonOverloaded means that the limiter itself lacked the capacity or the time to decide the
	// request.
	ReasonOverloaded Reason = "overloaded"
)

// Decision is a limiter's verdict on one request.
//
// A Decision may be copied, and the copies share its permits and its ticket. Its methods are safe
// for concurrent use, and may be called on any value, including a denial and the zero Decision.
type Decision struct {
	// Allowed reports whether the request may proceed, after any Delay.
	Allowed bool
	// Degraded reports whether the decision was made by something other than the shared counters
	// alone: the store was down or has just recovered, or the limiter is overloaded.
	Degraded bool
	// Reason says why the request was admitted or denied.
	Reason Reason
	// Limit names the enforced limit that decided. For a denial that is the limit with the longest
	// wait, and for an admission the limit with the least left. It is empty if no limit decided.
	Limit string
	// Remaining is how much of the deciding limit's quota is left, in that limit's unit.
	Remaining float64
	// ResetAfter is the time until the deciding limit has its full quota again.
	ResetAfter time.Duration
	// RetryAfter is the time until a denied request would be admitted. It is zero if waiting cannot
	// help.
	RetryAfter time.Duration
	// Delay is how long the caller must wait before it proceeds with an admitted request. Only a
	// leaky bucket imposes a delay.
	Delay time.Duration
	// ShadowLimit names the first limit in shadow that would have denied the request, or is empty.
	// A limit in shadow counts requests but is not enforced.
	ShadowLimit string
	// PolicyVersion is the number of the policy version that decided. During a canary rollout it
	// differs from request to request.
	PolicyVersion int64

	// ticket is nil if the decision has nothing to release, settle or renew.
	ticket *ticket
	// http is nil unless the request came from RequestFrom.
	http *httpResponse
}

// fill copies an engine's decision into d, which then has no reference to the engine's reusable
// call.
func (d *Decision) fill(from *decision.Decision, l *Limiter) {
	d.Allowed = from.Allowed
	d.Degraded = from.Degraded
	d.Reason = Reason(from.Reason)
	d.RetryAfter = from.RetryAfter
	d.Delay = from.Delay
	d.PolicyVersion = from.PolicyVersion
	if deciding := from.Deciding; deciding != nil {
		d.Limit = deciding.Limit.Name
		d.Remaining = deciding.Remaining.Float()
		d.ResetAfter = deciding.ResetAfter
	}
	for i := range from.Limits {
		if result := &from.Limits[i]; !result.Allowed && result.Limit.Shadow {
			d.ShadowLimit = result.Limit.Name
			break
		}
	}
	if from.Ticket != "" {
		d.ticket = &ticket{service: l.tickets, text: from.Ticket, hold: from.Hold, holdsPermits: from.HoldsPermits}
	}
}
