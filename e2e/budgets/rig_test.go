// Package budgets_test takes Redis and its data away from limiters, and checks what becomes of
// their budgets. It uses only the public API.
package budgets_test

import (
	"bytes"
	"log/slog"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

// node is a limiter with a data dir, which can be restarted.
type node struct {
	*weir.Limiter
	t      *testing.T
	config weir.Config

	mu  sync.Mutex
	log bytes.Buffer
}

func policyOf(t *testing.T, limit string) *weir.Policy {
	t.Helper()
	p, err := weir.ParsePolicy([]byte("{baseline: none, limits: [{name: plan, per: tenant, unit: tokens, " + limit + "}]}"))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// startFleet returns once the nodes have had time to count each other.
func startFleet(t *testing.T, url, limit string, size int) (nodes []*node) {
	for range size {
		nodes = append(nodes, startNode(t, url, limit))
	}
	time.Sleep(time.Second)
	return nodes
}

func startNode(t *testing.T, url, limit string) *node {
	n := &node{t: t}
	n.config = weir.Config{
		Policy: policyOf(t, limit), Store: url, StoreTimeout: 2 * time.Second, DataDir: t.TempDir(), Logger: slog.New(slog.NewTextHandler(n, nil)),
	}
	n.start()
	t.Cleanup(func() { _ = n.Close() })
	return n
}

func (n *node) start() {
	n.t.Helper()
	var err error
	n.Limiter, err = weir.New(n.config)
	if err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) stop() {
	n.t.Helper()
	if err := n.Close(); err != nil {
		n.t.Fatal(err)
	}
}

func (n *node) restart() {
	n.stop()
	n.start()
}

func (n *node) Write(b []byte) (int, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	return n.log.Write(b)
}

func (n *node) hasLogged(event string) bool {
	n.mu.Lock()
	defer n.mu.Unlock()
	return strings.Contains(n.log.String(), event)
}

func tokens(amount int64) weir.Cost { return weir.Cost{Unit: "tokens", Amount: amount} }

func (n *node) ask(tenant string, amount int64, peek bool) weir.Decision {
	n.t.Helper()
	d, err := n.Allow(n.t.Context(), weir.Request{Attrs: weir.Attrs{"tenant", tenant}, Costs: []weir.Cost{tokens(amount)}, Peek: peek})
	if err != nil {
		n.t.Fatal(err)
	}
	return d
}

// spend must be admitted by Redis itself.
func (n *node) spend(tenant string, amount int64) weir.Decision {
	n.t.Helper()
	d := n.ask(tenant, amount, false)
	if !d.Allowed || d.Degraded {
		n.t.Fatalf("spending %d of %s: %+v", amount, tenant, d)
	}
	return d
}

// offer asks that many times, and sums what is admitted.
func (n *node) offer(tenant string, times int, amount int64) (admitted int64) {
	for range times {
		if n.ask(tenant, amount, false).Allowed {
			admitted += amount
		}
	}
	return admitted
}

func offerAll(nodes []*node, tenant string, times int, amount int64) (admitted int64) {
	for _, n := range nodes {
		admitted += n.offer(tenant, times, amount)
	}
	return admitted
}

// left is what Redis says, once it answers.
func (n *node) left(tenant string) int64 {
	n.t.Helper()
	var d weir.Decision
	testenv.Eventually(n.t, "an answer from Redis", func() bool {
		d = n.ask(tenant, 0, true)
		return !d.Degraded
	})
	return int64(d.Remaining)
}

func (n *node) awaitLeft(tenant string, want int64) {
	n.t.Helper()
	deadline := time.Now().Add(10 * time.Second)
	for n.left(tenant) != want && time.Now().Before(deadline) {
		time.Sleep(20 * time.Millisecond)
	}
	testenv.Equal(n.t, "left of "+tenant, n.left(tenant), want)
}

func (n *node) awaitOutage() {
	testenv.Eventually(n.t, "the outage to show", func() bool { return n.hasLogged("store_failing") })
}

func windows() []string {
	return []string{"rate: 100/month", "rate: 100/month, algorithm: sliding_window", "rate: 100/month, algorithm: sliding_log"}
}
