package model

import (
	"slices"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// checkAnswers requires that no call got a response that the manual does not allow.
func checkAnswers(c *checker) {
	for _, call := range c.calls {
		c.expect(ValidAnswer, call.Outcome != history.Invalid, call.End,
			"call %d, a %s on node %d, got %s", call.ID, call.Op, call.Node, call.Detail)
	}
}

// isPrompt reports whether the call was too quick to have waited out the store's timeout.
func (c *checker) isPrompt(call *history.Call) bool {
	return call.End-call.Start < c.setup.StoreTimeout/2
}

// checkDegraded requires that every decision in an outage is marked as degraded, and that no
// decision is marked when there has been no fault for a while.
func checkDegraded(c *checker) {
	for _, call := range c.calls {
		if !isDecision(call) {
			continue
		}
		if c.outageAround(call) != nil {
			c.expect(SaysDegraded, call.Degraded, call.End,
				"call %d on node %d was not marked degraded in an outage", call.ID, call.Node)
			continue
		}
		if !call.Degraded || !c.isPrompt(call) {
			continue
		}
		calm := span{c.requestedSince(call) - c.setup.Ramp - settleTime, call.End}
		if !anyDuring(c.faults, calm) && c.wasCalm(call, calm) {
			c.expect(Exact, false, call.End, "call %d on node %d was degraded with no fault", call.ID, call.Node)
		}
	}
}

// idleTime is how long a key must go without requests before the recovery ramp after an outage
// stops throttling it.
const idleTime = 3 * time.Second

// requestedSince returns, for a bucket's denial, the time since which the key has had requests with
// no pause of idleTime. A recovery ramp from that time may still throttle the key. For any other
// call it returns the call's start.
func (c *checker) requestedSince(call *history.Call) time.Duration {
	since := call.Start
	if call.Outcome != history.Denied || c.setup.Limits[call.Limit].Kind != history.Bucket {
		return since
	}
	for _, earlier := range slices.Backward(c.calls) {
		if earlier.Limit == call.Limit && earlier.Key == call.Key && earlier.End+idleTime > since {
			since = min(since, earlier.Start)
		}
	}
	return since
}

// wasCalm reports whether the machine kept up during the span, and the call's node had Redis until
// just before the call. A stall of the machine is an outage too, though the test did not inject it.
func (c *checker) wasCalm(call *history.Call, during span) bool {
	isSlow := func(other *history.Call) bool {
		return isDecision(other) && during.overlaps(span{other.Start, other.End}) && !c.isPrompt(other)
	}
	return c.running[call.Node].covers(during.from, during.to) &&
		c.connected[call.Node].covers(during.from, call.Start-maxProbeGap) && !slices.ContainsFunc(c.calls, isSlow)
}
