package gateway

import (
	"compress/gzip"
	"fmt"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/gateway/pipeline"
)

func TestNoSpellingEscapesALimitOnARoute(t *testing.T) {
	r := newRig(t, "", `{name: login, match: {path: /login, method: [POST, GET]}, upstream: shop}, {name: rest, upstream: shop}`,
		"limits: [{name: logins, match: {route: login}, rate: 1/day}]")
	r.shop.answer(204)
	r.want("204 origin", "POST /login")
	for _, call := range []string{
		"POST /login", "POST /Login", "POST /login;x=1", "POST /login%2F", "POST /LOGIN;x", "post /login", "HEAD /login", "HEAD /Login", "head /login", "PUT /login?_method=HEAD",
		"PUT /login?_method=post", "PUT /login?%5Fmethod=POST",
	} {
		r.want("429", call)
	}
	for _, header := range []string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override", "X_http_method_override"} {
		r.want("429", "PUT /Login", header, "post")
	}
	for _, call := range []string{"PUT /login", "POST /Logins", "HEAD /other"} {
		r.want("204 origin", call)
	}
}

func TestNoSpellingEscapesALimitOnAMethod(t *testing.T) {
	r := newRig(t, "", `{upstream: shop}`, `limits: [
		{name: reads, match: {path: /search, method: GET}, rate: 0/s},
		{name: deletes, match: {method: DELETE}, rate: 0/s},
		{name: pages, match: {path: /page}, except: {method: HEAD}, rate: 0/s}]`)
	r.shop.answer(204)
	r.want("429", "HEAD /Search")
	r.want("429", "POST /item", "X-Http-Method-Override", "DELETE")
	r.want("204 origin", "HEAD /page")
	r.want("429", "HEAD /page", "X-Http-Method-Override", "GET")
	r.want("204 origin", "POST /search")
}

func TestAnotherSpellingIsChargedToEachRouteOnce(t *testing.T) {
	r := newRig(t, "", `{name: login, match: {path: /login}, upstream: shop}, {name: rest, upstream: shop}`,
		"limits: [{name: each, per: route, rate: 2/day}, {name: all, rate: 9/day}]")
	r.shop.answer(204)
	if header := r.want("204 origin", "GET /Login").Get("RateLimit"); !strings.Contains(header, `"all";r=8`) {
		t.Errorf("the header is %s", header)
	}
	for _, call := range []string{"GET /login", "GET /other"} {
		r.want("204 origin", call)
		r.want("429", call)
	}
}

func TestNoSpellingSkipsAQueueAMeterOrAForce(t *testing.T) {
	r := newRig(t, "", `{name: orders, match: {path: /orders, method: POST}, upstream: shop, queue: {rate: 100/s}},
		{name: models, match: {path: /v1/*}, upstream: shop, llm: true},
		{name: refunds, match: {path: /V1/refunds}, upstream: shop, queue: {rate: 100/s}},
		{name: products, match: {path: /products}, upstream: shop},
		{name: rest, upstream: shop}`, "limits: []")
	r.shop.answer(204)
	for _, call := range []string{"POST /Orders", "POST /orders;x=1", "POST /orders%2F", "GET /orders?_method=POST"} {
		r.expect(call, r.send(call).status, 202)
	}
	r.want("204 origin", "GET /Orders")
	r.expect("an endpoint that cannot be metered", r.send("POST /V1/images").status, 404)
	r.want("400 error", "POST /V1/refunds")

	r.want("204 origin", "GET /Products")
	r.SetForces([]fleet.Force{{Route: "products", State: fleet.Degraded, Expires: time.Now().Add(time.Hour)}})
	r.want("503 error forced", "GET /Products")
}

func TestAnotherSpellingGainsNothingFromARoute(t *testing.T) {
	r := newRig(t, "", `{name: shared, match: {path: /shared}, upstream: backup, cache: {ttl: 1h, public: true}}, {name: rest, upstream: shop}`, "limits: []")
	r.want("200 origin shop1", "GET /Shared")
	r.want("200 origin shop2", "GET /Shared")
}

