package httpserver

import (
	"bytes"
	"context"
	"crypto/tls"
	"net"
	"net/http"
	"runtime/debug"
	"slices"
	"sync/atomic"
	"time"
)

const (
	// firstBufferSize is the size of the buffers that a connection keeps between requests.
	firstBufferSize = 4 << 10
	// maxHeadSize and maxBodySize bound an ordinary request, in bytes. Its head is its first line and
	// its headers.
	maxHeadSize = 32 << 10
	maxBodySize = 64 << 10
	// patience is how long an ordinary request may take to arrive. net/http gets a slower one, so that
	// it can refuse a malformed start, and so that a handler can refuse or hurry a body.
	patience = 250 * time.Millisecond
	// leastInput is how many bytes end the idle time between two requests, as in net/http.
	leastInput = 4
	// deadlineSlack is how much longer than their timeouts the idle and write deadlines may be, so that
	// most requests need not set them.
	deadlineSlack = 250 * time.Millisecond
)

// conn is a connection that has had only ordinary requests.
type conn struct {
	server *Server
	// tcp is the accepted connection, and socket is either tcp or the TLS on top of it.
	tcp, socket net.Conn
	tls         *tls.ConnectionState
	// values is the context whose values every request's context has.
	values        context.Context
	remoteAddress string
	// isIdle is true between a response and the next request. Whoever sets it to false may use the
	// connection.
	isIdle atomic.Bool

	// input has the bytes that were read and belong to no request that has been served.
	input []byte
	body  body
	// followsPost says that the last request was a POST.
	followsPost bool
	// readArmed and writeArmed are when the socket's deadlines were last set to the idle timeout and
	// the write timeout. readArmed is zero if the read deadline has been set to something else since.
	readArmed, writeArmed time.Time
	// respondedAt is when the last response was sent.
	respondedAt time.Time
	writer      lazyResponse
}

// body is a request's body that is in memory.
type body struct{ bytes.Reader }

func (*body) Close() error { return nil }

func (s *Server) newConn(tcp net.Conn) *conn {
	c := &conn{server: s, tcp: tcp, socket: tcp, remoteAddress: tcp.RemoteAddr().String()}
	if s.tls != nil {
		c.socket = tls.Server(tcp, s.tls)
	}
	c.values = context.WithValue(context.Background(), http.LocalAddrContextKey, tcp.LocalAddr())
	c.input = make([]byte, 0, firstBufferSize)
	return c
}

// serve serves requests until the connection is closed or handed over.
func (c *conn) serve() {
	timeout := c.server.standard.ReadHeaderTimeout
	if secure, ok := c.socket.(*tls.Conn); ok {
		_ = secure.SetDeadline(time.Now().Add(timeout)) // a closed socket fails the handshake
		// net/http gets the same error from a failed handshake, and logs it.
		if secure.Handshake() != nil || secure.ConnectionState().NegotiatedProtocol == "h2" {
			c.server.handover.give(secure)
			return
		}
		_ = secure.SetWriteDeadline(time.Time{}) // a closed socket fails the write
		c.tls = new(secure.ConnectionState())
	}
	c.setReadDeadline(time.Now().Add(timeout))
	for isOpen := c.fill() == nil; isOpen; isOpen = c.awaitRequest() {
		request, size := c.readRequest()
		if request == nil {
			c.handOver()
			return
		}
		c.followsPost = request.Method == http.MethodPost
		if !c.respond(request) {
			break
		}
		c.discard(size)
	}
	_ = c.socket.Close() // there is nothing left to send
}

// awaitRequest blocks until another request has begun, and reports false if the connection ends first.
func (c *conn) awaitRequest() bool {
	if len(c.input) < leastInput && !c.idle() {
		return false
	}
	// Some clients send line breaks after a body. net/http drops only a few, and only after a POST.
	if c.followsPost && (c.input[0] == '\r' || c.input[0] == '\n') {
		c.discard(leastInput - len(bytes.TrimLeft(c.input[:leastInput], "\r\n")))
	}
	return true
}

// idle blocks until the input has leastInput bytes. It reports false if the connection ends, or the
// server stops, first.
func (c *conn) idle() bool {
	if c.respondedAt.Sub(c.readArmed) > deadlineSlack {
		c.setReadDeadline(c.respondedAt.Add(c.server.standard.IdleTimeout + deadlineSlack))
		c.readArmed = c.respondedAt
	}
	c.isIdle.Store(true)
	for len(c.input) < leastInput {
		if c.server.acceptor.IsStopped() || c.fill() != nil {
			return false
		}
	}
	return c.isIdle.CompareAndSwap(true, false)
}

