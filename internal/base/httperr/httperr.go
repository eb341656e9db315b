// Package httperr has the one error type that carries an HTTP status.
package httperr

import (
	"encoding/json"
	"net/http"
	"strconv"
	"time"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

// ContentType is the media type of an encoded Problem.
const ContentType = "application/problem+json"

// Problem is an error that is meant for the sender of an HTTP request. Its JSON follows RFC 9457.
// It is used as a value, so find it with errors.AsType[Problem].
type Problem struct {
	Type   string `json:"type"`
	Title  string `json:"title"`
	Status int    `json:"status"`
	// Detail is a message for a person, and must be safe to show to the sender.
	Detail string `json:"detail"`
	// Violated names the limits that denied an end user's request.
	Violated []string `json:"violated-policies,omitempty"`
	// Errors lists the mistakes in a policy that was refused.
	Errors yamlfile.Problems `json:"errors,omitempty"`

	// Code and Param appear only in the error formats of model providers. Code names the cause, and
	// Param names the field of the request that is at fault.
	Code  string `json:"-"`
	Param string `json:"-"`
	// RetryAfter is how long a model's caller should wait. It is zero if waiting cannot help.
	RetryAfter time.Duration `json:"-"`
}

// New returns a Problem that has no type beyond its status.
func New(status int, detail string) Problem {
	return Problem{Type: "about:blank", Title: http.StatusText(status), Status: status, Detail: detail}
}

// Error returns the Detail.
func (p Problem) Error() string { return p.Detail }

// Send writes the problem as the whole response.
func (p Problem) Send(w http.ResponseWriter) { p.SendAs(w, p.Status) }

// SendAs is like Send, but gives the response another status than the one in its body.
func (p Problem) SendAs(w http.ResponseWriter, status int) {
	w.Header().Set("Content-Type", ContentType)
	w.Header().Set("Cache-Control", "no-store")
	if p.Status == http.StatusUnauthorized {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	body, _ := json.Marshal(p) // These types always encode.
	w.Header().Set("Content-Length", strconv.Itoa(len(body)+1))
	w.WriteHeader(status)
	_, _ = w.Write(append(body, '\n')) // A caller that has gone needs no response.
}
