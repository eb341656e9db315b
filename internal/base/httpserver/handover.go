package httpserver

import (
	"crypto/tls"
	"net"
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

// handOver gives the connection to net/http, which then reads the input first.
func (c *conn) handOver() {
	replayed := &replayedConn{Conn: c.socket, unread: c.input}
	if c.tls == nil {
		c.server.handover.give(replayed)
	} else {
		c.server.handover.give(replayedTLSConn{replayed, *c.tls})
	}
}

// replayedConn is a connection from which some bytes have been read already.
type replayedConn struct {
	net.Conn
	unread []byte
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
