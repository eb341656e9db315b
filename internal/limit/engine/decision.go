package engine

import (
	"math"
	"time"

	"github.com/weirhq/weir/internal/base/reuse"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// Reason says why a request was admitted or denied.
type Reason string

// The reasons.
const (
	OK               Reason = "ok"
	Exempt           Reason = "exempt"
	LimitExceeded    Reason = "limit_exceeded"
	CostTooLarge     Reason = "cost_too_large"
	MissingAttribute Reason = "missing_attribute"
	UnknownCaller    Reason = "unknown_caller"
	StoreUnavailable Reason = "store_unavailable"
	Overloaded       Reason = "overloaded"
)

// failureRetry is the wait suggested when the store gave no answer.
const failureRetry = time.Second

// Decision is the answer to a request.
type Decision struct {
	Allowed bool
	Reason  Reason
	// Degraded says that the answer is not that of the store's counters.
	Degraded bool
	// Deciding is the enforced limit with the longest wait or else the least
	// left, or nil.
	Deciding *LimitResult
	// RetryAfter is zero where waiting cannot help.
	RetryAfter time.Duration
	// Delay is how long an admitted caller must wait for its turn.
	Delay  time.Duration
	Limits []LimitResult

	// Ticket is empty if there is nothing to finish.
	Ticket string
	// Hold is how soon the ticket must be finished or renewed.
	Hold         time.Duration
	HoldsPermits bool

	PolicyVersion int64
	ID            ID
}

// LimitResult is one limit's own verdict.
type LimitResult struct {
	*policy.Applied
	Allowed    bool
	Remaining  amount.Decimal
	ResetAfter time.Duration
	// RetryAfter is zero where waiting cannot help.
	RetryAfter time.Duration
}

func micros(n int64) time.Duration { return time.Duration(n) * time.Microsecond }

// Waits that no time ends rank above all others.
const (
	rankUnavailable = math.MaxInt64 - 2
	rankNever       = math.MaxInt64 - 1
	rankMissing     = math.MaxInt64
)

// conclude turns the step's outcomes, or the error of an overload, into the decision.
func (e *Engine) conclude(c *Call, storeErr error) {
	e.weigh(c, storeErr)
	if !c.Decision.Allowed {
		e.nameDenial(c)
	}
}

func (e *Engine) weigh(c *Call, storeErr error) {
	d := &c.Decision
	limits := d.Limits[:0]
	version := d.PolicyVersion
	*d = Decision{} // a literal with fields would be built aside and copied
	d.Allowed = true
	d.Reason = OK
	d.Limits = limits
	d.PolicyVersion = version
	d.Degraded = c.degraded
	c.serial++
	d.ID.Time = c.step.Now
	d.ID.Node = e.node
	d.ID.Cause = uint64(c.serial >> idBits)
	d.ID.Serial = c.serial & idMask
	if c.evaluation.Exemption != nil {
		d.Reason = Exempt
	}
	if d.ID.Time == 0 {
		d.ID.Time = e.clock()
	}
	if c.evaluation.UnknownCaller {
		d.deny(UnknownCaller, 0)
		return
	}
	if storeErr != nil {
		c.concludeOverloaded()
		return
	}

	charges := c.step.Charges
	deciding := -1
	longest := int64(0)
	for i := range c.evaluation.Applied {
		a := &c.evaluation.Applied[i]
		result := reuse.Next(&d.Limits)
		rank := int64(rankMissing)
		delay := int64(0)
		*result = LimitResult{}
		result.Applied = a
		if !a.Missing {
			outcome := &charges[0].Outcome
			if a.Limit.Sharing != nil {
				var joined store.Outcome
				joined, charges = sharedOutcome(a, charges)
				outcome = &joined
			}
			charges = charges[1:]
			result.Allowed, result.ResetAfter, delay = outcome.Wait == 0, micros(outcome.Reset), outcome.Delay
			result.Remaining = amount.Decimal{Digits: outcome.Remaining, Decimals: a.Limit.Decimals}
			rank = outcome.Wait
			if rank == algorithm.Never {
				rank = rankNever
			} else if rank == waitUnavailable {
				rank = rankUnavailable
				result.RetryAfter = failureRetry
			} else {
				result.RetryAfter = micros(rank)
			}
			if c.Peek && a.Quota.Rule.Kind == algorithm.LeakyBucket {
				delay = outcome.Reset
			}
		}
		if a.Limit.Shadow {
			continue
		}
		d.Delay = max(d.Delay, micros(delay))
		if deciding < 0 || rank > longest ||
			longest == 0 && result.Remaining.Float() < d.Limits[deciding].Remaining.Float() {
			deciding = i
			longest = rank
		}
	}
	if deciding >= 0 {
		d.Deciding = &d.Limits[deciding]
	}
	if c.Record {
		return
	}
	switch longest {
	case 0:
		if c.ticket != "" {
			d.Ticket = c.ticket
			d.Hold, d.HoldsPermits = c.hold()
		}
	case rankMissing:
		d.deny(MissingAttribute, 0)
	case rankNever:
		d.deny(CostTooLarge, 0)
	case rankUnavailable:
		d.deny(StoreUnavailable, failureRetry)
	default:
		d.deny(LimitExceeded, micros(longest))
	}
}

func (d *Decision) deny(reason Reason, retryAfter time.Duration) {
	d.Allowed = false
	d.Reason = reason
	d.RetryAfter = retryAfter
	d.Delay = 0
}

// sharedOutcome joins those of a guarantee and the pool, and leaves out of what
// remains the reserves of others. The rest of the charges start at its last.
func sharedOutcome(a *policy.Applied, charges []store.Charge) (store.Outcome, []store.Charge) {
	own := charges[0].Outcome
	if a.Own == nil {
		own.Remaining = max(own.Remaining-a.Floor, 0)
		return own, charges
	}
	pool := &charges[1].Outcome
	if !pool.Skipped {
		own.Remaining = own.Remaining + max(pool.Remaining-a.Floor, 0)
		own.Reset = max(own.Reset, pool.Reset)
	}
	if pool.Wait >= 0 && (own.Wait < 0 || pool.Wait < own.Wait) || own.Wait == algorithm.Never {
		own.Wait = pool.Wait
	}
	return own, charges[1:]
}

// concludeOverloaded refuses a request that an enforced limit applies to, whatever its failure mode.
func (c *Call) concludeOverloaded() {
	d := &c.Decision
	d.Degraded = true
	for i := range c.evaluation.Applied {
		switch a := &c.evaluation.Applied[i]; {
		case a.Limit.Shadow:
		case a.Missing:
			d.Limits = append(d.Limits, LimitResult{Applied: a})
			d.Deciding = &d.Limits[0]
			d.deny(MissingAttribute, 0)
			return
		default:
			d.deny(Overloaded, failureRetry)
		}
	}
}
