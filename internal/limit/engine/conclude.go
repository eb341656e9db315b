package engine

import (
	"math"
	"time"

	"github.com/weirhq/weir/internal/base/reuse"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/ticket"
	"github.com/weirhq/weir/internal/limit/transaction"
)

// failureRetry is the Retry-After of a request that is denied because the store gave no response.
const failureRetry = time.Second

// The enforced limit with the highest rank decides. A limit's rank is its wait in microseconds, or
// one of these values for a denial that has no known wait.
const (
	rankUnavailable = math.MaxInt64 - 2
	rankNever       = math.MaxInt64 - 1
	rankMissing     = math.MaxInt64
)

func micros(n int64) time.Duration { return time.Duration(n) * time.Microsecond }

// conclude fills in the call's decision from the outcomes of its step. now and node go into the
// decision's ID. isOverloaded says that the step has no outcomes, because the node refused it.
func (c *Call) conclude(now int64, node uint32, isOverloaded bool) {
	d := &c.Decision
	limits := d.Limits[:0]
	version := d.PolicyVersion
	// Clearing and then assigning is faster than a literal with fields, which is built and copied.
	*d = decision.Decision{}
	d.Allowed = true
	d.Reason = decision.OK
	d.Limits = limits
	d.PolicyVersion = version
	d.Degraded = c.transaction.Degraded
	c.serial++
	d.ID.SetPlain(now, node, c.serial)
	if c.evaluation.Exemption != nil {
		d.Reason = decision.Exempt
	}
	if c.evaluation.UnknownCaller {
		c.deny(decision.UnknownCaller, 0)
		return
	}
	if isOverloaded {
		c.concludeOverloaded()
		return
	}

	highest := c.weighLimits()
	if c.Record {
		return
	}
	switch highest {
	case 0:
		if c.transaction.Ticket != "" {
			spans := ticket.SpansOf(c.transaction.Step.Charges)
			d.Ticket = c.transaction.Ticket
			d.Hold = micros(spans.Hold)
			d.HoldsPermits = spans.HasPermits
		}
	case rankMissing:
		c.deny(decision.MissingAttribute, 0)
	case rankNever:
		c.deny(decision.CostTooLarge, 0)
	case rankUnavailable:
		c.deny(decision.StoreUnavailable, failureRetry)
	default:
		c.deny(decision.LimitExceeded, micros(highest))
	}
}

// weighLimits fills in the decision's Limits, Deciding and Delay. It returns the deciding limit's
// rank, which is 0 if every enforced limit admits the request.
func (c *Call) weighLimits() (highest int64) {
	d := &c.Decision
	charges := c.transaction.Step.Charges
	deciding := -1
	for i := range c.evaluation.Applied {
		a := &c.evaluation.Applied[i]
		result := reuse.Next(&d.Limits)
		rank := int64(rankMissing)
		delay := int64(0)
		*result = decision.LimitResult{}
		result.Applied = a
		if !a.Missing {
			outcome := &charges[0].Outcome
			if a.Limit.Sharing != nil {
				var joined store.Outcome
				joined, charges = sharedOutcome(a, charges)
				outcome = &joined
			}
			charges = charges[1:]
			result.Allowed = outcome.Wait == 0
			result.ResetAfter = micros(outcome.Reset)
			result.Remaining = amount.Decimal{Digits: outcome.Remaining, Decimals: a.Limit.Decimals}
			switch outcome.Wait {
			case algorithm.Never:
				rank = rankNever
			case transaction.WaitUnavailable:
				rank = rankUnavailable
				result.RetryAfter = failureRetry
			default:
				rank = outcome.Wait
				result.RetryAfter = micros(rank)
			}
			delay = outcome.Delay
			if c.Peek && a.Quota.Rule.Kind == algorithm.LeakyBucket {
				delay = outcome.Reset
			}
		}
		if a.Limit.Shadow {
			continue
		}
		d.Delay = max(d.Delay, micros(delay))
		// While no limit denies, the limit with the least remaining decides.
		if deciding < 0 || rank > highest ||
			highest == 0 && result.Remaining.Float() < d.Limits[deciding].Remaining.Float() {
			deciding = i
			highest = rank
		}
	}
	if deciding >= 0 {
		d.Deciding = &d.Limits[deciding]
	}
	return highest
}

func (c *Call) deny(reason decision.Reason, retryAfter time.Duration) {
	d := &c.Decision
	d.Allowed = false
	d.Reason = reason
	d.RetryAfter = retryAfter
	d.Delay = 0
}

// sharedOutcome returns the outcome of a limit that has guarantees or reserves, whose charges start
// at charges[0]. It joins the outcomes of the caller's guarantee and of the common pool, and does
// not count as remaining what is reserved for other callers. It also returns the charges from the
// limit's last charge on.
func sharedOutcome(a *policy.Applied, charges []store.Charge) (store.Outcome, []store.Charge) {
	own := charges[0].Outcome
	if a.Own == nil {
		own.Remaining = max(own.Remaining-a.Floor, 0)
		return own, charges
	}
	pool := &charges[1].Outcome
	if !pool.Skipped {
		own.Remaining += max(pool.Remaining-a.Floor, 0)
		own.Reset = max(own.Reset, pool.Reset)
	}
	if pool.Wait >= 0 && (own.Wait < 0 || pool.Wait < own.Wait) || own.Wait == algorithm.Never {
		own.Wait = pool.Wait
	}
	return own, charges[1:]
}

// concludeOverloaded denies the request if any enforced limit applies to it, whatever that limit's
// failure mode. A missing attribute is reported in preference to the overload.
func (c *Call) concludeOverloaded() {
	d := &c.Decision
	d.Degraded = true
	for i := range c.evaluation.Applied {
		a := &c.evaluation.Applied[i]
		if a.Limit.Shadow {
			continue
		}
		if a.Missing {
			d.Limits = append(d.Limits, decision.LimitResult{Applied: a})
			d.Deciding = &d.Limits[0]
			c.deny(decision.MissingAttribute, 0)
			return
		}
		c.deny(decision.Overloaded, failureRetry)
	}
}
