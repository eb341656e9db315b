package algorithm

import "time"

// shortestBudget is in microseconds.
const shortestBudget = int64(24 * time.Hour / time.Microsecond)

// IsBudget reports whether the rule is a window of a day or longer. What was used of
// such a window must outlive its store, since it does not heal soon by itself.
func (r *Rule) IsBudget() bool { return r.Period >= shortestBudget && r.Kind.IsWindow() && !r.Closed }

// Continues reports whether usage that was counted under the old rule still means
// something under this one, given that both count the same keys in the same unit.
//
// A budget continues in any window that is at least as long, since all that was used in
// the shorter one falls within the longer. Any other limit continues only under the same
// algorithm and period, and it forgets by itself within that period.
func (r *Rule) Continues(old *Rule) bool {
	switch {
	case old.Kind.IsWindow() && old.Period >= shortestBudget:
		return r.Kind.IsWindow() && r.Period >= old.Period
	case old.Kind.IsWindow():
		return r.Kind == old.Kind && r.Period == old.Period
	}
	return old.Kind == TokenBucket && r.Kind == TokenBucket
}