func TestAMethodInABodyMeetsItsLimitsAndRoutes(t *testing.T) {
	r := newRig(t, "", `{name: edits, match: {path: /queued, method: PUT}, upstream: shop, queue: {rate: 100/s}}, {upstream: shop}`,
		"limits: [{name: deletes, match: {method: DELETE}, rate: 0/s}]")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		size, _ := io.Copy(io.Discard, request.Body)
		fmt.Fprint(w, size)
	})
	const form, multipart = "application/x-www-form-urlencoded", "multipart/form-data; boundary=b"
	part := func(name, value string) string {
		return "--b\r\nContent-Disposition: form-data; name=\"" + name + "\"\r\n\r\n" + value + "\r\n"
	}
	padding := strings.Repeat("x", 200<<10)
	post := func(path, kind, body string) page {
		return r.do(r.request("POST "+path, strings.NewReader(body), "Content-Type", kind))
	}
	for _, c := range []struct{ kind, body string }{
		{form, "a=1&_method=%s"}, {form, "%%5Fmethod=%s"}, {form, ".method=%s"}, {"", "_method=%s"}, {form, "_method=%s&a=" + padding},
		{"application/json", `{"_method": "%s"}`}, {"application/json", "\ufeff" + `{"_method": "%s", "a": "` + padding + `"}`},
		{form, "_method[]=%s"}, {"multipart/mixed; boundary=b", part("_method", "%s") + "--b--"},
		{multipart, part("a", "1") + part("_method", "%s") + "--b--"}, {multipart, part("_method", "%s") + part("file", padding) + "--b--"},
	} {
		what, harmless := fmt.Sprintf("%s %.80q", c.kind, c.body), fmt.Sprintf(c.body, "patch")
		r.expect(what, post("/item", c.kind, fmt.Sprintf(c.body, "delete")), "429")
		chunked := io.MultiReader(strings.NewReader(fmt.Sprintf(c.body, "delete")))
		r.expect("chunked "+what, r.do(r.request("POST /item", chunked, "Content-Type", c.kind)), "429")
		r.expect(what, post("/item", c.kind, harmless), fmt.Sprint("200 origin ", len(harmless)))
	}
	var packed strings.Builder
	packer := gzip.NewWriter(&packed)
	fmt.Fprint(packer, "_method=delete")
	r.check(packer.Close())
	r.expect("a compressed form", post("/item", form, packed.String()), "429")
	r.expect("a route by method", post("/queued", form, "_method=put").status, 202)
	r.expect("a value", post("/item", form, "a=_method%3Ddelete").status, 200)
}

func TestNoSpellingSkipsAFilterOrADelete(t *testing.T) {
	r := newRig(t, "", `{name: a, match: {path: "/p/{id}"}, upstream: shop, cache: {ttl: 1h, valid_ids: {file: ids}}}, {upstream: shop}`, "", "ids", "Ab\n")
	r.awaitEvent("ids_loaded")
	for _, path := range []string{"/P/%s", "/p/%s;x=1", "/p%%2F%s"} {
		r.want("404 cache", "GET "+fmt.Sprintf(path, "absent"))
		r.expect(path, r.send("GET "+fmt.Sprintf(path, "Ab")).status, 200)

		r.send("GET /p/Ab")
		r.expect("before a write to "+path, r.send("GET /p/Ab").Get(pipeline.SourceHeader), "cache")
		r.send("POST " + fmt.Sprintf(path, "Ab"))
		r.expect("after a write to "+path, r.send("GET /p/Ab").Get(pipeline.SourceHeader), "origin")
	}
	r.send("GET /p/Ab;session=1")
	r.expect("a copy under another spelling", r.send("GET /p/Ab;session=1").Get(pipeline.SourceHeader), "cache")
	r.send("POST /p/Ab")
	r.expect("that copy after a write", r.send("GET /p/Ab;session=1").Get(pipeline.SourceHeader), "origin")
	r.send("PUT /P/New")
	r.expect("an id that another spelling made", r.send("GET /p/New").status, 200)
}
