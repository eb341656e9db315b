package grpcserver

import (
	"fmt"
	"net/url"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/http2"

	"github.com/weirhq/weir/internal/testenv"
)

// countedWrites counts the writes to a connection.
type countedWrites struct {
	*duplex
	count atomic.Int64
}

func (c *countedWrites) Write(p []byte) (int, error) {
	c.count.Add(1)
	return c.duplex.Write(p)
}

func TestTheCallsOfOneReadAreOneBatchAndOneWrite(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		var batches [][]string
		r.RegisterBatch(echoService(), "Record", func(calls []*Call) {
			var notes []string
			for _, call := range calls {
				notes = call.AppendMetadata(notes, "note")
			}
			batches = append(batches, notes)
			r.handleBatch(calls)
		})
		near, far := newDuplex()
		socket := &countedWrites{duplex: far}
		r.acceptor.Start(socket)
		c := newRawClient(t, near)
		c.greet()
		c.flush()

		const path = "/test.Echo/Record"
		before := socket.count.Load()
		split := c.open(path, "note", "split")
		c.send(split, false, hello[:3])
		c.call(path, "note", "a")
		_ = c.WritePing(false, [8]byte{})
		_ = c.WriteRSTStream(c.call(path, "note", "reset"), http2.ErrCodeCancel)
		c.call("/test.Echo/Missing")
		c.call(path, "note", "b")
		c.expect(c.call(path, "note", "c"), "200 0")
		testenv.Equal(t, "the writes", socket.count.Load()-before, 1)

		// The read ends in the middle of a frame, which must not delay the calls before it.
		c.call(path, "note", "d")
		c.send(split, true, hello[3:])
		last := c.call(path, "note", "e")
		rest := c.pending.Bytes()[c.pending.Len()-2:]
		c.pending.Truncate(c.pending.Len() - 2)
		c.expectData(split, hello)
		c.pending.Write(rest)
		c.expect(last, "200 0")
		testenv.EqualText(t, "the batches", batches, "[[a b c] [d split] [e]]")
	})
}

func TestEachCallGoesToItsOwnMethod(t *testing.T) {
	simulate(t, Options{}, func(_ *testing.T, r *rig) {
		r.RegisterBatch(echoService(), "Empty", Respond)
		c := r.connect()
		want := map[uint32][]byte{}
		for range 3 {
			want[c.call(batchPath)] = hello
			want[c.call("/test.Echo/Empty")] = framed(nil)
			want[c.call(unaryPath)] = hello
		}
		for id, data := range want {
			c.expectData(id, data)
		}
		r.expectIdle()
	})
}

func TestAHandlerLearnsTheDeadline(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		var got time.Time
		r.RegisterBatch(echoService(), "Record", func(calls []*Call) {
			got = calls[0].Deadline
			Respond(calls)
		})
		c := r.connect()
		for text, want := range map[string]time.Duration{"2H": 2 * time.Hour, "3M": 3 * time.Minute, "04S": 4 * time.Second, "5m": 5 * time.Millisecond, "6u": 6 * time.Microsecond, "99999999n": 99999999} {
			c.expect(c.call("/test.Echo/Record", "grpc-timeout", text), "200 0")
			testenv.Equal(t, text, time.Until(got), want)
		}
		c.expect(c.call("/test.Echo/Record", "grpc-timeout", "99999999H"), "200 0")
		testenv.Equal(t, "the longest timeout is a century or more", time.Until(got) > 100*365*24*time.Hour, true)
		c.expect(c.call("/test.Echo/Record"), "200 0")
		testenv.Equal(t, "no deadline", got, time.Time{})
	})
}

func TestACallEndsAtItsDeadline(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		c := r.connect(initialWindow(0))
		waiting := c.open(chatPath, "grpc-timeout", "2500m")
		others := []uint32{
			c.call(batchPath, "grpc-timeout", "2500m", "sleep", "1m"),
			c.call(unaryPath, "grpc-timeout", "2500m", "sleep", "1m"),
			c.open(batchPath, "grpc-timeout", "2500m"),
			c.call(twicePath, "grpc-timeout", "2500m"),
		}
		c.flush()
		pass(2500*time.Millisecond - 1)
		testenv.Equal(t, "the streams in time", r.load().streams, 5)
		pass(1)
		c.expect(waiting, "200 4 [NO_ERROR]")
		pass(r.bounds.sweep)
		for _, id := range others {
			c.expect(id, "[CANCEL]")
		}
		pass(time.Minute)
		r.expectIdle()
	})
}

// HTTP/2 allows no frame on a stream that both sides have ended.
func TestARefusalResetsOnlyARequestThatGoesOn(t *testing.T) {
	simulate(t, Options{MaxMessageSize: 5}, func(_ *testing.T, r *rig) {
		c := r.connect()
		c.expect(c.call(batchPath), "200 8")
		c.writeBlock(c.nextID(), true, 100, callFields("/test.Echo/Missing"))
		c.expect(c.lastID, "200 12")
		id := c.open(batchPath)
		c.send(id, false, hello[:prefixSize])
		c.expect(id, "200 8 [NO_ERROR]")
		c.send(id, true, hello[prefixSize:])
		c.expect(id, "200 8 [NO_ERROR]")
		r.expectIdle()
	})
}

func TestTheTextOfAnErrorIsAValidHeaderValue(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		c := r.connect()
		long := strings.Repeat("x", maxStatusSize-1)
		for text, want := range map[string]string{"100% \xffé": "100% \uFFFDé", " a b ": " a b ", long + " cut": long + " ", long + "é": long + "\uFFFD"} {
			id := c.call(batchPath, "fail", text)
			c.expect(id, "200 5")
			sent := c.reply(id).fields["grpc-message"]
			// nghttp2 fails a response in which a value begins or ends with a space.
			testenv.Equal(t, "the value without spaces around it", strings.TrimSpace(sent), sent)
			testenv.Equal(t, "the text", testenv.Must[string](t)(url.PathUnescape(sent)), want)
		}
	})
}

func TestResponsesFollowTheClientsHeaderTable(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		c := r.connect()
		for _, size := range []uint32{4096, 0, 4096, 64, 110, 1 << 20} {
			_ = c.WriteSettings(http2.Setting{ID: http2.SettingHeaderTableSize, Val: size})
			c.decoder.SetAllowedMaxDynamicTableSize(size)
			c.decoder.SetMaxDynamicTableSize(min(size, 4096))
			for i := range 8 {
				// The first error puts a field in the table, which moves the others.
				if i == 4 {
					c.expect(c.call(batchPath, "fail", "no"), "200 5")
				}
				id := c.call(batchPath)
				c.flush()
				testenv.EqualText(t, fmt.Sprint("the fields with a table of ", size), c.reply(id).fields, "map[:status:200 content-type:application/grpc grpc-status:0]")
			}
		}
	})
}

func TestARequestThatIsNotGRPCGetsAnExplanation(t *testing.T) {
	simulate(t, Options{}, func(_ *testing.T, r *rig) {
		c := r.connect()
		for method, want := range map[string]string{"GET": "this port serves only gRPC, not \"\"\n", "HEAD": ""} {
			c.writeBlock(c.nextID(), true, 100, []string{":method", method, ":scheme", "http", ":path", "/", ":authority", "weir"})
			c.expect(c.lastID, "415 3")
			c.expectData(c.lastID, []byte(want))
		}
		r.expectIdle()
	})
}
