package httpserver

import (
	"bufio"
	"context"
	"errors"
	"io"
	"log"
	"net"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

const (
	headerTimeout = 5 * time.Second
	readTimeout   = 30 * time.Second
	writeTimeout  = time.Minute
	idleTimeout   = 2 * time.Minute

	get     = "GET / HTTP/1.1\r\nHost: h\r\n\r\n"
	post    = "POST / HTTP/1.1\r\nHost: h\r\nContent-Length: 5\r\n\r\nhello"
	chunked = "POST / HTTP/1.1\r\nHost: h\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n"
)

// journal is a text that several goroutines write.
type journal struct {
	mu   sync.Mutex
	text strings.Builder
}

func (j *journal) Write(p []byte) (int, error) {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.Write(p)
}

func (j *journal) String() string {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.text.String()
}

func standard(handler http.HandlerFunc, errorLog io.Writer) *http.Server {
	return &http.Server{
		Handler: handler, ErrorLog: log.New(errorLog, "", 0), MaxHeaderBytes: 64 << 10,
		ReadHeaderTimeout: headerTimeout, ReadTimeout: readTimeout, WriteTimeout: writeTimeout, IdleTimeout: idleTimeout,
	}
}

// server is a Server or net/http's.
type server interface {
	Serve(net.Listener) error
	Shutdown(context.Context) error
}

// run serves until the test ends.
func run(t *testing.T, s server, listener net.Listener) {
	served := make(chan error)
	go func() { served <- s.Serve(listener) }()
	t.Cleanup(func() {
		ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
		defer cancel()
		testenv.Equal(t, "Shutdown", s.Shutdown(ctx), nil)
		testenv.Equal(t, "Serve says that it was shut down", errors.Is(<-served, http.ErrServerClosed), true)
	})
}

// servedBy says which of the two servers has the request.
func servedBy(r *http.Request) string {
	if r.Context().Value(http.ServerContextKey) != nil {
		return "net/http"
	}
	return "direct"
}

func tellServer(w http.ResponseWriter, r *http.Request) { _, _ = io.WriteString(w, servedBy(r)) }

// pipe is a connection in memory, which works in fake time. Unlike net.Pipe, it can be half closed.
type pipe struct {
	net.Conn
	out net.Conn
}

func (p pipe) Write(b []byte) (int, error)        { return p.out.Write(b) }
func (p pipe) CloseWrite() error                  { return p.out.Close() }
func (p pipe) Close() error                       { return errors.Join(p.out.Close(), p.Conn.Close()) }
func (p pipe) SetWriteDeadline(t time.Time) error { return p.out.SetWriteDeadline(t) }
func (p pipe) SetDeadline(t time.Time) error {
	return errors.Join(p.SetReadDeadline(t), p.SetWriteDeadline(t))
}

// network is a listener of pipes.
type network struct{ *handover }

func runInMemory(t *testing.T, s server) network {
	n := network{newHandover()}
	n.address = &net.TCPAddr{}
	run(t, s, n)
	return n
}

func (n network) dial(t *testing.T) *client {
	serverIn, clientOut := net.Pipe()
	clientIn, serverOut := net.Pipe()
	n.give(pipe{serverIn, serverOut})
	return newClient(t, pipe{clientIn, clientOut})
}

func runOnLoopback(t *testing.T, s server) (address string) {
	listener := testenv.Must[net.Listener](t)(net.Listen("tcp", "127.0.0.1:0"))
	run(t, s, listener)
	return listener.Addr().String()
}

// client speaks HTTP/1.1 by hand.
type client struct {
	net.Conn
	t      *testing.T
	reader *bufio.Reader
}

func newClient(t *testing.T, socket net.Conn) *client {
	t.Cleanup(func() { _ = socket.Close() })
	return &client{socket, t, bufio.NewReader(socket)}
}

func (c *client) send(text string) {
	c.t.Helper()
	testenv.Must[int](c.t)(io.WriteString(c, text))
}

// receive returns the next response's body, with a note if it is the last, or else the error.
func (c *client) receive() string {
	response, err := http.ReadResponse(c.reader, nil)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	body, err := io.ReadAll(response.Body)
	switch {
	case err != nil:
		return err.Error()
	case response.Close:
		return string(body) + ", last"
	}
	return string(body)
}

func (c *client) ask(request string) string {
	c.t.Helper()
	c.send(request)
	return c.receive()
}

// awaitClose returns how long the server takes to close the connection.
func (c *client) awaitClose() time.Duration {
	began := time.Now()
	_, _ = io.Copy(io.Discard, c.reader)
	return time.Since(began)
}
