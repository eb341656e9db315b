package llmproxy

import (
	"fmt"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/llm"
)

// heldRetry is the longest wait that a denial asks for while a budget is exhausted only by the
// reservations of calls in flight.
const heldRetry = 5 * time.Second

// ProviderErrors is the pipeline.ErrorFormat of model routes. It writes errors as OpenAI or
// Anthropic would, so that their SDKs understand them.
type ProviderErrors struct{}

// SendError implements pipeline.ErrorFormat.
func (ProviderErrors) SendError(r *pipeline.Request, problem httperr.Problem, retryAfter time.Duration) {
	sendProblem(r, httperr.Problem{Status: problem.Status, Detail: problem.Detail, RetryAfter: retryAfter})
}

// SendDenial implements pipeline.ErrorFormat.
func (ProviderErrors) SendDenial(r *pipeline.Request) {
	sendProblem(r, describeDenial(&r.Limits.Decision, func(*decision.LimitResult) bool { return false }))
}

// sendProblem writes a whole error response in the format of the API that the request is for.
func sendProblem(r *pipeline.Request, problem httperr.Problem) {
	r.IsRefused = true
	llm.SendError(r.Writer, problem, speaksAnthropic(r))
}

func speaksAnthropic(r *pipeline.Request) bool {
	api := llm.APIOf(r.Path)
	return api == llm.Messages || api == llm.Unknown && r.In.Header["Anthropic-Version"] != nil
}

// otherModelsProblem refuses a call that lets the provider pick other models than the one it names.
func otherModelsProblem(code string) httperr.Problem {
	return httperr.Problem{
		Status: http.StatusForbidden,
		Code:   code,
		Detail: "This call lets the provider run other models, by fallbacks, models or a tool's model, " +
			"which this gateway cannot account for.",
	}
}

// denialOf returns the problem for an attempt that the limits have denied. It may ask the store.
//
// A budget that denies a call may be spent, or may only be reserved by calls in flight, which will
// be refunded what their answers do not use. SDKs should give up on a spent budget, but retry on a
// reserved one.
func (s *Service) denialOf(d *decision.Decision) httperr.Problem {
	return describeDenial(d, func(l *decision.LimitResult) bool {
		if l.Allowed || !isSpendable(l.Applied) {
			return false
		}
		if l.Remaining.Digits+s.memory.budget(l.Applied).refundable.Load() >= l.Cost {
			return true
		}
		return !d.Degraded && s.options.Engine.IsClaimed(s.life, l.Applied)
	})
}

// describeDenial returns the problem for a denial. isOnlyHeld reports whether a limit may have room
// once the calls in flight have ended.
func describeDenial(d *decision.Decision, isOnlyHeld func(*decision.LimitResult) bool) httperr.Problem {
	general := wire.Denial(d.Reason, nil)
	problem := httperr.Problem{
		Status:     general.Status,
		Code:       string(d.Reason),
		Detail:     general.Detail,
		RetryAfter: d.RetryAfter,
	}
	if d.Reason != decision.LimitExceeded && d.Reason != decision.CostTooLarge {
		return problem
	}
	l := d.Deciding
	cost := amount.Decimal{Digits: l.Cost, Decimals: l.Limit.Decimals}
	need := fmt.Sprintf("This call reserves %s %s", cost, l.Limit.Unit)
	if d.Reason == decision.CostTooLarge {
		const format = "%s, which is more than the limit %q ever allows. " +
			"Shorten the prompt, or lower the cap on its output."
		problem.Detail = fmt.Sprintf(format, need, l.Limit.Name)
		return problem
	}
	problem.RetryAfter = longestWait(d, isOnlyHeld)
	problem.Code = "rate_limit_exceeded"
	if problem.RetryAfter > llm.LongestRetry {
		problem.Code = "insufficient_quota"
	}
	problem.Detail = fmt.Sprintf("The limit %q is reached.", l.Limit.Name)
	if l.Limit.Unit != amount.Requests {
		problem.Detail = fmt.Sprintf("%s, and the limit %q has %s left.", need, l.Limit.Name, l.Remaining)
	}
	problem.Detail += fmt.Sprintf(" Try again in %v.", time.Duration(wire.Seconds(problem.RetryAfter))*time.Second)
	return problem
}

// longestWait returns how long it may take until every enforced limit has room for the call.
func longestWait(d *decision.Decision, isOnlyHeld func(*decision.LimitResult) bool) (wait time.Duration) {
	for i := range d.Limits {
		l := &d.Limits[i]
		switch {
		case l.Limit.Shadow:
		case l.Quota.Rule.Kind == algorithm.Permits:
			wait = max(wait, min(l.RetryAfter, time.Second)) // A permit may be freed at any moment.
		case isOnlyHeld(l):
			wait = max(wait, min(l.RetryAfter, heldRetry))
		default:
			wait = max(wait, l.RetryAfter)
		}
	}
	return wait
}
