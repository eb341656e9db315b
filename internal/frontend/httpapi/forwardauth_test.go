package httpapi_test

import (
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/frontend/httpapi"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/testenv/httpapitest"
)

func TestForwardAuthIsClosedToWebPages(t *testing.T) {
	r := httpapitest.NewRig(t, "{name: a, rate: 1/h}", httpapi.Options{}, nil)
	testenv.Equal(t, "a page's image", r.Send(http.MethodGet, "/v1/auth", "", "Sec-Fetch-Site", "cross-site").Status, 403)
	rebound, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, r.URL+"/v1/auth", nil)
	rebound.Host, rebound.Header["X-Forwarded-Uri"] = strings.Replace(rebound.Host, "127.0.0.1", "page.test", 1), []string{"/"}
	testenv.Equal(t, "a page whose name resolves to loopback", r.Do(rebound).Status, 403)
	testenv.Equal(t, "a proxy", r.Send(http.MethodGet, "/v1/auth", "", "Sec-Fetch-Site", "cross-site", "X-Forwarded-Uri", "/").Status, 200)

	locked := httpapitest.NewRig(t, "", httpapi.Options{Guard: httpapi.Guard{Token: "s"}}, nil)
	testenv.Equal(t, "a proxy with no token", locked.Send(http.MethodGet, "/v1/auth", "", "X-Forwarded-Uri", "/").Status, 401)
}

func TestForwardAuthWaitsOutADelayAndTakesNoPermit(t *testing.T) {
	r := httpapitest.NewRig(t, "{name: a, match: {path: /a}, rate: 10/s, algorithm: leaky_bucket}, {name: b, concurrency: 1}", httpapi.Options{}, nil)
	start := time.Now()
	for range 2 {
		testenv.Equal(t, "status", r.Send(http.MethodGet, "/v1/auth", "", "X-Forwarded-Uri", "/a").Status, 200)
	}
	testenv.Equal(t, "the second waited", time.Since(start) >= 100*time.Millisecond, true)
	testenv.Equal(t, "with no path", r.Send(http.MethodGet, "/v1/auth", "").Status, 400)
	testenv.Equal(t, "the permit is free", r.Check("{}").Allowed, true)
	testenv.Equal(t, "while it is held", r.Send(http.MethodGet, "/v1/auth/nginx", "", "X-Forwarded-Uri", "/").Header.Get("Weir-Status"), "429")
}
