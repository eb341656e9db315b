package gateway

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/testenv"
)

const cached = `{name: a, upstream: shop, cache: {ttl: 1h, stale_for: 1h, max_body: 1KiB}}`

func TestWhatIsStored(t *testing.T) {
	r := newRig(t, "", cached, "")
	for i, c := range []struct {
		stored  bool
		status  int
		headers []string
	}{
		{true, 200, nil}, {true, 404, nil}, {true, 301, nil}, {true, 302, []string{"Cache-Control", "max-age=60"}}, {false, 302, nil}, {false, 201, nil},
		{false, 200, []string{"Cache-Control", "private"}}, {false, 200, []string{"Cache-Control", "max-age=60", "Cache-Control", "No-Store"}},
		{false, 200, []string{"Cache-Control", `private="Set-Cookie", max-age=60`}}, {false, 200, []string{"Cache-Control", "max-age=x, public"}},
		{false, 200, []string{"Cache-Control", "no-cache"}}, {false, 200, []string{"Pragma", "no-cache"}}, {false, 200, []string{"Cache-Control", "max-age=0"}},
		{false, 200, []string{"Expires", "0"}}, {false, 200, []string{"Cache-Control", "max-age=60", "Age", "61"}},
		{false, 200, []string{"Cache-Control", "public, max-age=60", "Set-Cookie", "a=b"}}, {false, 200, []string{"Vary", "Accept, *"}},
		{false, 200, []string{"Content-Type", "text/event-stream"}}, {false, 200, []string{"Trailer", "Sum"}}, {false, 429, []string{"Cache-Control", "max-age=60"}},
		{false, 400, []string{"Cache-Control", "max-age=60"}}, {false, 403, []string{"Cache-Control", "max-age=60"}}, {false, 406, []string{"Cache-Control", "max-age=60"}},
	} {
		r.shop.answer(c.status, c.headers...)
		call := fmt.Sprint("GET /", i)
		first, second := r.send(call), r.send(call)
		if first.status != c.status || (first.body == second.body) != c.stored || (second.Get(pipeline.SourceHeader) == "cache") != c.stored {
			t.Errorf("%+v: got %v, then %v", c, first, second)
		}
	}
}

func TestOneUsersAnswerNeverReachesAnother(t *testing.T) {
	r := newRig(t, "", `{match: {path: /open}, upstream: shop, cache: {ttl: 1h, public: true}}, `+cached,
		"attributes: {key: {header: X-Key, secret: true}, user: {header: X-User}, team: {header: X-Team, from: proxy}}\ntrusted_proxies: [10.0.0.1]")
	callers := [][]string{
		nil, {"X-Key", "a"}, {"X-Key", "b"}, {"X-User", "a"}, {"X-Key", "a", "X-User", "a"}, {"Authorization", "a"}, {"Authorization", "b"},
		{"Host", "a.example"}, {"Host", "a.example:1"}, {"Accept-Language", "de"}, {"Accept-Language", "zh"}, {"Accept-Language", ""},
	}
	for round, source := range []string{"origin", "stale upstream_error"} {
		r.shop.answer(200, "Cache-Control", "public", "Vary", "Accept-Language", "Age", "3700")
		if round == 1 {
			r.shop.answer(500)
		}
		// Those that differ only by Vary come while the first of them is fresh.
		for i, headers := range callers[:9] {
			r.want(fmt.Sprint("200 ", source, " ", i+1), "GET /me", headers...)
		}
	}
	for _, stranger := range [][]string{{"X-Key", "c"}, {"Cookie", "a=b"}, {"Accept-Language", "de"}, {"Authorization", "c"}} {
		r.expect(fmt.Sprint(stranger), r.send("GET /me", stranger...).status, 500)
	}
	for _, spelling := range []string{"/me?", "/me?a", "/me/", "/%6De", "//me", "/ME"} {
		if got := r.send("GET " + spelling); got.status != 500 {
			t.Errorf("%s: got %v", spelling, got)
		}
	}

	r.shop.calls.Store(0)
	r.shop.answer(200, "Cache-Control", "public, s-maxage=60", "Vary", "Accept-Language")
	for _, source := range []string{"origin", "cache"} {
		for i, headers := range callers {
			got := r.want(fmt.Sprint("200 ", source, " ", i+1), "GET /fresh", headers...)
			r.expect("Cache-Control", got.Get("Cache-Control"), map[bool]string{true: "private", false: "public, s-maxage=60"}[i > 0 && i < 7])
		}
	}
	r.expect("with a cookie", r.want("200 origin 13", "GET /fresh", "Cookie", "a=b").Get("Cache-Control"), "private")
	r.expect("Vary", r.send("GET /fresh").Values("Vary"), "[Accept-Language, X-Key, X-User, X-Team, Authorization, Cookie]")

	r.shop.answer(200)
	r.want("200 origin 14", "GET /unsaid", "Authorization", "a")
	r.want("200 origin 15", "GET /unsaid", "Authorization", "a")
	r.want("200 origin 16", "GET /open", "Authorization", "a", "X-Key", "a")
	r.expect("a public answer", r.lifetime(r.want("200 cache 16", "GET /open", "Cookie", "a=b"), time.Hour), "max-age=N")
}

