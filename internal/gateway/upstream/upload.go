package upstream

import (
	"errors"
	"io"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// Upload is a request body that goes to the upstream as it arrives from the client. One goroutine
// may read it while others call its other methods.
type Upload struct {
	io.ReadCloser
	hasEnded, isBeingRead atomic.Bool

	mu sync.Mutex
	// client is the writer of the response, through which a read of the body is interrupted. It is
	// nil after Detach.
	client http.ResponseWriter
}

// NewUpload wraps the body of the request that client responds to. Call Detach before the request's
// handler returns.
func NewUpload(body io.ReadCloser, client http.ResponseWriter) *Upload {
	return &Upload{ReadCloser: body, client: client}
}

// Read reads from the client, and blocks until the client sends more or the call is cancelled.
func (u *Upload) Read(into []byte) (int, error) {
	u.isBeingRead.Store(true)
	defer u.isBeingRead.Store(false)
	n, err := u.ReadCloser.Read(into)
	if errors.Is(err, io.EOF) {
		u.hasEnded.Store(true)
	}
	return n, err
}

// HasEnded reports whether the whole body has been read.
func (u *Upload) HasEnded() bool { return u.hasEnded.Load() }

// Detach makes the Upload forget its ResponseWriter, which must not be used once the handler has
// returned.
func (u *Upload) Detach() {
	u.mu.Lock()
	defer u.mu.Unlock()
	u.client = nil
}

// interrupt fails a Read that is waiting for the client. A cancelled round trip does not return
// until its reads of the body have.
func (u *Upload) interrupt() {
	u.mu.Lock()
	defer u.mu.Unlock()
	if u.client != nil && u.isBeingRead.Load() {
		// HTTP/1 and HTTP/2 both support deadlines.
		_ = http.NewResponseController(u.client).SetReadDeadline(time.Unix(1, 0))
	}
}
