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
	"syscall"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

// The example's own config, with two locations that a site might add to it.
// The user is named because conda-forge's nginx, run as root, defaults to a group that Debian lacks.
const (
	nginxMain = `daemon off; master_process off; user root; pid nginx.pid; error_log stderr; events {}
http { access_log off; client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .; include weir.conf; }`
	nginxLocations = "location /denied-by-nginx { deny all; }\nlocation /api/moved { try_files /absent /api/new; }\nlocation / {"
)

// startProxy runs an example as it is, but for its ports.
func startProxy(t *testing.T, name string, args []string, weir, backend string) (address string) {
	program, dir := testenv.Program(t, name), t.TempDir()
	address = testenv.FreeAddress(t)
	ports := strings.NewReplacer("127.0.0.1:8080", weir, "127.0.0.1:9000", backend, ":8000", strings.TrimPrefix(address, "127.0.0.1"), "location / {", nginxLocations)
	files, _ := filepath.Glob(filepath.Join("..", "examples", name, "*"))
	for _, file := range files {
		content, err := os.ReadFile(file)
		testenv.Equal(t, "reading", err, nil)
		testenv.Equal(t, "writing", os.WriteFile(filepath.Join(dir, filepath.Base(file)), []byte(ports.Replace(string(content))), 0o600), nil)
	}
	testenv.Equal(t, "writing", os.WriteFile(filepath.Join(dir, "nginx.conf"), []byte(nginxMain), 0o600), nil)
	cmd := exec.Command(program, args...)
	cmd.Dir, cmd.Env = dir, []string{"HOME=" + dir}
	process := testenv.Start(t, cmd)
	testenv.Eventually(t, name+" to pass a request on", func() bool {
		return process.Exited() || visit(t, "127.0.0.1", http.MethodGet, address, "/").status == http.StatusOK
	})
	return address
}

type page struct {
	status int
	header http.Header
	body   string
}

// visit comes from a loopback address of its own, and sends the path as it is spelled.
func visit(t *testing.T, from, method, address, path string, headers ...string) page {
	dialer := &net.Dialer{LocalAddr: &net.TCPAddr{IP: net.ParseIP(from)}}
	request, _ := http.NewRequestWithContext(t.Context(), method, "http://"+address+path, strings.NewReader(strings.Repeat("x", len(method)-3)))
	for i := 0; i < len(headers); i += 2 {
		request.Header.Set(headers[i], headers[i+1])
	}
	response, err := (&http.Transport{DialContext: dialer.DialContext, DisableKeepAlives: true}).RoundTrip(request)
	if err != nil {
		return page{body: err.Error()}
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return page{response.StatusCode, response.Header, string(body)}
}

func TestProxyExamples(t *testing.T) {
	t.Parallel()
	for name, args := range map[string][]string{"nginx": {"-e", "stderr", "-p", ".", "-c", "nginx.conf"}, "caddy": {"run"}, "traefik": {"--configFile=traefik.yaml"}} {
		t.Run(name, func(t *testing.T) {
			backend := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if r.URL.Path == "/private" {
					w.WriteHeader(http.StatusForbidden)
				}
				body, _ := io.ReadAll(r.Body)
				fmt.Fprintf(w, "backend %s", body)
			}))
			defer backend.Close()
			policy, _ := filepath.Abs(filepath.Join("..", "examples", "policy.yaml"))
			n := startNode(t, t.TempDir(), "--policy", policy)
			proxy := startProxy(t, name, args, strings.TrimPrefix(n.url, "http://"), backend.Listener.Addr().String())

			for range 3 {
				got := visit(t, "127.0.0.2", http.MethodPost, proxy, "/api/moved?a=b", "Origin", "https://example.com", "Sec-Fetch-Site", "cross-site")
				testenv.Equal(t, "within the limit", fmt.Sprint(got.status, " ", got.body), "200 backend x")
			}
			for _, path := range []string{"/api/x", "/api/x.html", "//api/x", "/%61pi/x", "/a/../api/x", "/API/x", "/api;a=b/x", "/api%2Fx"} {
				got := visit(t, "127.0.0.2", http.MethodGet, proxy, path, "X-Forwarded-For", "192.0.2.1", "X-Forwarded-Uri", "/", "Weir-Status", "200")
				wait, _ := strconv.Atoi(got.header.Get("Retry-After"))
				if got.status != http.StatusTooManyRequests || wait < 1 || wait > 20 || got.header.Get("Content-Type") != "application/problem+json" ||
					!strings.Contains(got.body, `"violated-policies":["api"]`) || !strings.HasPrefix(got.header.Get("RateLimit"), `"api";r=0;`) {
					t.Errorf("%s: got %+v", path, got)
				}
			}
			testenv.Equal(t, "another client", visit(t, "127.0.0.3", http.MethodGet, proxy, "/api/x").status, http.StatusOK)
			own := visit(t, "127.0.0.2", http.MethodGet, proxy, "/private")
			testenv.Equal(t, "the backend's 403", fmt.Sprint(own.status, " ", own.body, own.header.Get("Retry-After")), "403 backend ")
			if name == "nginx" {
				testenv.Equal(t, "nginx's own 403", visit(t, "127.0.0.2", http.MethodGet, proxy, "/denied-by-nginx").status, http.StatusForbidden)
				testenv.Equal(t, "headers after a redirect", visit(t, "127.0.0.4", http.MethodGet, proxy, "/api/moved").header.Get("RateLimit"), `"api";r=2;t=20`)
			}
			n.Stop(syscall.SIGTERM)
			testenv.Equal(t, "without Weir, nothing passes", visit(t, "127.0.0.3", http.MethodGet, proxy, "/").status >= 500, true)
		})
	}
}
