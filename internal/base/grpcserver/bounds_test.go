package grpcserver

import (
	"bytes"
	"compress/gzip"
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"golang.org/x/net/http2"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/keepalive"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/weirhq/weir/internal/testenv"
)

func compressed(message []byte) []byte {
	var packed bytes.Buffer
	writer, _ := gzip.NewWriterLevel(&packed, gzip.BestSpeed)
	_, _ = writer.Write(message[prefixSize:])
	_ = writer.Close()
	return withPrefix(1, packed.Bytes())
}

func TestAResetCallCountsAsAStreamUntilItsHandlerEnds(t *testing.T) {
	for _, path := range []string{batchPath, unaryPath, chatPath} {
		simulate(t, Options{}, func(t *testing.T, r *rig) {
			r.bounds.streams = 3
			c := r.connect()
			testenv.Equal(t, "the advertised limit", c.settings[http2.SettingMaxConcurrentStreams], 3)
			ids := []uint32{c.call(path, "sleep", "1m"), c.call(path, "sleep", "2m"), c.call(path, "sleep", "2m")}
			c.expect(c.call(path), "[REFUSED_STREAM]")
			for _, id := range ids {
				_ = c.WriteRSTStream(id, http2.ErrCodeCancel)
			}
			c.expect(c.call(path), "[REFUSED_STREAM]")
			testenv.Equal(t, "the reset calls", r.load().orphans, 3)
			pass(time.Minute)
			c.expectUsable()
			pass(time.Minute)
			c.expect(ids[0], "open")
			r.expectIdle()
		})
	}
}

func TestHeaderSizeIsBounded(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		c := r.connect()
		testenv.Equal(t, "the advertised limit", c.settings[http2.SettingMaxHeaderListSize], maxHeaderSize)
		fields := callFields(batchPath, "filler", "")
		room := maxHeaderSize - len(strings.Join(fields, "")) - 32*len(fields)/2
		c.expect(c.call(batchPath, "filler", strings.Repeat("x", room)), "200 0")
		c.expect(c.call(batchPath, "filler", strings.Repeat("x", room+1), "fail", "late"), "[FRAME_SIZE_ERROR]")

		// The refused block has put its last field in the table, and this call refers to it.
		id := c.call(batchPath, "fail", "late")
		c.expect(id, "200 5")
		testenv.Equal(t, "the field from the table", c.reply(id).fields["grpc-message"], "late")

		// Each byte of this block stands for 3,000.
		var bomb []string
		for range 200 {
			bomb = append(bomb, "filler", strings.Repeat("x", 3000))
		}
		c.expect(c.call(batchPath, bomb...), "[FRAME_SIZE_ERROR]")
		testenv.Equal(t, "few of its fields were kept", cap(c.conn.headers.metadata) < 100, true)
		c.expectUsable()

		c.call(batchPath, "filler", strings.Repeat("x", maxHeaderSize+1))
		c.expectGoAways("9 COMPRESSION_ERROR")
	})
}

func TestContinuationFramesAreBounded(t *testing.T) {
	simulate(t, Options{}, func(_ *testing.T, r *rig) {
		c := r.connect()
		open := func(frames int) uint32 {
			id := c.nextID()
			_ = c.WriteHeaders(http2.HeadersFrameParam{StreamID: id, BlockFragment: c.encode(callFields(batchPath))})
			for i := 2; i <= frames; i++ {
				_ = c.WriteContinuation(id, i == frames, nil)
			}
			c.send(id, true, hello)
			return id
		}
		c.expect(open(maxHeaderFrames), "200 0")
		open(maxHeaderFrames + 1)
		c.expectGoAways("1 ENHANCE_YOUR_CALM")
	})
}

