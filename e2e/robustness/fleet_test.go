package robustness

import (
	"fmt"
	"math/rand/v2"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
	"github.com/weirhq/weir/internal/testenv"
)

const (
	storeTimeout = 500 * time.Millisecond
	ramp         = 2 * time.Second
	adminToken   = "root"
)

// role is where a node gets its policy.
type role int

const (
	controlPlane role = iota
	follower
	fileNode
)

// topology has the role of each node. A control plane comes first.
type topology []role

var (
	alone            = topology{controlPlane}
	withControlPlane = topology{controlPlane, follower, follower}
	withFiles        = topology{fileNode, fileNode, fileNode}
)

// fleet is the running processes of a scenario. Only the test's goroutine starts and stops them.
type fleet struct {
	t        *testing.T
	scenario scenario
	dir      string
	recorder *recorder
	client   *http.Client
	store    *store
	nodes    []*node
	// backend and provider are the upstreams of queueAndModels, in a scenario that has those routes.
	backend  *backend
	provider *provider
	// renames counts the names that the queued route has had before its present one.
	renames int

	editions []history.Edition
	// enforced has the editions that were enforced and not rolled back. The last is in force.
	enforced   []int
	journal    []string
	stopProbes func()
	loads      uint64
	keys       atomic.Int64
}

// startFleet returns once every node enforces edition 0.
func startFleet(t *testing.T, s scenario, editions []history.Edition) *fleet {
	avoidMonthEnd()
	f := &fleet{t: t, scenario: s, editions: editions, enforced: []int{0}}
	f.client = &http.Client{Timeout: time.Minute, Transport: &http.Transport{MaxIdleConnsPerHost: 64}}
	setup := history.Setup{Seed: s.seed, StoreTimeout: storeTimeout, Ramp: ramp, Editions: editions, Limits: checkedLimits()}
	for i, role := range s.topology {
		source := i
		if role == follower {
			source = 0
		}
		setup.Sources = append(setup.Sources, source)
	}
	f.recorder = newRecorder(setup)

	dir, err := os.MkdirTemp("", "weir-robustness-"+s.name+"-")
	f.must(err)
	f.dir = dir
	t.Cleanup(f.keepIfFailed)
	t.Cleanup(f.client.CloseIdleConnections)

	f.store = newStore(f)
	f.replacePolicyFile(f.policy(0))
	if s.gateway != nil {
		f.replaceGatewayFile(s.gateway(f))
	}
	for i, role := range s.topology {
		n := newNode(f, i, role)
		f.nodes = append(f.nodes, n)
		n.start()
		if role == controlPlane {
			f.enforce(0, "/v1/policy/apply", f.proposal(0))
		}
	}
	f.stopProbes = f.load([]workload{probes})
	f.follow(converge())
	return f
}

// follow takes the steps in order.
func (f *fleet) follow(steps ...step) {
	for _, s := range steps {
		f.journal = append(f.journal, fmt.Sprintf("%8.3fs %s", f.recorder.now().Seconds(), s.name))
		s.do(f)
	}
}

func (f *fleet) must(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

// write puts a file in the run's folder, and returns its path.
func (f *fleet) write(name, text string) string {
	path := filepath.Join(f.dir, name)
	f.must(os.WriteFile(path, []byte(text), 0o600))
	return path
}

// quiet keeps a failed test from printing what its processes logged, since that is kept in files.
type quiet struct{ testing.TB }

func (quiet) Logf(string, ...any) {}

var (
	firstPort  = rand.IntN(portCount)
	portsTaken atomic.Int64
)

const (
	lowestPort = 12000
	portCount  = 18000
)

// lastingAddress returns a free loopback address that stays free while its process is down. Its port
// is below those that the kernel hands to other tests and to outgoing connections.
func (f *fleet) lastingAddress() string {
	var address string
	testenv.Eventually(f.t, "a free port", func() bool {
		address = fmt.Sprint("127.0.0.1:", lowestPort+(firstPort+int(portsTaken.Add(1)))%portCount)
		listener, err := net.Listen("tcp", address)
		return err == nil && listener.Close() == nil
	})
	return address
}
