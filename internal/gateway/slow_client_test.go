package gateway

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/upstream"
	"github.com/weirhq/weir/internal/testenv"
)

// beginUpload states one size, and sends a part of that.
func (r *rig) beginUpload(path string, stated, sent int) net.Conn {
	conn, err := new(net.Dialer).DialContext(r.Context(), "tcp", r.server.Listener.Addr().String())
	r.check(err)
	r.Cleanup(func() { _ = conn.Close() })
	_, err = fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: shop\r\nContent-Length: %d\r\n\r\n%s", path, stated, strings.Repeat("x", sent))
	r.check(err)
	return conn
}

func (r *rig) awaitCalls(b *backend, count int64) {
	r.Helper()
	testenv.Eventually(r, fmt.Sprint(count, " calls"), func() bool { return b.calls.Load() >= count })
}

func readAllThen204(w http.ResponseWriter, request *http.Request) {
	_, _ = io.Copy(io.Discard, request.Body)
	w.WriteHeader(http.StatusNoContent)
}

func TestASilentClientLosesItsPermitAtTheIdleTimeout(t *testing.T) {
	answerEarly := func(w http.ResponseWriter, _ *http.Request) {
		_ = http.NewResponseController(w).EnableFullDuplex()
		w.WriteHeader(http.StatusNoContent)
	}
	hangUpOnUploads := func(w http.ResponseWriter, request *http.Request) {
		if request.Method == http.MethodPost {
			panic(http.ErrAbortHandler)
		}
		w.WriteHeader(http.StatusNoContent)
	}
	for name, c := range map[string]struct {
		route        string
		stated, sent int
		upstream     http.HandlerFunc
	}{
		"a large body":                {"", 10 << 20, 100 << 10, readAllThen204},
		"a small body":                {"", 1000, 10, readAllThen204},
		"a queued body":               {", name: q, queue: {rate: 10/s}", 1000, 10, readAllThen204},
		"an upstream that is done":    {"", 10 << 20, 10, answerEarly},
		"an upstream that has failed": {"", 10 << 20, 10, hangUpOnUploads},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "idle_timeout: 500ms", "{upstream: shop"+c.route+"}", "limits: [{name: one, concurrency: 1}, {name: all, rate: 1000/day}]")
			r.shop.serve(c.upstream)
			began := time.Now()
			conn := r.beginUpload("/upload", c.stated, c.sent)
			r.check(conn.SetReadDeadline(began.Add(pipeline.SmallBodyTime / 2)))
			if _, err := io.Copy(io.Discard, conn); time.Since(began) >= pipeline.SmallBodyTime/2 {
				t.Fatalf("the gateway still waits for the client: %v", err)
			}
			r.await("204 origin", "GET /other")
		})
	}
}

func TestSlowUploadsDoNotKeepABreakerFromClosing(t *testing.T) {
	r := newRig(t, "breaker: {error_count: 1, open_for: 100ms, probes: 3}", "{upstream: shop}", "limits: []")
	r.shop.answer(500)
	r.send("GET /")
	r.shop.serve(readAllThen204)
	time.Sleep(100 * time.Millisecond)
	for n := range int64(3) {
		r.beginUpload("/upload", 10<<20, 10)
		r.awaitCalls(r.shop, n+2)
	}
	for range 3 {
		r.want("204 origin", "GET /")
	}
	r.expect("the breaker", r.table.Load().routes.Routes[0].Origin.Circuit.State(), breaker.Closed)
}

func TestASlowEndpointDoesNotKeepABreakerFromClosing(t *testing.T) {
	r := newRig(t, "timeout: 5min, breaker: {error_count: 1, open_for: 100ms, probes: 1}", "{upstream: shop}", "limits: []")
	r.shop.answer(500)
	r.send("GET /")
	r.shop.serve(hang)
	time.Sleep(100 * time.Millisecond)
	go r.send("GET /long-poll")
	r.awaitCalls(r.shop, 2)
	r.shop.answer(204)
	r.want("503 error breaker_open", "GET /")
	began := time.Now()
	r.await("204 origin", "GET /")
	r.expect("whether the wait was shorter than a lost probe's", time.Since(began) < 4*upstream.ProbeTime, true)
}

func TestAProbeThatGaveUpItsPlaceStillCounts(t *testing.T) {
	r := newRig(t, "timeout: 5min, breaker: {error_count: 1, open_for: 100ms, probes: 1}", "{upstream: shop}", "limits: []")
	r.shop.answer(500)
	r.send("GET /")
	answer := make(chan struct{})
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path != "/first" {
			hang(w, request)
		}
		<-answer
	})
	time.Sleep(100 * time.Millisecond)
	go r.send("GET /first")
	r.awaitCalls(r.shop, 2)
	testenv.Eventually(t, "a second probe", func() bool {
		go r.send("GET /second")
		time.Sleep(100 * time.Millisecond)
		return r.shop.calls.Load() > 2
	})
	close(answer)
	r.awaitEvent("breaker_closed")
}

func TestHangingUpOnProbesDoesNotKeepOthersOut(t *testing.T) {
	r := newRig(t, "breaker: {error_count: 1, open_for: 100ms, probes: 1}", "{upstream: shop}", "limits: []")
	r.shop.answer(500)
	r.send("GET /")
	r.shop.serve(hang)
	time.Sleep(100 * time.Millisecond)
	ctx, hangUp := context.WithCancel(t.Context())
	go r.do(r.request("GET /", nil).WithContext(ctx))
	r.awaitCalls(r.shop, 2)
	hangUp()
	testenv.Eventually(t, "the hang-up", func() bool { return r.table.Load().routes.Routes[0].Origin.HasAbandonedProbe() })
	go r.send("GET /")
	r.awaitCalls(r.shop, 3)
	r.shop.answer(204)
	r.want("204 origin", "GET /")
	r.awaitEvent("breaker_closed")
}

