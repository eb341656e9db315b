package gateway

import (
	"fmt"
	"log/slog"
	"net/http"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/embeddedbroker"
	"github.com/weirhq/weir/internal/queue/jobs"
	"github.com/weirhq/weir/internal/testenv"
)

const (
	// noUpstream is the state of a queue whose jobs have nowhere to go.
	noUpstream = "no_upstream"
	// queuePrefix starts the broker's name for a route's queue.
	queuePrefix = "route."
)

// borrowed is a broker that outlasts a gateway.
type borrowed struct{ broker.Broker }

func (borrowed) Close() {}

// nodes starts gateways on one broker, with files in which SHOP and BACKUP stand for the backends' URLs.
type nodes struct {
	*rig
	shared broker.Broker
}

func newNodes(t *testing.T) nodes {
	r := newRig(t, "", `{upstream: shop}`, "")
	b, err := embeddedbroker.Open(embeddedbroker.Options{Dir: filepath.Join(r.dir, "shared")})
	r.check(err)
	t.Cleanup(b.Close)
	return nodes{r, b}
}

func (n nodes) file(source string) *config.Config {
	urls := strings.NewReplacer("SHOP", fmt.Sprintf("%q", n.shop.URL), "BACKUP", fmt.Sprintf("%q", n.backup.URL))
	config, err := config.Parse(n.dir, []byte(urls.Replace(source)))
	n.check(err)
	return config
}

func (n nodes) start(source string) *Gateway {
	g := New(Options{Policy: n.Policy, Events: n.Events, Logger: slog.New(slog.DiscardHandler), Queues: Queues{
		Store: n.Queues.Store, MayHoldJobs: true, Open: func() (broker.Broker, error) { return borrowed{n.shared}, nil },
	}})
	n.Cleanup(g.Close)
	n.check(g.Load(n.file(source)))
	return g
}

// fill pauses the queue, and gives it that many requests for /orders.
func (n nodes) fill(q *jobs.Queue, count int) {
	n.check(q.SetPause(n.Context(), &jobs.Pause{}))
	// This is version 1 of a stored request: its method, host, path, query and body, and no header.
	request := binenc.Ints(nil, 1)
	for _, field := range []string{http.MethodPost, "", "/orders", "", ""} {
		request = binenc.Text(request, field)
	}
	for range count {
		_, _, err := q.Enqueue(n.Context(), jobs.Submission{Body: request})
		n.check(err)
	}
}

func (n nodes) resume(g *Gateway) {
	_, err := g.PauseQueue(n.Context(), "old", false, "", "")
	n.check(err)
}

// awaitState waits for a state of the queue named old, or with "" until it is no longer listed.
func (n nodes) awaitState(g *Gateway, want string) {
	n.Helper()
	testenv.Eventually(n, "the state "+want, func() bool {
		for _, s := range g.QueueStatuses(n.Context()) {
			if s.Route == "old" {
				return s.State == want
			}
		}
		return want == ""
	})
}

const (
	oldRoute   = `routes: [{name: old, match: {path: /orders}, upstream: shop, allow_anonymous: true, queue: {rate: 100/s, keep: 5h}}]`
	plainShop  = "upstreams: {shop: {url: SHOP}}\n"
	keyedShop  = "upstreams: {shop: {url: SHOP, headers: {X-Key: hunter2}}}\n"
	onlyBackup = "upstreams: {site: {url: BACKUP}}\nroutes: [{upstream: site, queue: {rate: 9/s}, name: rest}]"
	// withoutRecord stands for a release that stored no record of a route.
	withoutRecord = ""
)

