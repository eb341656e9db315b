package model

import (
	"cmp"
	"slices"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

const (
	// lossWindow is how long before a loss of the store's data a charge may be made, and still be
	// lost without breaking a guarantee.
	lossWindow = 2 * time.Second
	// settleTime is how long a node that has Redis may take to restore, charge back or reset.
	settleTime = 3 * time.Second
	// maxProbeGap is the longest that two probes in a row may take and still show a node running.
	maxProbeGap = 400 * time.Millisecond
)

// timeline records when each node was certainly running and connected to Redis, and when the faults
// were.
type timeline struct {
	// running lists, for each node, the times at which it answered its probes promptly.
	running []spans
	// connected lists, for each node, the times at which it was running and could also reach Redis.
	connected []spans
	probes    [][]*history.Call
	// faults lists every fault, storeFaults the store's faults, and losses the faults that lost
	// data. Each list is in order of start.
	faults      []*history.Fault
	storeFaults []*history.Fault
	losses      []*history.Fault
}

func newTimeline(nodes int, calls []*history.Call, faults []history.Fault) *timeline {
	t := &timeline{
		running:   make([]spans, nodes),
		connected: make([]spans, nodes),
		probes:    make([][]*history.Call, nodes),
	}
	for i := range faults {
		t.faults = append(t.faults, &faults[i])
	}
	slices.SortFunc(t.faults, func(a, b *history.Fault) int { return cmp.Compare(a.Start, b.Start) })
	for _, f := range t.faults {
		if !f.OnNode() {
			t.storeFaults = append(t.storeFaults, f)
		}
		if f.Loses {
			t.losses = append(t.losses, f)
		}
	}
	for _, call := range calls {
		if call.Op == history.Probe {
			t.addProbe(call)
		}
	}
	return t
}

// addProbe records a probe. If it and the node's previous probe were both prompt, the node counts
// as running for the time between them.
func (t *timeline) addProbe(probe *history.Call) {
	node := probe.Node
	t.probes[node] = append(t.probes[node], probe)
	if len(t.probes[node]) < 2 {
		return
	}
	previous := t.probes[node][len(t.probes[node])-2]
	both := span{previous.Start, probe.End}
	if !previous.Answered() || !probe.Answered() || both.to-both.from > maxProbeGap {
		return
	}
	if t.nodeFaults(node, both, history.NodeKilled, history.NodeStopped, history.NodePaused) > 0 {
		return
	}
	t.running[node].add(both)
	if previous.Exact() && probe.Exact() && !anyDuring(t.storeFaults, both) {
		t.connected[node].add(both)
	}
}

// nodeFaults counts the node's faults of these kinds that overlap the span.
func (t *timeline) nodeFaults(node int, during span, kinds ...history.FaultKind) int {
	count := 0
	for _, f := range t.faults {
		if f.Node == node && slices.Contains(kinds, f.Kind) && during.overlaps(span{f.Start, f.End}) {
			count++
		}
	}
	return count
}

// anyDuring reports whether any of the faults overlaps the span.
func anyDuring(faults []*history.Fault, during span) bool {
	return slices.ContainsFunc(faults, func(f *history.Fault) bool { return during.overlaps(span{f.Start, f.End}) })
}

// outageAround returns the outage that was certainly in force for the whole call, or nil.
func (t *timeline) outageAround(call *history.Call) *history.Fault {
	for _, f := range t.storeFaults {
		if f.IsOutage() && f.Applied <= call.Start && call.End <= f.Healing {
			return f
		}
	}
	return nil
}

// nextStoreFault returns the start of the store's first fault after f, or never.
func (t *timeline) nextStoreFault(f *history.Fault) time.Duration {
	if next := slices.Index(t.storeFaults, f) + 1; next < len(t.storeFaults) {
		return t.storeFaults[next].Start
	}
	return never
}

// settled returns the time by which the node must have brought Redis up to date with what the node
// knew at the moment.
func (t *timeline) settled(node int, moment time.Duration) time.Duration {
	return t.connected[node].after(moment, settleTime)
}

// saved returns the time by which something that the node learned at the moment is safe in its data
// dir. It returns never if the node was killed first.
func (t *timeline) saved(node int, moment time.Duration) time.Duration {
	saved := t.running[node].after(moment, lossWindow)
	if t.nodeFaults(node, span{moment, saved}, history.NodeKilled) > 0 {
		return never
	}
	return saved
}

// copied returns the time by which the node has read from Redis, and saved, what any node wrote
// there between from and to. It returns never if Redis lost data or the node was killed first.
func (t *timeline) copied(node int, from, to time.Duration) time.Duration {
	copied := t.connected[node].after(to, lossWindow)
	if anyDuring(t.losses, span{from, copied}) || t.nodeFaults(node, span{to, copied}, history.NodeKilled) > 0 {
		return never
	}
	return copied
}

// restoredBy reports whether a non-degraded response that was decided within the time span answer
// must reflect what the node knew before Redis lost its data. That is so if the node has run ever
// since the store came back, or has since had time to bring Redis up to date.
func (t *timeline) restoredBy(node int, loss *history.Fault, answer span) bool {
	settled := t.settled(node, loss.End)
	return settled <= answer.from || t.running[node].covers(loss.Healing, min(settled, answer.to))
}
