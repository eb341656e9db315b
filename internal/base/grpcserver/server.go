// Package grpcserver is a gRPC server that handles calls in batches. All the calls that one read of
// a connection completes go to their handler together, and their responses leave in one write. That
// saves the goroutine, the wake-ups and the system calls that grpc-go spends on each call. Services
// that were generated for grpc-go, such as health and reflection, run on the same port.
//
// server.go starts and stops the server, and methods.go finds a call's handler. conn.go runs one
// connection: read.go acts on its frames, headers.go checks a request's headers, write.go sends
// responses under flow control, and drain.go ends it. bounds.go has the limits that protect the
// server from a client. A stream (stream.go) is either a call of a batch method (batch.go) or a call
// of a generated service (service.go). message.go has gRPC's framing.
//
// x/net/http2 parses and writes every frame, and its package hpack every header.
package grpcserver

import (
	"context"
	"crypto/tls"
	"log"
	"net"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"

	"github.com/weirhq/weir/internal/base/acceptor"
)

// Options configure a Server. MaxMessageSize is required.
type Options struct {
	// TLS is nil to serve without TLS.
	TLS *tls.Config
	// MaxMessageSize is the most bytes in a request's message, both before and after decompression.
	MaxMessageSize int
	// MaxConnectionAge is how long a connection lasts, give or take a tenth, before its client is
	// told to reconnect. Zero means no limit.
	MaxConnectionAge time.Duration
	// MaxConnectionGrace is how long calls get to finish after MaxConnectionAge. Zero means no
	// limit.
	MaxConnectionGrace time.Duration
	// ErrorLog gets a line for each failure to accept a connection. It may be nil.
	ErrorLog *log.Logger
}

// Server serves gRPC. Register its methods before the first call of Serve. After that it is safe for
// concurrent use.
type Server struct {
	options Options
	bounds  bounds
	// methods has every method by its path, and services describes them by their service's name.
	methods  map[string]*method
	services map[string]grpc.ServiceInfo
	acceptor acceptor.Acceptor[*conn]
}

// New returns a server that has no methods.
func New(options Options) *Server {
	if options.TLS != nil {
		options.TLS = withHTTP2(options.TLS)
	}
	s := &Server{
		options:  options,
		bounds:   defaultBounds(),
		methods:  map[string]*method{},
		services: map[string]grpc.ServiceInfo{},
	}
	s.acceptor.Open = func(socket net.Conn) *conn { return newConn(s, socket) }
	s.acceptor.Handle = (*conn).serve
	s.acceptor.ErrorLog = options.ErrorLog
	return s
}

// withHTTP2 returns a copy of config that negotiates HTTP/2, and that offers only the versions and
// ciphers which HTTP/2 allows.
func withHTTP2(config *tls.Config) *tls.Config {
	config = config.Clone()
	config.NextProtos = []string{http2.NextProtoTLS}
	config.MinVersion = max(config.MinVersion, tls.VersionTLS12)
	config.CipherSuites = []uint16{
		tls.TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256,
		tls.TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,
		tls.TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256,
		tls.TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256,
		tls.TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384,
		tls.TLS_ECDHE_RSA_WITH_CHACHA20_POLY1305_SHA256,
	}
	return config
}

// Serve accepts connections, and blocks until the listener fails. It returns nil after Shutdown.
func (s *Server) Serve(listener net.Listener) error { return s.acceptor.Serve(listener) }

// Shutdown closes the listeners, tells every client to reconnect elsewhere, and blocks until the
// calls in flight have finished. If ctx ends first, it closes the connections, waits for the
// handlers to return, and returns the context's error.
func (s *Server) Shutdown(ctx context.Context) error {
	s.acceptor.Stop()
	conns := s.acceptor.Conns()
	for _, c := range conns {
		// A client that has stopped reading must not delay the notice to the others.
		go c.drain()
	}
	defer context.AfterFunc(ctx, func() {
		for _, c := range conns {
			c.abort()
		}
	})()
	s.acceptor.Wait()
	return ctx.Err()
}
