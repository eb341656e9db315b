package e2e

import (
	"crypto/tls"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/base/tlsconfig"
	"github.com/weirhq/weir/internal/testenv"
)

func startBackend(t *testing.T, handler http.HandlerFunc) string {
	server := httptest.NewServer(handler)
	t.Cleanup(func() { server.CloseClientConnections(); server.Close() })
	return server.URL
}

func gatewayFlags(t *testing.T, backend, routes string) []string {
	file := testenv.File(t, "gateway.yaml", fmt.Sprintf("upstreams: {shop: {url: %q, timeout: 1min}}\nroutes: [%s]", backend, routes))
	return []string{"--gateway", file, "--gateway-listen", "127.0.0.1:0"}
}

func (n *node) visit(method, path string) page {
	return visit(n.t, "127.0.0.1", method, strings.TrimPrefix(n.listener("gateway"), "http://"), path)
}

func (p page) String() string {
	return fmt.Sprint(p.status, " ", p.header.Get("Weir-Source"), " ", p.body)
}

func (n *node) awaitPage(path, want string) {
	n.t.Helper()
	testenv.Eventually(n.t, path+" to give "+want, func() bool { return strings.HasPrefix(n.visit(http.MethodGet, path).String(), want) })
}

func TestThreeGatewaysShareOneCache(t *testing.T) {
	t.Parallel()
	var reads, version atomic.Int64
	redis, release := testenv.StartRedis(t), make(chan struct{})
	backend := startBackend(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Method != http.MethodGet {
			version.Add(1)
			return
		}
		reads.Add(1)
		<-release
		fmt.Fprint(w, "v", version.Load())
	})
	flags := append(gatewayFlags(t, backend, "{name: all, upstream: shop, cache: {ttl: 1h}}"), "--cache-store", redis.URL())
	p := startPlane(t, flags...)
	p.apply("limits: [{name: all, rate: 100000/365day, algorithm: token_bucket}]")
	dir, follow := t.TempDir(), append([]string{"--control", "http://" + p.address, "--control-token", p.token("nodes", "node"), "--admin-token", "own"}, flags...)
	nodes := []*node{p.node, startNode(t, t.TempDir(), follow...), startNode(t, dir, follow...)}

	var readers sync.WaitGroup
	for i := range 1000 {
		readers.Go(func() { testenv.Equal(t, "a read", nodes[i%3].visit(http.MethodGet, "/a").body, "v0") })
	}
	testenv.Eventually(t, "every read to be waiting", func() bool {
		admitted := 0.0
		for _, n := range nodes {
			admitted += 100000 - n.check(`{"peek": true}`).Remaining.Float()
		}
		return admitted >= 999
	})
	close(release)
	readers.Wait()
	testenv.Equal(t, "reads of the origin", reads.Load(), 1)

	nodes[1].visit(http.MethodPut, "/a")
	testenv.Equal(t, "the writer's read", nodes[1].visit(http.MethodGet, "/a").String(), "200 origin v1")
	nodes[2].awaitPage("/a", "200 cache v1")
	version.Add(1)
	follower := &plane{node: nodes[1], address: strings.TrimPrefix(nodes[1].listener("admin"), "http://")}
	testenv.Equal(t, "a purge", follower.weir("own", "gateway", "purge", "/a?x", "--reason", "why"), "purged from all")
	nodes[2].awaitPage("/a", "200 origin v2")

	operator := p.token("olga", "editor")
	p.weir(operator, "gateway", "route", "all", "degraded", "--for", "1h", "--reason", "a failover")
	testenv.Eventually(t, "the force to reach a follower", func() bool { return nodes[2].visit(http.MethodPost, "/c").header.Get("Weir-Cause") == "forced" })
	nodes[2].Stop(os.Kill)
	nodes[2] = startNode(t, dir, follow...)
	testenv.Equal(t, "after a restart", nodes[2].visit(http.MethodPost, "/c").header.Get("Weir-Cause"), "forced")
	testenv.Equal(t, "a fresh copy meanwhile", nodes[2].visit(http.MethodGet, "/a").String(), "200 cache v2")
	p.weir(operator, "gateway", "route", "all", "auto")
	p.weir(operator, "gateway", "breaker", "shop", "open", "--for", "1s", "--reason", "a deploy")
	for _, entry := range []string{"force_set", "force_ended", "force_expired", "route_degraded", "cache_purged"} {
		testenv.Eventually(t, entry+" to be audited", func() bool { return strings.Contains(p.weir(operator, "audit"), entry) })
	}
	nodes[2].awaitPage("/b", "200 origin")

	redis.Stop(os.Kill)
	for _, n := range nodes {
		n.awaitLog("cache_failing")
		testenv.Equal(t, "a miss without Redis", n.visit(http.MethodGet, "/new").status, http.StatusOK)
		testenv.Equal(t, "a hit without Redis", n.visit(http.MethodGet, "/new").header.Get("Weir-Source"), "cache")
	}
	testenv.Equal(t, "the status", strings.Contains(p.weir(operator, "gateway", "status"), "shared cache: down"), true)
}