func TestAFloodEndsTheConnection(t *testing.T) {
	const closed, open = 1, 3
	for name, write := range map[string]func(c *rawClient){
		"pings":                    func(c *rawClient) { _ = c.WritePing(false, [8]byte{}) },
		"ping acknowledgements":    func(c *rawClient) { _ = c.WritePing(true, [8]byte{}) },
		"settings":                 func(c *rawClient) { _ = c.WriteSettings(initialWindow(100)) },
		"resets of one stream":     func(c *rawClient) { _ = c.WriteRSTStream(closed, http2.ErrCodeCancel) },
		"streams that only reset":  func(c *rawClient) { _ = c.WriteRSTStream(c.open(batchPath), http2.ErrCodeCancel) },
		"malformed requests":       func(c *rawClient) { c.open(batchPath, "connection", "close") },
		"empty data":               func(c *rawClient) { _ = c.WriteData(open, false, nil) },
		"padding":                  func(c *rawClient) { _ = c.WriteDataPadded(open, false, nil, make([]byte, 9)) },
		"data on a closed stream":  func(c *rawClient) { _ = c.WriteData(closed, false, hello) },
		"window updates":           func(c *rawClient) { _ = c.WriteWindowUpdate(0, 1) },
		"updates of size zero":     func(c *rawClient) { _ = c.WriteWindowUpdate(closed, 0) },
		"priorities":               func(c *rawClient) { _ = c.WritePriority(open, http2.PriorityParam{Weight: 1}) },
		"frames of unknown type":   func(c *rawClient) { _ = c.WriteRawFrame(0x77, 0, 0, nil) },
		"the client's own GOAWAYs": func(c *rawClient) { _ = c.WriteGoAway(0, http2.ErrCodeNo, nil) },
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, Options{}, func(t *testing.T, r *rig) {
				c := r.connect()
				c.expect(c.call(batchPath), "200 0")
				c.open(chatPath)
				for range firstCredits {
					write(c)
				}
				c.expectGoAways()
				for range 50 {
					write(c)
				}
				c.flush()
				testenv.Equal(t, fmt.Sprint("a flood in ", c.goAways), len(c.goAways) == 1 && strings.HasSuffix(c.goAways[0], "ENHANCE_YOUR_CALM"), true)
				pass(r.bounds.linger)
				testenv.Equal(t, "the connections", r.connections(), 0)
			})
		})
	}
}

func TestCreditsComeWithTimeUpToALimit(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		c := r.connect()
		for range 20 {
			for range 10 * creditsPerSecond {
				_ = c.WritePing(false, [8]byte{})
			}
			c.flush()
			pass(10 * time.Second)
		}
		c.expectGoAways()
		pass(24 * time.Hour)
		c.pingAcks = 0
		for range maxCredits + 1 {
			_ = c.WritePing(false, [8]byte{})
		}
		c.expectGoAways("0 ENHANCE_YOUR_CALM")
		testenv.Equal(t, "the pings that were answered", c.pingAcks, maxCredits)
	})
}

// Each case is something that a correct client does, repeated for longer than its first credits last.
func TestACorrectClientIsNoFlood(t *testing.T) {
	for name, write := range map[string]func(c *rawClient){
		"calls that timed out while the server was paused": func(c *rawClient) {
			_ = c.WriteRSTStream(c.call(batchPath), http2.ErrCodeCancel)
		},
		"calls that time out while earlier handlers fill the connection": func(c *rawClient) {
			id := c.call(batchPath, "sleep", "1s")
			c.flush()
			_ = c.WriteRSTStream(id, http2.ErrCodeCancel)
		},
		"data that was on its way when the call was refused": func(c *rawClient) {
			id := c.open("/test.Echo/Missing")
			for range 8 {
				c.send(id, false, hello)
			}
			_ = c.WriteRSTStream(id, http2.ErrCodeNo)
		},
		"trailers that were on their way when the call was refused": func(c *rawClient) {
			c.writeBlock(c.open("/test.Echo/Missing"), true, 100, []string{"checksum", "1"})
		},
		"a ping and window updates for each message of a stream": func(c *rawClient) {
			if c.lastID == 0 {
				c.open(chatPath)
			}
			c.send(1, false, hello)
			c.flush()
			_ = c.WriteWindowUpdate(0, uint32(len(hello)))
			_ = c.WriteWindowUpdate(1, uint32(len(hello)))
			_ = c.WritePing(false, [8]byte{})
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, Options{}, func(_ *testing.T, r *rig) {
				r.bounds.streams = 4
				c := r.connect()
				for range 2 * firstCredits {
					write(c)
				}
				c.flush()
				pass(time.Second)
				c.expectUsable()
			})
		})
	}
}

