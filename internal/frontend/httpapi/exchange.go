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
	"github.com/weirhq/weir/internal/limit/engine"
)

const (
	jsonType = "application/json"
	// keptBuffer is the largest buffer worth keeping for the next request.
	keptBuffer = 64 << 10
)

// exchange is the reusable scratch space of one request.
type exchange struct {
	body    bytes.Buffer
	decoder wire.Decoder
	answer  []byte
}

// post wraps a handler in the guard, the reading of the body, and the answer to
// an error.
func (a *API) post(handle func(http.ResponseWriter, *http.Request, *exchange) error) route {
	return route{http.MethodPost, func(w http.ResponseWriter, r *http.Request) {
		if !a.Guard.Admit(w, r) {
			return
		}
		x := a.exchanges.Get().(*exchange)
		err := x.read(w, r)
		if err == nil {
			err = handle(w, r, x)
		}
		if err != nil {
			fail(w, err)
		}
		if x.body.Cap() <= keptBuffer && cap(x.answer) <= keptBuffer {
			a.exchanges.Put(x)
		}
	}}
}

func (x *exchange) read(w http.ResponseWriter, r *http.Request) error {
	if r.ContentLength > wire.MaxBodySize {
		return &http.MaxBytesError{Limit: wire.MaxBodySize}
	}
	x.body.Reset()
	if _, err := x.body.ReadFrom(http.MaxBytesReader(w, r.Body, wire.MaxBodySize)); err != nil {
		return invalid(fmt.Errorf("the body could not be read: %w", err))
	}
	return nil
}

func invalid(cause error) error { return engine.InvalidError{Cause: cause} }

func fail(w http.ResponseWriter, err error) {
	unread, isUnread := errors.AsType[httperr.Problem](err)
	switch {
	case isUnread:
		refuse(w, unread.Status, err.Error())
	case errors.As(err, new(*http.MaxBytesError)):
		refuse(w, http.StatusRequestEntityTooLarge, "the body is larger than 1 MiB")
	case errors.As(err, new(engine.InvalidError)):
		refuse(w, http.StatusBadRequest, err.Error())
	case errors.Is(err, engine.ErrTicketGone),
		errors.Is(err, engine.ErrTicketFinished),
		errors.Is(err, engine.ErrPermitLapsed):
		refuse(w, http.StatusGone, err.Error())
	case errors.Is(err, engine.ErrStoreUnavailable):
		// The cause names the store's address, so it goes to the log alone.
		w.Header().Set("Retry-After", "1")
		refuse(w, http.StatusServiceUnavailable, "the store is unavailable")
	default:
		refuse(w, http.StatusServiceUnavailable, "the call ended before it was decided: "+err.Error())
	}
}

func refuse(w http.ResponseWriter, status int, detail string) {
	sendValue(w, status, httperr.ContentType, httperr.New(status, detail))
}

func sendValue(w http.ResponseWriter, status int, contentType string, value any) {
	body, _ := json.Marshal(value) // these types always encode
	send(w, status, contentType, body)
}

func send(w http.ResponseWriter, status int, contentType string, body []byte) {
	body = append(body, '\n')
	values := [...]string{contentType, strconv.Itoa(len(body))}
	h := w.Header()
	h["Content-Type"], h["Content-Length"] = values[:1:1], values[1:]
	w.WriteHeader(status)
	_, _ = w.Write(body) // a caller that has gone needs no answer
}
