package gateway

import (
	"context"
	"fmt"
	"net/http"
	"sync"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/limit/policy"
)

func TestWhatARouteRequiresIsPrivateToACDN(t *testing.T) {
	r := newRig(t, "", `{upstream: shop, require: key, cache: {ttl: 1min, public: true}}`, "attributes: {key: {header: X-Key, secret: true}}")
	r.want("200 origin shop1", "GET /", "X-Key", "a")
	r.expect("Cache-Control", r.lifetime(r.want("200 cache shop1", "GET /", "X-Key", "b"), time.Minute), "private, max-age=N")
}

func TestDeclaringAnAttributeEndsItsLeak(t *testing.T) {
	r := newRig(t, "", cached, "")
	r.want("200 origin shop1", "GET /me", "X-User", "alice")
	p, _ := policy.Parse([]byte("attributes: {user: {header: X-User}}\nlimits: []"))
	r.check(r.Policy.Set(p))
	r.want("200 origin shop2", "GET /me")
	r.want("200 cache shop2", "GET /me", "X-User", "alice", "Connection", "X-User")
	r.want("200 origin shop3", "GET /me", "X-User", "alice")
}

func TestACacheFailsNoSlowAnswerThatWouldPassWithoutIt(t *testing.T) {
	r := newRig(t, "timeout: 2s, adaptive: false", cached, "")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		if request.URL.Path == "/private" {
			time.Sleep(1100 * time.Millisecond)
			w.Header().Set("Cache-Control", "private")
			fmt.Fprint(w, "xxxxxxxxxx")
			return
		}
		w.Header().Set("Content-Length", "10")
		for range 10 {
			fmt.Fprint(w, "x")
			_ = http.NewResponseController(w).Flush()
			if request.URL.Path == "/stalled" {
				hang(w, request)
			}
			time.Sleep(250 * time.Millisecond)
		}
	})
	var callers sync.WaitGroup
	for _, path := range []string{"/private", "/private", "/private", "/drip", "/drip"} {
		callers.Go(func() { r.want("200 origin xxxxxxxxxx", "GET "+path) })
	}
	r.want("503 error timeout", "GET /stalled")
	callers.Wait()
}

func TestAWriteWithNoAnswerStillDeletes(t *testing.T) {
	r := newRig(t, "", `{match: {method: GET}, upstream: shop, cache: {ttl: 1h}}, {upstream: backup}`, "")
	r.send("GET /a")
	ctx, leave := context.WithCancel(t.Context())
	commit := make(chan struct{})
	r.backup.serve(func(http.ResponseWriter, *http.Request) { leave(); <-commit })
	r.do(r.request("PUT /a", nil).WithContext(ctx))
	time.Sleep(100 * time.Millisecond)
	r.want("200 cache shop1", "GET /a")
	close(commit)
	r.await("200 origin shop2", "GET /a")

	r.backup.serve(hangUp)
	r.want("503 error unreachable", "PUT /a")
	r.want("200 origin shop3", "GET /a")
}

func TestNoCacheInFrontMayShareWhatTheGatewayDoesNotStore(t *testing.T) {
	r := newRig(t, "", `{match: {path: /own}, upstream: shop, require: [key]}, {upstream: shop, cache: {max_body: 1}}`, "attributes: {key: {header: X-Key, secret: true}}")
	r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Cache-Control", "max-age=60")
		fmt.Fprint(w, "too large")
	})
	r.expect("with require", r.send("GET /own", "X-Key", "k").Get("Cache-Control"), "private, max-age=60")
	r.expect("too large to store", r.send("GET /other").Get("Vary"), "X-Key, Authorization, Cookie, X-Api-Key")
}

func TestACacheIsClearedWhenAReloadHidesWritesFromIt(t *testing.T) {
	const whole = `{name: a, match: {path: "/*"}, upstream: shop, cache: {ttl: 1h}}`
	r := newRig(t, "", whole, "")
	for _, meanwhile := range []string{`{name: a, upstream: shop}`, `{name: a, match: {path: /b}, upstream: shop, cache: {ttl: 1h}}, {upstream: shop}`} {
		r.send("GET /a")
		r.check(r.Load(r.parse("", meanwhile)))
		r.send("PUT /a")
		r.check(r.Load(r.parse("", whole)))
		r.expect(meanwhile, r.send("GET /a").Get(pipeline.SourceHeader), "origin")
	}
}
