package upstream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/gateway/adaptive"
)

var (
	// ErrTimeout means that the upstream was silent for longer than the call allows.
	ErrTimeout = errors.New("the upstream did not answer in time")
	// ErrBadResponse means that the upstream's response cannot be passed on to the client.
	ErrBadResponse = errors.New("the upstream's response is not valid")

	errReset        = errors.New("the upstream reset the request's stream")
	errClientSilent = errors.New("the request fell silent")
)

// StatusError is a response status that counts as a failure, such as a 5xx or a model provider's
// 429.
type StatusError int

// Error names the status.
func (e StatusError) Error() string { return fmt.Sprint("the upstream answered ", int(e)) }

// ClientError is a failure to read the client's request, for which the upstream is not to blame.
// It does not unwrap, so that a client's timeout is never taken for the upstream's.
type ClientError struct{ Err error }

// Error returns the text of the read's error.
func (e ClientError) Error() string { return e.Err.Error() }

// IsClientError reports whether err is or wraps a ClientError.
func IsClientError(err error) bool {
	_, ok := errors.AsType[ClientError](err)
	return ok
}

// sentError wraps the failure of a call whose request the upstream may have received.
type sentError struct{ error }

func (e sentError) Unwrap() error { return e.error }

// WasSent reports whether the upstream may have received the request of the call that failed with
// err. If so, the request may have taken effect.
func WasSent(err error) bool {
	_, ok := errors.AsType[sentError](err)
	return ok
}

// FailedWith returns the error for a response whose status counts as a failure. The error wraps a
// StatusError, and WasSent is true of it.
func FailedWith(status int) error { return sentError{StatusError(status)} }

// IsFailure reports whether a status means that the upstream has failed. That is any 5xx except
// 501, which a healthy server gives for a method that it lacks.
func IsFailure(status int) bool {
	return status >= http.StatusInternalServerError && status != http.StatusNotImplemented
}

// CauseOf returns one word for why a call failed. The word is safe to show to end users.
func CauseOf(err error) string {
	switch {
	case errors.Is(err, breaker.ErrOpen):
		return "breaker_open"
	case errors.Is(err, adaptive.ErrShed):
		return "overloaded"
	case errors.Is(err, ErrTimeout) || errors.Is(err, context.DeadlineExceeded):
		return "timeout"
	case errors.Is(err, StatusError(http.StatusTooManyRequests)):
		return "rate_limited"
	case errors.As(err, new(StatusError)):
		return "upstream_error"
	}
	return "unreachable"
}

func isDialError(err error) bool {
	failure, ok := errors.AsType[*net.OpError](err)
	return ok && failure.Op == "dial"
}
