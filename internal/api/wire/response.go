package wire

import (
	"net/http"
	"strconv"
	"time"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
)

// CheckResponse is the body of the response to a check, as a client decodes it. A node writes the
// same JSON with AppendCheckResponse.
type CheckResponse struct {
	Allowed       bool            `json:"allowed"`
	Reason        decision.Reason `json:"reason"`
	Limit         string          `json:"limit,omitempty"`
	Remaining     *amount.Decimal `json:"remaining,omitempty"`
	RetryAfter    Milliseconds    `json:"retry_after_ms"`
	ResetAfter    Milliseconds    `json:"reset_after_ms"`
	Delay         Milliseconds    `json:"delay_ms"`
	Degraded      bool            `json:"degraded"`
	PolicyVersion int64           `json:"policy_version"`
	ID            string          `json:"id"`
	Ticket        string          `json:"ticket,omitempty"`
	Hold          Milliseconds    `json:"hold_ms,omitzero"`
	HoldsPermits  bool            `json:"holds_permits,omitzero"`
	Limits        []LimitResponse `json:"limits"`
	// Header holds the HTTP headers that came with the body.
	Header http.Header `json:"-"`
}

// LimitResponse is the result of one limit, within a CheckResponse.
type LimitResponse struct {
	Name      string         `json:"name"`
	Allowed   bool           `json:"allowed"`
	Remaining amount.Decimal `json:"remaining"`
	Shadow    bool           `json:"shadow"`
}

// FinishResponse is the body of the response from FinishPath.
type FinishResponse struct {
	// Repeated is true if an earlier call finished the ticket, so this call changed nothing.
	Repeated bool `json:"repeated"`
}

// RenewResponse is the body of the response from RenewPath. Hold is how long the ticket now lasts.
type RenewResponse struct {
	Hold Milliseconds `json:"hold_ms"`
}

// AdminProblem is the Type of every httperr.Problem that the admin API sends.
const AdminProblem = "urn:weir:problem:admin"

// Milliseconds is a duration in whole milliseconds, as the API's JSON has it.
type Milliseconds int64

// Duration returns m as a time.Duration.
func (m Milliseconds) Duration() time.Duration { return time.Duration(m) * time.Millisecond }

// roundUp returns d as a number of steps. It rounds up, so that a caller who waits that long does
// not retry too early.
func roundUp(d, step time.Duration) int64 { return int64((d + step - 1) / step) }

// StatusOf returns the HTTP status for a decision with the given reason.
func StatusOf(reason decision.Reason) int {
	switch reason {
	case decision.OK, decision.Exempt:
		return http.StatusOK
	case decision.UnknownCaller:
		return http.StatusUnauthorized
	case decision.StoreUnavailable, decision.Overloaded:
		return http.StatusServiceUnavailable
	}
	return http.StatusTooManyRequests
}

// AppendCheckResponse appends the decision to b as the JSON of a CheckResponse, and returns the
// extended slice. It uses no reflection, and allocates only if b must grow.
func AppendCheckResponse(b []byte, d *decision.Decision) []byte {
	b = strconv.AppendBool(append(b, `{"allowed":`...), d.Allowed)
	b = append(append(append(b, `,"reason":"`...), d.Reason...), '"')
	var reset time.Duration
	if l := d.Deciding; l != nil {
		b = appendName(append(b, `,"limit":`...), l)
		b = l.Remaining.Append(append(b, `,"remaining":`...))
		reset = l.ResetAfter
	}
	b = strconv.AppendInt(append(b, `,"retry_after_ms":`...), roundUp(d.RetryAfter, time.Millisecond), 10)
	b = strconv.AppendInt(append(b, `,"reset_after_ms":`...), roundUp(reset, time.Millisecond), 10)
	b = strconv.AppendInt(append(b, `,"delay_ms":`...), roundUp(d.Delay, time.Millisecond), 10)
	b = strconv.AppendBool(append(b, `,"degraded":`...), d.Degraded)
	b = strconv.AppendInt(append(b, `,"policy_version":`...), d.PolicyVersion, 10)
	b = append(d.ID.Append(append(b, `,"id":"`...)), '"')
	if d.Ticket != "" {
		b = append(append(b, `,"ticket":"`...), d.Ticket...)
		b = strconv.AppendInt(append(b, `","hold_ms":`...), d.Hold.Milliseconds(), 10)
		b = strconv.AppendBool(append(b, `,"holds_permits":`...), d.HoldsPermits)
	}
	b = append(b, `,"limits":[`...)
	for i := range d.Limits {
		l := &d.Limits[i]
		if i > 0 {
			b = append(b, ',')
		}
		b = appendName(append(b, `{"name":`...), l)
		b = strconv.AppendBool(append(b, `,"allowed":`...), l.Allowed)
		b = l.Remaining.Append(append(b, `,"remaining":`...))
		b = append(strconv.AppendBool(append(b, `,"shadow":`...), l.Limit.Shadow), '}')
	}
	return append(b, "]}"...)
}

func appendName(b []byte, l *decision.LimitResult) []byte {
	b, _ = jsontext.AppendQuote(b, l.Limit.Name) // A policy's names are valid UTF-8.
	return b
}
