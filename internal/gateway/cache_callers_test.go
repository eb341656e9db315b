package gateway

import (
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"
)

const hourCache = `{name: a, upstream: shop, cache: {ttl: 1h, stale_for: 1h}}`

// lifetime gives the page's Cache-Control, with N for a max-age in the last tenth of ttl.
func (r *rig) lifetime(p page, ttl time.Duration) string {
	before, number, _ := strings.Cut(p.Get("Cache-Control"), "max-age=")
	seconds, _ := strconv.ParseFloat(number, 64)
	if seconds < 0.9*ttl.Seconds() || seconds > ttl.Seconds() {
		return p.Get("Cache-Control")
	}
	return before + "max-age=N"
}

// echo answers with the value of a request's header, and with the given headers.
func (b *backend) echo(name string, headers ...string) {
	b.serve(func(w http.ResponseWriter, request *http.Request) {
		for i := 0; i < len(headers); i += 2 {
			w.Header().Add(headers[i], headers[i+1])
		}
		fmt.Fprint(w, "for-", request.Header.Get(name))
	})
}

func TestAHeaderOfAnyNameKeepsCallersApart(t *testing.T) {
	r := newRig(t, "", hourCache, "trusted_proxies: [127.0.0.1]")
	for _, name := range []string{"X-API-Key", "Zebra", "From", "x_token", "Sec-Token", "Cf-Access-Jwt-Assertion", "X-Forwarded-User", "X-B3-User"} {
		r.shop.echo(name)
		for _, order := range [][]string{{"alice", "bob", ""}, {"", "alice", "bob"}} {
			call := "GET /" + name + "/" + order[0]
			for _, source := range []string{"origin", "cache"} {
				for _, caller := range order {
					headers, control := []string{name, caller}, "private, max-age=N"
					if caller == "" {
						headers, control = nil, "max-age=N"
					}
					got := r.want("200 "+source+" for-"+caller, call, headers...)
					r.expect(call+" as "+caller, r.lifetime(got, time.Hour), control)
				}
			}
		}
	}
}

func TestNoWayToACopyLeadsToAnotherCallers(t *testing.T) {
	r := newRig(t, "", hourCache, "")
	r.shop.echo("X-Token", "Vary", "Accept-Language", "ETag", `"1"`)
	for _, source := range []string{"origin", "cache"} {
		for _, language := range []string{"de", "zh"} {
			for _, caller := range []string{"alice", "bob"} {
				r.want("200 "+source+" for-"+caller, "GET /me", "X-Token", caller, "Accept-Language", language)
			}
		}
	}
	r.want("206 cache bob", "GET /me", "X-Token", "bob", "Accept-Language", "zh", "Range", "bytes=4-")
	r.want("504 error", "GET /me", "X-Token", "eve", "Accept-Language", "de", "Cache-Control", "only-if-cached")
	r.want("200 origin", "HEAD /me", "X-Token", "eve", "Accept-Language", "de")
	r.send("PUT /me")
	r.want("200 origin for-bob", "GET /me", "X-Token", "bob", "Accept-Language", "zh")

	r.shop.echo("X-Token", "Age", "3700")
	for _, caller := range []string{"alice", "bob"} {
		r.want("200 origin for-"+caller, "GET /old", "X-Token", caller)
	}
	r.shop.answer(500)
	for _, caller := range []string{"alice", "bob"} {
		r.want("200 stale upstream_error for-"+caller, "GET /old", "X-Token", caller)
	}
	r.expect("a stranger", r.send("GET /old", "X-Token", "eve").status, 500)
	r.expect("no one", r.send("GET /old").status, 500)
}

func TestCallersWhoAskTogetherGetTheirOwnAnswers(t *testing.T) {
	r := newRig(t, "adaptive: false", hourCache, "")
	r.shop.echo("X-Token")
	var callers sync.WaitGroup
	for i := range 40 {
		callers.Go(func() {
			caller := strconv.Itoa(i % 10)
			for path := range 5 {
				r.expect("the answer", r.send(fmt.Sprint("GET /", path), "X-Token", caller).body, "for-"+caller)
			}
		})
	}
	callers.Wait()
}

func TestOrdinaryHeadersStillHit(t *testing.T) {
	r := newRig(t, "", `{upstream: shop, cache: {ttl: 1h, ignore_headers: [x-build]}}`,
		"attributes: {ip: {header: X-Peer, from: proxy}}\ntrusted_proxies: [127.0.0.1]")
	r.want("200 origin shop1", "GET /")
	for _, name := range strings.Fields(`User-Agent Accept Accept-Language Accept-Encoding Referer Origin DNT Priority
		Sec-Fetch-Site Sec-CH-UA-Platform Upgrade-Insecure-Requests Via X-Forwarded-For X-Real-IP CF-Ray CF-Connecting-IP
		CDN-Loop X-Amz-Cf-Id X-Amzn-Trace-Id traceparent tracestate baggage X-B3-TraceId X-Request-ID X-Build X-Peer
		Proxy-Connection`) {
		got := r.want("200 cache shop1", "GET /", name, "192.0.2.1")
		r.expect(name, r.lifetime(got, time.Hour), "max-age=N")
	}
	r.want("200 cache shop1", "GET /", "Forwarded", `for=192.0.2.1;proto=http, for="[2001:db8::1]:1"`)
}

