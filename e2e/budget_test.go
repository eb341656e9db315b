package e2e

import (
	"fmt"
	"net/http"
	"os"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/testenv"
)

// awaitExact repeats a check until the store itself answers it, and returns that answer.
func (n *node) awaitExact(body string) (answer string) {
	n.t.Helper()
	testenv.Eventually(n.t, "an answer from the store", func() bool {
		_, answer = n.send(http.MethodPost, wire.CheckPath, body)
		return strings.Contains(answer, `"degraded":false`)
	})
	return answer
}

func TestUseBeyondAnEstimateIsChargedOnceAfterItsTicketWasLost(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	file := testenv.File(t, "policy.yaml", "limits: [{name: plan, per: tenant, unit: tokens, rate: 900/365day}]")
	start := func() *node {
		return startNode(t, t.TempDir(), "--policy", file, "--store", server.URL(), "--store-timeout", "5s")
	}
	first, second := start(), start()
	estimate := func(tenant string) string {
		return first.check(fmt.Sprintf(`{"attributes": {"tenant": %q}, "cost": {"tokens": 1}}`, tenant)).Ticket
	}
	finish := func(n *node, ticket string, isRepeat bool) {
		t.Helper()
		_, answer := n.send(http.MethodPost, "/v1/finish", fmt.Sprintf(`{"ticket": %q, "used": {"tokens": 300}}`, ticket))
		contains(t, answer, fmt.Sprintf(`"repeated":%v`, isRepeat))
	}
	wantLeft := func(n *node, tenant string, left int) {
		t.Helper()
		answer := n.awaitExact(fmt.Sprintf(`{"attributes": {"tenant": %q}, "cost": {"tokens": 0}, "peek": true}`, tenant))
		contains(t, answer, fmt.Sprintf(`"remaining":%d,`, left))
	}
	open, finished := estimate("open"), estimate("finished")
	finish(first, finished, false)
	server.Do(t, "FLUSHALL")

	for i, n := range []*node{second, first, start()} {
		wantLeft(n, "finished", 600)
		finish(n, open, i > 0)
		wantLeft(n, "open", 600)
	}
	finish(first, finished, true)
	wantLeft(first, "finished", 600)
}

func TestABudgetInEnvoysFilesHoldsInAnOutage(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	file := testenv.File(t, "edge.yaml", "domain: edge\ndescriptors: [{key: user, rate_limit: {unit: year, requests_per_unit: 600}}]")
	start := func(flags ...string) *node {
		return startNode(t, t.TempDir(), append(flags, "--envoy-config", file, "--store", server.URL(), "--store-timeout", "5s", "--nodes", "2")...)
	}
	hit := func(n *node, user string, hits int) (int, string) {
		return n.send(http.MethodPost, "/json", fmt.Sprintf(`{"domain": "edge", "hits_addend": %d, "descriptors": [{"entries": [{"key": "user", "value": %q}]}]}`, hits, user))
	}
	statuses := func(n *node, user string, times int) (all string) {
		for range times {
			status, _ := hit(n, user, 1)
			all += fmt.Sprint(status, " ")
		}
		return all
	}
	strict, open := start(), start("--envoy-budgets-fail-open")
	status, _ := hit(strict, "spent", 600)
	testenv.Equal(t, "spending the budget", status, http.StatusOK)
	server.Stop(os.Kill)
	strict.awaitLog("store_failing")
	open.awaitLog("store_failing")

	testenv.Equal(t, "a spent budget", statuses(strict, "spent", 2), "429 429 ")
	testenv.Equal(t, "a node's part of a whole one", statuses(strict, "whole", 5), "503 503 503 429 429 ")
	testenv.Equal(t, "with --envoy-budgets-fail-open", statuses(open, "whole", 5), "503 503 503 503 503 ")

	server.Restart(t)
	strict.awaitLog("store_recovered")
	open.awaitLog("store_recovered")
	_, answer := hit(strict, "whole", 1)
	contains(t, strings.ReplaceAll(answer, " ", ""), `"limitRemaining":591`)
}

func TestARefundIsNotRepeatedAfterRedisGoesBackInTime(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	file := testenv.File(t, "policy.yaml", "limits: [{name: plan, unit: tokens, rate: 900/365day}]")
	n := startNode(t, t.TempDir(), "--policy", file, "--store", server.URL(), "--store-timeout", "5s")
	refund := fmt.Sprintf(`{"ticket": %q, "used": {"tokens": 0}}`, n.check(`{"cost": {"tokens": 400}}`).Ticket)
	server.Do(t, "SAVE")
	n.send(http.MethodPost, "/v1/finish", refund)
	testenv.Equal(t, "spending it all", n.check(`{"cost": {"tokens": 900}}`).Allowed, true)
	server.Restart(t)

	const peek = `{"cost": {"tokens": 0}, "peek": true}`
	n.awaitExact(peek)
	_, answer := n.send(http.MethodPost, "/v1/finish", refund)
	contains(t, answer, `"repeated":true`)
	contains(t, n.awaitExact(peek), `"remaining":0,`)
}

func TestANodeThatWasPausedNoLongerTakesItselfToBeAlone(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	file := testenv.File(t, "policy.yaml", "limits: [{name: plan, rate: 100/365day}]")
	first := startNode(t, t.TempDir(), "--policy", file, "--store", server.URL())
	first.awaitExact(`{"peek": true}`)
	time.Sleep(time.Second)
	first.Signal(syscall.SIGSTOP)
	second := startNode(t, t.TempDir(), "--policy", file, "--store", server.URL(), "--store-timeout", "5s")
	second.awaitExact(`{"cost": 100}`)
	time.Sleep(2 * time.Second)
	server.Stop(os.Kill)
	first.Signal(syscall.SIGCONT)
	_, answer := first.send(http.MethodPost, wire.CheckPath, `{"cost": 2}`)
	contains(t, answer, `{"allowed":false`)
}

func TestASplitBudgetOutlivesTheRedisOfEveryRegion(t *testing.T) {
	t.Parallel()
	file := testenv.File(t, "policy.yaml", "limits: [{name: a, rate: 100/365day, regions: {mode: split, shares: {eu: 50%, us: 50%}}}]")
	start := func(server *testenv.Redis, region, peer string) *node {
		return startNode(t, t.TempDir(), "--policy", file, "--store", server.URL(), "--store-timeout", "5s",
			"--region", region, "--region-peer", peer, "--region-token", "shared-secret", "--region-timeout", "20s")
	}
	euRedis, usRedis := testenv.StartRedis(t), testenv.StartRedis(t)
	us := start(usRedis, "us", "eu=http://"+testenv.Gate(t, "127.0.0.1:0").Address())
	eu, admitted := start(euRedis, "eu", "us="+us.url), 0
	testenv.Eventually(t, "one region to spend it all", func() bool {
		if eu.check("{}").Allowed {
			admitted++
		}
		return admitted == 100
	})
	euRedis.Do(t, "FLUSHALL")
	usRedis.Do(t, "FLUSHALL")
	for _, n := range []*node{us, eu} {
		contains(t, n.awaitExact("{}"), `"allowed":false`)
	}
}
