package model

import (
	"math"
	"slices"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// checkBudget checks every response that is not degraded, and every outage, against the bounds on
// the budget's usage. After one wrong response it checks only the last response, which shows
// whether the error lasted.
func checkBudget(c *checker, k *counter) {
	l := newLedger(c, k)
	readings := where(k.calls, func(call *history.Call) bool { return isDecision(call) && call.Exact() })
	for i, call := range readings {
		if l.checkReading(k, call) {
			continue
		}
		if last := len(readings) - 1; i < last {
			l.checkReading(k, readings[last])
		}
		break
	}
	for _, fault := range c.storeFaults {
		l.checkOutage(k, fault)
	}
}

// edition returns the edition that decided the call, or the zero value if the response showed none.
func (c *checker) edition(call *history.Call) history.Edition {
	if len(call.Editions) == 0 || call.Editions[0] >= len(c.setup.Editions) {
		return history.Edition{}
	}
	return c.setup.Editions[call.Editions[0]]
}

// checkReading checks that the usage which a non-degraded response implies, before the call's own
// cost, is between the least and the most that the counter can have held. It reports whether every
// check passed.
func (l *ledger) checkReading(k *counter, call *history.Call) bool {
	size := l.edition(call).Budget
	used := size - call.Remaining
	usedAtMost := used
	if isAdmission(call) {
		used -= call.Cost
		usedAtMost = used
	} else if call.Remaining == 0 {
		// What remains never goes below zero, so the usage may be any amount over the budget.
		usedAtMost = math.Inf(1)
	}
	if call.Op == history.Check && call.Outcome == history.Denied &&
		!l.expect(Exact, call.Cost > call.Remaining, call.End,
			"%s: call %d denied a cost of %v with %v left", k.name, call.ID, call.Cost, call.Remaining) {
		return false
	}
	most := l.atMost(call)
	if !l.expect(NoOvercharge, used <= most, call.End,
		"%s: call %d on node %d found %v used, but at most %v can be", k.name, call.ID, call.Node, used, most) {
		return false
	}
	return l.checkNothingMissing(k, call, usedAtMost) && (!isAdmission(call) || l.checkConcurrent(k, call))
}

// checkNothingMissing requires that used includes every charge that must be in the counter, and
// reports whether it does. It adds the kinds of charge one at a time, so that a violation names the
// guarantee that covers the first kind that is missing.
func (l *ledger) checkNothingMissing(k *counter, call *history.Call, used float64) bool {
	answer := span{call.Start, call.End}
	edition := l.edition(call)
	isUndisturbed := func(w *write) bool { return w.Exact() && !anyDuring(l.losses, span{w.Start, call.End}) }
	steps := []struct {
		rule   Rule
		counts func(*write) bool
	}{
		{Exact, func(w *write) bool { return isUndisturbed(w) && l.edition(w.Call) == edition }},
		{SurvivesEdit, isUndisturbed},
		{SurvivesLoss, func(w *write) bool { return w.Exact() }},
		{ChargedBack, func(*write) bool { return true }},
	}
	proven := -1.0
	for _, step := range steps {
		least := l.atLeast(answer, l.losses, step.counts)
		if least == proven {
			continue
		}
		proven = least
		if !l.expect(step.rule, used >= least, call.End,
			"%s: call %d on node %d found %v used, but at least %v must be", k.name, call.ID, call.Node, used, least) {
			return false
		}
	}
	return true
}

// checkConcurrent requires that the admissions up to the call add up to no more than the budget,
// and reports whether they do. No single response has to show the sum of admissions that overlap,
// but whichever of them took effect last saw all the others.
func (l *ledger) checkConcurrent(k *counter, call *history.Call) bool {
	sum := 0.0
	size := 0.0
	first := call.Start
	for _, charge := range l.charges {
		if charge.Exact() && charge.End <= call.End && !l.mayBeReset(charge, call.End) &&
			!anyDuring(l.losses, span{charge.Start, call.End}) && l.edition(charge.Call) == l.edition(call) {
			sum += charge.Cost
			size = l.edition(call).Budget
			first = min(first, charge.Start)
		}
	}
	sum -= l.refunded(span{first, call.End})
	return l.expect(Exact, sum <= size, call.End, "%s: by call %d, %v was admitted of %v", k.name, call.ID, sum, size)
}

// checkOutage bounds the degraded admissions from a fault of the store until the counter's next
// response that is not degraded. They may add up to what was left of the budget, plus 1% of the
// budget, plus one request of cost 1 on each node.
func (l *ledger) checkOutage(k *counter, fault *history.Fault) {
	during := span{fault.Start, min(fault.End+settleTime, l.nextStoreFault(fault))}
	for _, call := range k.calls {
		if isDecision(call) && call.Exact() && call.End > fault.Healing {
			during.to = min(during.to, max(call.Start, fault.Healing))
		}
	}
	isDuring := func(reset *write) bool { return during.overlaps(span{reset.Start, reset.done}) }
	if slices.ContainsFunc(l.resets, isDuring) {
		return
	}
	admitted := 0.0
	size := 0.0
	hadSingle := map[int]bool{}
	for _, charge := range l.charges {
		if charge.Outcome != history.OK || !charge.Degraded || charge.Start < during.from || charge.End > during.to {
			continue
		}
		size = max(size, l.edition(charge.Call).Budget)
		admitted += charge.Cost
		if charge.refund != nil {
			admitted -= charge.refund.Cost
		}
		if charge.Cost == 1 {
			hadSingle[charge.Node] = true
		}
	}
	if size == 0 {
		return
	}
	earlier := slices.DeleteFunc(slices.Clone(l.losses), func(loss *history.Fault) bool {
		return loss.Start >= fault.Start
	})
	used := l.atLeast(span{fault.Start, during.to}, earlier, func(*write) bool { return true })
	left := max(size-used, 0)
	l.expect(OutageBudget, admitted <= left+size/100+float64(len(hadSingle)), during.to,
		"%s: %v was admitted after %s at %.3fs, with at most %v left of %v",
		k.name, admitted, fault.Kind, fault.Start.Seconds(), left, size)
}

// checkLossReported requires that each loss of a budget's charge shows in a node's log and in an
// audit log.
func checkLossReported(c *checker) {
	for i, loss := range c.losses {
		since := loss.LostSince
		if i > 0 {
			since = max(since, c.losses[i-1].End)
		}
		isNoticeable := slices.ContainsFunc(c.calls, func(call *history.Call) bool {
			return c.setup.Limits[call.Limit].Kind == history.Budget && isAdmission(call) && call.Exact() &&
				call.Start > since && call.End < loss.Start &&
				c.saved(call.Node, call.End) <= loss.Start &&
				c.settled(call.Node, loss.End) < never
		})
		if !isNoticeable {
			continue
		}
		until := never
		if i+1 < len(c.losses) {
			// A node that was slow to notice may report this loss and the next as one.
			until = c.losses[i+1].Start
			for node := range c.setup.Sources {
				if c.settled(node, loss.End) > until {
					until = never
				}
			}
		}
		for _, audited := range []bool{false, true} {
			found := slices.ContainsFunc(c.events, func(e history.Event) bool {
				return e.Name == "store_lost_data" && e.Audited == audited && loss.Start <= e.Time && e.Time <= until
			})
			c.expect(LossReported, found, loss.End,
				"no store_lost_data followed %s (in an audit log: %v)", loss.Kind, audited)
		}
	}
}
