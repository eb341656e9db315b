package gateway

import (
	"context"
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/testenv"
)

const (
	withoutStatic = `{name: a, upstream: shop, cache: {ttl: 1h}, fallback: {stale: true, backup: backup, message: Back soon.}}`
	allFallbacks  = `{name: a, upstream: shop, cache: {ttl: 1h}, fallback: {stale: true, backup: backup, static: {body: none}}}`
)

// oldCopy stores an answer that is stale at once.
func (r *rig) oldCopy(path string, headers ...string) {
	r.shop.answer(200, "Age", "3700")
	r.send("GET "+path, headers...)
}

func TestEachFallbackInTurn(t *testing.T) {
	for cause, failure := range map[string]http.HandlerFunc{"timeout": hang, "unreachable": hangUp, "upstream_error": func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusInternalServerError) }} {
		t.Run(cause, func(t *testing.T) {
			r := newRig(t, "timeout: 1s", allFallbacks, "")
			r.want("200 origin shop1", "GET /fresh")
			r.oldCopy("/a")
			r.shop.serve(failure)
			r.want("200 cache shop1", "GET /fresh")
			stale := r.want("200 stale "+cause+" 2", "GET /a")
			r.expect("its age and Cache-Control", fmt.Sprint(stale.Get("Age")[:3], " ", stale.Get("Cache-Control")), "370 no-store")

			_, err := r.Purge(t.Context(), "me", gatewayapi.Purge{Paths: []string{"/a"}})
			r.check(err)
			r.expect("a backup's age", r.want("200 backup "+cause+" backup1", "GET /a").Get("Age"), 0)
			r.backup.serve(failure)
			r.want("200 static "+cause+" none", "GET /a")
			r.check(r.Load(r.parse("timeout: 1s", withoutStatic)))
			last := r.want("503 error "+cause, "GET /a")
			r.expect("its words", strings.Contains(last.body, "Back soon.") && !strings.Contains(last.body, "127.0.0.1") && last.Get("Retry-After") == "1", true)

			r.shop.answer(200)
			r.await("200 origin", "GET /a")
			r.awaitEvent("route_degraded[route=a source=stale cause=" + cause)
			r.table.Load().routes.Routes[0].Tally.EndEpisode(time.Nanosecond)
			r.awaitEvent("for_" + cause + "=4 from_backup=1 from_error=1 from_stale=1 from_static=1")
		})
	}
}

func TestARoutesTimeoutLeavesTheBackupTime(t *testing.T) {
	r := newRig(t, "timeout: 10min", `{upstream: shop, timeout: 3s, fallback: {backup: backup}}`, "")
	r.shop.serve(hang)
	r.want("200 backup timeout backup1", "GET /")
	r.backup.serve(hang)
	r.want("503 error timeout", "GET /")
}

func TestWithoutAFallbackAnUpstreamsErrorIsPassedOnAndNeverStored(t *testing.T) {
	r := newRig(t, "", `{upstream: shop, cache: {ttl: 1h, stale_for: 1h}}`, "")
	r.oldCopy("/old")
	r.shop.answer(500, "Cache-Control", "max-age=60")
	r.want("500 origin 2", "GET /a")
	r.want("500 origin 3", "POST /a")
	r.want("200 stale upstream_error 1", "GET /old")
	r.shop.answer(200)
	r.want("200 origin 5", "GET /a")
}

func TestAnOpenBreakerLetsOnlyProbesThrough(t *testing.T) {
	r := newRig(t, "breaker: {error_ratio: 50%, min_calls: 10, window: 10min, open_for: 10min, probes: 2}", `{upstream: shop, fallback: true}`, "")
	r.shop.serve(hang)
	for i := range int64(20) {
		ctx, cancel := context.WithCancel(t.Context())
		go func() {
			testenv.Eventually(t, "the call", func() bool { return r.shop.calls.Load() > i })
			cancel()
		}()
		r.do(r.request("GET /", nil).WithContext(ctx))
	}
	r.shop.answer(503)
	for range 10 {
		r.want("503 error upstream_error", "GET /")
	}
	for range 20 {
		r.expect("Retry-After", r.want("503 error breaker_open", "POST /").Get("Retry-After"), 60)
	}
	r.expect("calls", r.shop.calls.Load(), 30)
	r.awaitEvent("breaker_opened[upstream=shop]")

	// A force that ends stands in for the ten minutes.
	release, refused := make(chan struct{}), atomic.Int64{}
	r.shop.serve(func(http.ResponseWriter, *http.Request) { <-release })
	r.SetForces([]fleet.Force{{Upstream: "shop", State: fleet.Open, Expires: time.Now().Add(time.Hour)}})
	r.SetForces(nil)
	var callers sync.WaitGroup
	for range 20 {
		callers.Go(func() {
			if r.send("GET /").status == 503 {
				refused.Add(1)
			}
		})
	}
	testenv.Eventually(t, "all but the probes to be refused", func() bool { return refused.Load() == 18 && r.shop.calls.Load() == 32 })
	close(release)
	callers.Wait()
	r.want("200 origin", "GET /")
	r.awaitEvent("breaker_closed[upstream=shop]")
}

