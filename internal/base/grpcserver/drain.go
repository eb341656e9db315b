package grpcserver

import (
	"errors"
	"io"
	"math"
	"math/rand/v2"
	"time"

	"golang.org/x/net/http2"
)

// A connection ends gracefully in two steps, so that no call is lost. The first GOAWAY tells the
// client to open no more streams, and a ping follows it. Once the client has answered the ping, all
// its streams have arrived, and the second GOAWAY names the last of them.

// drainPing is the payload of the ping that follows the first GOAWAY.
const drainPing = "draining"

// draining is how far a connection has come towards its end.
type draining struct {
	// isDraining says that the first GOAWAY has been sent, and isFinal that the second has.
	isDraining, isFinal bool
	// isShut says that the server has closed its side of the socket.
	isShut bool
}

// startAging arranges for the connection to be drained at its maximum age and closed after its grace,
// and returns a function that cancels both. The age varies, so that clients that connected together
// do not reconnect together.
func (c *conn) startAging() (stop func()) {
	options := &c.server.options
	if options.MaxConnectionAge <= 0 {
		return func() {}
	}
	spread := options.MaxConnectionAge / 10
	shortest := options.MaxConnectionAge - spread
	age := max(shortest+rand.N(2*spread+1), shortest) // the sum overflows for an age of centuries
	timers := []*time.Timer{time.AfterFunc(age, c.drain)}
	if grace := options.MaxConnectionGrace; grace > 0 {
		timers = append(timers, time.AfterFunc(age+min(grace, math.MaxInt64-age), c.abort))
	}
	return func() {
		for _, timer := range timers {
			timer.Stop()
		}
	}
}

// drain begins to end the connection gracefully. It may block on the socket. The caller does not
// hold mu.
func (c *conn) drain() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isDraining || c.isFinal {
		return
	}
	c.isDraining = true
	_ = c.writer.WriteGoAway(maxWindow, http2.ErrCodeNo, nil) // the highest stream ID is also 2^31-1
	_ = c.writer.WritePing(false, [8]byte([]byte(drainPing)))
	time.AfterFunc(c.server.bounds.notice, func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.framer == nil {
			c.abort()
			return
		}
		c.refuseNewStreams(protocolError{})
		c.flush()
	})
	// A client that is still in its handshake may have sent calls behind its preface. The reader will
	// take those, and send these frames.
	if c.framer != nil {
		c.flush()
	}
}

// refuseNewStreams sends the GOAWAY that names the last stream which the server will handle.
func (c *conn) refuseNewStreams(why protocolError) {
	if !c.isFinal {
		c.isFinal = true
		_ = c.writer.WriteGoAway(c.lastID, why.code, []byte(why.reason))
	}
}

// shutIfDrained closes the server's side of the socket if nothing is left to send. Closing both
// sides while requests are unread would reset the connection, and the client could then lose the
// last responses.
func (c *conn) shutIfDrained() {
	if !c.isFinal || len(c.streams) > 0 || c.isShut {
		return
	}
	c.isShut = true
	time.AfterFunc(c.server.bounds.linger, c.abort)
	if socket, ok := c.socket.(interface{ CloseWrite() error }); ok {
		// TLS sends an alert here, which may block.
		go socket.CloseWrite() //nolint:errcheck // abort follows in any case
	}
}

// close ends the connection after the reader has stopped with err. It blocks until the handlers are
// done. The calls of batch methods that are complete still get their responses, since they may have
// had an effect.
func (c *conn) close(err error) {
	c.refuseNewStreams(c.faultOf(err))
	for _, st := range c.streams {
		if st.method == nil || st.method.batch == nil || !st.isRequestComplete {
			st.close()
		}
	}
	c.dispatch()
	deadline := time.AfterFunc(2*c.server.bounds.linger, c.abort)
	defer deadline.Stop()
	c.flush()
	for c.handling > 0 || c.isWriting {
		c.changed.Wait()
	}
	// What is left waits for a window that the client can no longer open.
	for _, st := range c.streams {
		st.close()
	}
	c.shutIfDrained()
	c.mu.Unlock()
	_, _ = io.Copy(io.Discard, c.tcp) // this ends when either side closes the socket
	c.mu.Lock()
}

// faultOf returns what to tell the client about the error with which the reader stopped.
func (c *conn) faultOf(err error) protocolError {
	if fault, ok := errors.AsType[protocolError](err); ok {
		return fault
	}
	fault := protocolError{code: http2.ErrCodeProtocol, reason: err.Error()}
	if code, ok := errors.AsType[http2.ConnectionError](err); ok {
		fault.code = http2.ErrCode(code)
	} else if errors.Is(err, http2.ErrFrameTooLarge) {
		fault.code = http2.ErrCodeFrameSize
	} else if errors.Is(err, io.EOF) {
		return protocolError{}
	}
	if detail := c.framer.ErrorDetail(); detail != nil {
		fault.reason = detail.Error()
	}
	return fault
}