// crowd has callers ask while the upstream holds its answers, until it has that many calls.
func (r *rig) crowd(callers int, calls int64, answer http.HandlerFunc) (bodies map[string]int) {
	var mu sync.Mutex
	var all sync.WaitGroup
	bodies, first, rest := map[string]int{}, make(chan struct{}), make(chan struct{})
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		<-map[bool]chan struct{}{true: first, false: rest}[request.Header.Get("X-Caller") == "0"]
		answer(w, request)
	})
	for i := range callers {
		all.Go(func() {
			got := r.send("GET /crowd", "X-Caller", fmt.Sprint(i))
			mu.Lock()
			defer mu.Unlock()
			bodies[got.body]++
		})
		testenv.Eventually(r, "the first call", func() bool { return r.shop.calls.Load() > 0 })
	}
	time.Sleep(200 * time.Millisecond)
	close(first)
	testenv.Eventually(r, "the calls to be made together", func() bool { return r.shop.calls.Load() == calls })
	close(rest)
	all.Wait()
	return bodies
}

func TestCallersShareOnlyWhatCouldBeStored(t *testing.T) {
	for name, c := range map[string]struct {
		status        int
		header, value string
		distinct      int
	}{"public": {200, "X", "", 1}, "private": {200, "Cache-Control", "private", 20}, "cookie": {200, "Set-Cookie", "a=b", 20}, "error": {500, "X", "", 20}, "vary": {200, "Vary", "X-Caller", 20}} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, "adaptive: false", `{upstream: shop, cache: {ttl: 1h, ignore_headers: X-Caller}}`, "")
			bodies := r.crowd(20, int64(c.distinct), func(w http.ResponseWriter, request *http.Request) {
				w.Header().Set(c.header, c.value)
				w.WriteHeader(c.status)
				fmt.Fprint(w, request.Header.Get("X-Caller"))
			})
			r.expect("distinct answers", len(bodies), c.distinct)
		})
	}
}

func TestRevalidationConditionsAndRanges(t *testing.T) {
	r := newRig(t, "", cached, "")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("ETag", `"1"`)
		w.Header().Set("Cache-Control", "max-age=0")
		if request.Header.Get("If-None-Match") != "" {
			w.Header().Set("Cache-Control", "max-age=600")
		}
		http.ServeContent(w, request, "", time.Time{}, strings.NewReader("abcdef"))
	})
	r.want("206 origin bc", "GET /a", "Range", "bytes=1-2")
	r.expect("a miss", r.want("304 origin", "GET /a", "If-None-Match", `"1"`).Get("Cache-Status"), "weir; fwd=miss; stored; ttl=0")
	r.expect("a revalidation", r.want("200 cache abcdef", "GET /a").Get("Cache-Status")[:32], "weir; fwd=stale; fwd-status=304;")
	r.expect("a hit", r.want("200 cache abcdef", "GET /a", "If-None-Match", `"0"`).Get("Cache-Status")[:25], "weir; hit; detail=memory;")
	r.want("304 cache", "GET /a", "If-None-Match", `W/"1"`)
	r.want("206 cache bc", "GET /a", "Range", "bytes=1-2")
	r.expect("a HEAD's length", r.want("200 cache", "HEAD /a").Get("Content-Length"), 6)
	r.want("504 error", "GET /b", "Cache-Control", "only-if-cached")
	r.expect("calls", r.shop.calls.Load(), 3)
	r.want("200 cache abcdef", "GET /a", "Cache-Control", "no-cache")
	r.want("200 origin abcdef", "GET /a", "Cache-Control", "no-store")
	r.expect("calls", r.shop.calls.Load(), 5)
}

func TestWhatMayBeGivenStale(t *testing.T) {
	r := newRig(t, "", cached, "")
	for control, want := range map[string]int{
		"max-age=60": 200, "max-age=60, must-revalidate": 500, "s-maxage=60": 500, "s-maxage=60, stale-if-error=600": 200, "no-cache": 500, "max-age=0": 500,
	} {
		call := "GET /" + strings.ReplaceAll(control, " ", "")
		r.shop.answer(200, "Cache-Control", control, "Age", "100", "ETag", `"1"`)
		r.send(call)
		r.shop.answer(500)
		r.expect(control, r.send(call).status, want)
	}
	r.shop.answer(200, "Age", "7300", "ETag", `"1"`)
	r.send("GET /ancient")
	r.shop.answer(500)
	r.expect("past stale_for", r.send("GET /ancient").status, 500)

	r.shop.answer(200, "Cache-Control", "max-age=60, stale-while-revalidate=600", "Age", "100")
	old := r.send("GET /while").body
	r.shop.answer(200)
	r.want("200 stale "+old, "GET /while")
	r.await("200 cache", "GET /while")
}

