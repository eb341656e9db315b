package grpcserver

import (
	"bytes"
	"math/rand/v2"
	"strconv"
	"sync"
	"testing"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"

	"github.com/weirhq/weir/internal/testenv"
)

func TestAResponseFollowsATinyWindow(t *testing.T) {
	for path, want := range map[string][]byte{batchPath: hello, unaryPath: hello, chatPath: hello, twicePath: bytes.Repeat(hello, 2)} {
		simulate(t, Options{}, func(_ *testing.T, r *rig) {
			c := r.connect(initialWindow(0))
			id := c.call(path)
			for i := range want {
				c.expectData(id, want[:i])
				c.expect(id, "open")
				_ = c.WriteWindowUpdate(id, 1)
			}
			c.expectData(id, want)
			c.expect(id, "200 0")
			r.expectIdle()
		})
	}
}

func TestAChangedInitialWindowAppliesToOpenStreams(t *testing.T) {
	simulate(t, Options{}, func(_ *testing.T, r *rig) {
		c := r.connect(initialWindow(100))
		id := c.call(batchPath, "size", "1000")
		want := framed(pattern(1000))
		c.expectData(id, want[:100])
		_ = c.WriteSettings(initialWindow(40))
		_ = c.WriteWindowUpdate(id, 60)
		c.expectData(id, want[:100])
		_ = c.WriteWindowUpdate(id, 5)
		c.expectData(id, want[:105])
		_ = c.WriteSettings(initialWindow(5000), initialWindow(140))
		c.expectData(id, want[:205])
		_ = c.WriteSettings(initialWindow(5000))
		c.expectData(id, want)
		c.expect(id, "200 0")
		r.expectIdle()
	})
}

// After each step, no window may be overdrawn, and no stream may wait while both its windows are open.
func TestManyResponsesShareTheWindowsExactly(t *testing.T) {
	for seed := range uint64(5) {
		simulate(t, Options{}, func(t *testing.T, r *rig) {
			random := rand.New(rand.NewPCG(seed, 0))
			initial, connection := 3000, 65535
			c := r.connect(initialWindow(3000))
			var ids []uint32
			want, granted, allowed := map[uint32][]byte{}, map[uint32]int{}, map[uint32]int{}
			for range 30 {
				size := random.IntN(40_000)
				id := c.call([]string{batchPath, unaryPath, chatPath}[random.IntN(3)], "size", strconv.Itoa(size))
				ids = append(ids, id)
				want[id] = framed(pattern(size))
			}
			for open := ids; len(open) > 0 && !t.Failed(); {
				c.flush()
				left := connection
				for _, id := range ids {
					left -= len(c.reply(id).data)
				}
				open = nil
				for _, id := range ids {
					got := len(c.reply(id).data)
					allowed[id] = max(allowed[id], initial+granted[id])
					if left < 0 || got > allowed[id] || left > 0 && got < min(len(want[id]), initial+granted[id]) {
						t.Fatalf("seed %d: stream %d has %d of %d bytes, with windows of %d and %d", seed, id, got, len(want[id]), initial+granted[id]-got, left)
					}
					if got < len(want[id]) {
						open = append(open, id)
					}
				}
				size := 1 + random.IntN(20_000)
				switch step := random.IntN(10); {
				case step == 0:
					initial = size / 2
					_ = c.WriteSettings(initialWindow(uint32(initial)))
				case step < 5 || open == nil:
					connection += size
					_ = c.WriteWindowUpdate(0, uint32(size))
				default:
					id := open[random.IntN(len(open))]
					granted[id] += size
					_ = c.WriteWindowUpdate(id, uint32(size))
				}
			}
			for _, id := range ids {
				c.expectData(id, want[id])
				c.expect(id, "200 0")
			}
			r.expectIdle()
		})
	}
}

func TestAWindowMayNotOverflow(t *testing.T) {
	simulate(t, Options{}, func(_ *testing.T, r *rig) {
		c := r.connect()
		id := c.open(batchPath)
		_ = c.WriteWindowUpdate(id, maxWindow-firstWindow)
		c.expect(id, "open")
		_ = c.WriteWindowUpdate(id, 1)
		c.expect(id, "[FLOW_CONTROL_ERROR]")
		_ = c.WriteWindowUpdate(c.open(batchPath), maxWindow-firstWindow)
		_ = c.WriteSettings(initialWindow(firstWindow + 1))
		c.expectGoAways("3 FLOW_CONTROL_ERROR")

		c = r.connect()
		_ = c.WriteWindowUpdate(0, maxWindow-firstWindow)
		c.expectGoAways()
		_ = c.WriteWindowUpdate(0, 1)
		c.expectGoAways("0 FLOW_CONTROL_ERROR")
	})
}

func TestTheServersWindowsCarryALongStream(t *testing.T) {
	simulate(t, Options{MaxMessageSize: 100_000}, func(t *testing.T, r *rig) {
		c := r.connectWide()
		id := c.open(chatPath, "size", "0")
		message := framed(pattern(100_000 - 4))
		sent := 0
		for range 50 {
			window := min(int(c.settings[http2.SettingInitialWindowSize])+c.reply(id).window, firstWindow+c.reply(0).window) - sent
			if window < len(message)+256 {
				t.Fatalf("after %d bytes, the window is %d", sent, window)
			}
			_ = c.WriteDataPadded(id, false, message[:1], make([]byte, 255))
			c.send(id, false, message[1:])
			sent += len(message) + 256
			c.flush()
		}
		c.send(id, true, nil)
		c.expect(id, "200 0")
		c.expectData(id, bytes.Repeat(framed(nil), 50))
		r.expectIdle()
	})
}

func TestAHandlerThatDoesNotReceiveHoldsTheClientBack(t *testing.T) {
	simulate(t, Options{MaxMessageSize: 1000}, func(t *testing.T, r *rig) {
		c := r.connect(initialWindow(0))
		id := c.open(chatPath)
		window := int(c.settings[http2.SettingInitialWindowSize])
		c.send(id, false, bytes.Repeat(hello, window)[:window])
		c.expect(id, "open")
		testenv.Equal(t, "the window that was renewed", c.reply(id).window, 0)
		c.send(id, false, []byte{0})
		c.expect(id, "[FLOW_CONTROL_ERROR]")
		r.expectIdle()
		c.expectUsable()
	})
}

func TestManyLargeMessagesAtOnce(t *testing.T) {
	r := newRig(t, Options{})
	client := dial(t, r.listen(), grpc.WithStaticStreamWindowSize(1<<16), grpc.WithStaticConnWindowSize(1<<16))
	var callers sync.WaitGroup
	// These requests and their responses together just fit in a connection's bytes.
	for i := range 15 {
		callers.Go(func() {
			content := pattern(1<<20 - 4 + i)[i:]
			testenv.Equal(t, "the largest message", echo(t.Context(), client, []string{batchPath, unaryPath}[i%2], content), nil)
		})
	}
	callers.Wait()
	r.expectIdle()
}
