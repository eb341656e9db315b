package e2e

import (
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

const loginPolicy = `
trusted_proxies: [127.0.0.1]
attributes: {user: {json: username}}
limits: [{name: logins, match: {path: /login}, per: user, rate: 2/h}]`

func TestAProxyThatSendsNoBodyCannotPassALimitThatNeedsIt(t *testing.T) {
	t.Parallel()
	for name, args := range map[string][]string{"nginx": {"-e", "stderr", "-p", ".", "-c", "nginx.conf"}, "caddy": {"run"}} {
		t.Run(name, func(t *testing.T) {
			backend := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) {}))
			defer backend.Close()
			n := startNode(t, t.TempDir(), "--policy", testenv.File(t, "policy.yaml", loginPolicy))
			proxy := startProxy(t, name, args, strings.TrimPrefix(n.url, "http://"), backend.Listener.Addr().String())

			login := visit(t, "127.0.0.2", http.MethodPost, proxy, "/login")
			testenv.Equal(t, "a login", login.status, http.StatusUnsupportedMediaType)
			testenv.Equal(t, login.body, strings.Contains(login.body, "the proxy did not send the body"), true)
			n.awaitLog("body_not_sent")
			testenv.Equal(t, "the login page", visit(t, "127.0.0.2", http.MethodGet, proxy, "/login").status, http.StatusOK)
			testenv.Equal(t, "a POST elsewhere", visit(t, "127.0.0.2", http.MethodPost, proxy, "/upload").status, http.StatusOK)
		})
	}
}

func TestForwardAuthReadsABodyThatItIsSent(t *testing.T) {
	t.Parallel()
	n := startNode(t, t.TempDir(), "--policy", testenv.File(t, "policy.yaml", loginPolicy))
	ask := func(body string) int {
		request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, n.url+"/v1/auth", strings.NewReader(body))
		request.Header.Set("X-Forwarded-Method", http.MethodPost)
		request.Header.Set("X-Forwarded-Uri", "/login")
		response, err := http.DefaultClient.Do(request)
		if err != nil {
			t.Fatal(err)
		}
		defer response.Body.Close()
		return response.StatusCode
	}
	for _, want := range []int{http.StatusOK, http.StatusOK, http.StatusTooManyRequests} {
		testenv.Equal(t, "ann", ask(`{"username": "ann"}`), want)
	}
	testenv.Equal(t, "bob", ask(`{"username": "bob"}`), http.StatusOK)
	testenv.Equal(t, "padded", ask(`{"username": "ann"}`+strings.Repeat(" ", 64<<10)), http.StatusRequestEntityTooLarge)
}
