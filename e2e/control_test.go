package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/testenv"
)

// plane is a node that holds a control plane, on an address that outlives a restart.
type plane struct {
	*node
	dir, address string
	flags        []string
}

const rootToken = "root"

func startPlane(t *testing.T, flags ...string) *plane {
	t.Helper()
	p := &plane{node: &node{t: t}, dir: t.TempDir(), address: "127.0.0.1:0", flags: flags}
	p.start()
	p.address = p.listener("admin")[len("http://"):]
	return p
}

func (p *plane) start() {
	p.t.Helper()
	p.node = startNode(p.t, p.dir, append([]string{"--admin-listen", p.address, "--admin-token", rootToken, "--node-name", "plane"}, p.flags...)...)
}

func (n *node) listener(purpose string) string {
	prefix := "msg=listening for=" + purpose + " url="
	n.awaitLog(prefix)
	_, rest, _ := strings.Cut(n.Output(), prefix)
	return strings.Fields(rest)[0]
}

// weir runs a command that must succeed, and gives what it printed.
func (p *plane) weir(token string, args ...string) string {
	p.t.Helper()
	cmd := command(p.t, p.dir, append(args, "--admin", "http://"+p.address, "--token", token)...)
	var errs strings.Builder
	cmd.Stderr = &errs
	output, err := cmd.Output()
	if err != nil {
		p.t.Fatalf("weir %v: %v: %s", args, err, &errs)
	}
	return strings.TrimSpace(string(output))
}

func (p *plane) token(name, role string) string {
	p.t.Helper()
	return p.weir(rootToken, "token", "create", name, "--role", role)
}

func (p *plane) apply(text string) {
	p.t.Helper()
	p.weir(rootToken, "policy", "apply", testenv.File(p.t, "policy.yaml", "owner: ops\n"+text), "--reason", "a test")
}

// call uses the API as the admin, and reports whether that succeeded.
func (p *plane) call(method, path, body string, answer any) bool {
	request, _ := http.NewRequestWithContext(p.t.Context(), method, "http://"+p.address+path, strings.NewReader(body))
	request.Header.Set("Authorization", "Bearer "+rootToken)
	response, err := http.DefaultClient.Do(request)
	if err != nil {
		return false
	}
	defer response.Body.Close()
	return response.StatusCode == http.StatusOK && json.NewDecoder(response.Body).Decode(answer) == nil
}

func (p *plane) await(what string, holds func(control.FleetStatus) bool) (status control.FleetStatus) {
	p.t.Helper()
	testenv.Eventually(p.t, what, func() bool {
		status = control.FleetStatus{}
		return p.call(http.MethodGet, "/v1/policy/status", "", &status) && holds(status)
	})
	return status
}

func (p *plane) awaitCurrent(nodes int) {
	p.t.Helper()
	p.await("every node to be current", func(s control.FleetStatus) bool {
		return len(slices.DeleteFunc(s.Nodes, func(n control.NodeStatus) bool { return n.State != "current" })) == nodes
	})
}

func (p *plane) awaitAudit(query string) {
	p.t.Helper()
	testenv.Eventually(p.t, "the audit log to have "+query, func() bool {
		var page control.AuditPage
		return p.call(http.MethodGet, "/v1/audit?"+query, "", &page) && len(page.Entries) > 0
	})
}

func (p *plane) follow(dir, token string, flags ...string) *node {
	p.t.Helper()
	return startNode(p.t, dir, append([]string{"--control", "http://" + p.address, "--control-token", token}, flags...)...)
}

func forTenant(n int) string { return fmt.Sprintf(`{"attributes": {"tenant": "t%d"}}`, n) }

