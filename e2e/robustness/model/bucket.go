package model

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// excess is a series of admissions that is more than the limit allows in the time that it took.
type excess struct {
	during  span
	count   int
	allowed float64
}

// allowance returns how many admissions a span that begins at from may have: burst, and perSecond
// more for each second that it lasts.
type allowance func(from time.Duration) (burst, perSecond float64)

// findExcess looks for a span that wholly contains more admissions than allowed permits. The
// admissions must be in order of start. It looks at no more than 2,000 in a row, to keep a long
// history quick.
func findExcess(admissions []*history.Call, allowed allowance) (excess, bool) {
	for i, first := range admissions {
		burst, perSecond := allowed(first.Start)
		e := excess{during: span{first.Start, first.End}}
		for _, call := range admissions[i:min(i+2000, len(admissions))] {
			e.count++
			e.during.to = max(e.during.to, call.End)
			e.allowed = burst + perSecond*(e.during.to-e.during.from).Seconds()
			if float64(e.count) > e.allowed {
				return e, true
			}
		}
	}
	return excess{}, false
}

// expectNoExcess records a violation of the rule if findExcess finds an excess.
func (c *checker) expectNoExcess(rule Rule, what string, admissions []*history.Call, allowed allowance) {
	if len(admissions) == 0 {
		return
	}
	e, found := findExcess(admissions, allowed)
	c.expect(rule, !found, e.during.to, "%s: %d were admitted from %.3fs to %.3fs, where %.1f may be",
		what, e.count, e.during.from.Seconds(), e.during.to.Seconds(), e.allowed)
}

// checkBucketRate requires that admissions which are not degraded keep to the bucket's size and
// rate, between one loss of the store's data and the next.
func checkBucketRate(c *checker, k *counter) {
	from := time.Duration(0)
	for _, loss := range append(slices.Clone(c.losses), &history.Fault{Start: never}) {
		admissions := where(k.calls, func(call *history.Call) bool {
			return isAdmission(call) && call.Exact() && from <= call.Start && call.End < loss.Start
		})
		allowed := func(time.Duration) (float64, float64) { return k.limit.Size, k.limit.PerSecond }
		c.expectNoExcess(Exact, k.name, admissions, allowed)
		from = loss.Applied
	}
}

// checkBucketDenials requires that a bucket gives out all its tokens before its first denial that
// is not degraded.
func checkBucketDenials(c *checker, k *counter) {
	taken := 0
	next := 0
	for _, call := range k.calls {
		if call.Op != history.Check || !call.Exact() || call.Outcome != history.Denied {
			continue
		}
		for ; next < len(k.calls) && k.calls[next].Start <= call.End; next++ {
			if other := k.calls[next]; !other.Exact() || other.Outcome == history.OK {
				taken++
			}
		}
		if !anyDuring(c.storeFaults, span{0, call.End}) && !c.expect(Exact, float64(taken)+1 > k.limit.Size, call.End,
			"%s: call %d was denied after at most %d of %v were taken", k.name, call.ID, taken, k.limit.Size) {
			return
		}
	}
}

// checkEmergencyShares requires that each node admits no more than its emergency share in an
// outage. A node gets a fresh share only by being killed.
func checkEmergencyShares(c *checker, k *counter) {
	for _, outage := range c.storeFaults {
		for node := range c.setup.Sources {
			admissions := where(k.calls, func(call *history.Call) bool {
				return outage.IsOutage() && isAdmission(call) && call.Node == node && outage.Applied <= call.Start &&
					call.End <= outage.Healing
			})
			if len(admissions) == 0 {
				continue
			}
			nodes := float64(c.knownFleetSize(node, outage.Start))
			shares := float64(1 + c.nodeFaults(node, span{outage.Applied, outage.Healing}, history.NodeKilled))
			allowed := func(time.Duration) (float64, float64) {
				return shares * math.Ceil(k.limit.Size/nodes), k.limit.PerSecond / nodes
			}
			c.expectNoExcess(EmergencyShare, fmt.Sprintf("%s on node %d", k.name, node), admissions, allowed)
		}
	}
}

// knownFleetSize returns how many nodes the given node must have counted by the moment. Nodes count
// each other in Redis four times a second, and a count stands for 5 seconds.
func (c *checker) knownFleetSize(node int, moment time.Duration) int {
	size := 1
	for other := range c.setup.Sources {
		announced := c.connected[other].after(moment-4*time.Second, time.Second)
		counted := c.connected[node].after(announced, time.Second)
		if other != node && counted <= moment &&
			c.nodeFaults(node, span{announced, moment}, history.NodeKilled, history.NodeStopped) == 0 &&
			c.nodeFaults(other, span{moment - 4*time.Second, moment}, history.NodeStopped) == 0 &&
			!anyDuring(c.storeFaults, span{moment - 4*time.Second, counted}) {
			size++
		}
	}
	return size
}

