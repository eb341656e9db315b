package jobs

import "time"

const (
	// leaveAfter is when a worker that alone is blocked gives up its share of the line.
	leaveAfter = 3 * time.Second
	// Repeated absences double in length from shortestAbsence up to longestAbsence.
	shortestAbsence = 10 * time.Second
	longestAbsence  = time.Minute
)

// absence keeps a worker whose breaker opens again and again from moving the others' shares at each probe.
type absence struct {
	unblocked, until time.Time
	next             time.Duration
}

func newAbsence(now time.Time) *absence { return &absence{unblocked: now} }

func (a *absence) isDue(now time.Time, isBlocked bool) bool {
	if !isBlocked {
		a.unblocked = now
	}
	return now.Sub(a.unblocked) > leaveAfter
}

func (a *absence) begin(now time.Time) {
	if now.Sub(a.until) > longestAbsence {
		a.next = 0
	}
	a.until = now.Add(a.next)
	a.next = min(max(2*a.next, shortestAbsence), longestAbsence)
}
