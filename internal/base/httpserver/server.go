// Package httpserver speeds up a net/http server whose requests and responses are small. It serves
// an ordinary HTTP/1.1 request with one read and one write on the connection's goroutine. net/http
// also starts a goroutine and a second read for each request, only to notice a client that leaves.
// Here that happens only if the handler asks for it.
//
// net/http still parses every request, and handlers are net/http's. At the first request that is not
// ordinary, the connection goes to the net/http server for good, together with the bytes that were
// read. So HTTP/2, chunked and large bodies, and every slow or malformed request get net/http's
// answers.
//
// server.go accepts connections, conn.go reads requests, context.go watches for a client that leaves,
// response.go writes responses, and handover.go passes a connection to net/http.
package httpserver

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"time"
)

// After a temporary failure to accept, as when the process has no file descriptor left, Serve pauses.
// The pause doubles with each failure in a row, so that the failures do not flood the log.
const (
	firstAcceptPause   = 5 * time.Millisecond
	longestAcceptPause = time.Second
)

// Server serves the handler of a net/http server. A response is sent only when its handler returns,
// with the headers as they are then, and with the server's own Date and Content-Length. So a handler
// cannot stream, hijack, or send trailers or a 1xx status. A Server is safe for concurrent use.
type Server struct {
	handler  http.Handler
	standard *http.Server
	handover *handover
	// isStopping says that Shutdown has begun.
	isStopping atomic.Bool

	mu       sync.Mutex
	listener net.Listener
	conns    map[*conn]struct{}
	serving  sync.WaitGroup
}

// New returns a server with the handler, timeouts, TLS configuration and error log of standard. All
// of its timeouts and its log must be set, and it must allow headers of 32 KiB. The caller must not
// use standard afterwards.
func New(standard *http.Server) *Server {
	if standard.TLSConfig != nil {
		standard.TLSConfig = standard.TLSConfig.Clone()
		standard.TLSConfig.NextProtos = []string{"h2", "http/1.1"}
	}
	s := &Server{handler: standard.Handler, standard: standard, handover: newHandover(), conns: map[*conn]struct{}{}}
	standard.Handler = http.HandlerFunc(s.serveHandedOver)
	standard.ConnContext = withAnswered
	return s
}

// Serve accepts connections, and blocks until the listener fails. It returns http.ErrServerClosed
// after Shutdown. It may be called only once.
func (s *Server) Serve(listener net.Listener) error {
	if !s.unlessStopping(func() { s.listener = listener }) {
		return errors.Join(http.ErrServerClosed, listener.Close())
	}
	// net/http changes its TLS configuration when it starts.
	config := s.standard.TLSConfig.Clone()
	s.handover.address = listener.Addr()
	go s.standard.Serve(s.handover) //nolint:errcheck // it fails only when Shutdown stops it
	for pause := firstAcceptPause; ; {
		socket, err := listener.Accept()
		switch {
		case err == nil:
			pause = firstAcceptPause
			s.start(socket, config)
		case s.isStopping.Load():
			return http.ErrServerClosed
		case !isTemporary(err):
			return err
		default:
			s.standard.ErrorLog.Printf("http: Accept error: %v; retrying in %v", err, pause)
			time.Sleep(pause)
			pause = min(2*pause, longestAcceptPause)
		}
	}
}

// isTemporary reports whether a listener may accept connections again after the error.
func isTemporary(err error) bool {
	var failure interface{ Temporary() bool }
	return errors.As(err, &failure) && failure.Temporary()
}

// unlessStopping runs change under the server's lock and reports true, unless Shutdown has begun.
func (s *Server) unlessStopping(change func()) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.isStopping.Load() {
		return false
	}
	change()
	return true
}

// start serves a new connection in a goroutine of its own. config is nil to serve without TLS.
func (s *Server) start(socket net.Conn, config *tls.Config) {
	c := newConn(s, socket, config)
	isStarted := s.unlessStopping(func() {
		s.conns[c] = struct{}{}
		s.serving.Go(func() {
			c.serve()
			s.mu.Lock()
			defer s.mu.Unlock()
			delete(s.conns, c)
		})
	})
	if !isStarted {
		_ = socket.Close() // the client has been sent nothing
	}
}

// Shutdown closes the listener and the idle connections, and blocks until the requests in flight have
// their responses. If ctx ends first, it closes every connection, and returns the context's error.
func (s *Server) Shutdown(ctx context.Context) error {
	s.mu.Lock()
	s.isStopping.Store(true)
	if s.listener != nil {
		_ = s.listener.Close() // this fails only if the listener is closed already
	}
	for c := range s.conns {
		c.closeIfIdle()
	}
	s.mu.Unlock()
	s.standard.SetKeepAlivesEnabled(false)

	// net/http must go on serving until no request is left that could be handed to it.
	served := make(chan struct{})
	go func() {
		s.serving.Wait()
		close(served)
	}()
	select {
	case <-served:
	case <-ctx.Done():
		s.closeConns()
	}
	err := s.standard.Shutdown(ctx)
	return errors.Join(cmp.Or(ctx.Err(), err), s.standard.Close(), s.handover.Close())
}

func (s *Server) closeConns() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for c := range s.conns {
		_ = c.tcp.Close() // this fails only if the connection is closed already
	}
}