const (
	// floodWindow is the time over which the demand on a node is measured.
	floodWindow = 600 * time.Millisecond
	// returnSpread is how far apart nodes may notice that Redis is back.
	returnSpread = 500 * time.Millisecond
	// unnoticedOutage is the longest outage that can fall between two calls of a flooded node.
	unnoticedOutage = 100 * time.Millisecond
)

// checkRecovery requires that a flooded key gets no burst after an outage. It checks from the
// store's return, past the end of the ramp, until the store's next fault or until the history no
// longer shows a flood on every node.
func checkRecovery(c *checker, k *counter) {
	flooded := c.floods(k)
	for _, outage := range c.storeFaults {
		if !outage.IsOutage() {
			continue
		}
		during := span{outage.Healing, c.nextStoreFault(outage)}
		for _, flood := range flooded {
			if !flood.covers(outage.Healing-floodWindow, outage.Healing) {
				during.to = 0
				break
			}
			during.to = min(during.to, flood.since(outage.Healing)[0].to)
		}
		admissions := where(k.calls, func(call *history.Call) bool {
			return isAdmission(call) && during.from <= call.Start && call.End <= during.to
		})
		perSecond := max(1.25*k.limit.PerSecond, 5)
		burst := max(k.limit.PerSecond/4, 10) + k.limit.PerSecond*returnSpread.Seconds()
		// A node that never saw Redis fail starts no ramp. The manual then allows the usage that Redis
		// lost to be admitted again, up to one burst.
		if outage.Loses && outage.Healing-outage.Start < unnoticedOutage {
			burst += min(k.limit.PerSecond*(outage.Healing-outage.LostSince).Seconds(), k.limit.Size)
		}
		allowed := func(from time.Duration) (float64, float64) {
			// Tokens that refilled since every node last denied the key do not count as a burst.
			return burst + perSecond*(from-c.lastDeniedEverywhere(k, from)).Seconds(), perSecond
		}
		c.expectNoExcess(NoBurst, k.name+" after "+string(outage.Kind), admissions, allowed)
	}
}

// floods returns, for each node, the times at which it was asked for at least twice its share of
// the rate.
func (c *checker) floods(k *counter) []spans {
	flooded := make([]spans, len(c.setup.Sources))
	enough := int(math.Ceil(2 * k.limit.PerSecond * floodWindow.Seconds() / float64(len(flooded))))
	for node := range flooded {
		asked := where(k.calls, func(call *history.Call) bool { return call.Node == node && call.Answered() })
		for i := enough; i < len(asked); i++ {
			window := span{asked[i-enough].Start, asked[i].End}
			if window.to-window.from <= floodWindow &&
				c.nodeFaults(node, window, history.NodeKilled, history.NodeStopped, history.NodePaused) == 0 {
				flooded[node].add(window)
			}
		}
	}
	return flooded
}

// lastDeniedEverywhere returns the latest time such that every node denied the key between that
// time and the moment.
func (c *checker) lastDeniedEverywhere(k *counter, moment time.Duration) time.Duration {
	last := make([]time.Duration, len(c.setup.Sources))
	for _, call := range k.calls {
		if call.Start > moment {
			break
		}
		if call.Outcome == history.Denied && call.End <= moment {
			last[call.Node] = call.Start
		}
	}
	return slices.Min(last)
}

// checkRetryAfter requires that a denial in an outage asks for no longer a wait than Redis could
// have. That wait is the time for one token or, if nothing was admitted since Redis last denied the
// same node, the rest of the wait that Redis gave then. One more second is allowed, since
// Retry-After is in whole seconds.
func checkRetryAfter(c *checker, k *counter) {
	oneToken := time.Duration(float64(time.Second) / k.limit.PerSecond)
	told := map[int]*history.Call{}
	taken := where(k.calls, func(call *history.Call) bool { return call.Outcome != history.Denied })
	for _, call := range k.calls {
		if call.Outcome != history.Denied {
			continue
		}
		if call.Exact() {
			told[call.Node] = call
			continue
		}
		if c.outageAround(call) == nil {
			continue
		}
		longest := oneToken
		if before := told[call.Node]; before != nil && before.End+before.RetryAfter > call.End {
			between := span{before.Start, call.End}
			wasTaken := slices.ContainsFunc(taken, func(other *history.Call) bool {
				return between.overlaps(span{other.Start, other.End})
			})
			if !wasTaken && c.nodeFaults(call.Node, between, history.NodeKilled) == 0 {
				longest = before.End + before.RetryAfter - call.Start
			}
		}
		if !c.expect(RetryAfter, call.RetryAfter <= longest+time.Second, call.End,
			"%s: call %d was told to wait %v in an outage, where Redis would say at most %v",
			k.name, call.ID, call.RetryAfter, longest) {
			return
		}
	}
}
