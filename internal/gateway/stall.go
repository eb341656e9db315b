package gateway

import (
	"io"
	"net/http"
	"sync"
	"time"
)

// bufferedSize is an answer that the server takes whole, however slow the client.
const bufferedSize = 2 << 10

// stallGuard cuts off a client that has stopped reading, which would keep its permits for ever.
// The time between two reads of the answer is that of a write to the client.
type stallGuard struct {
	io.ReadCloser
	timer    *time.Timer
	patience time.Duration

	mu sync.Mutex
	// client is nil once closed, since a writer must not be used after its handler.
	client http.ResponseWriter
}

func (x *exchange) watchClient(response *http.Response) {
	if response.StatusCode == http.StatusSwitchingProtocols ||
		response.ContentLength >= 0 && response.ContentLength <= bufferedSize {
		return
	}
	g := &stallGuard{ReadCloser: response.Body, patience: x.route.origin.IdleTimeout, client: x.w}
	g.timer, response.Body = time.AfterFunc(g.patience, g.cutOff), g
}

func (g *stallGuard) cutOff() {
	g.mu.Lock()
	defer g.mu.Unlock()
	if g.client != nil {
		_ = http.NewResponseController(g.client).SetWriteDeadline(time.Unix(1, 0)) // both protocols have one
	}
}

func (g *stallGuard) Read(b []byte) (int, error) {
	g.timer.Stop()
	defer g.timer.Reset(g.patience)
	return g.ReadCloser.Read(b)
}

func (g *stallGuard) Close() error {
	g.timer.Stop()
	g.mu.Lock()
	g.client = nil
	g.mu.Unlock()
	return g.ReadCloser.Close()
}
