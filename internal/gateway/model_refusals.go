package gateway

import (
	"errors"
	"fmt"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/keepalive"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

// heldRetry is the wait that is asked for while a budget is held for calls in progress.
const heldRetry = 5 * time.Second

func (x *exchange) speaksAnthropic() bool {
	api := llm.APIOf(x.path)
	return api == llm.Messages || api == llm.Unknown && x.in.Header["Anthropic-Version"] != nil
}

func (x *exchange) sendRefusal(r httperr.Problem) {
	x.isRefused = true
	llm.SendError(x.w, r, x.speaksAnthropic())
}

func refusalOf(err error) httperr.Problem {
	refusal, ok := errors.AsType[httperr.Problem](err)
	if !ok {
		refusal.Status, refusal.Detail = httpattrs.StatusOf(err)
	}
	return refusal
}

func refusedKey() httperr.Problem {
	return httperr.Problem{
		Status: http.StatusUnauthorized,
		Code:   "provider_key_refused",
		Detail: "The provider refused the gateway's key. Yours is not at fault; tell the gateway's operator.",
	}
}

func refusedOthers(code string) httperr.Problem {
	return httperr.Problem{
		Status: http.StatusForbidden,
		Code:   code,
		Detail: "This call lets the provider run other models, by fallbacks, models or a tool's model, which this gateway cannot account for.",
	}
}

// unpriced refuses a call whose cost a limit needs, and the price does not cover. That may be nil.
func (m *modelCall) unpriced(t try, price *llm.Price, limit *policy.Limit) error {
	refusal := httperr.Problem{Status: http.StatusForbidden, Code: "model_not_priced"}
	switch {
	case m.request.NamesOthers:
		return refusedOthers(refusal.Code)
	case price == nil || price.Unit != limit.Unit:
		refusal.Param = "model"
		refusal.Detail = fmt.Sprintf(
			"The model %q has no price in %s, which the limit %q needs.",
			t.model,
			limit.Unit,
			limit.Name,
		)
		return refusal
	}
	what, key := price.Lacks(m.request, m.input())
	if what == "" {
		return nil
	}
	refusal.Detail = fmt.Sprintf(
		"The prices of %q do not cover %s, and the limit %q needs this call's cost. Leave that out, or ask the gateway's operator to state it in the prices, under %s.",
		t.model,
		what,
		limit.Name,
		key,
	)
	return refusal
}

// refuseIfAdmitted counts the request, with no tokens, so that limits hold a flood of faulty ones too.
func (m *modelCall) refuseIfAdmitted(refusal httperr.Problem) {
	c := m.call
	c.Costs = c.Costs[:0]
	c.Wait = 0
	if err := m.Policy.Engine.Decide(m.in.Context(), c); err != nil {
		m.turnAway(err)
		return
	} else if !c.Decision.Allowed {
		m.deny()
		return
	} else if c.Decision.Ticket != "" {
		keepalive.Of(m.Policy.Engine, &c.Decision).Finish(m.life, refusal.Status)
	}
	m.source = fromNowhere
	m.label(m.w.Header())
	m.sendRefusal(refusal)
}

func (m *modelCall) headersOf(d *engine.Decision) http.Header {
	header := http.Header{}
	m.Dialect.SetHeaders(header, d)
	return header
}

// denyCall tells an SDK to try again if a budget is only held for calls in progress.
func (m *modelCall) denyCall() {
	d := &m.call.Decision
	m.Dialect.SetHeaders(m.w.Header(), d)
	m.sendRefusal(denialWith(d, m.isOnlyHeld))
}

func denialOf(d *engine.Decision) httperr.Problem {
	return denialWith(d, func(*engine.LimitResult) bool { return false })
}

// denialWith takes a test for limits that will have room once the calls in progress have ended.
func denialWith(d *engine.Decision, isOnlyHeld func(*engine.LimitResult) bool) httperr.Problem {
	problem := wire.Denial(d.Reason, nil)
	r := httperr.Problem{
		Status:     problem.Status,
		Code:       string(d.Reason),
		Detail:     problem.Detail,
		RetryAfter: d.RetryAfter,
	}
	if d.Reason != engine.LimitExceeded && d.Reason != engine.CostTooLarge {
		return r
	}
	l := d.Deciding
	need := fmt.Sprintf(
		"This call reserves %s %s",
		amount.Decimal{Digits: l.Cost, Decimals: l.Limit.Decimals},
		l.Limit.Unit,
	)
	if d.Reason == engine.CostTooLarge {
		r.Detail = fmt.Sprintf(
			"%s, which is more than the limit %q ever allows. Shorten the prompt, or lower the cap on its output.",
			need,
			l.Limit.Name,
		)
		return r
	}
	// A permit may be freed at any moment.
	r.RetryAfter = 0
	for i := range d.Limits {
		switch other := &d.Limits[i]; {
		case other.Limit.Shadow:
		case other.Quota.Rule.Kind == algorithm.Permits:
			r.RetryAfter = max(r.RetryAfter, min(other.RetryAfter, time.Second))
		case isOnlyHeld(other):
			r.RetryAfter = max(r.RetryAfter, min(other.RetryAfter, heldRetry))
		default:
			r.RetryAfter = max(r.RetryAfter, other.RetryAfter)
		}
	}
	r.Code = "rate_limit_exceeded"
	if r.RetryAfter > llm.LongestRetry {
		r.Code = "insufficient_quota"
	}
	r.Detail = fmt.Sprintf("The limit %q is reached.", l.Limit.Name)
	if l.Limit.Unit != amount.Requests {
		r.Detail = fmt.Sprintf("%s, and the limit %q has %s left.", need, l.Limit.Name, l.Remaining)
	}
	r.Detail += fmt.Sprintf(" Try again in %v.", time.Duration(wire.Seconds(r.RetryAfter))*time.Second)
	return r
}
