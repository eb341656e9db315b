package model

import (
	"slices"

	"github.com/weirhq/weir/e2e/robustness/history"
)

func checkAnswers(c *checker) {
	for _, call := range c.calls {
		c.expect(ValidAnswer, call.Outcome != history.Invalid, call.End, "call %d, a %s on node %d, got %s", call.ID, call.Op, call.Node, call.Detail)
	}
}

// isPrompt reports whether the call was too quick to have waited out the store's timeout.
func (c *checker) isPrompt(call *history.Call) bool {
	return call.End-call.Start < c.setup.StoreTimeout/2
}

// checkDegraded wants an answer marked as degraded in an outage, and not when all has long been well.
func checkDegraded(c *checker) {
	for _, call := range c.calls {
		if !isDecision(call) {
			continue
		}
		if c.outageAround(call) != nil {
			c.expect(SaysDegraded, call.Degraded, call.End, "call %d on node %d was not marked degraded in an outage", call.ID, call.Node)
			continue
		}
		calm := span{call.Start - c.setup.Ramp - settleTime, call.End}
		if call.Degraded && c.isPrompt(call) && !anyDuring(c.faults, calm) && c.wasCalm(call, calm) {
			c.expect(Exact, false, call.End, "call %d on node %d was degraded with no fault", call.ID, call.Node)
		}
	}
}

// wasCalm reports whether the machine kept up during the span, and the call's node had Redis until
// just before it. A stall of the machine is an outage too, though nobody injected it.
func (c *checker) wasCalm(call *history.Call, during span) bool {
	isSlow := func(other *history.Call) bool {
		return isDecision(other) && during.overlaps(span{other.Start, other.End}) && !c.isPrompt(other)
	}
	return c.running[call.Node].covers(during.from, during.to) &&
		c.connected[call.Node].covers(during.from, call.Start-maxProbeGap) && !slices.ContainsFunc(c.calls, isSlow)
}