func TestAPublicAnswerIsSharedWhateverTheUnknownHeaders(t *testing.T) {
	r := newRig(t, "", `{match: {path: /open}, upstream: shop, cache: {ttl: 1h, public: true}}, `+hourCache, "")
	for path, control := range map[string]string{"/open": "max-age=60", "/said": "public, max-age=60"} {
		r.shop.echo("X-Token", "Cache-Control", control)
		r.want("200 origin for-alice", "GET "+path, "X-Token", "alice")
		r.want("200 cache for-alice", "GET "+path)
		r.expect(path, r.want("200 cache for-alice", "GET "+path, "X-Token", "bob").Get("Cache-Control"), control)
	}
}

func TestNoLongerIgnoringAHeaderEndsItsLeak(t *testing.T) {
	r := newRig(t, "", `{name: a, upstream: shop, cache: {ttl: 1h, ignore_headers: X-Token}}`, "")
	r.want("200 origin shop1", "GET /me", "X-Token", "alice")
	r.check(r.Load(r.parse("", hourCache)))
	r.want("200 origin shop2", "GET /me")
}

func TestAHeaderThatChangesTheTargetStaysOutOfAPublicAnswer(t *testing.T) {
	r := newRig(t, "", `{upstream: shop, cache: {ttl: 1h, public: true}}`, "trusted_proxies: [127.0.0.1]")
	for _, name := range []string{"X-Original-Url", "X_original_url", "X-Http-Method-Override", "X-Forwarded-Scheme", "X-Forwarded-Prefix", "Forwarded"} {
		r.shop.echo(name)
		r.expect("Vary", r.want("200 origin for-host=other", "GET /"+name, name, "host=other").Get("Vary"), name)
		r.want("200 origin for-", "GET /"+name)
	}
	r.expect("behind a CDN", r.send("GET /plain", "X-Forwarded-Proto", "https", "X-Forwarded-Port", "443").Get("Vary"), "")

	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Access-Control-Allow-Origin", request.Header.Get("Origin"))
	})
	for _, site := range []string{"https://a.example", "https://b.example"} {
		got := r.send("GET /cors", "Origin", site)
		r.expect("the allowed site", got.Get("Access-Control-Allow-Origin")+" "+got.Get("Vary"), site+" Origin")
	}
}

func TestVaryHasWhatKeepsCopiesApart(t *testing.T) {
	r := newRig(t, "", `{match: {path: /open}, upstream: shop, cache: {ttl: 1h, public: true}}, `+hourCache, "")
	r.shop.answer(200, "Content-Encoding", "gzip", "ETag", `"1"`)
	for _, headers := range [][]string{nil, nil, {"If-None-Match", `"1"`}, {"Cache-Control", "no-store"}} {
		r.expect("a public route", r.send("GET /open", headers...).Get("Vary"), "Accept-Encoding")
		r.expect("another", r.send("GET /a", headers...).Get("Vary"), "Accept-Encoding, Authorization, Cookie, X-Api-Key")
	}
	r.shop.answer(200, "Cache-Control", "max-age=60", "Vary", "*")
	r.expect("a star", r.send("GET /star").Get("Vary"), "*")
	r.shop.answer(200, "Cache-Control", "max-age=60", "Cloudflare-Cdn-Cache-Control", "max-age=60", "Edge-Control", "max-age=60")
	for _, control := range []string{"no-store", "no-transform"} {
		got := r.send("GET /b", "X-Token", "alice", "Cache-Control", control)
		r.expect("a caller's Vary", got.Get("Vary"), "Authorization, Cookie, X-Token")
		r.expect("its lifetime", got.Get("Cache-Control"), "private, max-age=60")
		r.expect("a CDN's own", got.Get("Cloudflare-Cdn-Cache-Control")+got.Get("Edge-Control")+got.Get("X-Accel-Expires"), "")
	}
	r.expect("once a caller has come", r.send("GET /c").Get("Vary"), "Authorization, Cookie, X-Api-Key, X-Token")
	for i := range 50 {
		r.send("GET /b", fmt.Sprint("X-Header-With-A-Long-Name-", i), "1")
	}
	r.expect("short enough for nginx", len(r.send("GET /c").Get("Vary")) <= 128, true)
}

func TestACDNIsGivenJitteredLifetimes(t *testing.T) {
	r := newRig(t, "", `{match: {path: /brief}, upstream: shop, cache: {ttl: 1s}}, `+hourCache, "")
	r.expect("the shortest", r.send("GET /brief").Get("Cache-Control"), "max-age=1")
	own, stated := map[string]bool{}, map[string]bool{}
	for i := range 20 {
		r.shop.answer(200)
		got := r.send(fmt.Sprint("GET /own", i))
		own[got.Get("Cache-Control")] = true
		r.expect("the lifetime", r.lifetime(got, time.Hour), "max-age=N")
		r.expect("that of a hit", r.send(fmt.Sprint("GET /own", i)).Get("Cache-Control"), got.Get("Cache-Control"))

		r.shop.answer(200, "Cache-Control", "max-age=3600")
		stated[r.send(fmt.Sprint("GET /stated", i)).Get("X-Accel-Expires")] = true
	}
	if len(own) < 10 || len(stated) < 10 {
		t.Errorf("the lifetimes are only %v and %v", own, stated)
	}
}
