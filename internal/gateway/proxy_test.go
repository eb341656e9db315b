package gateway

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"net/http"
	"strings"
	"testing"
	"time"

	"golang.org/x/net/websocket"

	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/testenv"
)

func TestTheTargetIsPassedOnAsItIsSpelled(t *testing.T) {
	r := newRig(t, "", `{match: {path: /v1/*}, upstream: shop}`, "")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) { fmt.Fprint(w, request.RequestURI) })
	for target, want := range map[string]string{
		"/v1/a%2Fb//c/?x=1;y=%zz&&": "", "//v1/%61": "", "/v1/.well-known/a..b": "", "/v1/a%2Fb|c": "200 origin /v1/a%2Fb%7Cc",
		"/admin/../v1/./a/%2e%2E/b/.": "200 origin /v1/b/", "/v1/../admin": "404 error", "/v1/..%2Fadmin": "400 error", "/v1/..;/admin": "400 error",
		`/v1/a\..\..\admin`: "400 error", "/v1/a#b": "400 error", "/other": "404 error",
	} {
		if want == "" {
			want = "200 origin " + target
		}
		r.want(want, "GET "+target)
	}
}

func TestHeaders(t *testing.T) {
	for proxies, want := range map[string]string{
		"10.0.0.1":  "Authorization: the gateway's; X-Forwarded-For: 127.0.0.1; X-Forwarded-Host: site; X-Forwarded-Proto: http",
		"127.0.0.1": "Authorization: the gateway's; X-Forwarded-For: 192.0.2.1, 127.0.0.1; X-Forwarded-Host: site; X-Forwarded-Proto: https; X-Real-Ip: 192.0.2.1; X-Team: red",
	} {
		t.Run(proxies, func(t *testing.T) {
			r := newRig(t, "headers: {authorization: the gateway's}", `{upstream: shop, allow_anonymous: true, fallback: {backup: backup}}`,
				"attributes: {team: {header: X-Team, from: proxy}}\ntrusted_proxies: ["+proxies+"]")
			echo := func(w http.ResponseWriter, request *http.Request) {
				w.Header().Set("Weir-Source", "forged")
				w.Header()["Content-Type"] = nil
				w.WriteHeader(http.StatusEarlyHints)
				_ = request.Header.WriteSubset(w, map[string]bool{"User-Agent": true})
			}
			r.shop.serve(echo)
			got := r.send("GET /", "Host", "site", "Authorization", "mine", "weir-token", "t", "Weir_Source", "s", "X-Team", "red", "X_Team", "blue",
				"X-Forwarded-For", "192.0.2.1", "X-Forwarded-Proto", "https", "X-Real-IP", "192.0.2.1", "Connection", "X-Hop", "X-Hop", "1")
			r.expect("the upstream's request", strings.ReplaceAll(strings.TrimSpace(got.body), "\r\n", "; "), want)
			r.expect("the answer", fmt.Sprint(got.Values("Weir-Source"), got.Values("Weir-Policy-Version"), got.Values("Content-Type")), "[origin] [1] []")
			r.shop.serve(hangUp)
			r.backup.serve(echo)
			r.expect("the backup has the upstream's credentials", strings.Contains(r.send("GET /").body, "gateway's"), false)
		})
	}
}

func TestRequire(t *testing.T) {
	r := newRig(t, "", `{match: {path: /t/*}, upstream: shop, require: tenant}, {match: {path: /k}, upstream: shop, require: key}, {upstream: shop}`,
		"attributes: {key: {header: X-Key, secret: true}, tenant: {header: X-Tenant}}\nlookup: {by: key, file: rows.csv}\nlimits: [{name: l, rate: 3/day}]",
		"rows.csv", "key,tenant\ngood,acme\nlone,\n")
	for _, c := range [][]string{
		{"GET /t/a"}, {"GET /t/a", "X-Tenant", "acme"}, {"GET /t/a", "X-Key", "bad", "X-Tenant", "acme"}, {"GET /t/a", "X-Key", "lone", "X-Tenant", "acme"},
		{"GET /k", "X-Key", "bad"}, {"GET /T/a"}, {"GET /t%2Fa"}, {"GET /t;x/a"}, {"GET /x/../t/a"},
	} {
		r.want("401 error", c[0], c[1:]...)
	}
	r.want("200 origin shop1", "GET /t/a", "X-Key", "good")
	r.want("200 origin shop2", "GET /k", "X-Key", "lone")
	r.want("200 origin shop3", "GET /open")
}

