package gateway

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/gateway/queueing"
	"github.com/weirhq/weir/internal/testenv"
)

// order sends a keyed request for /orders, and returns its Location.
func (n nodes) order(g *Gateway, key int) string {
	request := httptest.NewRequestWithContext(n.Context(), http.MethodPost, "/orders", strings.NewReader("an order"))
	request.Header.Set(queueing.KeyHeader, fmt.Sprint(key))
	answer := httptest.NewRecorder()
	g.ServeHTTP(answer, request)
	n.expect("the status", answer.Code, http.StatusAccepted)
	return answer.Header().Get("Location")
}

func TestAReusedNameTakesNoJobsToAnotherService(t *testing.T) {
	const (
		both     = "upstreams: {shop: {url: SHOP}, site: {url: BACKUP}}\n"
		queue    = ", queue: {rate: 100/s}}"
		renamed  = "{name: new, match: {path: /orders}, upstream: shop" + queue
		supplier = "{name: old, match: {path: /supplier}, upstream: site"
		before   = both + "routes: [{name: old, match: {path: /orders}, upstream: shop" + queue +
			", {name: new, match: {path: /supplier}, upstream: site" + queue + "]"
	)
	for name, c := range map[string]struct{ routes, want string }{
		"swapped":                 {renamed + ", " + supplier + queue, "shop"},
		"reused without a queue":  {supplier + "}, " + renamed, "shop"},
		"reused for all the rest": {renamed + ", {name: old, upstream: site" + queue, "shop"},
		"reused, its match wider": {"{name: new, match: {path: [/orders, /a]}, upstream: shop" + queue + ", " + supplier + "}", "shop"},
		"reused, route removed":   {supplier + queue + ", {match: {path: /a}, upstream: shop}", "shop"},
		"another path":            {"{name: old, match: {path: /v2}, upstream: shop" + queue + ", {upstream: site}", "shop"},
		"another upstream":        {"{name: old, match: {path: /orders}, upstream: site" + queue, "backup"},
	} {
		for _, how := range []string{"reload", "restart"} {
			t.Run(name+" by a "+how, func(t *testing.T) {
				n := newNodes(t)
				g := n.start(before)
				_, err := g.PauseQueue(t.Context(), "old", true, "", "")
				n.check(err)
				var locations []string
				for key := range 3 {
					locations = append(locations, n.order(g, key))
				}
				after := both + "routes: [" + c.routes + "]"
				if how == "reload" {
					n.check(g.Load(n.file(after)))
				} else {
					g.Close()
					g = n.start(after)
				}
				if strings.Contains(c.routes, "{name: new") {
					n.expect("a repeat", n.order(g, 0), locations[0])
				}
				n.awaitState(g, "paused")
				n.resume(g)
				n.awaitCalls(3)
				n.expect("calls to "+c.want, map[string]*backend{"shop": n.shop, "backup": n.backup}[c.want].calls.Load(), 3)
			})
		}
	}
}

func TestAJobThatNoRouteTakesWaitsForItsUpstream(t *testing.T) {
	n := newNodes(t)
	g := n.start(plainShop + oldRoute)
	_, err := g.PauseQueue(t.Context(), "old", true, "", "")
	n.check(err)
	n.order(g, 1)
	n.check(g.Load(n.file("upstreams: {site: {url: BACKUP}}\nroutes: [{name: old, match: {path: /supplier}, upstream: site, queue: {rate: 9/s}}]")))
	n.resume(g)
	n.awaitState(g, noUpstream)
	n.expect("calls to the other service", n.backup.calls.Load(), 0)
}

func (n nodes) awaitCalls(count int64) {
	n.Helper()
	testenv.Eventually(n, "the calls", func() bool { return n.shop.calls.Load()+n.backup.calls.Load() >= count })
}
