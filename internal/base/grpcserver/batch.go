package grpcserver

import (
	"time"

	"google.golang.org/grpc/status"
)

// BatchHandler handles the calls of one unary method that one read of a connection has completed, in
// the order in which they arrived. It runs on the connection's only reader, so it must leave any
// waiting to another goroutine, and must not keep the slice. Each call must be passed to Respond
// exactly once, and in bounded time.
type BatchHandler func(calls []*Call)

// Call is one call of a batch method. It must not be used after Respond, and is not safe for
// concurrent use.
type Call struct {
	// Request is the request's encoded message.
	Request []byte
	// Deadline is when the client stops waiting, or zero if it has not said.
	Deadline time.Time

	// Response is the response's encoded message. Respond does not keep it.
	Response []byte
	// Status, if not nil, is the error that is sent in place of Response.
	Status *status.Status

	stream *stream
}

// AppendMetadata appends the values of the request's metadata with that lowercase name.
func (c *Call) AppendMetadata(values []string, name string) []string {
	for i := range c.stream.metadata {
		if field := &c.stream.metadata[i]; field.Name == name {
			values = append(values, field.Value)
		}
	}
	return values
}

// Respond sends the responses of calls in one write. The calls must come from the same run of a
// BatchHandler. It blocks while the client does not read, for a bounded time. It may be called from
// any goroutine.
func Respond(calls []*Call) {
	if len(calls) == 0 {
		return
	}
	c := calls[0].stream.conn
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, call := range calls {
		st := call.stream
		st.endHandler()
		if call.Status != nil {
			st.finish(call.Status)
		} else if !st.isClosed {
			st.sendMessage(call.Response)
			st.finish(statusOK)
		}
		// A blocked stream has a copy of the response, and must not keep the handler's memory too.
		call.Response = nil
		if st.isClosed {
			st.recycle()
		}
	}
	c.flush()
}
