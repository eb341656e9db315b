package gateway

import (
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/fleet"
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
