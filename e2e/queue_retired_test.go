package e2e

import (
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/weirhq/weir/internal/testenv"
)

// onEveryEngine runs a test with each value of --queue.
func onEveryEngine(t *testing.T, run func(t *testing.T, engine string)) {
	t.Parallel()
	for name, start := range map[string]func(*testing.T) string{
		"embedded":  func(*testing.T) string { return "embedded" },
		"jetstream": func(t *testing.T) string { return "nats://" + strings.Join(startNATSCluster(t).hosts, ",") },
		"kafka": func(t *testing.T) string {
			cluster, err := kfake.NewCluster(kfake.NumBrokers(1))
			if err != nil {
				t.Fatal(err)
			}
			t.Cleanup(cluster.Close)
			return "kafka://" + strings.Join(cluster.ListenAddrs(), ",") + "?partitions=2"
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			run(t, start(t))
		})
	}
}

// awaitListing waits until weir queue prints the words, with single spaces between them.
func (p *plane) awaitListing(words string) {
	p.t.Helper()
	testenv.Eventually(p.t, "weir queue to show "+words, func() bool {
		return strings.Contains(strings.Join(strings.Fields(p.weir(rootToken, "queue")), " "), words)
	})
}

func TestJobsOutlastTheirRoute(t *testing.T) {
	onEveryEngine(t, func(t *testing.T, engine string) {
		s, file := newSale(t), filepath.Join(t.TempDir(), "gateway.yaml")
		other := startBackend(t, func(http.ResponseWriter, *http.Request) { t.Error("a job went to another service") })
		write := func(upstream, url, route string) {
			writeBytes(t, file, fmt.Appendf(nil, "upstreams: {%s: {url: %q, timeout: 1min}}\nroutes: [{upstream: %[1]s, %[3]s}]", upstream, url, route))
		}
		const queued = "match: {path: /orders}, queue: {rate: 200/s, attempts: 1, keep: 3h}"
		write("shop", s.backend, "name: new_orders.v1, "+queued)
		p := startPlane(t, "--gateway", file, "--gateway-listen", "127.0.0.1:0", "--queue", engine, "--policy", testenv.File(t, "policy.yaml", "baseline: none"))
		s.use(p)
		p.awaitQueue()
		restartWith := func(upstream, url, route string) {
			testenv.Equal(t, "a graceful stop", p.Stop(syscall.SIGTERM), 0)
			write(upstream, url, route)
			p.start()
			s.use(p)
		}
		holdSixOrders := func(route string) {
			p.weir(rootToken, "queue", "pause", route)
			for range 6 {
				testenv.Equal(t, "an order", s.order(0).status, http.StatusAccepted)
			}
		}
		awaitAll := func() {
			for order, location := range s.accepted {
				testenv.Eventually(t, "the answer to order "+order, func() bool {
					got := s.send(0, http.MethodGet, location, "")
					if got.status != http.StatusOK && got.status != http.StatusServiceUnavailable {
						t.Fatalf("order %s: %v", order, got)
					}
					return strings.Contains(got.body, `"placed `+order+`"`)
				})
			}
		}
		expectRepeat := func(order string) {
			var got page
			testenv.Eventually(t, "an answer to a repeat", func() bool {
				got = s.send(0, http.MethodPost, "/orders", order+" ", "Idempotency-Key", order)
				return got.status != http.StatusServiceUnavailable
			})
			testenv.Equal(t, "a repeat's Location", got.header.Get("Location"), s.accepted[order])
		}

		// A reload renames the route and its upstream.
		holdSixOrders("new_orders.v1")
		write("store", s.backend, "name: second, "+queued)
		p.awaitListing("second idle")
		testenv.Equal(t, "a Location after a reload", s.send(0, http.MethodGet, s.accepted["1"], "").status, http.StatusOK)
		p.awaitListing("new_orders.v1 paused 6")
		expectRepeat("3")
		p.weir(rootToken, "queue", "resume", "second")
		awaitAll()

		// It is renamed while the node is stopped.
		holdSixOrders("second")
		restartWith("shop", s.backend, "name: third, "+queued)
		expectRepeat("9")
		p.awaitListing("second paused 6")
		p.awaitListing("third idle")
		p.weir(rootToken, "queue", "resume", "second")
		awaitAll()

		// It is removed with its upstream, so that no route has a queue. Its jobs die, and are redriven.
		holdSixOrders("third")
		restartWith("site", other, "name: rest")
		p.awaitListing("third paused 6")
		s.isDown.Store(true)
		p.weir(rootToken, "queue", "resume", "third")
		testenv.Eventually(t, "all to die", func() bool { return strings.Count(p.weir(rootToken, "queue", "dead", "third"), "answered 500") == 6 })
		s.isDown.Store(false)
		testenv.Equal(t, "discarding", p.weir(rootToken, "queue", "discard", "third", s.accepted["13"]), "1 discarded")
		delete(s.accepted, "13")
		testenv.Equal(t, "redriving", p.weir(rootToken, "queue", "redrive", "third", "--all"), "5 redriven")
		awaitAll()
		p.awaitListing("no route has a queue")
	})
}
