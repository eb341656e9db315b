package wire

import (
	"net/http"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/engine"
)

const problemTypes = "https://iana.org/assignments/http-problem-types#"

// Denial is a denial as an end user sees it. violated names the limits that refused.
func Denial(reason engine.Reason, violated []string) httperr.Problem {
	p := httperr.New(StatusOf(reason), map[engine.Reason]string{
		engine.LimitExceeded:    "Too many requests. Try again after the time in Retry-After.",
		engine.CostTooLarge:     "This request is more than its limit ever allows.",
		engine.MissingAttribute: "This request lacks something that its limit counts by.",
		engine.UnknownCaller:    "The caller is not known.",
	}[reason])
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

// Violated names the enforced limits that refused.
func Violated(d *engine.Decision) (names []string) {
	for i := range d.Limits {
		if l := &d.Limits[i]; !l.Allowed && !l.Limit.Shadow {
			names = append(names, l.Limit.Name)
		}
	}
	return names
}
