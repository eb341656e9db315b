package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

// startEnvoy runs the example's config on other ports, with a timeout that suits a slow machine, and
// with an admin listener. It returns the addresses of the proxy and of that listener.
func startEnvoy(t *testing.T, program, weir, backend string) (proxy, admin string) {
	port := func(address string) string {
		_, number, _ := net.SplitHostPort(address)
		return "port_value: " + number
	}
	example := string(must(os.ReadFile(filepath.Join("..", "examples", "envoy", "envoy.yaml")))(t))
	config := strings.NewReplacer("port_value: 8000", "port_value: 0", "port_value: 8081", port(weir), "port_value: 9000", port(backend), "timeout: 0.05s", "timeout: 60s").Replace(example)
	config += "admin: {address: {socket_address: {address: 127.0.0.1, port_value: 0}}}\n"
	adminFile := filepath.Join(t.TempDir(), "admin")
	process := testenv.Start(t, exec.Command(program, "--config-path", testenv.File(t, "envoy.yaml", config), "--admin-address-path", adminFile, "--concurrency", "1", "--disable-hot-restart", "--log-level", "warn"))
	testenv.Eventually(t, "Envoy to be ready", func() bool {
		if process.Exited() {
			t.Fatal("Envoy did not start")
		}
		content, _ := os.ReadFile(adminFile)
		admin = string(content)
		return admin != "" && visit(t, "127.0.0.1", http.MethodGet, admin, "/ready").status == http.StatusOK
	})
	_, proxy, _ = strings.Cut(strings.TrimSpace(visit(t, "127.0.0.1", http.MethodGet, admin, "/listeners").body), "::")
	return proxy, admin
}

func TestEnvoysRateLimitFilter(t *testing.T) {
	t.Parallel()
	program := testenv.Program(t, "envoy")
	backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, "backend") }))
	defer backend.Close()
	n := startNode(t, t.TempDir(), "--grpc-max-connection-age", "100ms", "--policy", testenv.File(t, "p.yaml", `limits:
  - {name: api, match: {path: /api/*}, per: [ip], rate: 3/h}
  - {name: tally, match: {path: /load}, rate: 1000000/day, algorithm: fixed_window}`))
	proxy, admin := startEnvoy(t, program, n.address("grpc"), backend.Listener.Addr().String())
	get := func(from, path string) string {
		got := visit(t, from, http.MethodGet, proxy, path)
		quota, _, _ := strings.Cut(got.header.Get("RateLimit"), ";t=")
		return fmt.Sprint(got.status, " ", quota, " ", got.body == "backend", " ", got.header.Get("Retry-After") != "")
	}

	for _, want := range []string{`200 "api";r=2 true false`, `200 "api";r=1 true false`, `200 "api";r=0 true false`, `429 "api";r=0 false true`} {
		testenv.Equal(t, "one client", get("127.0.0.2", "/api/x"), want)
	}
	testenv.Equal(t, "another client", get("127.0.0.3", "/api/x"), `200 "api";r=2 true false`)

	// The example sets failure_mode_deny, so a check that a GOAWAY cuts off fails its request.
	goAways := func() int {
		_, text, _ := strings.Cut(visit(t, "127.0.0.1", http.MethodGet, admin, "/stats?filter=cluster.weir.upstream_cx_close_notify").body, ": ")
		return must(strconv.Atoi(strings.TrimSpace(text)))(t)
	}
	testenv.AvoidMidnight()
	client := &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 8}}
	defer client.CloseIdleConnections()
	var sent atomic.Int64
	var isDone atomic.Bool
	var callers sync.WaitGroup
	stop := func() {
		isDone.Store(true)
		callers.Wait()
	}
	defer stop()
	for range 8 {
		callers.Go(func() {
			for !isDone.Load() && !t.Failed() {
				sent.Add(1)
				response, err := client.Get("http://" + proxy + "/load")
				if err != nil {
					t.Error(err)
					return
				}
				_, _ = io.Copy(io.Discard, response.Body)
				_ = response.Body.Close()
				testenv.Equal(t, "a request while connections age", response.StatusCode, http.StatusOK)
			}
		})
	}
	before := goAways()
	testenv.Eventually(t, "Envoy to get 20 GOAWAY frames", func() bool { return t.Failed() || goAways() >= before+20 })
	stop()
	testenv.Equal(t, "each request counted once", get("127.0.0.1", "/load"), fmt.Sprintf(`200 "tally";r=%d true false`, 1_000_000-sent.Load()-1))

	testenv.Equal(t, "the exit code", n.Stop(syscall.SIGTERM), 0)
	testenv.Equal(t, "without Weir", get("127.0.0.1", "/load"), "500  false false")
}