// closeIfIdle has the connection's goroutine close it, if it is between requests. That goroutine can
// end TLS properly, which may block. Any goroutine may call closeIfIdle.
func (c *conn) closeIfIdle() {
	if c.isIdle.CompareAndSwap(true, false) {
		_ = c.tcp.SetReadDeadline(time.Unix(1, 0)) // this fails only if the connection is closed already
	}
}

// setReadDeadline replaces the deadline of the socket's reads.
func (c *conn) setReadDeadline(deadline time.Time) {
	c.readArmed = time.Time{}
	_ = c.socket.SetReadDeadline(deadline) // a closed socket fails the read
}

// fill blocks until it has added some bytes to the input.
func (c *conn) fill() error {
	if len(c.input) == cap(c.input) {
		c.input = slices.Grow(c.input, len(c.input))
	}
	n, err := c.socket.Read(c.input[len(c.input):cap(c.input)])
	c.input = c.input[:len(c.input)+n]
	if n > 0 {
		return nil
	}
	return err
}

// discard drops a request that has been served from the input.
func (c *conn) discard(size int) {
	rest := c.input[size:]
	if cap(c.input) > firstBufferSize && len(rest) < leastInput {
		c.input = make([]byte, 0, firstBufferSize)
	}
	c.input = append(c.input[:0], rest...)
}

// readRequest reads the rest of the request that the input begins with, and returns the result of
// parseHead with the request's size in bytes. It leaves the body in c.body.
//
// It returns nil if the request is not ordinary, or does not arrive whole and in time. net/http then
// meets the same bytes and the same end of the connection, and explains any fault.
func (c *conn) readRequest() (request *http.Request, size int) {
	// Most requests arrive whole, and need neither the clock nor a deadline.
	hasDeadline := false
	fillInTime := func() bool {
		if !hasDeadline {
			c.setReadDeadline(time.Now().Add(patience))
			hasDeadline = true
		}
		return c.fill() == nil
	}

	head := headSize(c.input, 0)
	for head == 0 {
		searched := len(c.input)
		if searched > maxHeadSize || !fillInTime() {
			return nil, 0
		}
		head = headSize(c.input, searched)
	}
	request = parseHead(c.input[:head])
	if request == nil || head > maxHeadSize {
		return nil, 0
	}
	size = head + int(request.ContentLength)
	for len(c.input) < size {
		// net/http responds to a connection's last request without waiting for a body that the handler
		// does not read. A proxy that drops a body but keeps its length relies on that.
		if request.Close || !fillInTime() {
			return nil, 0
		}
	}
	c.body.Reset(c.input[head:size])
	return request, size
}

// respond runs the handler and sends its response. It reports whether the connection can take another
// request.
func (c *conn) respond(parsed *http.Request) (staysOpen bool) {
	ctx := &requestContext{conn: c}
	request := parsed.WithContext(ctx)
	if request.ContentLength > 0 {
		request.Body = &c.body
	}
	request.RemoteAddr = c.remoteAddress
	request.TLS = c.tls
	isHead := request.Method == http.MethodHead
	hasReturned := c.runHandler(request)
	ctx.end()
	if !hasReturned {
		return false
	}
	now := time.Now()
	c.respondedAt = now
	if now.Sub(c.writeArmed) > deadlineSlack {
		deadline := now.Add(c.server.standard.WriteTimeout + deadlineSlack)
		_ = c.socket.SetWriteDeadline(deadline) // a closed socket fails the write
		c.writeArmed = now
	}
	response := c.writer.take()
	defer response.recycle()
	isLast := request.Close || slices.Contains(response.header["Connection"], "close")
	staysOpen = !isLast && !c.server.acceptor.IsStopped()
	_, err := c.socket.Write(response.encode(now, isHead, staysOpen))
	return staysOpen && err == nil
}

// runHandler runs the handler, and reports false if it panics.
func (c *conn) runHandler(request *http.Request) (hasReturned bool) {
	defer func() {
		if cause := recover(); cause != nil && cause != any(http.ErrAbortHandler) {
			c.server.standard.ErrorLog.Printf("http: panic serving %s: %v\n%s", c.remoteAddress, cause, debug.Stack())
		}
	}()
	c.server.handler.ServeHTTP(&c.writer, request)
	return true
}
