package queueing

import (
	"context"
	"fmt"
	"net/http"
	"net/http/httptest"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weirhq/weir/internal/gateway/caching"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/gateway/upstream"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/embeddedbroker"
	"github.com/weirhq/weir/internal/queue/jobs"
	"github.com/weirhq/weir/internal/testenv"
)

// borrowed is a broker that outlasts a Manager.
type borrowed struct{ broker.Broker }

func (borrowed) Close() {}

// startNode loads a file whose only upstream, shop, is a new backend. It returns the node's Manager,
// the count of the backend's calls, and a function that stops the node.
func startNode(t *testing.T, shared broker.Broker, counters store.Store, route string) (*Manager, *atomic.Int64, func()) {
	calls := new(atomic.Int64)
	backend := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { calls.Add(1) }))
	t.Cleanup(backend.Close)
	file, err := config.Parse(t.TempDir(), fmt.Appendf(nil, "upstreams: {shop: {url: %q}}\nroutes: [%s]", backend.URL, route))
	check(t, err)
	routes, err := routing.NewTable(file, &routing.Table{}, upstream.Observers{})
	check(t, err)
	life, end := context.WithCancel(context.Background())
	open := func() (broker.Broker, error) { return borrowed{shared}, nil }
	m := NewManager(life, Options{Open: open, Store: counters, MayHoldJobs: true}, upstream.Observers{})
	stop := sync.OnceFunc(func() { end(); m.Close() })
	t.Cleanup(stop)
	check(t, m.Load(routes, &caching.Set{}, func(*Table) {}))
	return m, calls, stop
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestANodeLeavesAQueueToOneThatHasItsRoute(t *testing.T) {
	t.Parallel()
	counters, err := memory.Open(memory.Options{})
	check(t, err)
	t.Cleanup(func() { check(t, counters.Close()) })
	shared, err := embeddedbroker.Open(embeddedbroker.Options{Dir: t.TempDir()})
	check(t, err)
	t.Cleanup(shared.Close)

	owner, ownersCalls, stopOwner := startNode(t, shared, counters, `{name: old, match: {path: /orders}, upstream: shop, allow_anonymous: true, queue: {rate: 1/h, keep: 5h}}`)
	q := owner.table.Load().Queue("old")
	check(t, q.SetPause(t.Context(), &jobs.Pause{}))
	request := storedRequest{method: http.MethodPost, path: "/orders"}
	for range 3 {
		_, _, err := q.Enqueue(t.Context(), jobs.Submission{Body: request.encode()})
		check(t, err)
	}
	// Its upstream has the same name, and is another service.
	other, othersCalls, _ := startNode(t, shared, counters, `{match: {path: /orders}, upstream: shop}`)
	admin := Admin{Manager: other}
	testenv.Eventually(t, "the state paused", func() bool {
		statuses := admin.Statuses(t.Context())
		return len(statuses) == 1 && statuses[0].Route == "old" && statuses[0].State == "paused"
	})
	found := other.retired()[0]
	testenv.Eventually(t, "the other to stand back", func() bool {
		other.mu.Lock()
		defer other.mu.Unlock()
		survey := found.survey.Load()
		return survey != nil && survey.IsServed && found.worker == workerSettings{}
	})
	// An open handle keeps the queue shared, as a broker outside the process always is.
	t.Cleanup(shared.Queue("route.old").Close)
	stopOwner()
	_, err = admin.Pause(t.Context(), "old", false, "", "")
	check(t, err)
	testenv.Eventually(t, "it to take over", func() bool { return ownersCalls.Load() > 0 })
	testenv.Equal(t, "calls to the other service", othersCalls.Load(), 0)
}
