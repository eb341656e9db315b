package gateway

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/weirhq/weir/internal/gateway/queueing"
	"github.com/weirhq/weir/internal/queue/jobs"
)

func TestAQueuedRequestKeepsItsMethodOverride(t *testing.T) {
	r := newRig(t, "", queuedRoute(""), "")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		fmt.Fprint(w, request.Header.Get(request.URL.RawQuery))
	})
	for _, name := range []string{"X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override", "X_HTTP_Method_Override", "x-method_override"} {
		target := "/?" + name
		location := r.enqueue(target, "", queueing.KeyHeader, name, name, "DELETE")
		r.expect(name, *r.awaitJob(location, jobs.Done).Response.Body, "DELETE")
		r.expect("a repeat", r.enqueue(target, "", queueing.KeyHeader, name, name, "DELETE"), location)
		r.expect("another method", r.post(target, "", queueing.KeyHeader, name, name, "PUT").status, http.StatusUnprocessableEntity)
		r.expect("no override", r.post(target, "", queueing.KeyHeader, name).status, http.StatusUnprocessableEntity)
	}
}

func TestAnUnavailableQueuesRefusalIsNotCharged(t *testing.T) {
	r := newRig(t, "", queuedRoute(""), "limits: [{name: paid, rate: 2/day, count_if: {status: [2xx]}}]")
	loaded := r.table.Load()
	loaded.queues.Queue(loaded.routes.Routes[0].Name).Close()
	for range 5 {
		r.expect("a request", r.post("/", ""), "503 error queue_unavailable")
	}
}

func TestAKeyThatIsReusedAfterARenameIsRefused(t *testing.T) {
	const carts = `{name: carts, match: {path: /carts}, upstream: shop, queue: {rate: 100/s}}, `
	r := newRig(t, "", carts+`{name: q, match: {path: /orders}, upstream: shop, queue: {rate: 100/s}}`, "")
	location := r.enqueue("/orders", "one", queueing.KeyHeader, "k")
	r.awaitJob(location, jobs.Done)
	r.check(r.Load(r.parse("", carts+`{name: new, match: {path: /orders}, upstream: shop, queue: {rate: 100/s}}`)))
	r.expect("another body", r.post("/orders", "two", queueing.KeyHeader, "k").status, http.StatusUnprocessableEntity)
	r.expect("the same body", r.enqueue("/orders", "one", queueing.KeyHeader, "k"), location)
	r.expect("the key on another route", r.post("/carts", "two", queueing.KeyHeader, "k").status, http.StatusAccepted)
}