func TestPermitsAndCountIf(t *testing.T) {
	r := newRig(t, "timeout: 1s", `{match: {path: /login}, upstream: shop, fallback: {static: {}}}, {upstream: shop}`,
		"limits: [{name: one, match: {path: /stream}, concurrency: 1}, {name: bad, match: {path: /login}, rate: 2/day, count_if: {status: 401}}]")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		fmt.Fprintln(w, "first")
		_ = http.NewResponseController(w).Flush()
		hang(w, request)
	})
	response, err := r.open(r.request("GET /stream", nil))
	r.check(err)
	line, _ := bufio.NewReader(response.Body).ReadString('\n')
	r.expect("the stream's start", line, "first\n")
	r.want("429", "GET /stream")
	r.shop.answer(204)
	r.check(response.Body.Close())
	r.await("204 origin", "GET /stream")

	remaining := func(want string) {
		testenv.Eventually(t, want, func() bool { return strings.Contains(r.send("GET /login").Get("RateLimit"), want) })
	}
	for range 5 {
		remaining("r=1")
	}
	r.shop.serve(hangUp)
	r.await("200 static unreachable", "GET /login")
	r.shop.answer(401)
	r.await("401 origin", "GET /login")
	r.want("429", "GET /login")
}

func TestSilenceEndsABodyButASlowClientIsNotTheUpstreamsFault(t *testing.T) {
	r := newRig(t, "timeout: 1s, idle_timeout: 3s, breaker: {slow_ratio: 1%, slow_after: 1s, min_calls: 1}", `{upstream: shop}`, "")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		body, _ := io.ReadAll(request.Body)
		_, _ = w.Write(body)
		if request.Method == http.MethodGet {
			_ = http.NewResponseController(w).Flush()
			time.Sleep(1200 * time.Millisecond)
			fmt.Fprint(w, "late")
			_ = http.NewResponseController(w).Flush()
			hang(w, request)
		}
	})
	body, feed := io.Pipe()
	go func() {
		fmt.Fprint(feed, "a")
		time.Sleep(1500 * time.Millisecond)
		fmt.Fprint(feed, "b")
		_ = feed.Close()
	}()
	r.expect("a slow upload", r.do(r.request("POST /", body)), "200 origin ab")
	r.want("200 origin late (cut)", "GET /")
	r.expect("calls in flight", r.Status().Upstreams[2].InFlight, 0)
}

func TestAWebSocketPassesAndHoldsItsPermit(t *testing.T) {
	r := newRig(t, "timeout: 1s, idle_timeout: 1s, http2: true", cached, "limits: [{name: one, concurrency: 1}]")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		if request.Header.Get("Upgrade") == "" {
			w.WriteHeader(http.StatusUpgradeRequired)
			return
		}
		websocket.Handler(func(conn *websocket.Conn) { _, _ = io.Copy(conn, conn) }).ServeHTTP(w, request)
	})
	settings, err := websocket.NewConfig("ws://"+r.server.Listener.Addr().String(), r.server.URL)
	r.check(err)
	socket, err := net.Dial("tcp", r.server.Listener.Addr().String())
	r.check(err)
	// The library does not show the handshake's response, so it is read from a copy of what arrives.
	var received bytes.Buffer
	conn, err := websocket.NewClient(settings, struct {
		io.Reader
		io.WriteCloser
	}{io.TeeReader(socket, &received), socket})
	r.check(err)
	response, err := http.ReadResponse(bufio.NewReader(&received), nil) //nolint:bodyclose // a 101 has no body
	r.check(err)
	time.Sleep(1200 * time.Millisecond)
	r.check(websocket.Message.Send(conn, "hello"))
	var echo string
	err = websocket.Message.Receive(conn, &echo)
	r.expect("the echo", fmt.Sprint(response.Header.Get(pipeline.SourceHeader), " ", echo, " ", err), "origin hello <nil>")
	r.want("429", "GET /")
	r.check(conn.Close())
	r.await("426 origin", "GET /")
}

func TestHTTP2StreamsBothWaysWithTrailers(t *testing.T) {
	r := newRig(t, "http2: true", cached, "")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		for lines := bufio.NewScanner(request.Body); lines.Scan(); _ = http.NewResponseController(w).Flush() {
			fmt.Fprintln(w, request.Proto, lines.Text())
		}
		w.Header().Set(http.TrailerPrefix+"Grpc-Status", "0")
	})
	transport := &http.Transport{Protocols: &http.Protocols{}}
	transport.Protocols.SetUnencryptedHTTP2(true)
	defer transport.CloseIdleConnections()
	body, feed := io.Pipe()
	go fmt.Fprintln(feed, "one")
	response, err := transport.RoundTrip(r.request("POST /", body))
	r.check(err)
	defer response.Body.Close()
	answers := bufio.NewReader(response.Body)
	first, _ := answers.ReadString('\n')
	fmt.Fprintln(feed, "two")
	r.check(feed.Close())
	rest, _ := io.ReadAll(answers)
	r.expect("the exchange", first+string(rest)+response.Trailer.Get("Grpc-Status"), "HTTP/2.0 one\nHTTP/2.0 two\n0")
}

