package grpcserver

import (
	"testing"

	"golang.org/x/net/http2"

	"github.com/weirhq/weir/internal/testenv"
)

// In each case, stream 1 is closed, stream 3 waits for its handler, and stream 5 for its request's end.
func TestAFrameThatBreaksHTTP2(t *testing.T) {
	trailers := []string{"checksum", "1"}
	for name, c := range map[string]struct {
		write func(c *rawClient)
		// Either the stream ends in this state, or with stream 0 the connection ends with this code.
		id   uint32
		want string
	}{
		"valid trailers":            {func(c *rawClient) { c.writeBlock(5, true, 100, trailers) }, 5, "200 0"},
		"trailers that do not end":  {func(c *rawClient) { c.writeBlock(5, false, 100, trailers) }, 5, "[PROTOCOL_ERROR]"},
		"trailers with a path":      {func(c *rawClient) { c.writeBlock(5, true, 100, []string{":path", "/"}) }, 5, "[PROTOCOL_ERROR]"},
		"trailers after the end":    {func(c *rawClient) { c.writeBlock(3, true, 100, trailers) }, 3, "[STREAM_CLOSED]"},
		"data after the end":        {func(c *rawClient) { c.send(3, true, hello) }, 3, "[STREAM_CLOSED]"},
		"data on a closed stream":   {func(c *rawClient) { c.send(1, true, hello) }, 1, "200 0 [STREAM_CLOSED]"},
		"an update of size zero":    {func(c *rawClient) { _ = c.WriteWindowUpdate(5, 0) }, 5, "[PROTOCOL_ERROR]"},
		"a stream ID that was used": {func(c *rawClient) { c.writeBlock(1, true, 100, callFields(batchPath)) }, 0, "PROTOCOL_ERROR"},
		"an even stream ID":         {func(c *rawClient) { c.writeBlock(6, true, 100, callFields(batchPath)) }, 0, "PROTOCOL_ERROR"},
		"data on an idle stream":    {func(c *rawClient) { c.send(7, true, hello) }, 0, "PROTOCOL_ERROR"},
		"a reset of an idle stream": {func(c *rawClient) { _ = c.WriteRSTStream(2, http2.ErrCodeCancel) }, 0, "PROTOCOL_ERROR"},
		"a priority on itself":      {func(c *rawClient) { _ = c.WritePriority(5, http2.PriorityParam{StreamDep: 5}) }, 0, "PROTOCOL_ERROR"},
		"a push": {func(c *rawClient) {
			_ = c.WritePushPromise(http2.PushPromiseParam{StreamID: 5, PromiseID: 2, EndHeaders: true})
		}, 0, "PROTOCOL_ERROR"},
		"a setting out of range":     {func(c *rawClient) { _ = c.WriteSettings(http2.Setting{ID: http2.SettingMaxFrameSize, Val: 1}) }, 0, "PROTOCOL_ERROR"},
		"a frame that is too large":  {func(c *rawClient) { _ = c.WriteData(5, false, pattern(maxFrameSize+1)) }, 0, "FRAME_SIZE_ERROR"},
		"headers with wrong padding": {func(c *rawClient) { _ = c.WriteRawFrame(http2.FrameHeaders, http2.FlagHeadersPadded, 5, []byte{9}) }, 0, "PROTOCOL_ERROR"},
		"headers that are not HPACK": {func(c *rawClient) {
			_ = c.WriteRawFrame(http2.FrameHeaders, http2.FlagHeadersEndHeaders, 7, []byte{0x80})
		}, 0, "COMPRESSION_ERROR"},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, Options{}, func(t *testing.T, r *rig) {
				client := r.connect()
				client.call(batchPath)
				client.call(batchPath, "sleep", "1s")
				client.send(client.open(batchPath), false, hello)
				client.flush()
				c.write(client)
				if c.id == 0 {
					client.expectGoAways("5 " + c.want)
					testenv.Equal(t, "the calls that were handled", r.handled.Load(), 2)
					return
				}
				client.expect(c.id, c.want)
				client.expectUsable()
			})
		})
	}
}
