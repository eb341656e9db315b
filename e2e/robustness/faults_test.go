package robustness

import (
	"fmt"
	"syscall"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
	"github.com/weirhq/weir/internal/testenv"
)

// step is one line of a schedule.
type step struct {
	name string
	do   func(*fleet)
}

// inject notes when a fault took effect.
func (f *fleet) inject(fault *history.Fault, cause func()) {
	fault.Start = f.recorder.now()
	cause()
	fault.Applied = f.recorder.now()
}

// heal notes when a fault was undone, and records it.
func (f *fleet) heal(fault *history.Fault, cure func()) {
	fault.Healing = f.recorder.now()
	cure()
	fault.End = f.recorder.now()
	f.recorder.addFault(*fault)
}

func wait(length time.Duration) step {
	return step{fmt.Sprint("wait ", length), func(*fleet) { time.Sleep(length) }}
}

// steady waits until every node has answered its probes from Redis for this long. So a slow machine
// stretches the schedule, and the model still has something to judge.
func steady(length time.Duration) step {
	return step{fmt.Sprint("run steadily for ", length), func(f *fleet) {
		var goals []int64
		for _, n := range f.nodes {
			goals = append(goals, n.steadyTime.Load()+int64(length))
		}
		for i, n := range f.nodes {
			testenv.Eventually(f.t, n.name+" to answer from Redis", func() bool { return n.steadyTime.Load() >= goals[i] || n.process().Exited() })
			n.requireAlive()
		}
	}}
}

func nodeFault(verb string, index int, kind history.FaultKind, cause func(*node)) step {
	return step{fmt.Sprint(verb, " node ", index), func(f *fleet) {
		n := f.nodes[index]
		n.requireAlive()
		n.fault = history.Fault{Kind: kind, Node: index}
		f.inject(&n.fault, func() { cause(n) })
	}}
}

func killNode(index int) step {
	return nodeFault("kill", index, history.NodeKilled, func(n *node) { n.process().Stop(syscall.SIGKILL) })
}

func stopNode(index int) step { return nodeFault("stop", index, history.NodeStopped, (*node).stop) }

func pauseNode(index int) step {
	return nodeFault("pause", index, history.NodePaused, func(n *node) { n.process().Signal(syscall.SIGSTOP) })
}

func startNode(index int) step {
	return step{fmt.Sprint("start node ", index), func(f *fleet) { f.heal(&f.nodes[index].fault, f.nodes[index].start) }}
}

func resumeNode(index int) step {
	return step{fmt.Sprint("resume node ", index), func(f *fleet) {
		n := f.nodes[index]
		f.heal(&n.fault, func() { n.process().Signal(syscall.SIGCONT) })
	}}
}

// persistence says what a Redis finds when it starts again.
type persistence string

const (
	keepingData persistence = "keeping its data"
	losingData  persistence = "losing its data"
)

func killStore(data persistence) step {
	return step{"kill Redis, " + string(data), func(f *fleet) {
		f.store.fault = history.Fault{Kind: history.StoreKilled, Loses: data == losingData}
		f.inject(&f.store.fault, func() { f.store.primary.Stop(syscall.SIGKILL) })
	}}
}

func startStore() step {
	return step{"start Redis", func(f *fleet) {
		s := f.store
		dir := s.primary.dir
		if s.fault.Loses {
			dir = s.newDir()
		}
		f.heal(&s.fault, func() { s.primary = s.startServer(s.address, dir) })
	}}
}

func pauseStore() step {
	return step{"pause Redis", func(f *fleet) {
		f.store.fault = history.Fault{Kind: history.StorePaused}
		f.inject(&f.store.fault, func() { f.store.primary.Signal(syscall.SIGSTOP) })
	}}
}

func resumeStore() step {
	return step{"resume Redis", func(f *fleet) {
		f.heal(&f.store.fault, func() { f.store.primary.Signal(syscall.SIGCONT) })
	}}
}

func flushStore() step {
	return step{"flush Redis", func(f *fleet) {
		fault := history.Fault{Kind: history.StoreFlushed, Loses: true}
		f.inject(&fault, func() { f.store.primary.Do(f.t, "FLUSHALL") })
		f.heal(&fault, func() {})
	}}
}

func disconnectStore() step {
	return step{"drop Redis's scripts and connections", func(f *fleet) {
		fault := history.Fault{Kind: history.StoreDisconnected}
		f.inject(&fault, func() {
			f.store.primary.Do(f.t, "SCRIPT", "FLUSH")
			f.store.primary.Do(f.t, "CLIENT", "KILL", "TYPE", "normal")
		})
		f.heal(&fault, func() {})
	}}
}

// lagReplica, killPrimary and promoteReplica are one failover, which loses all since the first.
func lagReplica() step {
	return step{"attach a replica, and hold its replication back", func(f *fleet) {
		f.store.attachReplica()
		f.store.link.Cut()
		f.store.fault = history.Fault{Kind: history.StoreFailedOver, Loses: true, LostSince: f.recorder.now()}
	}}
}

func killPrimary() step {
	return step{"kill the primary", func(f *fleet) {
		f.inject(&f.store.fault, func() { f.store.primary.Stop(syscall.SIGKILL) })
	}}
}

func promoteReplica() step {
	return step{"promote the replica", func(f *fleet) { f.heal(&f.store.fault, f.store.promoteReplica) }}
}