func TestAnUploadThatGaveWayCanStillCloseABreaker(t *testing.T) {
	r := newRig(t, "breaker: {error_count: 1, open_for: 100ms, probes: 1}", "{upstream: shop}", "limits: []")
	r.shop.answer(500)
	r.send("GET /")
	r.shop.serve(readAllThen204)
	time.Sleep(100 * time.Millisecond)
	conn := r.beginUpload("/upload", 100<<10, 10)
	time.Sleep(2 * upstream.SlowUpload)
	_, err := conn.Write(make([]byte, 100<<10-10))
	r.check(err)
	line, _ := bufio.NewReader(conn).ReadString('\n')
	r.expect("the answer", line, "HTTP/1.1 204 No Content\r\n")
	r.awaitEvent("breaker_closed")
}

func TestCallsThatHangOpenTheBreakerWhenTheyBecomeSlow(t *testing.T) {
	r := newRig(t, "timeout: 10min, breaker: {slow_ratio: 50%, slow_after: 100ms, min_calls: 2, open_for: 1h}", "{upstream: shop}", "limits: []")
	r.shop.serve(hang)
	for n := range int64(2) {
		r.beginUpload("/upload", 10<<20, 10)
		r.awaitCalls(r.shop, n+1)
	}
	time.Sleep(300 * time.Millisecond)
	r.expect("the breaker while clients are slow", r.table.Load().routes.Routes[0].Origin.Circuit.State(), breaker.Closed)
	for range 2 {
		r.beginUpload("/order", 10, 10)
	}
	r.awaitEvent("breaker_opened")
}

func TestARequestThatEndsWhileItWaitsForItsTurnIsNoSuccess(t *testing.T) {
	r := newRig(t, "", "{upstream: shop}", "limits: [{name: even, rate: 1/min, algorithm: leaky_bucket, max_wait: 2min}]")
	r.want("200 origin shop1", "GET /")
	conn := r.beginUpload("/order", 0, 0)
	r.check(conn.(*net.TCPConn).CloseWrite())
	line, _ := bufio.NewReader(conn).ReadString('\n')
	r.expect("the answer", line, "HTTP/1.1 503 Service Unavailable\r\n")
	r.expect("calls", r.shop.calls.Load(), 1)
}

func TestAnOutageIsNotChargedAsASuccess(t *testing.T) {
	r := newRig(t, "timeout: 100ms", `{match: {path: /closed}, upstream: dead},
		{match: {path: /static}, upstream: dead, fallback: {static: {}}}, {upstream: shop}`,
		"limits: [{name: paid, per: path, rate: 1/day, count_if: {status: [2xx]}}, {name: wrong, match: {path: /login}, rate: 1/day, count_if: {status: 401}}]")
	r.shop.serve(hang)
	for range 3 {
		r.await("503 error unreachable", "GET /closed")
		r.await("503 error unreachable", "POST /closed")
		r.await("200 static unreachable", "GET /static")
		r.await("503 error timeout", "GET /silent")
		r.await("503 error timeout", "POST /silent")
	}
	r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "100")
		_, _ = flushingWriter{w}.Write([]byte("cut"))
	})
	for calls := r.shop.calls.Load() + 3; r.shop.calls.Load() < calls; {
		testenv.Eventually(t, "an answer that is cut to cost nothing", func() bool { return r.send("GET /cut").status != 429 })
	}
	r.shop.serve(hang)
	// A failed login that is made to time out is not for free.
	r.want("503 error timeout", "POST /login")
	time.Sleep(100 * time.Millisecond)
	r.want("429", "POST /login")
}

// timedUpload is both a request's body and its response writer. It notes how long the gateway
// allows for the first read of the body.
type timedUpload struct {
	*httptest.ResponseRecorder
	content  io.Reader
	deadline time.Time
	allowed  time.Duration
}

func (u *timedUpload) SetReadDeadline(deadline time.Time) error {
	u.deadline = deadline
	return nil
}

func (u *timedUpload) Read(into []byte) (int, error) {
	if u.allowed == 0 {
		u.allowed = time.Until(u.deadline)
	}
	return u.content.Read(into)
}

func TestASlowFormUploadHasTheIdleTimeoutWhileItsMethodIsLookedFor(t *testing.T) {
	const policy = "limits: [{name: deletes, match: {method: DELETE}, rate: 0/s}]"
	r := newRig(t, "idle_timeout: 1h", "{upstream: shop}", policy)
	const form = "_method=delete&a="
	for stated, want := range map[int64]time.Duration{
		pipeline.SmallBody:     pipeline.SmallBodyTime,
		pipeline.SmallBody + 1: time.Hour,
		-1:                     time.Hour,
	} {
		content := form + strings.Repeat("x", max(int(stated)-len(form), 0))
		upload := &timedUpload{ResponseRecorder: httptest.NewRecorder(), content: strings.NewReader(content)}
		request := httptest.NewRequestWithContext(t.Context(), http.MethodPost, "/upload", upload)
		request.ContentLength = stated
		r.ServeHTTP(upload, request)
		r.expect(fmt.Sprint("the status at length ", stated), upload.Code, http.StatusTooManyRequests)
		r.expect(fmt.Sprint("the time allowed at length ", stated), upload.allowed.Round(pipeline.SmallBodyTime), want)
	}
}
