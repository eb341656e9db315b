package httpserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

func TestShutdownClosesIdleConnectionsAndFinishesTheOthers(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New(standard(func(w http.ResponseWriter, r *http.Request) {
			delay, _ := time.ParseDuration(r.URL.Path[1:])
			time.Sleep(delay)
			_, _ = io.Copy(w, r.Body)
		}, io.Discard))
		n := runInMemory(t, s)
		idle, idleHandedOver, busy, busyHandedOver, sending := n.dial(t), n.dial(t), n.dial(t), n.dial(t), n.dial(t)
		idle.ask(get)
		idleHandedOver.ask(chunked)
		busy.send(strings.Replace(post, "/", "/2s", 1))
		busyHandedOver.send(strings.Replace(chunked, "/", "/3s", 1))
		sending.send(post[:len(post)-1])
		synctest.Wait()

		began := time.Now()
		stopped := make(chan error, 1)
		go func() { stopped <- s.Shutdown(t.Context()) }()
		testenv.Equal(t, "an idle connection lasts", idle.awaitClose(), 0)
		testenv.Equal(t, "one that net/http has lasts", idleHandedOver.awaitClose(), 0)
		testenv.Equal(t, "a request whose body was on its way", sending.ask("o"), "hello, last")
		testenv.Equal(t, "a slow request", busy.receive(), "hello, last")
		testenv.Equal(t, "Shutdown has returned before the last response", len(stopped), 0)
		testenv.Equal(t, "a slow request that net/http has", busyHandedOver.receive(), "hello, last")
		testenv.Equal(t, "Shutdown", <-stopped, nil)
		testenv.Equal(t, "it took", time.Since(began).Truncate(time.Second), 3*time.Second)
	})
}

func TestARequestThatIsHandedOverDuringShutdownIsServed(t *testing.T) {
	for request, cut := range map[string]int{post: len(post) - 1, chunked: 20} {
		synctest.Test(t, func(t *testing.T) {
			s := New(standard(func(w http.ResponseWriter, r *http.Request) {
				_, _ = io.Copy(io.Discard, r.Body)
				tellServer(w, r)
			}, io.Discard))
			c := runInMemory(t, s).dial(t)
			c.send(request[:cut])
			stopped := make(chan error)
			go func() { stopped <- s.Shutdown(t.Context()) }()
			time.Sleep(time.Second)
			testenv.Equal(t, request, c.ask(request[cut:]), "net/http, last")
			testenv.Equal(t, "Shutdown", <-stopped, nil)
		})
	}
}

// lateReads returns what it has read only after a pause, as a goroutine does that waits for a processor.
type lateReads struct{ net.Conn }

func (c lateReads) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if n > 0 {
		time.Sleep(time.Second)
	}
	return n, err
}

func TestARequestDoesNotRunOnAConnectionThatShutdownFoundIdle(t *testing.T) {
	for _, first := range []string{get, chunked} {
		synctest.Test(t, func(t *testing.T) {
			var handled atomic.Int64
			s := New(standard(func(http.ResponseWriter, *http.Request) { handled.Add(1) }, io.Discard))
			n := runInMemory(t, s)
			near, far := net.Pipe()
			n.give(lateReads{far})
			c := newClient(t, near)
			c.ask(first)
			synctest.Wait()
			c.send(get)
			// A new connection keeps net/http's own shutdown from beginning.
			n.dial(t)
			synctest.Wait()
			testenv.NoError(t, s.Shutdown(t.Context()))
			testenv.Equal(t, "the response", c.receive(), "unexpected EOF")
			testenv.Equal(t, "requests that ran", handled.Load(), 1)
		})
	}
}

func TestShutdownCutsOffWhatOutlastsItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var waiting atomic.Int64
		s := New(standard(func(_ http.ResponseWriter, r *http.Request) {
			waiting.Add(1)
			defer waiting.Add(-1)
			_, _ = io.Copy(io.Discard, r.Body)
			<-r.Context().Done()
		}, io.Discard))
		n := runInMemory(t, s)
		var clients []*client
		for _, request := range []string{get, chunked, get[:9]} {
			clients = append(clients, n.dial(t))
			clients[len(clients)-1].send(request)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		testenv.Equal(t, "Shutdown returns the context's error", errors.Is(s.Shutdown(ctx), context.DeadlineExceeded), true)
		for _, c := range clients {
			testenv.Equal(t, "a connection lasts", c.awaitClose(), 0)
		}
		synctest.Wait()
		testenv.Equal(t, "handlers that still wait", waiting.Load(), 0)
		testenv.Equal(t, "connections that are remembered", len(s.acceptor.Conns()), 0)
	})
}

func TestServeAfterShutdownClosesTheListener(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := New(standard(tellServer, io.Discard))
		testenv.NoError(t, s.Shutdown(t.Context()))
		listener := newHandover()
		testenv.Equal(t, "Serve says that it was shut down", errors.Is(s.Serve(listener), http.ErrServerClosed), true)
		<-listener.closed
	})
}

// net/http may close a connection on a request that it has not begun, which the client can send again.
// But it responds to every request that has reached the handler, and before Shutdown returns.
func TestShutdownUnderLoadLosesNoResponse(t *testing.T) {
	for range 20 {
		var begun, handled, answered atomic.Int64
		s := New(standard(func(w http.ResponseWriter, r *http.Request) {
			if begun.Add(1)%3 == 0 {
				r.Context().Done()
				time.Sleep(time.Millisecond)
			}
			fmt.Fprint(w, r.URL.Path)
			handled.Add(1)
		}, io.Discard))
		listener := testenv.Must[net.Listener](t)(net.Listen("tcp", "127.0.0.1:0"))
		var clients []*client
		for range 16 {
			clients = append(clients, newClient(t, testenv.Must[net.Conn](t)(net.Dial("tcp", listener.Addr().String()))))
		}
		run(t, s, listener)
		var load sync.WaitGroup
		for i, c := range clients {
			load.Go(func() {
				for n := range 5000 {
					// Each connection is handed over at another time, and most are not yet.
					path, request := fmt.Sprintf("/%d/%d", i, n), post
					if n == 5*i {
						request = chunked
					}
					_, _ = io.WriteString(c, strings.Replace(request, "/", path, 1))
					if got := c.receive(); strings.TrimSuffix(got, ", last") != path {
						return
					}
					answered.Add(1)
				}
			})
		}
		testenv.Eventually(t, "the load", func() bool { return answered.Load() > 100 })
		testenv.NoError(t, s.Shutdown(t.Context()))
		handledInTime := handled.Load()
		load.Wait()
		testenv.Equal(t, "responses", answered.Load(), begun.Load())
		testenv.Equal(t, "handlers that returned before Shutdown did", handledInTime, begun.Load())
	}
}
