package decision

import (
	"time"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Reason says why a request was admitted or denied.
type Reason string

const (
	// OK admits a request that fits every enforced limit.
	OK Reason = "ok"
	// Exempt admits a request for which an exemption lifted at least one enforced limit.
	Exempt Reason = "exempt"
	// LimitExceeded denies a request that does not fit a limit now, but may fit later.
	LimitExceeded Reason = "limit_exceeded"
	// CostTooLarge denies a request that costs more than a limit ever allows.
	CostTooLarge Reason = "cost_too_large"
	// MissingAttribute denies a request that lacks an attribute which a limit requires.
	MissingAttribute Reason = "missing_attribute"
	// UnknownCaller denies a request whose caller is not in the policy's lookup.
	UnknownCaller Reason = "unknown_caller"
	// StoreUnavailable denies a request that only the store could admit, while the store is down.
	StoreUnavailable Reason = "store_unavailable"
	// Overloaded denies a request that the node had no room or no time to decide.
	Overloaded Reason = "overloaded"
)

// Decision is the engine's answer to a Request.
type Decision struct {
	// Allowed says whether the request is admitted, and Reason says why.
	Allowed bool
	Reason  Reason
	// Degraded says that the decision may differ from what the store's counters alone would give,
	// because of an outage, the recovery from an outage, or an overload.
	Degraded bool
	// Deciding points to the enforced limit with the longest wait or, if no limit has a wait, the
	// least remaining. It is nil if no limit decided.
	Deciding *LimitResult
	// RetryAfter is how long a denied caller should wait. It is zero if waiting cannot help.
	RetryAfter time.Duration
	// Delay is how long an admitted caller must wait for its turn in a leaky bucket.
	Delay time.Duration
	// Limits has the result of each limit that applies, including the limits in shadow.
	Limits []LimitResult

	// Ticket is what the caller must finish when the request ends, or empty if there is nothing
	// to finish.
	Ticket string
	// Hold is how long the caller has to finish or renew the ticket.
	Hold time.Duration
	// HoldsPermits says that the ticket holds permits, which finishing it frees.
	HoldsPermits bool

	// PolicyVersion is the number of the policy version that decided.
	PolicyVersion int64
	// ID names the decision, so that it can be explained later.
	ID ID
}

// LimitResult is the verdict of one limit on a request, whatever the other limits said.
type LimitResult struct {
	*policy.Applied
	// Allowed says whether the request fits this limit.
	Allowed bool
	// Remaining is what the counter has left after the decision, in the limit's unit.
	Remaining amount.Decimal
	// ResetAfter is the time until the counter has its whole quota again.
	ResetAfter time.Duration
	// RetryAfter is the time until the request fits this limit. It is zero if the request fits
	// now, or if waiting cannot help.
	RetryAfter time.Duration
}
