package grpcserver

import (
	"bytes"
	"math/rand/v2"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"golang.org/x/net/http2/hpack"

	"github.com/weirhq/weir/internal/testenv"
)

// FuzzConnection sends any bytes after the preface, in reads of any size, and may shut the server down
// in between. The server must send only valid frames, keep within its bounds, end once the client has
// left, and keep nothing. The raw client and the rig check most of that.
func FuzzConnection(f *testing.F) {
	seed := func(write func(c *rawClient)) {
		c := new(rawClient)
		c.Framer = http2.NewFramer(&c.pending, nil)
		c.encoder = hpack.NewEncoder(&c.block)
		_ = c.WriteSettings(initialWindow(20), http2.Setting{ID: http2.SettingHeaderTableSize, Val: 100})
		write(c)
		f.Add(bytes.Clone(c.pending.Bytes()), uint8(255), uint8(0))
		f.Add(bytes.Clone(c.pending.Bytes()), uint8(30), uint8(3))
	}
	seed(func(c *rawClient) {
		for _, path := range []string{batchPath, batchPath, unaryPath, twicePath, chatPath, "/"} {
			c.call(path, "grpc-timeout", "2S", "sleep", "1s", "note-bin", "AA")
		}
		_ = c.WriteRSTStream(1, http2.ErrCodeCancel)
		_ = c.WritePing(true, [8]byte([]byte(drainPing)))
		_ = c.WriteSettings(initialWindow(100))
	})
	seed(func(c *rawClient) {
		id := c.open(chatPath, "grpc-encoding", "gzip", "size", "900")
		_ = c.WriteDataPadded(id, false, compressed(hello), make([]byte, 3))
		_ = c.WriteWindowUpdate(id, 1000)
		c.send(id, false, hello)
		c.writeBlock(id, true, 4, []string{"checksum", "1"})
		c.call(batchPath, "size", "900")
		c.call(batchPath, "content-type", "text/plain", "content-length", "12")
		_ = c.WriteWindowUpdate(0, 1)
		_ = c.WritePing(false, [8]byte{})
		_ = c.WritePriority(id, http2.PriorityParam{Weight: 1})
	})
	random := rand.New(rand.NewPCG(3, 4))
	for range 8 {
		seed(func(c *rawClient) {
			r := validRequest(random)
			r.body = r.body[:min(len(r.body), 300)]
			r.padding = min(r.padding, 1)
			r.write(c)
		})
	}

	f.Fuzz(func(t *testing.T, input []byte, readSize, shutdownAfter uint8) {
		simulate(t, Options{MaxMessageSize: 1000}, func(t *testing.T, r *rig) {
			r.bounds.streams = 4
			r.bounds.bytes = 4000
			c := r.accept()
			c.pending.WriteString(http2.ClientPreface)
			for reads := 1; len(input) > 0; reads++ {
				size := min(len(input), max(1+int(readSize), len(input)/64))
				c.pending.Write(input[:size])
				input = input[size:]
				c.flush()
				pass(100 * time.Millisecond)
				if reads == int(shutdownAfter) {
					r.beginShutdown(time.Hour)
				}
				// The allowance is for the prefix of a response, and for the texts that explainNotGRPC sends.
				if now := r.load(); now.streams+now.orphans > 4 || now.orphans < 0 || now.held < 0 || now.held > 2*4000+4*700 {
					t.Fatalf("the connection has %+v", now)
				}
				if c.isShut {
					break
				}
			}
			pass(r.bounds.stall + 2*r.bounds.sweep)
			testenv.Equal(t, "the streams that still wait for a window", r.load().blocked, 0)
			_ = c.socket.CloseWrite()
			pass(1000 * time.Hour)
			testenv.Equal(t, "the connections", r.connections(), 0)
		})
	})
}
