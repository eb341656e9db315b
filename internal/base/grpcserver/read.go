package grpcserver

import (
	"errors"

	"golang.org/x/net/http2"
)

var (
	errIdleStream    = protocolError{http2.ErrCodeProtocol, "a frame names a stream that was never opened"}
	errWindowTooWide = protocolError{http2.ErrCodeFlowControl, "a flow control window exceeds 2^31-1"}
)

// readFrame reads one frame and acts on it. An error ends the connection.
func (c *conn) readFrame() error {
	header, err := c.framer.ReadFrameHeader()
	if err != nil {
		return err
	}
	frame, err := c.framer.ReadFrameForHeader(header)
	if err != nil {
		// Headers that were skipped would leave the two sides with different HPACK tables.
		if fault, ok := errors.AsType[http2.StreamError](err); ok && header.Type != http2.FrameHeaders {
			return c.reject(fault.StreamID, fault.Code)
		}
		return err
	}
	switch f := frame.(type) {
	case *http2.HeadersFrame:
		c.headers.begin(f)
		return c.onHeaderFragment(f.HeaderBlockFragment(), f.HeadersEnded())
	case *http2.DataFrame:
		return c.onData(f)
	}
	if err := c.credits.pay(c.readAt); err != nil {
		return err
	}
	return c.onControlFrame(frame)
}

// onControlFrame acts on a frame that costs the client a credit. It ignores frames of unknown types,
// and the client's GOAWAY, which concerns only streams that the server opens.
func (c *conn) onControlFrame(frame http2.Frame) error {
	switch f := frame.(type) {
	case *http2.ContinuationFrame:
		return c.onHeaderFragment(f.HeaderBlockFragment(), f.HeadersEnded())
	case *http2.WindowUpdateFrame:
		return c.onWindowUpdate(f)
	case *http2.SettingsFrame:
		return c.onSettings(f)
	case *http2.RSTStreamFrame:
		st, err := c.find(f.StreamID)
		if st != nil {
			st.close()
		}
		return err
	case *http2.PingFrame:
		if !f.IsAck() {
			_ = c.writer.WritePing(true, f.Data)
		} else if c.isDraining && string(f.Data[:]) == drainPing {
			c.refuseNewStreams(protocolError{})
		}
	case *http2.PriorityFrame:
		if f.StreamDep == f.StreamID {
			return protocolError{http2.ErrCodeProtocol, "a stream depends on itself"}
		}
	case *http2.PushPromiseFrame:
		return protocolError{http2.ErrCodeProtocol, "a client cannot push"}
	}
	return nil
}

// find returns the open stream with that ID, or nil if the stream is closed. It fails if the client
// has never opened the stream.
func (c *conn) find(id uint32) (*stream, error) {
	st := c.streams[id]
	if st == nil && (id > c.lastID || id%2 == 0) {
		return nil, errIdleStream
	}
	return st, nil
}

// reject resets a stream for a fault of the client, which costs the client a credit. After the last
// GOAWAY it says nothing of a stream that is not open, since the client may retry that call.
func (c *conn) reject(id uint32, code http2.ErrCode) error {
	st, err := c.find(id)
	switch {
	case err != nil:
		return err
	case st != nil:
		st.reset(code)
	case !c.isFinal:
		_ = c.writer.WriteRSTStream(id, code)
	}
	return c.credits.pay(c.readAt)
}

// refuse rejects the stream that the latest header block would open.
func (c *conn) refuse(code http2.ErrCode) error {
	h := &c.headers
	if !h.endsStream {
		c.leftovers.expect(h.id, c.streamWindow())
	}
	return c.reject(h.id, code)
}

