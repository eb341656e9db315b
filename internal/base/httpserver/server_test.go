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
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

// inFakeTime runs the test against a Server with the handler.
func inFakeTime(t *testing.T, handler http.HandlerFunc, test func(*testing.T, network)) {
	synctest.Test(t, func(t *testing.T) { test(t, runInMemory(t, New(standard(handler, io.Discard)))) })
}

// The differential tests would also pass if every request went to net/http.
func TestOrdinaryRequestsNeverReachNetHTTP(t *testing.T) {
	inFakeTime(t, tellServer, func(t *testing.T, n network) {
		c := n.dial(t)
		largest := message("POST /", strings.Repeat("x", maxBodySize), fmt.Sprint("Content-Length: ", maxBodySize), "Cookie: "+strings.Repeat("x", maxHeadSize-100))
		for _, request := range []string{get, post + "\r\n", largest, message("GET /", "", "Connection: keep-alive")} {
			testenv.Equal(t, request, c.ask(request), "direct")
			time.Sleep(idleTimeout - time.Second)
			c.send(request[:10])
			time.Sleep(patience / 3)
			c.send(request[10 : len(request)-3])
			time.Sleep(patience / 3)
			testenv.Equal(t, "in parts, "+request, c.ask(request[len(request)-3:]), "direct")
		}
		testenv.Equal(t, "a chunked request", c.ask(chunked), "net/http")
		testenv.Equal(t, "the request after it", c.ask(get), "net/http")
		testenv.Equal(t, "a last request", n.dial(t).ask(message("POST /", "x", "Content-Length: 1", "Connection: close")), "direct, last")
	})
}

func TestALastRequestIsAnsweredWithoutTheBodyThatItAnnounces(t *testing.T) {
	inFakeTime(t, tellServer, func(t *testing.T, n network) {
		began := time.Now()
		testenv.Equal(t, "the response", n.dial(t).ask(message("GET /", "", "Content-Length: 9", "Connection: close")), "net/http, last")
		testenv.Equal(t, "the wait", time.Since(began), 0)
	})
}

func TestEachTimeoutClosesTheConnection(t *testing.T) {
	drip := func(c *client, start string) {
		c.send(start)
		go func() {
			for err := error(nil); err == nil; _, err = io.WriteString(c, "x") {
				time.Sleep(patience / 2)
			}
		}()
	}
	for name, test := range map[string]struct {
		stall   func(*client)
		timeout time.Duration
	}{
		"no request":     {func(*client) {}, headerTimeout},
		"a slow head":    {func(c *client) { drip(c, "GET / HTTP/1.1\r\nX-A: ") }, headerTimeout},
		"a later head":   {func(c *client) { c.ask(get); drip(c, "GET / HTTP/1.1\r\nX-A: ") }, headerTimeout},
		"a slow body":    {func(c *client) { drip(c, message("POST /", "", "Content-Length: 9999")) }, readTimeout},
		"idle":           {func(c *client) { c.ask(get) }, idleTimeout},
		"idle in a CRLF": {func(c *client) { c.ask(post + "\r\n") }, idleTimeout},
		"idle after a steady load": {func(c *client) {
			for range 2 * idleTimeout / (deadlineSlack * 3 / 4) {
				time.Sleep(deadlineSlack * 3 / 4)
				testenv.Equal(c.t, "under load", c.ask(get), "direct")
			}
		}, idleTimeout},
		"idle after a watched request": {func(c *client) { c.ask(get); c.ask(message("GET /watch", "")) }, idleTimeout},
		"idle after a hand-over":       {func(c *client) { c.ask(chunked) }, idleTimeout},
	} {
		t.Run(name, func(t *testing.T) {
			handler := func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/watch" {
					r.Context().Done()
				}
				tellServer(w, r)
			}
			inFakeTime(t, handler, func(t *testing.T, n network) {
				c := n.dial(t)
				test.stall(c)
				if took := c.awaitClose(); took < test.timeout || took > test.timeout+time.Second/2 {
					t.Errorf("closed after %v, want %v", took, test.timeout)
				}
				time.Sleep(time.Second) // the dripping ends
			})
		})
	}
}

func TestAClientThatDoesNotReadIsCutOff(t *testing.T) {
	inFakeTime(t, tellServer, func(t *testing.T, n network) {
		c := n.dial(t)
		for range 2 {
			c.send(get)
			time.Sleep(writeTimeout - time.Second)
			testenv.Equal(t, "just in time", c.receive(), "direct")
		}
		c.send(get)
		time.Sleep(writeTimeout + time.Second)
		testenv.Equal(t, "too late", c.receive(), "unexpected EOF")
	})
}