// TestRolloutUnderLoad holds each answer to the versions that its stage allows. While a
// change is on its way to the nodes, those of the stage before are allowed too.
func TestRolloutUnderLoad(t *testing.T) {
	t.Parallel()
	const (
		tenants = 200
		limits  = "limits: [{name: api, per: tenant, rate: %s/365day}, {name: all, rate: 1M/365day, algorithm: sliding_window}]"
	)
	redis := testenv.StartRedis(t)
	p := startPlane(t)
	p.apply(fmt.Sprintf(limits, "1M"))
	editor, approver, nodeToken := p.token("ed", "editor"), p.token("ann", "approver"), p.token("fleet", "node")
	var nodes []*node
	for range 3 {
		nodes = append(nodes, p.follow(t.TempDir(), nodeToken, "--store", redis.URL()))
	}
	// The candidate has no room left for this tenant, which the load leaves alone.
	nodes[0].check(`{"attributes": {"tenant": "heavy"}, "cost": 500000}`)

	type stage struct {
		name    string
		version func(tenant int) int64
	}
	all := func(version int64) func(int) int64 { return func(int) int64 { return version } }
	var inCanary [tenants]atomic.Int64
	var stages []*stage
	var mu sync.Mutex
	var settled, answered, admitted atomic.Int64
	begin := func(s *stage) {
		mu.Lock()
		defer mu.Unlock()
		stages = append(stages, s)
	}
	begin(&stage{"before", all(2)})
	var load sync.WaitGroup
	var stop atomic.Bool
	end := func() {
		stop.Store(true)
		load.Wait()
	}
	defer end()
	for _, n := range nodes {
		load.Go(func() {
			for tenant := 0; !stop.Load(); tenant = (tenant + 1) % tenants {
				from := settled.Load()
				answer := n.check(forTenant(tenant))
				mu.Lock()
				possible := stages[from:]
				mu.Unlock()
				if len(possible) == 1 && possible[0].name == "canary" {
					inCanary[tenant].CompareAndSwap(0, answer.PolicyVersion)
				}
				if !answer.Allowed || !slices.ContainsFunc(possible, func(s *stage) bool { return s.version(tenant) == 0 || s.version(tenant) == answer.PolicyVersion }) {
					t.Errorf("in %s, t%d got %+v", possible[0].name, tenant, answer)
					stop.Store(true)
				}
				answered.Add(1)
				admitted.Add(1)
			}
		})
	}
	step := func(s *stage, heavy string, token string, args ...string) {
		t.Helper()
		begin(s)
		p.weir(token, append([]string{"policy"}, args...)...)
		p.awaitCurrent(4)
		settled.Add(1)
		answered.Store(0)
		for _, n := range nodes {
			answer := n.check(`{"attributes": {"tenant": "heavy"}}`)
			testenv.Equal(t, "the heavy tenant in "+s.name, fmt.Sprint(answer.PolicyVersion, answer.Allowed), heavy)
			if answer.Allowed {
				admitted.Add(1)
			}
		}
		testenv.Eventually(t, "traffic in "+s.name, func() bool {
			for i := 0; s.name == "canary" && i < tenants && !stop.Load(); i++ {
				if inCanary[i].Load() == 0 {
					return false
				}
			}
			return stop.Load() || answered.Load() > map[bool]int64{true: 3 * tenants, false: 100}[s.name == "canary"]
		})
	}
	file := testenv.File(t, "next.yaml", "owner: ops\n"+fmt.Sprintf(limits, "400k"))
	step(&stage{"proposed", all(2)}, "2 true", editor, "propose", file, "--reason", "tighter")
	step(&stage{"approved", all(2)}, "2 true", approver, "approve", "3")
	step(&stage{"shadow", all(2)}, "2 true", editor, "promote", "3", "--to", "shadow")
	shadow := p.await("the shadow's counts", func(s control.FleetStatus) bool { return s.Shadow.NewlyDenied >= 3 }).Shadow
	testenv.Equal(t, "whom it would deny", fmt.Sprint(shadow.NewlyDenied, shadow.NewlyAdmitted, shadow.Keys), "3 0 [{api tenant=heavy 3 0}]")
	step(&stage{"canary", func(tenant int) int64 { return inCanary[tenant].Load() }}, "3 false", editor, "promote", "3", "--to", "canary", "--percent", "10", "--by", "tenant", "--include", "heavy")
	picked := 0
	for i := range inCanary {
		picked += int(inCanary[i].Load() - 2)
	}
	testenv.Equal(t, fmt.Sprint("about a tenth in the canary: ", picked), picked >= 10 && picked <= 30, true)
	step(&stage{"enforced", all(3)}, "3 false", editor, "promote", "3", "--to", "enforce")
	step(&stage{"rolled back", all(2)}, "2 true", editor, "rollback")
	end()

	limitsLeft := nodes[0].check(`{"attributes": {"tenant": "heavy"}, "peek": true}`).Limits
	testenv.Equal(t, "what is left", fmt.Sprint(limitsLeft[0].Remaining, limitsLeft[1].Remaining), fmt.Sprint(500_000-12, 500_000-admitted.Load()))
	testenv.Equal(t, "the audit log", strings.HasPrefix(p.weir(editor, "audit", "verify"), "the audit log is whole"), true)
}