// onHeaderFragment decodes a part of a header block. After the last part, it opens the stream.
func (c *conn) onHeaderFragment(fragment []byte, isLast bool) error {
	h := &c.headers
	if err := h.decode(fragment, isLast); err != nil || !isLast {
		return err
	}
	if h.id%2 == 0 {
		return protocolError{http2.ErrCodeProtocol, "a client's stream must have an odd ID"}
	}
	if h.id <= c.lastID {
		return c.onTrailers()
	}
	c.lastID = h.id
	switch {
	case h.size > maxHeaderSize:
		return c.refuse(http2.ErrCodeFrameSize)
	case h.isMalformed || h.method == "" || h.scheme == "" || h.path == "":
		return c.refuse(http2.ErrCodeProtocol)
	case c.isFinal || len(c.streams)+c.orphans >= c.server.bounds.streams || !c.hasRoom(h.size):
		// The client is not at fault, since it cannot know of the handlers that outlive its resets.
		c.credits.earn(0)
		return c.refuse(http2.ErrCodeRefusedStream)
	}
	st := c.openStream(h)
	if h.endsStream && !st.isClosed {
		return st.endRequest()
	}
	return nil
}

// onTrailers acts on a header block for a stream that was opened earlier. gRPC gives a request's
// trailers no meaning, but HTTP/2 allows them.
func (c *conn) onTrailers() error {
	h := &c.headers
	st := c.streams[h.id]
	switch {
	case st == nil && h.endsStream && !h.hasPseudo && c.leftovers.take(h.id, 0):
		return c.credits.pay(c.readAt)
	case st == nil:
		return protocolError{http2.ErrCodeProtocol, "a new stream's ID must be higher than all before it"}
	case st.isRequestComplete:
		return c.reject(h.id, http2.ErrCodeStreamClosed)
	case !h.endsStream || h.isMalformed || h.hasPseudo:
		return c.reject(h.id, http2.ErrCodeProtocol)
	}
	return st.endRequest()
}

func (c *conn) onData(f *http2.DataFrame) error {
	c.unrenewed += f.Length
	if c.unrenewed >= connWindow/4 {
		_ = c.writer.WriteWindowUpdate(0, c.unrenewed)
		c.unrenewed = 0
	}
	st := c.streams[f.StreamID]
	data := f.Data()
	if st == nil && c.leftovers.take(f.StreamID, f.Length) {
		return c.payIfEmpty(data)
	}
	if st == nil || st.isRequestComplete {
		return c.reject(f.StreamID, http2.ErrCodeStreamClosed)
	}
	st.receiveWindow -= int(f.Length)
	if st.receiveWindow < 0 {
		return c.reject(f.StreamID, http2.ErrCodeFlowControl)
	}
	st.isRequestComplete = f.StreamEnded()
	st.consume(int(f.Length) - len(data))
	st.receive(data)
	if f.StreamEnded() && !st.isClosed {
		return st.endRequest()
	}
	return c.payIfEmpty(data)
}

// payIfEmpty takes a credit for a DATA frame that has no data.
func (c *conn) payIfEmpty(data []byte) error {
	if len(data) > 0 {
		return nil
	}
	return c.credits.pay(c.readAt)
}

func (c *conn) onWindowUpdate(f *http2.WindowUpdateFrame) error {
	if f.StreamID == 0 {
		c.sendWindow += int64(f.Increment)
		if c.sendWindow > maxWindow {
			return errWindowTooWide
		}
		c.resumeBlocked()
		return nil
	}
	st, err := c.find(f.StreamID)
	if st == nil {
		return err
	}
	st.windowChange += int64(f.Increment)
	if st.sendWindow() > maxWindow {
		return c.reject(f.StreamID, http2.ErrCodeFlowControl)
	}
	st.resume()
	return nil
}

func (c *conn) onSettings(f *http2.SettingsFrame) error {
	if f.IsAck() {
		return nil
	}
	before := c.firstStreamWindow
	err := f.ForeachSetting(func(s http2.Setting) error {
		if err := s.Valid(); err != nil {
			return err
		}
		switch s.ID {
		case http2.SettingInitialWindowSize:
			c.firstStreamWindow = int64(s.Val)
		case http2.SettingHeaderTableSize:
			c.encoder.SetMaxDynamicTableSize(s.Val)
			c.forgetBlocks()
		}
		return nil
	})
	if err != nil {
		return err
	}
	_ = c.writer.WriteSettingsAck()
	if c.firstStreamWindow <= before {
		return nil
	}
	for _, st := range c.streams {
		if st.sendWindow() > maxWindow {
			return errWindowTooWide
		}
	}
	c.resumeBlocked()
	return nil
}