func TestAPanicEndsOnlyItsConnection(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var errorLog journal
		var done <-chan struct{}
		n := runInMemory(t, New(standard(func(w http.ResponseWriter, r *http.Request) {
			tellServer(w, r)
			switch r.URL.Path {
			case "/abort":
				panic(http.ErrAbortHandler)
			case "/panic":
				done = r.Context().Done()
				panic("on purpose")
			}
		}, &errorLog)))
		other := n.dial(t)
		testenv.Equal(t, "an abort", n.dial(t).ask(message("GET /abort", "")), "unexpected EOF")
		testenv.Equal(t, "its log", errorLog.String(), "")
		testenv.Equal(t, "a panic", n.dial(t).ask(message("GET /panic", "")), "unexpected EOF")
		<-done
		if text := errorLog.String(); !strings.Contains(text, "http: panic serving pipe: on purpose") || !strings.Contains(text, "server_test.go") {
			t.Errorf("the log has %q", text)
		}
		testenv.Equal(t, "another connection", other.ask(get), "direct")
	})
}

func TestTheContextEndsWhenTheClientLeaves(t *testing.T) {
	for _, request := range []string{get, post, post + "\r\n", chunked} {
		ended := make(chan error, 1)
		handler := func(_ http.ResponseWriter, r *http.Request) {
			_, _ = io.Copy(io.Discard, r.Body)
			ctx, cancel := context.WithTimeout(r.Context(), time.Hour)
			defer cancel()
			<-ctx.Done()
			ended <- errors.Join(context.Cause(ctx), r.Context().Err())
		}
		inFakeTime(t, handler, func(t *testing.T, n network) {
			c := n.dial(t)
			c.send(request[:10])
			c.send(request[10:])
			time.Sleep(2 * idleTimeout)
			testenv.Equal(t, "contexts that a timeout has ended", len(ended), 0)
			testenv.NoError(t, c.Close())
			synctest.Wait()
			testenv.Equal(t, "contexts that have ended", len(ended), 1)
		})
		testenv.EqualText(t, request, <-ended, "context canceled\ncontext canceled")
	}
}

func TestWatchingLosesNoByteOfTheNextRequest(t *testing.T) {
	handler := func(w http.ResponseWriter, r *http.Request) {
		select {
		case <-r.Context().Done():
		case <-time.After(time.Second):
			fmt.Fprint(w, r.Method, " ", servedBy(r))
		}
	}
	inFakeTime(t, handler, func(t *testing.T, n network) {
		c := n.dial(t)
		c.send(get)
		c.send(post[:1])
		testenv.Equal(t, "the first response", c.receive(), "GET direct")
		testenv.Equal(t, "the second", c.ask(post[1:]), "POST direct")
	})
}

func TestTheContextEndsWhenTheHandlerReturns(t *testing.T) {
	contexts := make(chan context.Context, 1)
	handler := func(w http.ResponseWriter, r *http.Request) {
		fmt.Fprint(w, r.Context().Err())
		contexts <- r.Context()
	}
	inFakeTime(t, handler, func(t *testing.T, n network) {
		c := n.dial(t)
		for range 2 {
			testenv.Equal(t, "in the handler", c.ask(get), "<nil>")
			ctx := <-contexts
			testenv.Equal(t, "after it", ctx.Err(), context.Canceled)
			<-ctx.Done()
		}
	})
}

// failingListener fails with a temporary error until the given time, and then for good.
type failingListener struct {
	network
	until time.Time
}

func (l failingListener) Accept() (net.Conn, error) {
	if time.Now().Before(l.until) {
		return nil, &net.OpError{Op: "accept", Err: syscall.EMFILE}
	}
	return nil, &net.OpError{Op: "accept", Err: syscall.EINVAL}
}

func TestFailuresToAcceptAreRetriedOnlyIfTemporary(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var errorLog journal
		s := New(standard(tellServer, &errorLog))
		served := make(chan error, 1)
		go func() { served <- s.Serve(failingListener{network{newHandover()}, time.Now().Add(time.Minute)}) }()
		time.Sleep(time.Minute + time.Second)
		testenv.NoError(t, s.Shutdown(t.Context()))
		testenv.Equal(t, "Serve returns the lasting error", errors.Is(<-served, syscall.EINVAL), true)
		if lines := strings.Count(errorLog.String(), "\n"); lines < 60 || lines > 70 {
			t.Errorf("a minute of failures logged %d lines", lines)
		}
	})
}

func TestRequestsWithOneHeadKeepTheirOwnBodiesAndOthersTheirHeaders(t *testing.T) {
	echo := func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		fmt.Fprintf(w, "%s %s %s", r.Header.Get("Token"), body, r.RemoteAddr)
	}
	address := runOnLoopback(t, New(standard(echo, io.Discard)))
	var clients sync.WaitGroup
	for range 4 {
		c := newClient(t, testenv.Must[net.Conn](t)(net.Dial("tcp", address)))
		clients.Go(func() {
			for n := range 10 * rememberedHeads {
				token := n / 3 % (2 * rememberedHeads)
				got := c.ask(fmt.Sprintf("POST / HTTP/1.1\r\nHost: h\r\nToken: %03d\r\nContent-Length: 3\r\n\r\n%03d", token, n))
				testenv.Equal(t, "the echo", got, fmt.Sprintf("%03d %03d %s", token, n, c.LocalAddr()))
			}
		})
	}
	clients.Wait()
}
