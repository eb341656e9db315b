package budgets_test

import (
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

func TestABudgetOutlivesRedis(t *testing.T) {
	losses := map[string]func(*testing.T, *testenv.Redis){
		"flush": func(t *testing.T, r *testenv.Redis) { r.Do(t, "FLUSHALL") },
		// It comes back with what was saved before the last charges, as a replica that lags would.
		"old data": func(t *testing.T, r *testenv.Redis) { r.Restart(t) },
	}
	for name, lose := range losses {
		for _, limit := range windows() {
			t.Run(name+", "+limit, func(t *testing.T) {
				t.Parallel()
				server := testenv.StartRedis(t)
				nodes := startFleet(t, server.URL(), limit, 3)
				nodes[0].spend("partly", 25)
				estimate := nodes[0].spend("refunded", 100)
				server.Do(t, "SAVE")
				time.Sleep(time.Second)

				nodes[1].spend("partly", 35)
				nodes[2].spend("spent", 100)
				testenv.Equal(t, "error", estimate.Settle(t.Context(), tokens(30)), nil)
				lose(t, server)

				// Nodes that never saw it may each admit one in the moment that Redis is away.
				if admitted := offerAll(nodes, "spent", 20, 1); admitted > 2 || name == "flush" && admitted > 0 {
					t.Errorf("%d were admitted of a budget that was spent", admitted)
				}
				for _, n := range nodes {
					testenv.Equal(t, "left of the spent one", n.left("spent"), 0)
					testenv.Equal(t, "left of the partly spent one", n.left("partly"), 40)
					testenv.Equal(t, "left of the refunded one", n.left("refunded"), 70)
					testenv.Eventually(t, "the loss to be logged", func() bool { return n.hasLogged("store_lost_data") })
				}
			})
		}
	}
}

func TestABudgetOutlivesRedisAndEveryNode(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	nodes := startFleet(t, server.URL(), "rate: 100/month", 2)
	nodes[0].spend("acme", 60)
	for _, n := range nodes {
		n.stop()
	}
	server.Restart(t)
	nodes[0].start()
	testenv.Equal(t, "left", nodes[0].left("acme"), 40)
}

func TestANodeThatComesBackLateAddsWhatOnlyItKnew(t *testing.T) {
	for _, limit := range windows() {
		t.Run(limit, func(t *testing.T) {
			t.Parallel()
			server := testenv.StartRedis(t)
			nodes := startFleet(t, server.URL(), limit, 2)
			early, late := nodes[0], nodes[1]
			early.spend("acme", 10)
			early.stop()
			late.spend("acme", 50)
			late.stop()

			server.Do(t, "FLUSHALL")
			early.start()
			testenv.Equal(t, "before it is back", early.left("acme"), 90)
			early.spend("acme", 5)
			late.start()
			early.awaitLeft("acme", 35)

			// Putting the same copies back again adds nothing.
			server.Do(t, "FLUSHALL")
			testenv.Equal(t, "after another loss", late.left("acme"), 35)
		})
	}
}

func TestAnOldCopyDoesNotUndoARefund(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	nodes := startFleet(t, server.URL(), "rate: 100/month", 2)
	estimate := nodes[0].spend("acme", 100)
	testenv.Equal(t, "left", nodes[1].left("acme"), 0)
	nodes[1].stop()
	testenv.Equal(t, "error", estimate.Settle(t.Context(), tokens(20)), nil)
	server.Do(t, "FLUSHALL")
	testenv.Equal(t, "left", nodes[0].left("acme"), 80)
	nodes[1].start()
	testenv.Equal(t, "left once the old copy is back", nodes[1].left("acme"), 80)
}

func TestANewNodeTakesOverTheCopy(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	first := startNode(t, server.URL(), "rate: 100/month")
	const tenants = 3000
	for i := range tenants {
		first.spend(fmt.Sprint("tenant-with-a-long-name-", i), 1+int64(i%100))
	}
	first.stop()
	second := startNode(t, server.URL(), "rate: 100/month")
	time.Sleep(2 * time.Second)
	server.Do(t, "FLUSHALL")
	for i := range tenants {
		if left := second.left(fmt.Sprint("tenant-with-a-long-name-", i)); left != 99-int64(i%100) {
			t.Fatalf("tenant %d has %d left", i, left)
		}
	}
}

func TestABudgetOutlivesAnEviction(t *testing.T) {
	for _, limit := range windows() {
		t.Run(limit, func(t *testing.T) {
			t.Parallel()
			server := testenv.StartRedis(t)
			n := startNode(t, server.URL(), limit)
			n.spend("acme", 60)
			for range 2 {
				keys, _ := server.Do(t, "KEYS", "*:live:*").AsStrSlice()
				for _, key := range keys {
					server.Do(t, "DEL", key)
					testenv.Equal(t, "left without "+key, n.left("acme"), 40)
				}
			}
		})
	}
}

func TestABudgetOutlivesAShardOfACluster(t *testing.T) {
	t.Parallel()
	cluster := testenv.StartCluster(t, false)
	nodes := startFleet(t, cluster.URL, "rate: 100/month", 2)
	for i := range 50 {
		nodes[0].spend(fmt.Sprint(i), 100)
	}
	cluster.Primaries[1].Do(t, "FLUSHALL")
	for i := range 50 {
		testenv.Equal(t, "left", nodes[1].left(fmt.Sprint(i)), 0)
	}
}

func TestARestartThatLosesNothingIsNoLoss(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t, "--appendonly", "yes", "--appendfsync", "always")
	n := startNode(t, server.URL(), "rate: 100/month")
	n.spend("acme", 60)
	server.Stop(os.Kill)
	n.restart()
	server.Restart(t)
	testenv.Equal(t, "left", n.left("acme"), 40)
	n.stop()
	testenv.Equal(t, "a loss was logged", n.hasLogged("store_lost_data"), false)
}

