package robustness

import (
	"cmp"
	"fmt"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"syscall"

	"github.com/weirhq/weir/e2e/robustness/history"
	"github.com/weirhq/weir/internal/testenv"
)

// node is a `weir serve` whose addresses and data dir outlast its processes.
type node struct {
	fleet *fleet
	index int
	name  string
	role  role
	args  []string

	decisions, grpc, admin, gateway string

	// lives has each process that the node has had. The last is the current one.
	lives []*testenv.Process
	fault history.Fault

	// steadyTime adds up the time in which Redis answered the node's probes. edition is that of the latest.
	steadyTime atomic.Int64
	edition    atomic.Int64
	isLagging  atomic.Bool
}

func newNode(f *fleet, index int, role role) *node {
	n := &node{
		fleet: f, index: index, role: role, name: fmt.Sprint("node-", index),
		decisions: f.lastingAddress(), grpc: f.lastingAddress(), admin: f.lastingAddress(),
	}
	n.edition.Store(-1)
	dataDir := filepath.Join(f.dir, n.name)
	n.args = []string{
		"serve", "--json", "--node-name", n.name, "--data-dir", dataDir, "--admin-token", adminToken,
		"--listen", n.decisions, "--grpc-listen", n.grpc, "--admin-listen", n.admin,
		"--store", "redis://" + f.store.address, "--store-timeout", storeTimeout.String(), "--recovery-ramp", ramp.String(),
		"--decision-log", dataDir + "-decisions.jsonl",
	}
	switch role {
	case follower:
		var created struct{ Token string }
		f.must(f.nodes[0].ask(http.MethodPost, "/v1/tokens", object{"name": n.name, "role": "node"}, &created))
		n.args = append(n.args, "--control", "http://"+f.nodes[0].admin, "--control-token", created.Token)
	case fileNode:
		n.args = append(n.args, "--policy", f.policyFile())
	}
	if f.scenario.gateway != nil {
		n.gateway = f.lastingAddress()
		n.args = append(n.args, "--gateway", f.gatewayFile(), "--gateway-listen", n.gateway)
	}
	return n
}

func (n *node) process() *testenv.Process { return n.lives[len(n.lives)-1] }

// start returns once the node listens.
func (n *node) start() {
	t := n.fleet.t
	cmd := exec.Command(cmp.Or(*binary, "weir"), n.args...)
	cmd.Dir = n.fleet.dir
	cmd.Env = []string{"GORACE=halt_on_error=1 atexit_sleep_ms=0"}
	process := testenv.Start(quiet{t}, cmd)
	n.lives = append(n.lives, process)
	testenv.Eventually(t, n.name+" to listen", func() bool {
		output := process.Output()
		return process.Exited() || strings.Contains(output, `"for":"decisions"`) && strings.Contains(output, `"for":"admin"`)
	})
	n.requireAlive()
}

var crash = regexp.MustCompile(`(?m)^.*(panic|DATA RACE|fatal error).*$`)

// requireAlive ends the test if the node has crashed, or has ended by itself.
func (n *node) requireAlive() {
	if line := crash.FindString(n.process().Output()); line != "" {
		n.fleet.t.Fatalf("%s crashed: %s", n.name, line)
	}
	if n.process().Exited() {
		n.fleet.t.Fatalf("%s ended by itself", n.name)
	}
}

// stop shuts the node down in order.
func (n *node) stop() {
	n.requireAlive()
	// A connection that has yet to carry a request would hold the shutdown up for some seconds.
	n.fleet.client.CloseIdleConnections()
	n.process().Signal(syscall.SIGTERM)
	testenv.Eventually(n.fleet.t, n.name+" to stop", n.process().Exited)
	if code := n.process().Stop(syscall.SIGKILL); code != 0 {
		n.fleet.t.Errorf("%s stopped with the exit code %d", n.name, code)
	}
}

func (n *node) output() string {
	var text strings.Builder
	for _, process := range n.lives {
		text.WriteString(process.Output())
	}
	return text.String()
}
