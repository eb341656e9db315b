package wire

import (
	"encoding/json"
	"net/http"
	"strconv"

	"github.com/weirhq/weir/internal/limit/engine"
)

const problemTypes = "https://iana.org/assignments/http-problem-types#"

// NewProblem is one of no particular type.
func NewProblem(status int, detail string) Problem {
	return Problem{Type: "about:blank", Title: http.StatusText(status), Status: status, Detail: detail}
}

// Denial is a denial as an end user sees it. violated names the limits that refused.
func Denial(reason engine.Reason, violated []string) Problem {
	p := NewProblem(StatusOf(reason), map[engine.Reason]string{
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

// Send writes the problem as the whole answer to an end user.
func (p Problem) Send(w http.ResponseWriter) { p.SendAs(w, p.Status) }

// SendAs is Send under another status.
func (p Problem) SendAs(w http.ResponseWriter, status int) {
	w.Header().Set("Content-Type", ProblemType)
	w.Header().Set("Cache-Control", "no-store")
	if p.Status == http.StatusUnauthorized {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	body, _ := json.Marshal(p) // these types always encode
	w.Header().Set("Content-Length", strconv.Itoa(len(body)+1))
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n')) // a caller that has gone needs no answer
}
