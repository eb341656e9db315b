package grpcserver

import (
	"context"
	"fmt"
	"math"
	"net"
	"runtime"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"
	"weak"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/metadata"
	"google.golang.org/grpc/status"

	"github.com/weirhq/weir/internal/testenv"
)

const firstGoAway = "2147483647 NO_ERROR"

// beginShutdown starts Shutdown in a simulation. The function that it returns gives Shutdown's result,
// or "running".
func (r *rig) beginShutdown(timeout time.Duration) (result func() string) {
	var state atomic.Value
	state.Store("running")
	go func() {
		ctx, cancel := context.WithTimeout(context.Background(), timeout)
		defer cancel()
		state.Store(fmt.Sprint(r.Shutdown(ctx)))
	}()
	synctest.Wait()
	return func() string {
		synctest.Wait()
		return state.Load().(string)
	}
}

func TestShutdownServesEveryCallThatWasSentBeforeTheClientKnew(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		c := r.connect()
		slow, unfinished := c.call(batchPath, "sleep", "10s"), c.open(unaryPath)
		c.flush()
		result := r.beginShutdown(time.Minute)
		c.expectGoAways(firstGoAway)
		_ = c.WritePing(true, [8]byte{})
		c.expect(c.call(batchPath), "200 0")
		_ = c.WritePing(true, c.pings[0])
		c.expectGoAways(firstGoAway, "5 NO_ERROR")

		late := c.open(batchPath)
		c.send(late, false, hello)
		c.writeBlock(late, true, 100, []string{"checksum", "1"})
		c.expect(late, "open")
		c.send(unfinished, true, hello)
		c.expect(unfinished, "200 0")
		testenv.Prints(t, "false running", c.isShut, result())
		pass(10 * time.Second)
		c.expect(slow, "200 0")
		testenv.Prints(t, "true 2", c.isShut, r.handled.Load())
		_ = c.socket.Close()
		testenv.Equal(t, "Shutdown", result(), "<nil>")
		testenv.Equal(t, "a later connection is closed", r.accept().isShut, true)
	})
}

// A client may send calls right after its preface, so they can be on their way when Shutdown begins.
func TestShutdownServesAConnectionThatIsInItsHandshake(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		c := r.accept()
		r.accept() // This client stays silent.
		result := r.beginShutdown(time.Minute)
		c.greet()
		c.expect(c.call(batchPath), "200 0")
		c.expectGoAways(firstGoAway)
		pass(r.bounds.notice + r.bounds.linger)
		testenv.Equal(t, "Shutdown", result(), "<nil>")
	})
}

func TestShutdownEndsWithoutTheClientsHelp(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		c := r.connect()
		result := r.beginShutdown(time.Minute)
		pass(r.bounds.notice)
		c.expectGoAways(firstGoAway, "0 NO_ERROR")
		pass(r.bounds.linger)
		testenv.Equal(t, "Shutdown", result(), "<nil>")
	})
}

func TestShutdownCutsCallsOffWhenItsContextEnds(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		deaf, c := r.connect(), r.connect()
		defer deaf.stopReading()()
		deaf.call(batchPath)
		deaf.flush()
		c.open(chatPath)
		c.call(batchPath, "sleep", "12s")
		c.flush()
		result := r.beginShutdown(10 * time.Second)
		c.expectGoAways(firstGoAway)
		pass(10 * time.Second)
		testenv.Prints(t, "true running 1", c.isShut, result(), r.load().handling)
		pass(2 * time.Second)
		testenv.Equal(t, "Shutdown", result(), context.DeadlineExceeded.Error())
	})
}

func TestCompleteCallsAreAnsweredWhenTheConnectionEnds(t *testing.T) {
	for want, end := range map[string]func(c *rawClient){
		"7 PROTOCOL_ERROR": func(c *rawClient) { _ = c.WriteData(0, false, nil) },
		"7 NO_ERROR": func(c *rawClient) {
			c.flush()
			_ = c.socket.CloseWrite()
		},
	} {
		simulate(t, Options{}, func(t *testing.T, r *rig) {
			c := r.connect()
			quick, slow := c.call(batchPath), c.call(batchPath, "sleep", "1s")
			c.open(batchPath)
			c.open(chatPath)
			end(c)
			c.expectGoAways(want)
			pass(time.Second)
			c.expect(quick, "200 0")
			c.expect(slow, "200 0")
			pass(r.bounds.linger)
			testenv.Equal(t, "the connections", r.connections(), 0)
		})
	}
}

func TestConnectionAgeAndGrace(t *testing.T) {
	simulate(t, Options{MaxConnectionAge: 100 * time.Second, MaxConnectionGrace: time.Minute}, func(t *testing.T, r *rig) {
		var clients []*rawClient
		for range 40 {
			c := r.connect()
			c.open(chatPath)
			c.flush()
			clients = append(clients, c)
		}
		told := func() (count int) {
			for _, c := range clients {
				count += min(len(c.goAways), 1)
			}
			return count
		}
		pass(90*time.Second - 1)
		testenv.Equal(t, "the clients told before the shortest age", told(), 0)
		pass(10 * time.Second)
		testenv.Equal(t, "the ages vary", told() > 0 && told() < 40, true)
		pass(10*time.Second + 1)
		testenv.Equal(t, "the clients told at the longest age", told(), 40)
		pass(40*time.Second - 1)
		testenv.Equal(t, "the connections within the grace", r.connections(), 40)
		pass(20*time.Second + 1)
		testenv.Equal(t, "the connections after it", r.connections(), 0)
	})
}

