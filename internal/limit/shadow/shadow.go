// Package shadow works out what a second policy would have decided, without changing any decision.
//
// A Trial runs a candidate policy after the enforced policy has decided. A limit that the candidate
// counts differently gets shadow counters in the store, which are charged as if the candidate were
// enforced. Every other limit keeps the verdict of its live counter. A guard is a trial with the
// roles swapped: a canary decides, and the enforced version runs in shadow behind it.
//
// shadow.go starts trials and reports on them. trial.go compares one decision, and job.go holds the
// charges that result. queue.go sends those to the store in the background. seed.go copies a live
// counter's usage into its shadow counter. tally.go counts a trial's differences, and guard.go a
// guard's.
package shadow

import (
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/storestack"
)

// Runner starts a node's trials, and sends their charges to the store. Start, StartGuard and Close
// must not be called concurrently with one another. All else is safe for concurrent use.
type Runner struct {
	stores *storestack.Stack
	// latestTrial and latestGuard hold the counts of the last trial from Start and from StartGuard,
	// even after that trial has ended.
	latestTrial, latestGuard atomic.Pointer[tally]
	// queue is nil until the first trial. It stays nil if all counters are in the node's memory,
	// and jobs then run on the caller's goroutine.
	queue *queue
	jobs  sync.Pool
}

// NewRunner returns a runner whose shadow counters are kept in the stack. Close it when done.
func NewRunner(stores *storestack.Stack) *Runner { return &Runner{stores: stores} }

// Rollout describes the two policies that a trial compares.
type Rollout struct {
	Enforced, Candidate *policy.Policy
	// Run identifies this period of running the candidate in shadow, and is the same on every node.
	// Since is when the period began.
	Run   string
	Since time.Time
}

// Start returns a trial of the candidate in shadow. If the last trial had the same Run, the new
// trial continues its counts. Start does no I/O.
func (r *Runner) Start(rollout Rollout) *Trial {
	return r.newTrial(rollout, &r.latestTrial, policy.Recounted(rollout.Enforced, rollout.Candidate))
}

// StartGuard returns a trial that runs the enforced version in shadow, for the callers that the
// canary gives to the candidate. If the last guard had the same Run, the new guard continues its
// counts. StartGuard does no I/O.
func (r *Runner) StartGuard(rollout Rollout, canary *policy.Canary) *Trial {
	enforced := rollout.Enforced
	// A counter that belongs to one caller gets a shadow counter even if its limit is unchanged,
	// because a tighter limit in the canary keeps the live counter from filling. A counter that all
	// callers share keeps its live verdict, because a shadow counter would see only the canary's
	// part of the traffic.
	recounted := map[string]bool{}
	for _, l := range enforced.AllLimits() {
		recounted[l.Name] = canary.Owns(enforced, l)
	}
	rollout.Enforced, rollout.Candidate = rollout.Candidate, rollout.Enforced
	t := r.newTrial(rollout, &r.latestGuard, recounted)
	t.guard = &t.tally.guard
	// Where the canary counts in a new table or not at all, the enforced version's own counter
	// still has the usage from before the canary, and the shadow counter is seeded from that
	// counter.
	for _, l := range enforced.AllLimits() {
		for table, rule := range l.Tables() {
			own := t.shadowTables[table.ID]
			if own.liveRule == nil && !isSplit(l) {
				own.liveRule = rule
			}
		}
	}
	return t
}

// Comparison returns this node's counts for the latest trial, even if the trial has ended. It
// returns nil if there has been no trial.
func (r *Runner) Comparison() *decision.Comparison {
	t := r.latestTrial.Load()
	if t == nil {
		return nil
	}
	return t.comparison()
}

// Burn returns this node's counts for the latest trial from StartGuard: how many requests it
// compared, and how many more the canary denied. Its Run is empty if there has been no such trial.
func (r *Runner) Burn() decision.Burn {
	t := r.latestGuard.Load()
	if t == nil {
		return decision.Burn{}
	}
	t.guard.mu.Lock()
	defer t.guard.mu.Unlock()
	return decision.Burn{Run: t.run, Requests: t.compared.Load(), Extra: t.guard.extra}
}

// Close stops the background work, and blocks until it has ended. Jobs that are still queued are
// dropped.
func (r *Runner) Close() {
	if r.queue != nil {
		r.queue.stop()
		r.queue.running.Wait()
	}
}