func TestNodeOutlivesItsControlPlane(t *testing.T) {
	t.Parallel()
	redis, p, dir := testenv.StartRedis(t), startPlane(t), t.TempDir()
	p.apply("lookup: {table: customers, by: key, unknown: deny}\nlimits: [{name: api, per: tenant, rate: 0/s, on_store_failure: closed}, {name: all, rate: 9/s, on_store_failure: open}]")
	token, flags := p.token("fleet", "node"), []string{"--store", redis.URL(), "--stale-after", "1s", "--node-name", "edge"}
	n := p.follow(dir, token, flags...)
	reason := func() (answer wire.CheckResponse) {
		_, body := n.send(http.MethodPost, wire.CheckPath, `{"attributes": {"key": "k"}}`)
		testenv.Equal(t, body, json.Unmarshal([]byte(body), &answer), nil)
		return answer
	}
	testenv.Equal(t, "before the row", reason().Reason, "unknown_caller")
	p.weir(rootToken, "table", "set", "customers", "k", "tenant=acme")
	p.weir(rootToken, "exempt", "add", "tenant=acme", "--limit", "api", "--for", "1h", "--reason", "import", "--self-approve")
	p.awaitCurrent(2)

	p.Stop(os.Kill)
	redis.Stop(os.Kill)
	testenv.Equal(t, "with both down", reason().Reason, "exempt")
	for _, event := range []string{"store_failing", "exemption_used", "policy_stale"} {
		n.awaitLog(event)
	}
	n.Stop(os.Kill)
	n = p.follow(dir, token, flags[2:]...)
	testenv.Equal(t, "after a restart", fmt.Sprint(reason().PolicyVersion, reason().Reason), "2exempt")
	status, _ := command(t, dir, "status").Output()
	testenv.Equal(t, string(status), strings.Contains(string(status), "policy: version 2\n  stale"), true)

	p.start()
	for _, event := range []string{"store_failing", "exemption_used", "policy_stale", "policy_fresh"} {
		p.awaitAudit("node=edge&action=" + event)
	}
	p.weir(rootToken, "token", "revoke", "fleet")
	output, _ := command(t, t.TempDir(), "serve", "--listen", "127.0.0.1:0", "--grpc-listen", "off", "--admin-listen", "off", "--control", "http://"+p.address, "--control-token", token).CombinedOutput()
	testenv.Equal(t, string(output), strings.Contains(string(output), "the control plane refused this node: the token was revoked"), true)
}

func TestFollowersGetAFileAndItsRows(t *testing.T) {
	t.Parallel()
	file := testenv.File(t, "policy.yaml", "lookup: {by: key, file: rows.csv}\nlimits: [{name: a, per: key, rate: 5/day}]")
	rows := func(rate string) {
		testenv.Equal(t, "writing", os.Rename(testenv.File(t, "next", "key,rate:a\nk,"+rate), filepath.Join(filepath.Dir(file), "rows.csv")), nil)
	}
	rows("7/day")
	p := startPlane(t, "--policy", file)
	both := []*node{p.node, p.follow(t.TempDir(), p.token("fleet", "node"))}
	awaitAnswer := func(want string) {
		for _, n := range both {
			testenv.Eventually(t, want, func() bool {
				answer := n.check(`{"attributes": {"key": "k"}, "peek": true}`)
				return fmt.Sprint(answer.PolicyVersion, " ", answer.Reason, " ", answer.Remaining) == want
			})
		}
	}
	awaitAnswer("1 ok 7")
	rows("9/day")
	awaitAnswer("1 ok 9")
	rows("broken")
	p.awaitAudit("action=rows_rejected")
	p.weir(rootToken, "exempt", "add", "key=k", "--for", "1h", "--reason", "import", "--self-approve")
	awaitAnswer("1 exempt <nil>")
	p.weir(rootToken, "exempt", "revoke", "1")
	awaitAnswer("1 ok 9")
}