// Go's HTTP client renews both its windows for every 4 KiB that its caller reads.
func TestWindowUpdatesForALargeResponseAreNoFlood(t *testing.T) {
	simulate(t, Options{}, func(_ *testing.T, r *rig) {
		c := r.connectWide()
		for range 6 {
			id := c.call(batchPath, "size", "1048576")
			c.expect(id, "200 0")
			for range 256 {
				_ = c.WriteWindowUpdate(0, 4<<10)
				_ = c.WriteWindowUpdate(id, 4<<10)
			}
		}
		c.expectUsable()
	})
}

func TestDataForARefusedCallIsFreeOnlyWithinItsWindow(t *testing.T) {
	simulate(t, Options{MaxMessageSize: 1000}, func(_ *testing.T, r *rig) {
		c := r.connect()
		id := c.open("/test.Echo/Missing")
		c.send(id, false, pattern(int(c.settings[http2.SettingInitialWindowSize])))
		c.expect(id, "200 12 [NO_ERROR]")
		for range firstCredits + 50 {
			c.send(id, false, hello)
		}
		c.expectGoAways("1 ENHANCE_YOUR_CALM")

		c = r.connect()
		id = c.open("/test.Echo/Missing")
		for range firstCredits + 50 {
			c.send(id, false, nil)
		}
		c.expectGoAways("1 ENHANCE_YOUR_CALM")
	})
}

func TestABusyClientOfGRPCGoKeepsItsConnection(t *testing.T) {
	r := newRig(t, Options{})
	// The windows are left dynamic, which makes the client send pings to measure the connection.
	client := dial(t, r.listen(), grpc.WithKeepaliveParams(keepalive.ClientParameters{Time: 10 * time.Second, PermitWithoutStream: true}))
	testenv.NoError(t, echo(t.Context(), client, batchPath, nil))
	slow := metadata.AppendToOutgoingContext(t.Context(), "sleep", "20ms")
	var callers sync.WaitGroup
	for caller := range uint64(32) {
		callers.Go(func() {
			random := rand.New(rand.NewPCG(caller, 0))
			for i := range 150 {
				ctx, cancel := context.WithCancel(slow)
				wait := time.Duration(random.IntN(4000)) * time.Microsecond
				want := codes.OK
				switch random.IntN(8) {
				case 0:
					ctx = t.Context()
				case 1, 2, 3:
					time.AfterFunc(wait, cancel)
					want = codes.Canceled
				default:
					var stop context.CancelFunc
					ctx, stop = context.WithTimeout(ctx, wait)
					defer stop()
					want = codes.DeadlineExceeded
				}
				err := echo(ctx, client, []string{batchPath, batchPath, unaryPath}[i%3], fmt.Append(nil, caller, i))
				cancel()
				if err != nil && status.Code(err) != want {
					t.Errorf("got %v, want %v", err, want)
					return
				}
			}
		})
	}
	callers.Wait()
	testenv.NoError(t, echo(t.Context(), client, batchPath, nil))
	testenv.Equal(t, "the connections", r.connectionsSeen(), 1)
	testenv.Eventually(t, "the server to be idle", func() bool { return r.load() == load{} })
}

