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
// server.go starts and stops the server, conn.go reads requests, head.go parses them, context.go
// watches for a client that leaves, response.go writes responses, and handover.go passes a connection
// to net/http.
package httpserver

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/http"

	"github.com/weirhq/weir/internal/base/acceptor"
)

// Server serves the handler of a net/http server. A response is sent only when its handler returns,
// with the headers as they are then, and with the server's own Date and Content-Length. So a handler
// cannot stream, hijack, or send trailers or a 1xx status. Requests may share their Header and URL, so
// a handler must not modify those. A Server is safe for concurrent use.
type Server struct {
	handler  http.Handler
	standard *http.Server
	handover *handover
	// tls is nil to serve without TLS. It is a copy, since net/http changes its own when it starts.
	tls      *tls.Config
	acceptor acceptor.Acceptor[*conn]
}

// New returns a server with the handler, timeouts, TLS configuration and error log of standard. All
// of its timeouts and its log must be set, and it must allow headers of 32 KiB. The caller must not
// use standard afterwards.
func New(standard *http.Server) *Server {
	if standard.TLSConfig != nil {
		standard.TLSConfig = standard.TLSConfig.Clone()
		standard.TLSConfig.NextProtos = []string{"h2", "http/1.1"}
	}
	s := &Server{handler: standard.Handler, standard: standard, handover: newHandover()}
	s.tls = standard.TLSConfig.Clone()
	s.acceptor.Open = s.newConn
	s.acceptor.Handle = (*conn).serve
	s.acceptor.ErrorLog = standard.ErrorLog
	standard.Handler = http.HandlerFunc(s.serveHandedOver)
	standard.ConnContext = withAnswered
	return s
}

// Serve accepts connections, and blocks until the listener fails. It returns http.ErrServerClosed
// after Shutdown. It may be called only once.
func (s *Server) Serve(listener net.Listener) error {
	s.handover.address = listener.Addr()
	go s.standard.Serve(s.handover) //nolint:errcheck // it fails only when Shutdown stops it
	return cmp.Or(s.acceptor.Serve(listener), http.ErrServerClosed)
}

// Shutdown closes the listener and the idle connections, and blocks until the requests in flight have
// their responses. If ctx ends first, it closes every connection, and returns the context's error.
func (s *Server) Shutdown(ctx context.Context) error {
	s.acceptor.Stop()
	for _, c := range s.acceptor.Conns() {
		c.closeIfIdle()
	}
	s.standard.SetKeepAlivesEnabled(false)

	// net/http must go on serving until no request is left that could be handed to it.
	served := make(chan struct{})
	go func() {
		s.acceptor.Wait()
		close(served)
	}()
	select {
	case <-served:
	case <-ctx.Done():
		for _, c := range s.acceptor.Conns() {
			_ = c.tcp.Close() // this fails only if the connection is closed already
		}
	}
	err := s.standard.Shutdown(ctx)
	return errors.Join(cmp.Or(ctx.Err(), err), s.standard.Close(), s.handover.Close())
}
