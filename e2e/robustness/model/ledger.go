package model

import (
	"slices"
	"sort"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// write is a call that may have changed a budget's counter: a charge, a refund or a reset.
type write struct {
	*history.Call
	// certain is set if the call surely changed the counter.
	certain bool
	// done is the latest time at which the call can have taken effect. The earliest is Start.
	done time.Duration
	// saved lists, for each node, the time by which the write is in that node's data dir.
	saved []time.Duration
	// refund is the write that finishing this charge's ticket made, or nil.
	refund *write
}

// ledger lists the charges and resets of one budget's counter, from which it works out the least
// and the most that the counter can hold at each moment.
type ledger struct {
	*checker
	charges []*write
	resets  []*write
	// spent lists the non-degraded responses that showed a node that the budget was used up.
	spent []*history.Call
}

func newLedger(c *checker, k *counter) *ledger {
	l := &ledger{checker: c}
	charges := map[int]*write{}
	for _, call := range k.calls {
		switch call.Op {
		case history.Check:
			if call.Exact() && call.Remaining == 0 {
				l.spent = append(l.spent, call)
			}
			if charge := l.chargeOf(call); charge != nil {
				charges[call.ID] = charge
				l.charges = append(l.charges, charge)
			}
		case history.Finish:
			if charge := charges[call.CheckID]; charge != nil {
				// The refund of a ticket from an outage corrects the node's debt, and so reaches
				// Redis as late as the debt does.
				charge.refund = l.newWrite(call, call.Outcome == history.OK && charge.certain, charge.Degraded)
			}
		case history.Reset:
			l.resets = append(l.resets, l.resetOf(call))
		}
	}
	return l
}

// newWrite returns the write that the call may have made. isDeferred is true if the node passes the
// write on to Redis later, as it does after an outage.
func (l *ledger) newWrite(call *history.Call, certain, isDeferred bool) *write {
	w := &write{Call: call, certain: certain, done: call.End}
	if !certain || isDeferred {
		w.done = l.settled(call.Node, call.End)
	}
	for node := range l.setup.Sources {
		saved := l.copied(node, w.Start, w.done)
		if node == call.Node {
			saved = min(saved, l.saved(node, w.done))
		}
		w.saved = append(w.saved, saved)
	}
	return w
}

// chargeOf returns the charge that a check may have made, or nil if it certainly charged nothing.
func (l *ledger) chargeOf(call *history.Call) *write {
	isClear := call.Exact() || call.Answered() && l.neverReachedStore(call)
	if isClear && call.Outcome == history.Denied {
		return nil
	}
	return l.newWrite(call, isClear, call.Degraded)
}

// neverReachedStore reports whether the node decided a degraded call by itself, so that the call
// cannot have timed out at Redis. That is so if both the call and the node's previous probe, in the
// same outage, returned too quickly to have waited for the store.
func (l *ledger) neverReachedStore(call *history.Call) bool {
	outage := l.outageAround(call)
	probes := l.probes[call.Node]
	earlier := sort.Search(len(probes), func(i int) bool { return probes[i].End > call.Start })
	if outage == nil || earlier == 0 {
		return false
	}
	probe := probes[earlier-1]
	return probe.Answered() && l.outageAround(probe) == outage && l.isPrompt(probe) && l.isPrompt(call)
}

// resetOf returns the write that a reset made. A loss of data just after a reset may undo the reset
// or have it carried out again, so the write then ends later.
func (l *ledger) resetOf(call *history.Call) *write {
	reset := l.newWrite(call, call.Outcome == history.OK, false)
	for _, loss := range l.losses {
		if reset.Start <= loss.Applied && loss.Start < reset.saved[call.Node] {
			reset.done = max(reset.done, l.settled(call.Node, loss.End))
		}
	}
	return reset
}

// visible reports whether a non-degraded response that was decided within the time span answer must
// reflect the write, despite the given losses of the store's data.
func (l *ledger) visible(w *write, answer span, losses []*history.Fault) bool {
	if !w.certain || w.done > answer.from {
		return false
	}
	for _, loss := range losses {
		if loss.Applied < w.Start || loss.Start > answer.to {
			continue
		}
		if !l.isRestored(w, loss, answer) && (w.Op != history.Check || !l.seenSpent(w, loss, answer)) {
			return false
		}
	}
	return true
}

// isRestored reports whether some node had saved the write before Redis lost its data, and must
// have put the write back in time for a response that was decided within the time span answer.
func (l *ledger) isRestored(w *write, loss *history.Fault, answer span) bool {
	for node, saved := range w.saved {
		if saved <= loss.Start && l.restoredBy(node, loss, answer) {
			return true
		}
	}
	return false
}

// seenSpent reports whether a node that is still running saw the budget used up, with the charge
// included, and Redis lost no data between the charge and the given loss. Then even a recent charge
// must survive the loss.
func (l *ledger) seenSpent(charge *write, loss *history.Fault, answer span) bool {
	return slices.ContainsFunc(l.spent, func(seen *history.Call) bool {
		if seen.End >= loss.Start || seen != charge.Call && seen.Start < charge.done {
			return false
		}
		until := min(l.settled(seen.Node, loss.End), answer.to)
		return !anyDuring(l.losses, span{charge.Start, loss.Start - 1}) &&
			l.nodeFaults(seen.Node, span{seen.Start, until}, history.NodeKilled, history.NodeStopped) == 0 &&
			l.restoredBy(seen.Node, loss, answer)
	})
}

// mayBeReset reports whether a reset may have come after the write, and before the moment.
func (l *ledger) mayBeReset(w *write, moment time.Duration) bool {
	return slices.ContainsFunc(l.resets, func(reset *write) bool {
		return reset.done >= w.Start && reset.Start <= moment
	})
}

// wasReset reports whether a reset certainly came after the write, and must show in a response that
// was decided within the time span answer.
func (l *ledger) wasReset(w *write, answer span) bool {
	return slices.ContainsFunc(l.resets, func(reset *write) bool {
		return w.done < reset.Start && l.visible(reset, answer, l.losses)
	})
}

// refunded returns the most that refunds can have taken off the counter by the time answer.to. A
// refund counts even if its own charge was reset or lost.
func (l *ledger) refunded(answer span) float64 {
	sum := 0.0
	for _, charge := range l.charges {
		if refund := charge.refund; refund != nil && refund.Start <= answer.to && !l.wasReset(refund, answer) {
			sum += refund.Cost
		}
	}
	return sum
}

// atLeast returns the least that the counter can have held when a call read it within the time span
// answer. It sums only the charges for which counts returns true.
func (l *ledger) atLeast(answer span, losses []*history.Fault, counts func(*write) bool) float64 {
	sum := 0.0
	for _, charge := range l.charges {
		if counts(charge) && l.visible(charge, answer, losses) && !l.mayBeReset(charge, answer.to) {
			sum += charge.Cost
		}
	}
	return max(sum-l.refunded(answer), 0)
}

// atMost returns the most that the counter held when the call read it.
func (l *ledger) atMost(call *history.Call) float64 {
	answer := span{call.Start, call.End}
	sum := 0.0
	for _, charge := range l.charges {
		if charge.Call == call || charge.Start > call.End || l.wasReset(charge, answer) {
			continue
		}
		sum += charge.Cost
		if charge.refund != nil && l.visible(charge.refund, answer, l.losses) {
			sum -= charge.refund.Cost
		}
	}
	return sum
}