func TestWritesDelete(t *testing.T) {
	r := newRig(t, "", `{match: {method: GET}, upstream: shop, cache: {ttl: 1h}}, {upstream: backup}`, "attributes: {user: {header: X-User}}")
	reads := [][]string{{"GET /a/1"}, {"GET /a/1?full", "X-User", "u"}, {"GET /a/2"}, {"GET /b"}}
	for _, c := range []struct {
		want, call string
		status     int
		headers    []string
	}{
		{"origin origin origin origin ", "POST /x", 200, nil},
		{"cache cache cache cache ", "PUT /a/1", 400, nil},
		{"origin origin cache cache ", "PATCH /a/%31/", 204, nil},
		{"cache cache origin origin ", "POST /a/", 201, []string{"Location", "2", "Content-Location", r.server.URL + "/b"}},
		{"cache cache cache cache ", "POST /x", 303, []string{"Location", "http://elsewhere.example/b"}},
	} {
		r.backup.answer(c.status, c.headers...)
		r.send(c.call)
		got := ""
		for _, read := range reads {
			got += r.send(read[0], read[1:]...).Get(pipeline.SourceHeader) + " "
		}
		r.expect(c.call, got, c.want)
	}
}

func TestLargeAndSlowBodiesStreamThrough(t *testing.T) {
	r := newRig(t, "", cached, "")
	for _, size := range []int{1024, 1025, 200_000} {
		for _, chunked := range []bool{false, true} {
			body := strings.Repeat("x", size)
			r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
				if !chunked {
					w.Header().Set("Content-Length", fmt.Sprint(size))
				}
				_ = http.NewResponseController(w).Flush()
				fmt.Fprint(w, body)
			})
			call := fmt.Sprint("GET /", size, "-", chunked)
			first, second := r.send(call), r.send(call)
			r.expect(call, fmt.Sprint(first.body == body, second.body == body, second.Get(pipeline.SourceHeader) == "cache"), fmt.Sprint(true, true, size <= 1024))
		}
	}
	more := make(chan struct{})
	r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprint(w, "a")
		_ = http.NewResponseController(w).Flush()
		<-more
		fmt.Fprint(w, "b")
	})
	response, err := r.open(r.request("GET /stream", nil))
	r.check(err)
	defer response.Body.Close()
	_, err = io.ReadFull(response.Body, make([]byte, 1))
	close(more)
	rest, _ := io.ReadAll(response.Body)
	r.expect("the stream", fmt.Sprint(err, string(rest)), "<nil>b")

	r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Length", "10")
		fmt.Fprint(w, "half")
	})
	r.want("503 error unreachable", "GET /cut")
	r.shop.handler.Store(nil)
	r.await("200 origin shop", "GET /cut")
}

func TestTheFilter(t *testing.T) {
	r := newRig(t, "", `{name: a, match: {path: "/p/{id}", method: GET}, upstream: shop, cache: {valid_ids: {file: ids}}}, {upstream: backup}`, "", "ids", "1\na b\n茶\n")
	r.awaitEvent("ids_loaded[route=a ids=3]")
	r.shop.answer(204)
	for _, id := range []string{"1", "a%20b", "%E8%8C%B6"} {
		r.want("204 origin", "GET /p/"+id)
	}
	r.backup.answer(201, "Location", "/p/3")
	for id, add := range map[string]func(){
		"2": func() { r.send("PUT /p/2") }, "4": func() { _, _ = r.AddIDs(t.Context(), gatewayapi.NewIDs{Route: "a", IDs: []string{"4"}}) },
		"5": func() { r.write("ids", "1\n5\n"); r.awaitEvent("ids=2") },
	} {
		r.want("404 cache", "GET /p/"+id)
		add()
		r.want("204 origin", "GET /p/"+id)
	}
	r.check(r.Load(r.parse("", `{name: a, match: {path: "/p/{id}"}, upstream: shop, cache: {valid_ids: {file: ids, reload: 1h}}}`)))
	r.await("404 cache", "GET /p/6")
	r.want("204 origin", "GET /p/3")
	r.write("ids", "Down for maintenance")
	r.awaitEvent("ids=1")
	r.want("204 origin", "GET /p/5")
	r.write("ids", "id,name\n1,tea\n")
	r.awaitEvent("ids_rejected[route=a error=line 1 is not one id")
	r.want("204 origin", "GET /p/6")
}