func TestNoAgeAndNoGraceMeanNoLimit(t *testing.T) {
	for age, want := range map[time.Duration]int{0: 0, math.MaxInt64: 0, time.Second: 2} {
		simulate(t, Options{MaxConnectionAge: age}, func(t *testing.T, r *rig) {
			c := r.connect()
			id := c.call(batchPath, "sleep", "1h")
			c.flush()
			pass(time.Hour)
			c.expect(id, "200 0")
			testenv.Equal(t, "the GOAWAY frames", len(c.goAways), want)
		})
	}
}

func TestNoTimerKeepsAClosedConnectionForLong(t *testing.T) {
	for _, lifetime := range []time.Duration{time.Second, time.Hour} {
		simulate(t, Options{MaxConnectionAge: 10 * time.Minute, MaxConnectionGrace: 24 * time.Hour}, func(t *testing.T, r *rig) {
			c := r.connect()
			pass(lifetime)
			_ = c.socket.Close()
			pass(time.Minute)
			pointer := weak.Make(c.conn)
			c.conn = nil
			r.seen.Clear()
			runtime.GC()
			testenv.Equal(t, "the connection is freed", pointer.Value() == nil, true)
		})
	}
}

// callUntil has callers make calls until each has an error or isDone
// reports true. It counts the successes.
func callUntil(t *testing.T, client *grpc.ClientConn, isDone func() bool, onError func(error)) (successes int64) {
	var count atomic.Int64
	var callers sync.WaitGroup
	for caller := range 16 {
		callers.Go(func() {
			ctx := t.Context()
			if caller%2 == 0 {
				ctx = metadata.AppendToOutgoingContext(ctx, "sleep", "3ms")
			}
			for i := 0; !isDone(); i++ {
				if err := echo(ctx, client, batchPath, fmt.Append(nil, caller, i)); err != nil {
					onError(err)
					return
				}
				count.Add(1)
			}
		})
	}
	callers.Wait()
	return count.Load()
}

func TestConnectionAgeLosesNoCallUnderLoad(t *testing.T) {
	pair := serverTLS(t, false)
	for _, isSecure := range []bool{false, true} {
		t.Run(fmt.Sprint("TLS ", isSecure), func(t *testing.T) {
			options := Options{MaxConnectionAge: 30 * time.Millisecond}
			var dialOptions []grpc.DialOption
			if isSecure {
				options.TLS = pair.server
				dialOptions = append(dialOptions, withTLS(pair.client))
			}
			r := newRig(t, options)
			r.bounds.notice = time.Minute
			r.bounds.linger = time.Minute
			client := dial(t, r.listen(), dialOptions...)
			successes := callUntil(t, client, func() bool { return r.connectionsSeen() >= 8 }, func(err error) { t.Error(err) })
			testenv.Equal(t, "the calls that were handled", r.handled.Load(), successes)
			testenv.Eventually(t, "the old connections to end", func() bool { return r.connections() == 0 })
		})
	}
}

func TestShutdownLosesNoCallUnderLoad(t *testing.T) {
	r := newRig(t, Options{})
	r.bounds.notice = time.Minute
	r.bounds.linger = time.Minute
	// The client gets one connection, since another process may take the port after Shutdown.
	var hasDialed atomic.Bool
	client := dial(t, r.listen(), grpc.WithContextDialer(func(ctx context.Context, address string) (net.Conn, error) {
		if hasDialed.Swap(true) {
			return nil, net.ErrClosed
		}
		return new(net.Dialer).DialContext(ctx, "tcp", address)
	}))
	var shutdown sync.Once
	isDone := func() bool {
		if r.handled.Load() > 500 {
			shutdown.Do(func() { go r.Shutdown(t.Context()) }) //nolint:errcheck // the rig calls it again
		}
		return false
	}
	successes := callUntil(t, client, isDone, func(err error) { testenv.Equal(t, err.Error(), status.Code(err), codes.Unavailable) })
	testenv.Equal(t, "the calls that were handled", r.handled.Load(), successes)
}

// flakyListener fails as it would without file descriptors, and then as if its owner had closed it.
type flakyListener struct {
	net.Listener
	failures int
}

func (l *flakyListener) Close() error { return nil }

func (l *flakyListener) Accept() (net.Conn, error) {
	if l.failures == 0 {
		return nil, net.ErrClosed
	}
	l.failures--
	return nil, syscall.EMFILE
}

func TestServeOutlastsFailedAccepts(t *testing.T) {
	simulate(t, Options{}, func(t *testing.T, r *rig) {
		start := time.Now()
		testenv.Equal(t, "Serve", r.Serve(&flakyListener{failures: 3}), net.ErrClosed)
		testenv.Equal(t, "the pauses", time.Since(start), (5+10+20)*time.Millisecond)
		testenv.NoError(t, r.Shutdown(t.Context()))
		testenv.Equal(t, "Serve after Shutdown", r.Serve(&flakyListener{}), nil)
	})
}