func TestWhereARetiredQueuesJobsGo(t *testing.T) {
	const both = "upstreams: {shop: {url: SHOP}, site: {url: BACKUP}}\n"
	const renamed = "routes: [{name: new, match: {path: /orders}, upstream: shop, allow_anonymous: true, queue: {rate: 100/s}}]"
	const otherAccount = "upstreams: {theirs: {url: SHOP, headers: {X-Key: other}}}\nroutes: [{upstream: theirs, allow_anonymous: true}]"
	for name, c := range map[string]struct{ before, after, onReload, onRestart string }{
		"renamed":                   {keyedShop, keyedShop + renamed, "shop hunter2", "shop hunter2"},
		"renamed and moved":         {plainShop, "upstreams: {shop: {url: BACKUP}}\n" + renamed, "backup", "backup"},
		"without its queue":         {plainShop, plainShop + "routes: [{name: old, upstream: shop}]", "shop", "shop"},
		"removed":                   {plainShop, both + "routes: [{name: rest, upstream: site, queue: {rate: 9/s}}]", "shop", "shop"},
		"removed, upstream renamed": {plainShop, "upstreams: {store: {url: SHOP}}\nroutes: [{match: {path: /a}, upstream: store}]", "shop", "shop"},
		"removed with its upstream": {plainShop, onlyBackup, "shop", "shop"},
		"removed with its key":      {keyedShop, onlyBackup, "shop hunter2", noUpstream},
		"beside another account":    {keyedShop, otherAccount, "shop hunter2", noUpstream},
		"unrecorded, renamed":       {withoutRecord, both + renamed, "", "shop"},
		"unrecorded, no queue":      {withoutRecord, both + "routes: [{name: old, upstream: shop}]", "", "shop"},
		"unrecorded, one upstream":  {withoutRecord, plainShop + "routes: [{match: {path: /a}, upstream: shop}]", "", "shop"},
		"unrecorded, in doubt":      {withoutRecord, both + "routes: [{upstream: site}]", "", noUpstream},
	} {
		if c.onReload != "" {
			t.Run(name+" by a reload", func(t *testing.T) {
				n := newNodes(t)
				g := n.start(c.before + oldRoute)
				n.fill(g.table.Load().queues.Queue("old").Queue, 3)
				n.check(g.Load(n.file(c.after)))
				n.expectDelivery(g, c.onReload)
			})
		}
		t.Run(name+" while stopped", func(t *testing.T) {
			n := newNodes(t)
			if c.before == withoutRecord {
				q := jobs.Open(n.shared, "route.old", jobs.Settings{Keep: 5 * time.Hour}, nil)
				n.fill(q, 3)
				q.Close()
			} else {
				g := n.start(c.before + oldRoute)
				n.fill(g.table.Load().queues.Queue("old").Queue, 3)
				g.Close()
			}
			n.expectDelivery(n.start(c.after), c.onRestart)
		})
	}
}

// expectDelivery takes the backend that must get three jobs and the key that they must have, or else noUpstream.
func (n nodes) expectDelivery(g *Gateway, want string) {
	arrivals := make(chan string, 10)
	for name, b := range map[string]*backend{"shop": n.shop, "backup": n.backup} {
		b.serve(func(_ http.ResponseWriter, r *http.Request) {
			arrivals <- strings.TrimSpace(name + " " + r.Header.Get("X-Key"))
		})
	}
	n.awaitState(g, "paused")
	stored, err := jobs.List(n.Context(), n.shared, queuePrefix)
	n.check(err)
	n.expect("how long results are kept", stored["route.old"].Keep, 5*time.Hour)
	n.resume(g)
	if want == noUpstream {
		n.awaitState(g, noUpstream)
		n.expect("calls meanwhile", len(arrivals), 0)
		n.check(g.Load(n.file(plainShop + "routes: [{name: old, upstream: shop}]")))
		want = "shop"
	}
	n.awaitState(g, "")
	n.expect("calls", len(arrivals), 3)
	for range len(arrivals) {
		n.expect("a call", <-arrivals, want)
	}
}

func TestARenamedRouteKeepsOnePace(t *testing.T) {
	n := newNodes(t)
	g := n.start(plainShop + oldRoute)
	n.fill(g.table.Load().queues.Queue("old").Queue, 20)
	n.check(g.Load(n.file(plainShop + "routes: [{name: new, match: {path: /orders}, upstream: shop, queue: {rate: 20/s}}]")))
	n.fill(g.table.Load().queues.Queue("new").Queue, 20)
	began := time.Now()
	_, err := g.PauseQueue(t.Context(), "new", false, "", "")
	n.check(err)
	testenv.Eventually(t, "both to drain", func() bool { return n.shop.calls.Load() == 40 })
	if took := time.Since(began); took < 1900*time.Millisecond {
		t.Errorf("40 jobs at 20 a second took %v", took)
	}
}
