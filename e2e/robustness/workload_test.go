package robustness

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// workload makes calls until its driver ends. It knows nothing of the faults.
type workload func(*driver)

var everyWorkload = []workload{spenders, spentBudget, trickle, stampede, resets, hourly, flood, quotas, permits}

// gatewayWorkloads need the routes of queueAndModels.
var gatewayWorkloads = []workload{orders, chats(anyChat)}

// driver paces one workload. Only the workload's own goroutine may draw from it, so that the seed
// fixes what is asked, however the answers fall.
type driver struct {
	*rand.Rand
	fleet *fleet
	ctx   context.Context
	calls *sync.WaitGroup
	// slots bounds the calls in flight.
	slots chan struct{}
}

// load starts the workloads. The function that it returns ends them, and waits for their calls.
func (f *fleet) load(workloads []workload) (stop func()) {
	ctx, cancel := context.WithCancel(f.t.Context())
	var all sync.WaitGroup
	for _, w := range workloads {
		f.loads++
		d := &driver{rand.New(rand.NewPCG(f.scenario.seed, f.loads)), f, ctx, &all, make(chan struct{}, 64)}
		all.Go(func() { w(d) })
	}
	stop = func() {
		cancel()
		all.Wait()
	}
	return stop
}

// sleep reports whether the workload should go on.
func (d *driver) sleep(length time.Duration) bool {
	select {
	case <-time.After(length):
		return true
	case <-d.ctx.Done():
		return false
	}
}

// start makes calls in the background, so that a paused node holds up no others. It drops them if too
// many are in flight. It first waits while a node lags, since on a busy machine more calls would only
// pile up until no probe came through.
func (d *driver) start(calls func()) {
	for slices.ContainsFunc(d.fleet.nodes, func(n *node) bool { return n.isLagging.Load() }) {
		if !d.sleep(probeEvery) {
			return
		}
	}
	select {
	case d.slots <- struct{}{}:
		d.calls.Go(func() {
			calls()
			<-d.slots
		})
	default:
	}
}

func (d *driver) anyNode() *node { return pick(d.Rand, d.fleet.nodes...) }

// newKey returns a key that the run has not used.
func (d *driver) newKey(prefix string) string { return fmt.Sprint(prefix, "-", d.fleet.keys.Add(1)) }

const (
	probeEvery = 100 * time.Millisecond
	// A node lags while its latest probe took longer than slowProbe.
	slowProbe = 250 * time.Millisecond
)

// probes asks each node without pause, one call at a time. Every run has it.
func probes(d *driver) {
	for _, n := range d.fleet.nodes {
		d.calls.Go(func() {
			for d.sleep(probeEvery) {
				probe := n.decide(history.Call{Op: history.Probe, Limit: "probe", Key: n.name}, object{})
				n.isLagging.Store(probe.End-probe.Start > slowProbe)
				if probe.Exact() {
					n.steadyTime.Add(int64(probeEvery + min(probe.End-probe.Start, probeEvery)))
				}
				if len(probe.Editions) > 0 {
					n.edition.Store(int64(probe.Editions[0]))
				}
			}
		})
	}
}
