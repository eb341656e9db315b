package wire

import (
	"net/http"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/decision"
)

const problemTypes = "https://iana.org/assignments/http-problem-types#"

// denialDetails holds the message that an end user sees for each reason.
var denialDetails = map[decision.Reason]string{
	decision.LimitExceeded:    "Too many requests. Try again after the time in Retry-After.",
	decision.CostTooLarge:     "This request is more than its limit ever allows.",
	decision.MissingAttribute: "This request lacks something that its limit counts by.",
	decision.UnknownCaller:    "The caller is not known.",
}

// Denial returns the error response that an end user gets for a denied request. The violated
// argument names the limits that refused the request.
func Denial(reason decision.Reason, violated []string) httperr.Problem {
	p := httperr.New(StatusOf(reason), denialDetails[reason])
	p.Violated = violated
	switch p.Status {
	case http.StatusTooManyRequests:
		p.Type = problemTypes + "quota-exceeded"
	case http.StatusServiceUnavailable:
		p.Type = problemTypes + "temporary-reduced-capacity"
		p.Detail = "The service cannot take this request now. Try again shortly."
	}
	return p
}

// Violated returns the names of the limits that refused the request, leaving out shadow limits.
func Violated(d *decision.Decision) (names []string) {
	for i := range d.Limits {
		l := &d.Limits[i]
		if !l.Allowed && !l.Limit.Shadow {
			names = append(names, l.Limit.Name)
		}
	}
	return names
}