func TestAReloadDisturbsNoRequest(t *testing.T) {
	r := newRig(t, "", cached, "")
	r.send("GET /kept")
	r.check(r.Load(r.parse("timeout: 20s", `{name: a, upstream: shop, cache: {ttl: 2h}}`)))
	r.want("200 cache shop1", "GET /kept")
	r.check(r.Load(r.parse("timeout: 20s", `{name: a, upstream: shop, cache: {ttl: 1min}}`)))
	r.want("200 origin shop2", "GET /kept")

	release, got := make(chan struct{}), make(chan page)
	r.shop.serve(func(w http.ResponseWriter, _ *http.Request) { <-release; fmt.Fprint(w, "done") })
	go func() { got <- r.send("POST /") }()
	go func() { got <- r.send("GET /") }()
	testenv.Eventually(t, "the calls", func() bool { return r.shop.calls.Load() == 4 })
	r.check(r.Load(r.parse("", `{name: b, upstream: backup}`)))
	r.want("200 origin backup1", "GET /kept")
	close(release)
	r.expect("those in progress", fmt.Sprint(<-got, <-got), "200 origin done 200 origin done")
}

func TestAnUploadGoesOnAfterItsAnswerHasBegun(t *testing.T) {
	r := newRig(t, "", `{upstream: shop}`, "")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		connection := http.NewResponseController(w)
		_ = connection.EnableFullDuplex()
		_ = connection.Flush()
		n, err := io.Copy(io.Discard, request.Body)
		fmt.Fprint(w, n, " ", err)
	})
	body, feed := io.Pipe()
	go fmt.Fprint(feed, "a")
	response, err := r.open(r.request("POST /", body))
	r.check(err)
	defer response.Body.Close()
	for range 100 {
		fmt.Fprint(feed, strings.Repeat("x", 1000))
	}
	r.check(feed.Close())
	count, _ := io.ReadAll(response.Body)
	r.expect("the upstream's count", string(count), "100001 <nil>")
}

// sendRaw gives the answer's first line.
func (r *rig) sendRaw(request string) string {
	conn, err := new(net.Dialer).DialContext(r.Context(), "tcp", r.server.Listener.Addr().String())
	r.check(err)
	defer conn.Close()
	fmt.Fprint(conn, strings.ReplaceAll(request, "\n", "\r\n"))
	line, _ := bufio.NewReader(conn).ReadString('\n')
	return strings.TrimSpace(line)
}

func TestAClientThatSendsAllBeforeItReadsGetsItsRefusal(t *testing.T) {
	r := newRig(t, "", `{match: {path: /completions}, upstream: shop, llm: {max_body: 1KiB}}, {name: q, match: {path: /q}, upstream: backup, queue: {rate: 1/s}}`, "")
	body := strings.Repeat("x", 8<<20)
	for path, status := range map[string]string{"/completions": "413", "/q": "413", "/nowhere": "404"} {
		conn, err := new(net.Dialer).DialContext(r.Context(), "tcp", r.server.Listener.Addr().String())
		r.check(err)
		_, err = fmt.Fprintf(conn, "POST %s HTTP/1.1\r\nHost: h\r\nConnection: close\r\nContent-Length: %d\r\n\r\n%s", path, len(body), body)
		answer, _ := io.ReadAll(conn)
		r.expect(path, fmt.Sprintf("%v %.12s", err, answer), "<nil> HTTP/1.1 "+status)
		r.check(conn.Close())
	}
}

func TestAClientsFaultsOpenNoBreaker(t *testing.T) {
	r := newRig(t, "breaker: {error_count: 1}", `{upstream: shop}`, "")
	r.shop.serve(hang)
	for _, rest := range []string{"Trailer: a b\n\n1\nx\n0\n\n", "\n1\nx\nnot a size\n"} {
		r.expect(rest, r.sendRaw("POST / HTTP/1.1\nHost: h\nTransfer-Encoding: chunked\n"+rest), "HTTP/1.1 400 Bad Request")
	}
	r.shop.answer(204)
	r.want("204 origin", "GET /")
}

func TestOnlyAWebSocketIsTunnelled(t *testing.T) {
	r := newRig(t, "", cached, "")
	r.want("200 origin shop1", "GET /", "Connection", "Upgrade", "Upgrade", "h2c")
	r.want("200 cache shop1", "GET /", "Connection", "Upgrade", "Upgrade", "h2c")
	closed := make(chan struct{})
	r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
		conn, _, _ := http.NewResponseController(w).Hijack()
		defer conn.Close()
		fmt.Fprint(conn, "HTTP/1.1 101 Switching Protocols\r\nConnection: Upgrade\r\nUpgrade: h2c\r\n\r\n")
		_, _ = io.Copy(io.Discard, conn)
		close(closed)
	})
	r.want("503 error unreachable", "GET /", "Connection", "Upgrade", "Upgrade", "websocket")
	<-closed
}
