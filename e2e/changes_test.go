package e2e

import (
	"fmt"
	"net/http"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/testenv"
)

// refused runs a command that must fail, and gives all that it printed.
func (p *plane) refused(token string, args ...string) string {
	p.t.Helper()
	output, err := command(p.t, p.dir, append(args, "--admin", "http://"+p.address, "--token", token)...).CombinedOutput()
	if err == nil {
		p.t.Fatalf("weir %v succeeded: %s", args, output)
	}
	return string(output)
}

// checkMany makes that many checks, each with its number in the attributes.
func (n *node) checkMany(count int, attributes string) {
	n.t.Helper()
	var checks []string
	for i := range count {
		checks = append(checks, `{"attributes": `+fmt.Sprintf(attributes, i)+`}`)
	}
	for batch := range slices.Chunk(checks, wire.MaxBatch) {
		status, _ := n.send(http.MethodPost, wire.BatchPath, `{"checks": [`+strings.Join(batch, ",")+`]}`)
		testenv.Equal(n.t, "a batch's status", status, http.StatusOK)
	}
}

func TestABudgetStartsAfreshOnlyWhenAcknowledged(t *testing.T) {
	t.Parallel()
	testenv.AvoidMidnight()
	p := startPlane(t)
	file := func(limit string) string { return testenv.File(t, "policy.yaml", "owner: ops\nlimits: [{"+limit+"}]") }
	p.apply("limits: [{name: monthly, per: tenant, rate: 2/month}]")
	testenv.Equal(t, "once it is spent", p.ask("acme", 3).Allowed, false)
	contains(t, p.weir(rootToken, "policy", "diff", file("name: monthly, per: tenant, rate: 2/month, timezone: Asia/Tokyo")), "counters kept")

	regrouped := file("name: monthly, per: [tenant, user], rate: 2/month")
	contains(t, p.refused(rootToken, "policy", "apply", regrouped, "--reason", "r"), "budget monthly starts afresh, since its per changes", "--acknowledge monthly")
	contains(t, p.refused(rootToken, "policy", "propose", file("name: renamed, per: tenant, rate: 2/month"), "--reason", "r"), "renamed is added", "--acknowledge monthly")
	contains(t, p.refused(rootToken, "policy", "propose", file("name: renamed, per: user, rate: 2/month"), "--reason", "r"), "--acknowledge monthly")
	fromVariable := command(t, p.dir, "policy", "apply", regrouped, "--reason", "r", "--admin", "http://"+p.address, "--token", rootToken)
	fromVariable.Env = append(fromVariable.Environ(), "WEIR_ACKNOWLEDGE=monthly")
	output, _ := fromVariable.CombinedOutput()
	contains(t, string(output), "--acknowledge monthly")
	testenv.Equal(t, "after the refusals", p.ask("acme", 1).Allowed, false)

	author := p.token("author", "editor")
	p.weir(author, "policy", "propose", regrouped, "--reason", "r", "--acknowledge", "monthly")
	contains(t, p.weir(rootToken, "policy", "approve", "3"), "counters start afresh", "It is acknowledged that budget monthly starts afresh.")
	p.weir(author, "policy", "promote", "3", "--to", "enforce")
	testenv.Equal(t, "once it is acknowledged", p.ask("acme", 1).Allowed, true)
	p.awaitAudit("action=budget_loss_acknowledged&actor=author")

	contains(t, p.weir(author, "policy", "rollback"), "monthly: per [tenant, user] to [tenant], counters start afresh")
	contains(t, p.refused(author, "policy", "promote", "3", "--to", "enforce"), "--acknowledge monthly")
	contains(t, p.weir(author, "policy", "promote", "3", "--to", "enforce", "--acknowledge", "monthly"), "version 3 is enforced")
}

func TestAnEditorsRollbackLetsNoStrangerIn(t *testing.T) {
	t.Parallel()
	p := startPlane(t)
	editor := p.token("editor", "editor")
	keyed := func(unknown, rate string) {
		p.apply("attributes: {key: {header: X-Key, secret: true}}\nlookup: {table: keys, by: key, unknown: " + unknown + "}\nlimits: [{name: api, per: key, rate: " + rate + "}]")
	}
	strangerPasses := func() bool { return p.check(`{"attributes": {"key": "made-up"}}`).Allowed }

	keyed("deny", "60/min")
	for _, token := range []string{editor, rootToken} {
		contains(t, p.refused(token, "policy", "rollback"), "only the starter policy")
		p.refused(token, "policy", "promote", "1", "--to", "enforce")
	}
	testenv.Equal(t, "after the first version", strangerPasses(), false)

	keyed("allow", "60/min")
	keyed("deny", "60/min")
	keyed("deny", "1/min")
	contains(t, p.weir(editor, "policy", "rollback", "--dry-run"), "would take back version 5", "api: 1/min to 60/min")
	contains(t, p.weir(editor, "policy", "rollback"), "version 5 is rolled back", "api: 1/min to 60/min, counters kept")
	contains(t, p.weir(editor, "policy", "rollback", "--dry-run"), "denying the unknown", "It needs an admin")
	contains(t, p.refused(editor, "policy", "rollback"), "needs an admin: lookup changes")
	testenv.Equal(t, "after an editor's tries", strangerPasses(), false)
	contains(t, p.weir(rootToken, "policy", "rollback"), "version 3 is enforced", "denying the unknown")
	testenv.Equal(t, "after an admin's", strangerPasses(), true)
}

func TestADenialIsExplainedAfterAFloodAndACrash(t *testing.T) {
	t.Parallel()
	store := testenv.StartRedis(t).URL()
	p, dir := startPlane(t, "--store", store), t.TempDir()
	p.apply("limits: [{name: bots, match: {path: /x}, per: user, rate: 0/s}, {name: chat, match: {path: /chat}, per: tenant, rate: 1/365day, algorithm: token_bucket}]")
	token, support := p.token("nodes", "node"), p.token("support", "editor")
	n := p.follow(dir, token, "--store", store, "--node-name", "far")
	p.awaitCurrent(2)
	const chat = `{"attributes": {"path": "/chat", "tenant": "acme"}}`
	n.check(chat)
	n.checkMany(3000, `{"path": "/x", "user": "u%d"}`)
	id := n.check(chat).ID
	n.Stop(os.Kill)
	n = p.follow(dir, token, "--store", store, "--node-name", "far")

	contains(t, p.weir(support, "explain", id), "on node far, under version 2, it was denied by chat")
	testenv.Equal(t, "the id's length", len(id), 32)
	contains(t, p.weir(support, "explain", id, "tenant=acme"), "Confirmed: it was for tenant=acme.")
	contains(t, p.refused(support, "explain", id, "tenant=globex"), "It was not for tenant=globex.")
	contains(t, p.refused(support, "reset", id, "tenant=globex", "--reason", "a slip"), "not for tenant=globex")
	contains(t, p.weir(support, "denial", "mark", id, "tenant=acme", "--reason", "our bug"), "is marked as wrong")
	contains(t, p.weir(support, "reset", id, "tenant=acme", "--reason", "our bug"), "the counter of chat for tenant=acme is reset")
	testenv.Equal(t, "after the reset", n.check(chat).Allowed, true)
}