func TestABreakerRecoversByItselfAndOutlastsAReload(t *testing.T) {
	const shop = "breaker: {error_count: 1, open_for: 3s, probes: 1}"
	r := newRig(t, shop, `{upstream: shop}`, "")
	r.shop.answer(502)
	r.want("502 origin 1", "GET /")
	r.check(r.Load(r.parse(shop, `{name: renamed, upstream: shop}`)))
	r.expect("after a reload", r.Status().Upstreams[2].Breaker, "open")
	r.shop.answer(200)
	r.await("200 origin 2", "GET /")
	r.expect("in the end", r.Status().Upstreams[2].Breaker, "closed")
}

func TestARequestThatMayHaveHadAnEffectIsNotSentAgain(t *testing.T) {
	r := newRig(t, "timeout: 1s", `{match: {path: /dead}, upstream: dead, fallback: {backup: backup}}, `+allFallbacks, "")
	r.backup.serve(func(w http.ResponseWriter, request *http.Request) {
		n, _ := io.Copy(io.Discard, request.Body)
		fmt.Fprint(w, n)
	})
	small, large := strings.Repeat("x", pipeline.SmallBody), strings.Repeat("x", pipeline.SmallBody+1)
	for _, failure := range []http.HandlerFunc{hang, hangUp, func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(http.StatusServiceUnavailable) }} {
		r.shop.serve(failure)
		for call, body := range map[string]string{"POST /": small, "PUT /": large, "DELETE /": "", "GET /": large} {
			if got := r.do(r.request(call, strings.NewReader(body))); call != "GET /" && (got.status != 503 || got.Get("Retry-After") != "") {
				t.Errorf("%s: got %v, %v", call, got, got.Header)
			}
		}
	}
	r.expect("calls to the backup", r.backup.calls.Load(), 0)
	r.expect("a read", r.do(r.request("GET /", strings.NewReader(small))), "200 backup upstream_error 65536")
	r.expect("a write that had no connection", r.do(r.request("POST /dead", strings.NewReader(small))), "200 backup unreachable 65536")
	r.expect("a large one", r.do(r.request("POST /dead", strings.NewReader(large))), "200 backup unreachable 65537")
}

func TestOverALimit(t *testing.T) {
	r := newRig(t, "", `{name: a, match: {path: /a/*}, upstream: shop, on_limit: fallback, cache: {ttl: 1h}, fallback: {stale: true, backup: backup}},
  {name: b, match: {path: /b}, upstream: shop, on_limit: fallback, fallback: {static: {body: none}}}, {name: c, upstream: shop, cache: {ttl: 1h}}`,
		"limits: [{name: l, per: route, rate: 2/day, algorithm: token_bucket}]")
	r.expect("RateLimit", r.want("200 origin shop1", "GET /a/fresh").Get("RateLimit")[:8], `"l";r=1;`)
	r.oldCopy("/a/old")
	r.expect("Retry-After on a 200", r.want("200 cache limit shop1", "GET /a/fresh").Get("Retry-After"), "")
	r.want("200 stale limit 2", "GET /a/old")
	r.expect("a denial has Retry-After", r.want("429", "GET /a/other").Get("Retry-After") != "", true)
	for _, call := range []string{"GET /b", "GET /b", "GET /c", "GET /c"} {
		r.send(call)
	}
	r.want("200 static limit none", "GET /b")
	r.want("429", "POST /b")
	r.want("429", "GET /c")
	r.expect("calls", fmt.Sprint(r.shop.calls.Load(), r.backup.calls.Load()), "6 0")
}

func TestForces(t *testing.T) {
	r := newRig(t, "", allFallbacks, "")
	r.send("GET /fresh")
	soon := time.Now().Add(time.Hour)
	r.SetForces([]fleet.Force{{Route: "a", State: fleet.Degraded, Expires: soon}})
	r.check(r.Load(r.parse("", allFallbacks)))
	r.want("200 cache shop1", "GET /fresh")
	r.want("200 backup forced backup1", "POST /x")
	r.SetForces([]fleet.Force{{Upstream: "shop", State: fleet.Open, Expires: soon}})
	r.want("200 backup breaker_open backup2", "GET /x")
	r.SetForces([]fleet.Force{{Upstream: "shop", State: fleet.Open, Expires: time.Now().Add(50 * time.Millisecond)}})
	r.await("200 origin shop2", "GET /x")

	r.check(r.Load(r.parse("breaker: {error_count: 1}", `{upstream: shop}`)))
	r.SetForces([]fleet.Force{{Upstream: "shop", State: fleet.Closed, Expires: soon}})
	r.shop.answer(500)
	r.want("500 origin 3", "GET /")
	r.want("500 origin 4", "GET /")
}

func TestAnIdempotencyKeyDoesNotSendAWriteAgain(t *testing.T) {
	r := newRig(t, "", `{upstream: shop}`, "")
	for _, body := range []string{"", "pay"} {
		r.shop.answer(204)
		r.send("GET /") // this leaves a connection to be used again
		r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
			r.expect("the key", request.Header.Get("Idempotency-Key"), "k")
			hangUp(w, request)
		})
		r.shop.calls.Store(0)
		r.expect("the answer", r.do(r.request("POST /", strings.NewReader(body), "Idempotency-Key", "k")), "503 error unreachable")
		r.expect("calls", r.shop.calls.Load(), 1)
	}
}
