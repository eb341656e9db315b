package jobs

import "time"

const (
	// leaveAfter is how long a worker may be blocked before it closes its receiver, so that the
	// broker gives its share of the FIFO queue to other workers.
	leaveAfter = 3 * time.Second
	// A worker that closes its receiver again and again waits longer each time before it opens
	// another, doubling from shortestAbsence up to longestAbsence.
	shortestAbsence = 10 * time.Second
	longestAbsence  = time.Minute
)

// absence decides when a blocked worker closes its receiver, and how long it stays away. Without
// that delay, a worker whose circuit breaker opens again and again would make the broker rebalance
// the other workers at each probe.
type absence struct {
	// unblocked is the last time that the worker was not blocked, and until is when it may open a
	// receiver again.
	unblocked, until time.Time
	// next is how long the worker stays without a receiver the next time that it closes one.
	next time.Duration
}

func newAbsence(now time.Time) *absence { return &absence{unblocked: now} }

// isDue records whether the worker is blocked now, and reports whether it has been blocked for
// longer than leaveAfter.
func (a *absence) isDue(now time.Time, isBlocked bool) bool {
	if !isBlocked {
		a.unblocked = now
	}
	return now.Sub(a.unblocked) > leaveAfter
}

// begin records that the worker has closed its receiver, and sets when it may open another: at once
// the first time after a calm period, and after a growing delay from then on.
func (a *absence) begin(now time.Time) {
	if now.Sub(a.until) > longestAbsence {
		a.next = 0
	}
	a.until = now.Add(a.next)
	a.next = min(max(2*a.next, shortestAbsence), longestAbsence)
}
