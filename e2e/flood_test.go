package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/testenv"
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

// awaitEvictions checks that the log, the status and the metrics all tell of evictions.
func (n *node) awaitEvictions(dir string) {
	n.t.Helper()
	n.awaitLog("counters_evicted")
	awaitStatus(n.t, dir, `evicted for room: \d+ counters`)
	testenv.Equal(n.t, "evictions are counted", n.metric("evictions_total") > 0, true)
}

func TestFloodOfKeysHurtsNoOtherCaller(t *testing.T) {
	t.Parallel()
	for _, cost := range []int{1, 1000} {
		dir := t.TempDir()
		flags := []string{"--max-keys", "100", "--policy", testenv.File(t, "policy.yaml", floodedPolicy)}
		n := startNode(t, dir, flags...)
		testenv.Equal(t, "spending before the flood", n.statusFor("early", 1000), http.StatusOK)
		n.flood("first", cost)
		testenv.Equal(t, "spending during it", n.statusFor("late", 1000), http.StatusOK)
		n.flood("second", cost)
		n.awaitEvictions(dir)
		n.Stop(syscall.SIGTERM)

		n = startNode(t, dir, flags...)
		n.flood("third", cost)
		for _, key := range []string{"early", "late"} {
			testenv.Equal(t, key, n.statusFor(key, 1), http.StatusTooManyRequests)
		}
	}
}

func TestFloodOfKeysDuringAnOutageHurtsNoOtherCaller(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	server.Stop(os.Kill)
	file := testenv.File(t, "policy.yaml", "limits: [{name: a, per: api_key, rate: 1/365day, algorithm: token_bucket}]")
	dir := t.TempDir()
	n := startNode(t, dir, "--max-keys", "100", "--policy", file, "--store", server.URL(), "--nodes", "1")
	n.flood("first", 1)
	testenv.Equal(t, "spending the emergency budget", n.statusFor("caller", 1), http.StatusOK)
	n.flood("second", 1)
	testenv.Equal(t, "after the flood", n.statusFor("caller", 1), http.StatusTooManyRequests)
	n.awaitEvictions(dir)
}

// awaitTrim waits until the hashes that match hold little more than ten times --max-keys of 100.
func awaitTrim(t *testing.T, server *testenv.Redis, pattern string) {
	t.Helper()
	const count = "local n = 0; for _, key in ipairs(redis.call('KEYS', ARGV[1])) do n = n + redis.call('HLEN', key) end; return n"
	testenv.Eventually(t, "Redis to be trimmed", func() bool {
		held, err := server.Do(t, "EVAL", count, "0", pattern).AsInt64()
		return err == nil && held > 0 && held < 1200
	})
}

func TestFloodOfKeysDoesNotFillRedis(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	dir := t.TempDir()
	writeIn(t, dir, "rows.csv", "api_key,rate:a\nsmall,2/365day\n")
	file := writeIn(t, dir, "policy.yaml", floodedPolicy+"\nlookup: {file: rows.csv, by: api_key}")
	n := startNode(t, dir, "--max-keys", "100", "--policy", file, "--store", server.URL())
	testenv.Equal(t, "spending a quota", n.statusFor("large", 1000), http.StatusOK)
	testenv.Equal(t, "spending a row's own", n.statusFor("small", 2), http.StatusOK)
	// These keys have used more than the small one, so only being spent can keep that.
	for i := range 600 {
		n.statusFor(fmt.Sprint("used", i), 3)
	}
	n.checkMany(3000, `{"api_key": "flood%d"}`)
	awaitTrim(t, server, "*:live:a:*")
	n.awaitEvictions(dir)
	for key, want := range map[string]int{"large": http.StatusTooManyRequests, "small": http.StatusTooManyRequests, "new": http.StatusOK} {
		testenv.Equal(t, key, n.statusFor(key, 1), want)
	}
}

func TestFloodOfDescriptorsDoesNotFillRedis(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	file := testenv.File(t, "edge.yaml", "domain: edge\ndescriptors: [{key: user, rate_limit: {unit: year, requests_per_unit: 5}}]")
	n := startNode(t, t.TempDir(), "--max-keys", "100", "--envoy-config", file, "--store", server.URL())
	hit := func(hits int, users ...string) int {
		var descriptors []string
		for _, user := range users {
			descriptors = append(descriptors, fmt.Sprintf(`{"entries": [{"key": "user", "value": %q}]}`, user))
		}
		status, _ := n.send(http.MethodPost, "/json", fmt.Sprintf(`{"domain": "edge", "hits_addend": %d, "descriptors": [%s]}`, hits, strings.Join(descriptors, ",")))
		return status
	}
	testenv.Equal(t, "spending a quota", hit(5, "spent"), http.StatusOK)
	for batch := range 30 {
		var users []string
		for i := range 100 {
			users = append(users, fmt.Sprint("flood", batch, "-", i))
		}
		testenv.Equal(t, "a part of the flood", hit(1, users...), http.StatusOK)
	}
	awaitTrim(t, server, "*:envoy:*")
	testenv.Equal(t, "the spent user", hit(1, "spent"), http.StatusTooManyRequests)
}