func TestBytesOfRequestsAreBounded(t *testing.T) {
	simulate(t, Options{}, func(_ *testing.T, r *rig) {
		r.bounds.bytes = 100_000
		c := r.connectWide()
		message := framed(pattern(40_000))
		var ids []uint32
		for _, path := range []string{batchPath, chatPath, unaryPath} {
			id := c.open(path)
			c.send(id, false, message[:len(message)-1])
			c.flush()
			ids = append(ids, id)
		}
		c.expect(ids[2], "200 8 [NO_ERROR]")
		c.expect(c.call(batchPath, "filler", strings.Repeat("x", 30_000)), "[REFUSED_STREAM]")
		for _, path := range []string{batchPath, chatPath} {
			id := c.open(path, "grpc-encoding", "gzip")
			c.send(id, true, compressed(message))
			c.expect(id, "200 8")
		}
		for _, id := range ids[:2] {
			c.send(id, true, message[len(message)-1:])
			c.expectData(id, message)
		}
		r.expectIdle()
	})
}

func TestRequestsCannotTakeTheRoomOfAResponse(t *testing.T) {
	simulate(t, Options{}, func(_ *testing.T, r *rig) {
		r.bounds.bytes = 100_000
		c := r.connectWide()
		id := c.call(batchPath, "sleep", "1s", "size", "5000")
		c.send(c.open(batchPath), false, framed(pattern(200_000))[:99_000])
		c.flush()
		pass(time.Second)
		c.expect(id, "200 0")
	})
}

func TestBytesOfResponsesAreBounded(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		r.bounds.bytes = 100_000
		c := r.connect(initialWindow(0))
		for range 20 {
			c.call(batchPath, "size", "30000")
		}
		c.expect(c.lastID, "[ENHANCE_YOUR_CALM]")
		testenv.Equal(t, "the responses that wait", r.load().blocked, 6)
	})
}

// Each case tries to make a stream keep a megabyte that the connection does not count.
func TestHeldBytesAreAllThatAConnectionKeeps(t *testing.T) {
	const size, streams = 1_000_000, 16
	large := framed(pattern(size))
	packed := compressed(large)
	for name, write := range map[string]func(c *rawClient){
		"a stream that goes quiet after a large message": func(c *rawClient) {
			id := c.open(chatPath, "size", "0")
			_ = c.WriteWindowUpdate(id, 100)
			c.send(id, false, append(large[:len(large):len(large)], 0))
		},
		"a response of which one byte is left": func(c *rawClient) {
			_ = c.WriteWindowUpdate(c.call(batchPath, "size", "1000000"), uint32(len(large)-1))
		},
		"a handler that waits to send": func(c *rawClient) {
			id := c.open(chatPath, "grpc-encoding", "gzip")
			_ = c.WriteWindowUpdate(id, uint32(len(hello)))
			c.send(id, false, append(bytes.Clone(hello), packed...))
		},
		"a handler that is slow with a message": func(c *rawClient) {
			c.send(c.open(chatPath, "grpc-encoding", "gzip", "sleep", "1s"), false, packed)
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, Options{}, func(t *testing.T, r *rig) {
				r.bounds.bytes = 1 << 30
				c := r.connect(initialWindow(0))
				_ = c.WriteWindowUpdate(0, 1<<30)
				before := liveHeap()
				for range streams {
					write(c)
					c.flush()
					clear(c.replies)
				}
				kept, load := liveHeap()-before, r.load()
				testenv.Equal(t, "the open streams", load.streams, streams)
				// A handler has a message in its encoded and its decoded form.
				if kept > 3*load.held+streams*size/2 {
					t.Errorf("the connection counts %d bytes, and keeps %d", load.held, kept)
				}
			})
		})
	}
}

func TestAClientThatStallsAStreamLosesIt(t *testing.T) {
	for name, write := range map[string]func(c *rawClient){
		"no message":            func(c *rawClient) { c.open(batchPath) },
		"half a message":        func(c *rawClient) { c.send(c.open(unaryPath), false, hello[:7]) },
		"no end":                func(c *rawClient) { c.send(c.open(twicePath), false, hello) },
		"no end, and not gRPC":  func(c *rawClient) { c.open(batchPath, "content-type", "text/html") },
		"no window for a batch": func(c *rawClient) { c.call(batchPath) },
		"no window for a sender": func(c *rawClient) {
			c.send(c.open(chatPath), false, bytes.Repeat(hello, 3))
		},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, Options{}, func(_ *testing.T, r *rig) {
				c := r.connect(initialWindow(0))
				write(c)
				c.flush()
				pass(r.bounds.stall)
				_ = c.WriteWindowUpdate(1, 1)
				c.expect(1, "open")
				pass(r.bounds.sweep)
				c.expect(1, "[CANCEL]")
				r.expectIdle()
				c.expectUsable()
			})
		})
	}
}

