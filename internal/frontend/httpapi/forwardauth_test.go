package httpapi

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

func TestForwardAuthIsClosedToWebPages(t *testing.T) {
	r := newRig(t, "{name: a, rate: 1/h}", Options{}, nil)
	testenv.Equal(t, "a page's image", r.send(http.MethodGet, "/v1/auth", "", "Sec-Fetch-Site", "cross-site").status, 403)
	rebound, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, r.server.URL+"/v1/auth", nil)
	rebound.Host, rebound.Header["X-Forwarded-Uri"] = strings.Replace(rebound.Host, "127.0.0.1", "page.test", 1), []string{"/"}
	testenv.Equal(t, "a page whose name resolves to loopback", r.do(rebound).status, 403)
	testenv.Equal(t, "a proxy", r.send(http.MethodGet, "/v1/auth", "", "Sec-Fetch-Site", "cross-site", "X-Forwarded-Uri", "/").status, 200)

	locked := newRig(t, "", Options{Guard: Guard{Token: "s"}}, nil)
	testenv.Equal(t, "a proxy with no token", locked.send(http.MethodGet, "/v1/auth", "", "X-Forwarded-Uri", "/").status, 401)
}

func TestForwardAuthWaitsOutADelayAndTakesNoPermit(t *testing.T) {
	r := newRig(t, "{name: a, match: {path: /a}, rate: 10/s, algorithm: leaky_bucket}, {name: b, concurrency: 1}", Options{}, nil)
	start := time.Now()
	for range 2 {
		testenv.Equal(t, "status", r.send(http.MethodGet, "/v1/auth", "", "X-Forwarded-Uri", "/a").status, 200)
	}
	testenv.Equal(t, "the second waited", time.Since(start) >= 100*time.Millisecond, true)
	testenv.Equal(t, "with no path", r.send(http.MethodGet, "/v1/auth", "").status, 400)
	testenv.Equal(t, "the permit is free", r.check("{}").Allowed, true)
	testenv.Equal(t, "while it is held", r.send(http.MethodGet, "/v1/auth/nginx", "", "X-Forwarded-Uri", "/").header.Get("Weir-Status"), "429")
}