func TestNginxCachesAndRevalidatesInFront(t *testing.T) {
	t.Parallel()
	var calls, version atomic.Int64
	var down atomic.Bool
	backend := startBackend(t, func(w http.ResponseWriter, r *http.Request) {
		calls.Add(1)
		if down.Load() {
			w.WriteHeader(http.StatusBadGateway)
			return
		}
		body := fmt.Sprint("v", version.Load(), r.Header.Get("X-User"), r.Header.Get("Cookie"))
		w.Header().Set("ETag", `"`+body+`"`)
		http.ServeContent(w, r, "", time.Time{}, strings.NewReader(body))
	})
	routes := "{match: {path: /brief}, upstream: shop, cache: {ttl: 2s, stale_for: 1h}}, {upstream: shop, cache: {ttl: 1h}}"
	n := startNode(t, t.TempDir(), append(gatewayFlags(t, backend, routes), "--policy", testenv.File(t, "p.yaml", "attributes: {user: {header: X-User}}\nlimits: []"))...)
	address := startCDN(t, n)
	get := func(path string, headers ...string) string {
		got := visit(t, "127.0.0.1", http.MethodGet, address, path, headers...)
		return got.header.Get("X-Cache") + " " + got.body
	}
	await := func(path, want string) {
		t.Helper()
		testenv.Eventually(t, want, func() bool { time.Sleep(50 * time.Millisecond); return get(path) == want })
	}
	await("/a", "MISS v0")
	testenv.Equal(t, "again", get("/a"), "HIT v0")
	testenv.Equal(t, "calls", calls.Load(), 1)
	for range 2 {
		testenv.Equal(t, "a user's", get("/a", "X-User", "-ann"), "MISS v0-ann")
		testenv.Equal(t, "with a cookie", get("/a", "Cookie", "-bo"), "MISS v0-bo")
	}
	testenv.Equal(t, "after those", get("/a"), "HIT v0")

	await("/brief", "REVALIDATED v0")
	version.Add(1)
	await("/brief", "HIT v1")
	down.Store(true)
	testenv.Eventually(t, "a stale copy", func() bool {
		return visit(t, "127.0.0.1", http.MethodGet, address, "/brief").String() == "200 stale v1"
	})
	testenv.Equal(t, "which nginx has not kept", get("/brief"), "EXPIRED v1")
	version.Add(1)
	down.Store(false)
	await("/brief", "HIT v2")
}

func TestTheGatewayWithTLSReloadsAndShutsDownGracefully(t *testing.T) {
	t.Parallel()
	cert, key := testenv.Certificate(t)
	arrived, release := make(chan struct{}), make(chan struct{})
	backend := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.URL.Path == "/base/slow" {
			close(arrived)
			<-release
		}
		fmt.Fprint(w, r.Proto, " ", r.URL.Path, " ", r.Header.Get("X-Forwarded-Proto"))
	}))
	pair, _ := tls.LoadX509KeyPair(cert, key)
	backend.EnableHTTP2, backend.TLS = true, &tls.Config{Certificates: []tls.Certificate{pair}}
	backend.StartTLS()
	defer backend.Close()
	source := func(base string) string {
		return fmt.Sprintf("upstreams: {u: {url: %q, tls: {ca: %q}}}\nroutes: [{upstream: u}]", backend.URL+base, cert)
	}
	file := testenv.File(t, "gateway.yaml", source(""))
	n := startNode(t, t.TempDir(), "--gateway", file, "--gateway-listen", "127.0.0.1:0", "--gateway-tls-cert", cert, "--gateway-tls-key", key)
	trust, _ := tlsconfig.Client(cert, "", "")
	client := &http.Client{Transport: &http.Transport{TLSClientConfig: trust, ForceAttemptHTTP2: true}}
	defer client.CloseIdleConnections()
	get := func(path string) string {
		response, err := client.Get(n.listener("gateway") + path)
		if err != nil {
			return err.Error()
		}
		defer response.Body.Close()
		body, _ := io.ReadAll(response.Body)
		return response.Proto + " " + string(body)
	}
	testenv.Equal(t, "at first", get("/a"), "HTTP/2.0 HTTP/2.0 /a https")
	testenv.Equal(t, "writing", os.WriteFile(file, []byte("routes: [{upstream: u}]"), 0o600), nil)
	n.awaitLog("gateway_rejected")
	testenv.Equal(t, "with a faulty file", get("/a"), "HTTP/2.0 HTTP/2.0 /a https")
	testenv.Equal(t, "writing", os.WriteFile(file, []byte(source("/base/")), 0o600), nil)
	testenv.Eventually(t, "the reload", func() bool { return strings.Count(n.Output(), "gateway_loaded") == 2 })

	slow := make(chan string)
	go func() { slow <- get("/slow") }()
	<-arrived
	n.Signal(syscall.SIGTERM)
	n.awaitLog("shutting_down")
	close(release)
	testenv.Equal(t, "a request in progress", <-slow, "HTTP/2.0 HTTP/2.0 /base/slow https")
	testenv.Eventually(t, "the node to end", n.Exited)
	testenv.Equal(t, "the exit code", n.Stop(os.Kill), 0)
}
