package httpserver

import (
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"sync"
	"time"
)

// handover is the listener from which the net/http server takes its connections.
type handover struct {
	address net.Addr
	conns   chan net.Conn
	closed  chan struct{}
	close   func()
}

func newHandover() *handover {
	h := &handover{conns: make(chan net.Conn), closed: make(chan struct{})}
	h.close = sync.OnceFunc(func() { close(h.closed) })
	return h
}

func (h *handover) Accept() (net.Conn, error) {
	select {
	case socket := <-h.conns:
		return socket, nil
	case <-h.closed:
		return nil, net.ErrClosed
	}
}

func (h *handover) Close() error {
	h.close()
	return nil
}

func (h *handover) Addr() net.Addr { return h.address }

// give blocks until net/http has taken the connection. It closes the connection if net/http has
// stopped.
func (h *handover) give(socket net.Conn) {
	_ = socket.SetDeadline(time.Time{}) // net/http finds out if the socket is closed
	select {
	case h.conns <- socket:
	case <-h.closed:
		_ = socket.Close() // the server is being cut off
	}
}

// handOver gives the connection to net/http, which then reads the input first. It blocks until net/http
// has responded or closed the connection, because net/http drops a request that it reads after its
// own shutdown has begun.
func (c *conn) handOver() {
	replayed := &replayedConn{Conn: c.socket, unread: c.input, answered: make(chan struct{})}
	replayed.noteAnswer = sync.OnceFunc(func() { close(replayed.answered) })
	if c.tls == nil {
		c.server.handover.give(replayed)
	} else {
		c.server.handover.give(replayedTLSConn{replayed, *c.tls})
	}
	<-replayed.answered
}

// answeredKey is the context key of a replayedConn's answered channel.
type answeredKey struct{}

// withAnswered is net/http's ConnContext.
func withAnswered(ctx context.Context, socket net.Conn) context.Context {
	switch replayed := socket.(type) {
	case *replayedConn:
		return context.WithValue(ctx, answeredKey{}, replayed.answered)
	case replayedTLSConn:
		return context.WithValue(ctx, answeredKey{}, replayed.answered)
	}
	return ctx
}

// serveHandedOver is net/http's handler. Shutdown has net/http close its idle connections, and one of
// them may just have read a request. That request must not run, since it can get no response. So, as in
// net/http's own shutdown, a connection that has been idle begins no further request.
func (s *Server) serveHandedOver(w http.ResponseWriter, r *http.Request) {
	if s.acceptor.IsStopped() {
		// The channel is nil for HTTP/2, which tells the client itself which requests were served.
		answered, _ := r.Context().Value(answeredKey{}).(chan struct{})
		select {
		case <-answered:
			panic(http.ErrAbortHandler)
		default:
		}
	}
	s.handler.ServeHTTP(w, r)
}

// replayedConn is a connection from which some bytes have been read already.
type replayedConn struct {
	net.Conn
	unread []byte
	// answered is closed, by noteAnswer, once net/http has written to the connection or closed it.
	answered   chan struct{}
	noteAnswer func()
}

func (c *replayedConn) Read(p []byte) (int, error) {
	if len(c.unread) == 0 {
		c.unread = nil
		return c.Conn.Read(p)
	}
	n := copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, nil
}

func (c *replayedConn) Write(p []byte) (int, error) {
	c.noteAnswer()
	return c.Conn.Write(p)
}

func (c *replayedConn) Close() error {
	c.noteAnswer()
	return c.Conn.Close()
}

// CloseWrite lets net/http send an error before it has read the whole request.
func (c *replayedConn) CloseWrite() error {
	if socket, ok := c.Conn.(interface{ CloseWrite() error }); ok {
		return socket.CloseWrite()
	}
	return nil
}

// replayedTLSConn is a replayedConn over TLS.
type replayedTLSConn struct {
	*replayedConn
	state tls.ConnectionState
}

// ConnectionState is where net/http gets Request.TLS from.
func (c replayedTLSConn) ConnectionState() tls.ConnectionState { return c.state }
