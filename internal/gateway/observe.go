package gateway

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/agent/stats"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/gateway/adaptive"
	"github.com/weirhq/weir/internal/limit/engine"
)

// outcomeHeader is how an upstream says what a request came to, for reports. No client sees it.
const outcomeHeader = "Weir-Outcome"

// Watchers hear of the gateway's work. Any may be nil.
type Watchers struct {
	Activity *stats.Recorder
	// OnCall hears of each call that was meant for an upstream. took is 0 unless that answered or timed out.
	OnCall func(upstream, status string, took time.Duration)
	// Trace may replace the request's header. Its result is called when the answer's header has come, or the call has failed.
	Trace func(r *http.Request, upstream string) (end func(status int, err error))
	// OnUsage hears of each call to a model that was charged.
	OnUsage func(fleet.Usage)
}

// labels outlast the exchange, as a call for the cache may.
func (x *exchange) labels() *engine.Labels {
	if x.Activity == nil {
		return nil
	}
	return new(x.call.Labels().Clone())
}

// statusOfCall is one of a few words, and says whether the call tells anything of the upstream.
func statusOfCall(response *http.Response, err error) (status string, answer stats.Answer) {
	switch {
	case err == nil && response == nil: // a panic is under way
		return "abandoned", stats.Answer{}
	case err == nil && response.StatusCode == http.StatusTooManyRequests:
		return "429", stats.Answer{Known: true}
	case err == nil:
		return [...]string{"1xx", "1xx", "2xx", "3xx", "4xx", "5xx"}[response.StatusCode/100],
			stats.Answer{
				Known:   true,
				Failed:  response.StatusCode >= http.StatusInternalServerError,
				Outcome: response.Header.Get(outcomeHeader),
			}
	case errors.Is(err, context.Canceled) || errors.As(err, new(clientError)):
		return "abandoned", stats.Answer{}
	case errors.Is(err, breaker.ErrOpen) || errors.Is(err, adaptive.ErrShed):
		return causeOf(err), stats.Answer{Shed: true}
	}
	return causeOf(err), stats.Answer{Known: true, Failed: true}
}

func (u *upstream) report(c *call, response *http.Response, took time.Duration, err error) {
	status, answer := statusOfCall(response, err)
	if err == nil || status == "timeout" {
		answer.Took = took
	}
	if u.watchers.OnCall != nil {
		u.watchers.OnCall(u.Name, status, answer.Took)
	}
	if c.labels != nil {
		u.watchers.Activity.Answered(*c.labels, answer)
	}
}

// withValues ends with one context, and has the values, such as a trace, of another.
type withValues struct {
	context.Context
	values context.Context
}

func (c withValues) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.values.Value(key)
}
