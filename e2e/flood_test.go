package e2e

import (
	"fmt"
	"net/http"
	"os"
	"syscall"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/wire"
)

const floodedPolicy = "limits: [{name: a, per: api_key, rate: 1000/365day}]"

func (n *node) statusFor(key string, cost int) int {
	status, _ := n.send(http.MethodPost, wire.CheckPath, fmt.Sprintf(`{"attributes": {"api_key": %q}, "cost": %d}`, key, cost))
	return status
}

// flood makes up three times as many keys as the node may hold.
func (n *node) flood(prefix string, cost int) {
	n.t.Helper()
	for i := range 300 {
		if status := n.statusFor(fmt.Sprint(prefix, i), cost); status != http.StatusOK {
			n.t.Fatalf("the new key %s%d got %d", prefix, i, status)
		}
	}
}

func TestFloodOfKeysHurtsNoOtherCaller(t *testing.T) {
	t.Parallel()
	for _, cost := range []int{1, 1000} {
		dir := t.TempDir()
		flags := []string{"--max-keys", "100", "--policy", testenv.File(t, "policy.yaml", floodedPolicy)}
		n := startNode(t, dir, flags...)
		expect(t, "spending before the flood", n.statusFor("early", 1000), http.StatusOK)
		n.flood("first", cost)
		expect(t, "spending during it", n.statusFor("late", 1000), http.StatusOK)
		n.flood("second", cost)
		n.Stop(syscall.SIGTERM)

		n = startNode(t, dir, flags...)
		n.flood("third", cost)
		for _, key := range []string{"early", "late"} {
			expect(t, key, n.statusFor(key, 1), http.StatusTooManyRequests)
		}
	}
}

func TestFloodOfKeysDuringAnOutageHurtsNoOtherCaller(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	server.Stop(os.Kill)
	file := testenv.File(t, "policy.yaml", "limits: [{name: a, per: api_key, rate: 1/365day, algorithm: token_bucket}]")
	n := startNode(t, t.TempDir(), "--max-keys", "100", "--policy", file, "--store", server.URL(), "--nodes", "1")
	n.flood("first", 1)
	expect(t, "spending the emergency budget", n.statusFor("caller", 1), http.StatusOK)
	n.flood("second", 1)
	expect(t, "after the flood", n.statusFor("caller", 1), http.StatusTooManyRequests)
}
