package gateway

import (
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// streamedBody is a request's body that goes to the upstream as it arrives.
type streamedBody struct {
	io.ReadCloser
	ended, isBeingRead atomic.Bool

	mu sync.Mutex
	// client is nil once the exchange is over, since a writer must not be used after its handler.
	client http.ResponseWriter
}

func (b *streamedBody) Read(into []byte) (int, error) {
	b.isBeingRead.Store(true)
	defer b.isBeingRead.Store(false)
	n, err := b.ReadCloser.Read(into)
	if errors.Is(err, io.EOF) {
		b.ended.Store(true)
	}
	return n, err
}

// interrupt fails a read that waits for the client. A round trip does not end before its reads do.
func (b *streamedBody) interrupt() {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.client != nil && b.isBeingRead.Load() {
		_ = http.NewResponseController(b.client).SetReadDeadline(time.Unix(1, 0)) // both protocols have one
	}
}

func (b *streamedBody) detach() {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.client = nil
}

// impatientBody is a body that the gateway reads itself. It fails once the client has been
// silent for the patience, or at the deadline.
type impatientBody struct {
	io.ReadCloser
	client   *http.ResponseController
	patience time.Duration
	deadline time.Time
}

func (b *impatientBody) Read(into []byte) (int, error) {
	_ = b.client.SetReadDeadline(time.Now().Add(min(b.patience, time.Until(b.deadline)))) // both protocols have one
	return b.ReadCloser.Read(into)
}

// impatient holds a body to the upstream's idle_timeout, since the request has its permits meanwhile.
func (x *exchange) impatient(body io.ReadCloser) io.ReadCloser {
	patience := x.route.origin.IdleTimeout
	if patience >= smallBodyTime {
		return body
	}
	return &impatientBody{body, http.NewResponseController(x.w), patience, time.Now().Add(smallBodyTime)}
}
