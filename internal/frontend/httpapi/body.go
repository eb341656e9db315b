package httpapi

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/decision"
)

const (
	jsonType = "application/json"
	// maxPooledBuffer is the size in bytes of the largest buffer that is kept for a later request.
	maxPooledBuffer = 64 << 10
)

// scratch holds the buffers of one request. It is pooled to avoid allocations.
type scratch struct {
	body     bytes.Buffer
	decoder  wire.Decoder
	response []byte
}

// post returns a POST route that authenticates the caller, reads the body into a pooled scratch,
// and calls handle. If handle returns an error, the route writes the error response.
func (a *API) post(handle func(http.ResponseWriter, *http.Request, *scratch) error) route {
	return route{http.MethodPost, func(w http.ResponseWriter, r *http.Request) {
		if !a.Guard.Admit(w, r) {
			return
		}
		x := a.scratchPool.Get().(*scratch)
		err := x.readBody(w, r)
		if err == nil {
			err = handle(w, r, x)
		}
		if err != nil {
			sendError(w, err)
		}
		if x.body.Cap() <= maxPooledBuffer && cap(x.response) <= maxPooledBuffer {
			a.scratchPool.Put(x)
		}
	}}
}

// readBody reads the request's body into x.body, and fails if it is larger than wire.MaxBodySize.
func (x *scratch) readBody(w http.ResponseWriter, r *http.Request) error {
	if r.ContentLength > wire.MaxBodySize {
		return &http.MaxBytesError{Limit: wire.MaxBodySize}
	}
	body := r.Body
	if r.ContentLength < 0 {
		body = http.MaxBytesReader(w, body, wire.MaxBodySize)
	}
	x.body.Reset()
	if _, err := x.body.ReadFrom(body); err != nil {
		return invalid(fmt.Errorf("the body could not be read: %w", err))
	}
	return nil
}

// invalid marks an error as the caller's fault, so that sendError responds with a 4xx status.
func invalid(cause error) error { return decision.InvalidError{Cause: cause} }

// sendError responds with the status and the problem that correspond to err.
func sendError(w http.ResponseWriter, err error) {
	problem, isProblem := errors.AsType[httperr.Problem](err)
	switch {
	case isProblem:
		sendProblem(w, problem.Status, err.Error())
	case errors.As(err, new(*http.MaxBytesError)):
		sendProblem(w, http.StatusRequestEntityTooLarge, "the body is larger than 1 MiB")
	case errors.As(err, new(decision.InvalidError)):
		sendProblem(w, http.StatusBadRequest, err.Error())
	case errors.Is(err, decision.ErrTicketGone),
		errors.Is(err, decision.ErrTicketFinished),
		errors.Is(err, decision.ErrPermitLapsed):
		sendProblem(w, http.StatusGone, err.Error())
	case errors.Is(err, decision.ErrStoreUnavailable):
		// The wrapped cause names the store's address, so it is logged but not sent to the caller.
		w.Header().Set("Retry-After", "1")
		sendProblem(w, http.StatusServiceUnavailable, "the store is unavailable")
	default:
		sendProblem(w, http.StatusServiceUnavailable, "the call ended before it was decided: "+err.Error())
	}
}

// sendProblem responds with an application/problem+json body.
func sendProblem(w http.ResponseWriter, status int, detail string) {
	sendValue(w, status, httperr.ContentType, httperr.New(status, detail))
}

// sendValue responds with value encoded as JSON.
func sendValue(w http.ResponseWriter, status int, contentType string, value any) {
	body, _ := json.Marshal(value) // this package's response types always encode
	send(w, status, contentType, body)
}

// send responds with body and a final newline, which it may write into the spare capacity of body.
func send(w http.ResponseWriter, status int, contentType string, body []byte) {
	body = append(body, '\n')
	// The two header values share one allocation.
	values := [...]string{contentType, strconv.Itoa(len(body))}
	h := w.Header()
	h["Content-Type"] = values[:1:1]
	h["Content-Length"] = values[1:]
	w.WriteHeader(status)
	_, _ = w.Write(body) // an error means that the client has disconnected
}
