package pipeline

import (
	"io"
	"net/http"
	"sync"
	"time"
)

const (
	// SmallBody is the largest stated length of a request body that is read before the upstream is
	// called, so that the body can also go to a backup.
	SmallBody = 64 << 10
	// SmallBodyTime is how long a client has to send a body that the gateway reads itself.
	SmallBodyTime = 30 * time.Second
	// LingerTime is how long the rest of a request body is still read after the response.
	LingerTime = time.Second
	// bufferedSize is the largest response body that the server buffers whole, however slow the
	// client.
	bufferedSize = 2 << 10
)

// SetReadDeadline sets when reads of a client's request body fail. The zero time means never.
func SetReadDeadline(client http.ResponseWriter, deadline time.Time) {
	_ = http.NewResponseController(client).SetReadDeadline(deadline) // HTTP/1 and HTTP/2 both support it.
}

// IsStillUploading reports whether an HTTP/1 connection is in the middle of the request's body, and
// so cannot carry another request.
func (r *Request) IsStillUploading() bool {
	return r.Out.Upload != nil && !r.Out.Upload.HasEnded() && r.In.ProtoMajor == 1
}

// WithIdleTimeout wraps a request body that the gateway reads itself. A read fails once the client
// has been silent for the origin's idle_timeout, since the request holds its permits meanwhile. The
// whole body must still arrive within SmallBodyTime.
func (r *Request) WithIdleTimeout(body io.ReadCloser) io.ReadCloser {
	timeout := r.Route.Origin.IdleTimeout
	if timeout >= SmallBodyTime {
		return body
	}
	return &idleTimeoutBody{body, r.Writer, timeout, time.Now().Add(SmallBodyTime)}
}

type idleTimeoutBody struct {
	io.ReadCloser
	client   http.ResponseWriter
	timeout  time.Duration
	deadline time.Time
}

func (b *idleTimeoutBody) Read(into []byte) (int, error) {
	SetReadDeadline(b.client, time.Now().Add(min(b.timeout, time.Until(b.deadline))))
	return b.ReadCloser.Read(into)
}

// stallGuard is a response body that cuts off a client which has stopped reading, and would keep
// its permits for ever. It times the gap between two reads, which is spent writing to the client.
type stallGuard struct {
	io.ReadCloser
	timer   *time.Timer
	timeout time.Duration

	mu sync.Mutex
	// client is nil after Close, since a ResponseWriter must not be used once its handler has
	// returned.
	client http.ResponseWriter
}

// guardAgainstStall wraps the response's body so that a client which stops reading is cut off. It
// skips a tunnel, and a body small enough for the server to buffer.
func guardAgainstStall(response *http.Response, client http.ResponseWriter, timeout time.Duration) {
	isBuffered := response.ContentLength >= 0 && response.ContentLength <= bufferedSize
	if isBuffered || response.StatusCode == http.StatusSwitchingProtocols {
		return
	}
	g := &stallGuard{ReadCloser: response.Body, timeout: timeout, client: client}
	g.timer = time.AfterFunc(timeout, g.cutOff)
	response.Body = g
}

func (g *stallGuard) cutOff() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.client != nil {
		// HTTP/1 and HTTP/2 both support deadlines.
		_ = http.NewResponseController(g.client).SetWriteDeadline(time.Unix(1, 0))
	}
}

func (g *stallGuard) Read(into []byte) (int, error) {
	g.timer.Stop()
	defer g.timer.Reset(g.timeout)
	return g.ReadCloser.Read(into)
}

func (g *stallGuard) Close() error {
	g.timer.Stop()
	g.mu.Lock()
	g.client = nil
	g.mu.Unlock()
	return g.ReadCloser.Close()
}
