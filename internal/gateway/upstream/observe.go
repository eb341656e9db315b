package upstream

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/agent/stats"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/gateway/adaptive"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
)

// outcomeHeader lets an upstream name a request's outcome, for activity reports. No client sees it.
const outcomeHeader = "Weir-Outcome"

// Observers are told what happens to an upstream and its calls. Any field may be nil.
type Observers struct {
	// Events is told when the breaker opens or closes, and when a provider starts or stops refusing
	// the gateway's API key.
	Events *event.Sink
	// Activity gets the result of each call that has Labels.
	Activity *stats.Recorder
	// OnCall is called after each call, even a refused one. latency is 0 unless the upstream
	// responded or timed out.
	OnCall func(upstream, status string, latency time.Duration)
	// Trace is called before a request is sent, and may replace its header. The function that it
	// returns is called when the response's header has come or the call has failed.
	Trace func(r *http.Request, upstream string) (end func(status int, err error))
}

// LabelsOf returns the Labels for a Call that the given decision has admitted, or nil if activity
// is not recorded. They are a copy, since a call that fills the cache may outlive its request.
func (u *Upstream) LabelsOf(decided *engine.Call) *decision.Labels {
	if u.observers.Activity == nil {
		return nil
	}
	return new(decided.Labels().Clone())
}

// report tells the observers how a call has ended.
func (u *Upstream) report(c *Call, response *http.Response, latency time.Duration, err error) {
	status, result := summarize(response, err)
	if err == nil || status == "timeout" {
		result.Took = latency
	}
	if u.observers.OnCall != nil {
		u.observers.OnCall(u.Name, status, result.Took)
	}
	if c.Labels != nil {
		u.observers.Activity.Answered(*c.Labels, result)
	}
}

// statusClasses names the statuses by their first digit.
var statusClasses = [...]string{"1xx", "1xx", "2xx", "3xx", "4xx", "5xx"}

// summarize returns a call's status label for metrics, which is one of a few words, and what the
// call tells activity reports about the upstream.
func summarize(response *http.Response, err error) (status string, result stats.UpstreamResult) {
	switch {
	case err == nil && response == nil: // A panic is under way.
		return "abandoned", stats.UpstreamResult{}
	case err == nil && response.StatusCode == http.StatusTooManyRequests:
		return "429", stats.UpstreamResult{Known: true}
	case err == nil:
		result = stats.UpstreamResult{
			Known:   true,
			Failed:  response.StatusCode >= http.StatusInternalServerError,
			Outcome: response.Header.Get(outcomeHeader),
		}
		return statusClasses[response.StatusCode/100], result
	case errors.Is(err, context.Canceled) || IsClientError(err):
		return "abandoned", stats.UpstreamResult{}
	case errors.Is(err, breaker.ErrOpen) || errors.Is(err, adaptive.ErrShed):
		return CauseOf(err), stats.UpstreamResult{Shed: true}
	}
	return CauseOf(err), stats.UpstreamResult{Known: true, Failed: true}
}