func TestAnotherNamespaceGetsNoCopy(t *testing.T) {
	t.Parallel()
	n := startNode(t, testenv.StartRedis(t).URL(), "rate: 100/month")
	n.spend("acme", 60)
	n.config.Namespace = "staging"
	n.restart()
	testenv.Equal(t, "left", n.left("acme"), 100)
}

func TestAnEditAndALossTogetherKeepTheUsage(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	n := startNode(t, server.URL(), "rate: 100/month")
	n.spend("acme", 60)
	n.stop()
	server.Restart(t)
	n.config.Policy = policyOf(t, "rate: 100/month, timezone: Asia/Shanghai")
	n.start()
	testenv.Equal(t, "left", n.left("acme"), 40)
}

func TestChargesOnAnOldPrimaryAreAddedToTheNewOne(t *testing.T) {
	t.Parallel()
	old, next := testenv.StartRedis(t), testenv.StartRedis(t, "--repl-diskless-sync-delay", "0")
	nodes := startFleet(t, old.URL(), "rate: 100/month", 2)
	moved, stayed := nodes[0], nodes[1]
	moved.spend("acme", 10)
	moved.config.Store = next.URL()
	moved.restart()
	testenv.Equal(t, "on the new primary", moved.left("acme"), 90)
	moved.spend("acme", 5)
	stayed.spend("acme", 20)

	// The old primary's address now leads to the new one's data, as a proxy's would.
	host, port, _ := net.SplitHostPort(next.Address)
	moved.stop()
	old.Do(t, "REPLICAOF", host, port)
	testenv.Eventually(t, "the old primary to follow", func() bool {
		return strings.Contains(old.Text(t, "INFO", "replication"), "master_link_status:up")
	})
	old.Do(t, "REPLICAOF", "NO", "ONE")
	stayed.awaitLeft("acme", 65)
}

func TestANewNodeWaitsForTheCopiesOfOthers(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	old := startFleet(t, server.URL(), "rate: 100/month", 1)[0]
	old.spend("acme", 100)
	stopRedis(server, old)
	old.stop()
	newcomer := startNode(t, server.URL(), "rate: 100/month")
	newcomer.awaitOutage()

	server.Restart(t)
	var admitted int64
	for end := time.Now().Add(500 * time.Millisecond); time.Now().Before(end); {
		admitted += newcomer.offer("acme", 1, 1)
	}
	old.start()
	if admitted > 1 {
		t.Errorf("%d were admitted of a budget that was spent", admitted)
	}
	newcomer.awaitLeft("acme", 0)
}

func TestANodeThatStartsJustAfterAFlushWaitsForTheCopies(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	old := startFleet(t, server.URL(), "rate: 100/month", 1)[0]
	old.spend("acme", 100)
	server.Do(t, "FLUSHALL")
	if admitted := startNode(t, server.URL(), "rate: 100/month").offer("acme", 200, 1); admitted > 1 {
		t.Errorf("%d were admitted of a budget that was spent", admitted)
	}
}

func TestAFloodOnOneBudgetLeavesTheCopyOfAnother(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	n := startNode(t, server.URL(), "rate: 100/month}, {name: free, match: {path: /free}, per: key, rate: 10k/month")
	n.config.MaxKeys = 4000
	n.restart()
	for key := range 5000 {
		_, err := n.Allow(t.Context(), weir.Request{Attrs: weir.Attrs{"path", "/free", "key", strconv.Itoa(key)}})
		testenv.Equal(t, "error", err, nil)
	}
	const tenants = 1000
	for tenant := range tenants {
		n.spend(strconv.Itoa(tenant), 100)
	}
	server.Do(t, "FLUSHALL")
	var left int64
	for tenant := range tenants {
		left += n.left(strconv.Itoa(tenant))
	}
	testenv.Equal(t, "left of the spent budgets", left, 0)
	testenv.Eventually(t, "the full copy to be logged", func() bool { return n.hasLogged("counters_evicted") })
}
