package e2e

import (
	"compress/gzip"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

// startCDN runs nginx with the shipped cdn.conf in front of the node's gateway.
func startCDN(t *testing.T, n *node) (address string) {
	example := readText(t, filepath.Join("..", "examples", "gateway", "cdn.conf"))
	address = testenv.FreeAddress(t)
	config := strings.NewReplacer("127.0.0.1:8888", address, "http://127.0.0.1:8000", n.listener("gateway")).Replace(example)
	dir := filepath.Dir(testenv.File(t, "weir.conf", config))
	testenv.Equal(t, "writing", os.WriteFile(filepath.Join(dir, "nginx.conf"), []byte(nginxMain), 0o600), nil)
	cmd := exec.Command(testenv.Program(t, "nginx"), "-e", "stderr", "-p", ".", "-c", "nginx.conf")
	cmd.Dir = dir
	testenv.Start(t, cmd)
	return address
}

func TestNginxKeepsApartWhatTheGatewayDoes(t *testing.T) {
	t.Parallel()
	backend := startBackend(t, func(w http.ResponseWriter, r *http.Request) {
		body := "for-" + r.Header.Get("X-Api-Key") + r.Header.Get("X-Token") + r.Header.Get("X-Forwarded-Prefix") + r.Header.Get("X-Original-Url")
		if r.Header.Get("Accept-Encoding") != "gzip" {
			fmt.Fprint(w, body)
			return
		}
		w.Header().Set("Content-Encoding", "gzip")
		packed := gzip.NewWriter(w)
		defer packed.Close()
		fmt.Fprint(packed, body)
	})
	policy := testenv.File(t, "p.yaml", "trusted_proxies: [127.0.0.1]\nlimits: []")
	n := startNode(t, t.TempDir(), append(gatewayFlags(t, backend, "{upstream: shop, cache: {ttl: 1h}}"), "--policy", policy)...)
	address := startCDN(t, n)
	// The client asks for gzip and unpacks it, unless it is given an Accept-Encoding.
	get := func(path string, headers ...string) string {
		got := visit(t, "127.0.0.1", http.MethodGet, address, path, headers...)
		return got.header.Get("X-Cache") + " " + got.body
	}
	testenv.Eventually(t, "nginx to keep a copy", func() bool { return get("/a") == "HIT for-" })
	testenv.Equal(t, "a client that cannot read gzip", get("/a", "Accept-Encoding", "identity"), "MISS for-")
	testenv.Equal(t, "a key after no one", get("/a", "X-API-Key", "alice"), "MISS for-alice")

	for range 2 {
		testenv.Equal(t, "one caller", get("/b", "X-Token", "alice"), "MISS for-alice")
		testenv.Equal(t, "another", get("/b", "X-Token", "bob"), "MISS for-bob")
		testenv.Equal(t, "no one", strings.Fields(get("/b"))[1], "for-")
	}
	for _, name := range []string{"X-Forwarded-Prefix", "X-Original-Url"} {
		get("/"+name, name, "/other")
		testenv.Equal(t, "after a request with "+name, strings.Fields(get("/" + name))[1], "for-")
	}
}

func infoOf(t *testing.T, server *testenv.Redis, name string) int {
	found := regexp.MustCompile(`\n` + name + `:(\d+)`).FindStringSubmatch(server.Text(t, "INFO"))
	return must(strconv.Atoi(found[1]))(t)
}

func TestTheGatewaysCacheLeavesTheCountersTheirRoom(t *testing.T) {
	t.Parallel()
	const maxmemory, size, reads = 20 << 20, 200_000, 120
	backend := startBackend(t, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, strings.Repeat("x", size)) })
	for _, where := range []string{"the store", "another database of it", "another server"} {
		t.Run(where, func(t *testing.T) {
			settings := []string{"--maxmemory", strconv.Itoa(maxmemory), "--maxmemory-policy", "allkeys-lru"}
			counters := testenv.StartRedis(t, settings...)
			flags := append(gatewayFlags(t, backend, "{name: all, upstream: shop, cache: {ttl: 1h}}"), "--store", counters.URL(), "--store-timeout", "20s")
			caches := counters
			switch where {
			case "another database of it":
				flags = append(flags, "--cache-store", "redis://"+counters.Address+"/1")
			case "another server":
				caches = testenv.StartRedis(t, settings...)
				flags = append(flags, "--cache-store", caches.URL())
			}
			flags = append(flags, "--policy", testenv.File(t, "p.yaml", "baseline: none\nlimits: [{name: once, match: {path: /once}, rate: 1/365day, algorithm: token_bucket}]"))
			nodes := []*node{startNode(t, t.TempDir(), flags...), startNode(t, t.TempDir(), flags...)}
			testenv.Equal(t, "the one request allowed", nodes[0].visit(http.MethodGet, "/once").status, http.StatusOK)

			var readers sync.WaitGroup
			for reader := range 4 {
				readers.Go(func() {
					for i := reader; i < reads; i += 4 {
						testenv.Equal(t, "a read", len(nodes[i%2].visit(http.MethodGet, fmt.Sprint("/big?", i)).body), size)
					}
				})
			}
			readers.Wait()
			testenv.Equal(t, "keys that the counters' Redis evicted", infoOf(t, counters, "evicted_keys"), 0)
			testenv.Equal(t, "the spent limit", nodes[1].visit(http.MethodGet, "/once").status, http.StatusTooManyRequests)
			testenv.Equal(t, "whether the cache took most of its Redis", infoOf(t, caches, "used_memory") > maxmemory/2, caches != counters)
		})
	}
}

func TestARestartThatHidWritesFromACacheClearsIt(t *testing.T) {
	t.Parallel()
	var version atomic.Int64
	backend := startBackend(t, func(w http.ResponseWriter, r *http.Request) {
		if r.Method == http.MethodPut {
			version.Add(1)
		}
		fmt.Fprint(w, "v", version.Load())
	})
	dir, server := t.TempDir(), testenv.StartRedis(t)
	runOnce := func(route, method string) string {
		n := startNode(t, dir, append(gatewayFlags(t, backend, route), "--store", server.URL(), "--store-timeout", "20s")...)
		defer n.Stop(syscall.SIGTERM)
		return n.visit(method, "/a").String()
	}
	const withCache, without = "{name: a, upstream: shop, cache: {ttl: 1h}}", "{name: a, upstream: shop}"
	testenv.Equal(t, "at first", runOnce(withCache, http.MethodGet), "200 origin v0")
	testenv.Equal(t, "after a plain restart", runOnce(withCache, http.MethodGet), "200 cache v0")
	testenv.Equal(t, "a write", runOnce(without, http.MethodPut), "200 origin v1")
	testenv.Equal(t, "with the cache back", runOnce(withCache, http.MethodGet), "200 origin v1")
}