func TestWaitingIsNoStall(t *testing.T) {
	simulate(t, Options{}, func(_ *testing.T, r *rig) {
		idle, c := r.connect(), r.connect(initialWindow(0))
		slow, quiet := c.call(batchPath, "sleep", "10m"), c.open(chatPath)
		c.send(quiet, false, hello)
		c.flush()
		_ = c.WriteSettings(initialWindow(100))
		c.flush()
		pass(time.Hour)
		c.send(quiet, true, hello)
		c.expect(slow, "200 0")
		c.expect(quiet, "200 0")
		idle.expectUsable()
	})
}

func TestAClientThatNeverReadsIsDropped(t *testing.T) {
	for _, path := range []string{batchPath, twicePath} {
		simulate(t, Options{}, func(t *testing.T, r *rig) {
			c, other := r.connectWide(), r.connect()
			defer c.stopReading()()
			for range 3 {
				c.call(path, "size", "100000")
				c.flush()
			}
			other.expectUsable()
			pass(r.bounds.stall - 1)
			testenv.Equal(t, "the connections in time", r.connections(), 2)
			pass(1)
			testenv.Equal(t, "the connections afterwards", r.connections(), 1)
			r.expectIdle()
		})
	}
}

func TestABacklogStopsTheReaderUntilTheClientReads(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		c := r.connectWide()
		resume := c.stopReading()
		// This handler's goroutine is the one that blocks on the socket, so the reader is free.
		c.call(batchPath, "sleep", "0s")
		c.flush()
		for range 20 {
			c.call(batchPath, "size", "300000")
			c.flush()
		}
		testenv.Equal(t, "the calls that were read", r.handled.Load(), 1+maxBacklog/300_000+1)
		resume()
		for id := uint32(1); id <= c.lastID; id += 2 {
			c.expect(id, "200 0")
		}
		r.expectIdle()
	})
}

func TestTheHandshakeIsBounded(t *testing.T) {
	for name, sent := range map[string]string{
		"nothing":            "",
		"half the preface":   http2.ClientPreface[:10],
		"no settings":        http2.ClientPreface,
		"half a first frame": http2.ClientPreface + "\x00\x00\x06\x04\x00\x00\x00\x00\x00\x00",
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, Options{}, func(t *testing.T, r *rig) {
				c := r.accept()
				c.pending.WriteString(sent)
				c.flush()
				pass(r.bounds.handshake - 1)
				testenv.Equal(t, "the connections in time", r.connections(), 1)
				pass(1)
				testenv.Equal(t, "the connections afterwards", r.connections(), 0)
			})
		})
	}
	options := Options{TLS: serverTLS(t, false).server}
	simulate(t, options, func(t *testing.T, r *rig) {
		r.accept()
		pass(r.bounds.handshake)
		testenv.Equal(t, "the connections without a TLS hello", r.connections(), 0)
	})
}

func TestAWrongStartEndsTheConnection(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		c := r.accept()
		c.pending.WriteString("GET / HTTP/1.1\r\nHost: weir\r\n\r\n")
		c.flush()
		testenv.Equal(t, "the connections after HTTP/1.1", r.connections(), 0)

		c = r.accept()
		c.pending.WriteString(http2.ClientPreface)
		c.call(batchPath)
		c.expectGoAways("0 PROTOCOL_ERROR")
		testenv.Prints(t, "true 0", c.isShut, r.handled.Load())
	})
}
