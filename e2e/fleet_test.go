package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/testenv"
)

func startFleet(t *testing.T, policy string) (nodes []*node) {
	server, file := testenv.StartRedis(t), testenv.File(t, "policy.yaml", policy)
	for range 3 {
		nodes = append(nodes, startNode(t, t.TempDir(), "--policy", file, "--store", server.URL()))
	}
	return nodes
}

func TestThreeNodesAdmitExactlyTheLimit(t *testing.T) {
	t.Parallel()
	// The periods are long, so that nothing refills and no window ends meanwhile.
	limits := map[string]string{
		"token_bucket":   "rate: 100/365day, algorithm: token_bucket",
		"leaky_bucket":   "rate: 1/h, algorithm: leaky_bucket, max_wait: 99h",
		"fixed_window":   "rate: 100/365day, algorithm: fixed_window",
		"sliding_log":    "rate: 100/365day, algorithm: sliding_log",
		"sliding_window": "rate: 100/365day, algorithm: sliding_window",
		"concurrency":    "concurrency: 100, hold: 1h",
	}
	var policy strings.Builder
	policy.WriteString("limits:\n  - {name: all, rate: 1000/365day}\n")
	for name, keys := range limits {
		fmt.Fprintf(&policy, "  - {name: %s, match: {kind: %[1]s}, %s}\n", name, keys)
	}
	nodes := startFleet(t, policy.String())
	for name := range limits {
		var admitted atomic.Int64
		var callers sync.WaitGroup
		for i := range 30 {
			callers.Go(func() {
				for range 10 {
					if nodes[i%3].check(`{"attributes": {"kind": "` + name + `"}}`).Allowed {
						admitted.Add(1)
					}
				}
			})
		}
		callers.Wait()
		testenv.Equal(t, name, admitted.Load(), 100)
	}
	testenv.Equal(t, "left of the shared limit", nodes[0].check(`{"peek": true}`).Remaining.String(), "400")
}

func TestTicketOutlivesItsIssuer(t *testing.T) {
	t.Parallel()
	nodes := startFleet(t, "limits: [{name: slots, concurrency: 1, hold: 1h}, {name: budget, unit: tokens, rate: 100/365day}]")
	const request = `{"cost": {"tokens": 40}}`
	ticket := nodes[0].check(request).Ticket
	nodes[0].Stop(os.Kill)
	testenv.Equal(t, "while the permit is held", nodes[1].check(request).Allowed, false)
	for i, n := range nodes[1:] {
		status, answer := n.send(http.MethodPost, wire.FinishPath, fmt.Sprintf(`{"ticket": %q, "used": {"tokens": 10}}`, ticket))
		testenv.Equal(t, "finish", fmt.Sprint(status, " ", answer), fmt.Sprintf("200 {\"repeated\":%v}\n", i > 0))
	}
	after := nodes[2].check(request)
	testenv.Equal(t, "after the finish", after.Allowed, true)
	testenv.Equal(t, "tokens left", after.Limits[1].Remaining.String(), "50")
}
