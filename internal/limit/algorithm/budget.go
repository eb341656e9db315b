package algorithm

import "time"

// shortestBudget is the shortest period that makes a window a budget, in microseconds.
const shortestBudget = int64(24 * time.Hour / time.Microsecond)

// IsBudget reports whether the rule is an open window of a day or longer. A budget's usage must
// survive a loss of the store's data, since the window will not reset soon by itself.
func (r *Rule) IsBudget() bool { return r.Period >= shortestBudget && r.Kind.IsWindow() && !r.Closed }

// Continues reports whether usage that was counted under the old rule should still count under r,
// given that both rules count the same keys in the same unit.
//
// A budget continues in any window that is at least as long, since all that was used in the shorter
// window falls within the longer. A shorter window continues only under the same algorithm and
// period, since it forgets its usage soon anyway. A token bucket continues in any token bucket.
// Other kinds never continue.
func (r *Rule) Continues(old *Rule) bool {
	switch {
	case old.Kind.IsWindow() && old.Period >= shortestBudget:
		return r.Kind.IsWindow() && r.Period >= old.Period
	case old.Kind.IsWindow():
		return r.Kind == old.Kind && r.Period == old.Period
	}
	return old.Kind == TokenBucket && r.Kind == TokenBucket
}
