package e2e

import (
	"fmt"
	"net/http"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/testenv"
)

func awaitStatus(t *testing.T, dir, pattern string) {
	t.Helper()
	var output []byte
	defer func() { t.Logf("weir status printed:\n%s", output) }()
	testenv.Eventually(t, pattern, func() bool {
		output, _ = command(t, dir, "status").CombinedOutput()
		return regexp.MustCompile(pattern).Match(output)
	})
}

func TestNodeStartsWithoutItsStoreAndRecovers(t *testing.T) {
	t.Parallel()
	server, dir := testenv.StartRedis(t), t.TempDir()
	server.Stop(os.Kill)
	file := testenv.File(t, "policy.yaml", "limits: [{name: a, per: user, rate: 400/365day}, {name: b, match: {pay: x}, rate: 4/365day, on_store_failure: closed}]")
	n := startNode(t, dir, "--policy", file, "--store", server.URL(), "--nodes", "2", "--recovery-ramp", "0s")
	statuses := func(body string, times int) (all string) {
		for range times {
			status, answer := n.send(http.MethodPost, wire.CheckPath, body)
			all += fmt.Sprint(status, strings.Contains(answer, `"degraded":true`), ", ")
		}
		return all
	}
	ready, _ := n.send(http.MethodGet, "/readyz", "")
	testenv.Equal(t, "readyz", ready, http.StatusOK)
	testenv.Equal(t, "local", statuses(`{"attributes": {"user": "u"}}`, 3), "200 true, 200 true, 429 true, ")
	testenv.Equal(t, "closed", statuses(`{"attributes": {"pay": "x"}}`, 1), "503 true, ")
	awaitStatus(t, dir, `(?s)store: down: .*nodes: 2\n.*\na +user=u `)
	testenv.Equal(t, "a proxy is told", visit(t, "127.0.0.1", http.MethodGet, n.address("decisions"), "/v1/auth", "X-Forwarded-Uri", "/", "X-Forwarded-Method", "GET").header.Get("Weir-Degraded"), "true")
	contains(t, string(must(command(t, dir, "check", "user=other", "--peek").Output())(t)), "degraded: ")
	testenv.Eventually(t, "the fleet's status to say so", func() bool {
		return strings.Contains(string(must(command(t, dir, "policy", "status").Output())(t)), "its store is down: ")
	})

	server.Restart(t)
	n.awaitLog("msg=store_recovered admitted=3 denied=2")
	n.awaitExact(`{"attributes": {"user": "u"}, "peek": true}`)
	testenv.Equal(t, "after the charge-back", statuses(`{"attributes": {"user": "u"}, "cost": 133}`, 3), "200 false, 200 false, 429 false, ")
	awaitStatus(t, dir, "store: up")
}

func TestNodesOfTwoRegionsShareALimit(t *testing.T) {
	t.Parallel()
	file := testenv.File(t, "policy.yaml", "limits: [{name: a, rate: 100/365day, regions: {mode: split, shares: {eu: 50%, us: 50%}}}]")
	dir, start := t.TempDir(), func(dir, region, peer string) *node {
		return startNode(t, dir, "--policy", file, "--store", testenv.StartRedis(t).URL(), "--region", region, "--region-peer", peer, "--region-token", "shared-secret", "--region-timeout", "20s")
	}
	silent := testenv.Gate(t, "127.0.0.1:0")
	us := start(t.TempDir(), "us", "eu=http://"+silent.Address())
	eu, admitted := start(dir, "eu", "us="+us.url), 0
	testenv.Eventually(t, "a loan", func() bool {
		if eu.check("{}").Allowed {
			admitted++
		}
		return admitted >= 95
	})
	awaitStatus(t, dir, `(?s)region: eu\n  us is up.*this region has (9\d|100)\.\d%; all have used 95 of 100`)
	for range 20 {
		if us.check("{}").Allowed {
			admitted++
		}
	}
	testenv.Equal(t, "within the limit", admitted <= 100, true)
	status, _ := us.send(http.MethodPost, "/v1/region", `{"From": "eu", "To": "us"}`)
	testenv.Equal(t, "a call with no token", status, http.StatusUnauthorized)

	output, _ := command(t, t.TempDir(), "serve", "--policy", file, "--listen", "127.0.0.1:0", "--grpc-listen", "off", "--admin-listen", "off").CombinedOutput()
	testenv.Equal(t, string(output), strings.Contains(string(output), "this node has no region (--region)"), true)
}

func TestEnvoysVariablesNameSentinelAndCluster(t *testing.T) {
	t.Parallel()
	sentinel, cluster := testenv.StartSentinel(t), testenv.StartCluster(t, false)
	watcher := regexp.MustCompile(`//([^/]+)`).FindStringSubmatch(sentinel.URL)[1]
	file := testenv.File(t, "a.yaml", "{domain: a, descriptors: [{key: k, rate_limit: {unit: year, requests_per_unit: 1}}]}")
	for _, variables := range [][]string{
		{"REDIS_TYPE=sentinel", "REDIS_URL=main," + watcher, "REDIS_SENTINEL_AUTH=watchword"},
		{"REDIS_TYPE=CLUSTER", "REDIS_URL=" + strings.TrimPrefix(cluster.URL, "redis+cluster://")},
	} {
		for _, want := range []int{http.StatusOK, http.StatusTooManyRequests} {
			cmd := command(t, t.TempDir(), "serve", "--envoy-config", file, "--listen", "127.0.0.1:0", "--grpc-listen", "off", "--admin-listen", "off", "--store-timeout", "20s")
			cmd.Env = append(cmd.Env, variables...)
			status, _ := watchNode(t, cmd).send(http.MethodPost, "/json", `{"domain": "a", "descriptors": [{"entries": [{"key": "k", "value": "v"}]}]}`)
			testenv.Equal(t, variables[0], status, want)
		}
	}
}
