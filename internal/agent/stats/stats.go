// Package stats counts a node's decisions and their results, in bounded memory.
//
// The Recorder (stats.go) counts into shards (shard.go), which it drains every second into running
// totals for metrics (totals.go) and into activity reports for the control plane (history.go). An
// activity report is a fleet.Slice. It also carries records of denials (denials.go), and the
// secrets that decode their IDs (issuers.go).
package stats

import (
	"cmp"
	"context"
	"net/http"
	"runtime"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	drainEvery = time.Second
	maxShards  = 32
	// shardRows is how many rows of counts a shard keeps under their tenant's name, until it is
	// next emptied.
	shardRows = 512
	// shardRoutes is how many rows a shard keeps beyond shardRows, with their route's name but not
	// their tenant's.
	shardRoutes = 128
)

// noLimit is the limit name under which a decision is counted if it had no deciding limit.
const noLimit = "(none)"

// Options configure a Recorder.
type Options struct {
	Node, Region string
	// History must be true if the caller collects activity reports with Next. If it is false, only
	// totals are kept.
	History bool
	// DataDir is where the secret for this process's denial IDs is kept until the control plane has
	// it. If it is empty, nothing is kept on disk.
	DataDir string
}

// Recorder counts decisions and upstream results. It implements engine.Observer, and is safe for
// concurrent use. Counting does no I/O.
type Recorder struct {
	Options
	shards []shard
	// shardPool tends to give each processor the shard that it used last, which avoids contention.
	shardPool sync.Pool
	denials   denials

	// mu guards totals, minRemaining, history and issuers.
	mu           sync.Mutex
	totals       Totals
	minRemaining minRemaining
	history      history
	issuers      issuers

	stop    context.CancelFunc
	running sync.WaitGroup
}

// New returns a Recorder, and starts the goroutine that drains its shards. Call Close when done.
func New(options Options) *Recorder {
	r := &Recorder{
		Options: options,
		shards:  make([]shard, min(2*runtime.GOMAXPROCS(0), maxShards)),
		issuers: openIssuers(options),
	}
	var next atomic.Uint32
	r.shardPool.New = func() any { return &r.shards[int(next.Add(1))%len(r.shards)] }
	var ctx context.Context
	ctx, r.stop = context.WithCancel(context.Background())
	r.running.Go(func() {
		// Drain at each whole second of the clock.
		for sleep.For(ctx, drainEvery-time.Duration(time.Now().UnixNano())%drainEvery) == nil {
			r.mu.Lock()
			r.drain()
			r.issuers.save()
			r.mu.Unlock()
		}
	})
	return r
}

// Close stops the background goroutine and waits for it. Next still works afterwards, so that the
// final counts can be reported.
func (r *Recorder) Close() {
	r.stop()
	r.running.Wait()
}

// Issuer implements engine.Observer. It returns nil unless Options.History is true.
func (r *Recorder) Issuer() *decision.Issuer { return r.issuers.own }

// lockShard picks a shard, and returns it locked.
func (r *Recorder) lockShard() *shard {
	s := r.shardPool.Get().(*shard)
	r.shardPool.Put(s)
	s.Lock()
	return s
}

// Decided implements engine.Observer. It counts a decision, and records a denial for the next
// activity report.
func (r *Recorder) Decided(_ context.Context, c *engine.Call) {
	d := &c.Decision
	labels := c.Labels()
	operations := c.StoreOperations()
	s := r.lockShard()
	s.count(s.row(labels), d.Reason, d.Allowed, operations, c.Took)
	for i := range d.Limits {
		l := &d.Limits[i]
		tally := s.limit(limitName{d.PolicyVersion, l.Limit.Name}, i)
		tally.countVerdict(l)
		if l == d.Deciding {
			tally.countDecision(d.Allowed)
		}
	}
	if d.Deciding == nil && d.Reason == decision.UnknownCaller {
		s.limit(limitName{d.PolicyVersion, decision.ByLookup}, 0).countDecision(false)
	} else if d.Deciding == nil {
		s.limit(limitName{d.PolicyVersion, noLimit}, len(d.Limits)).countDecision(d.Allowed)
	}
	if d.Degraded && d.Reason != decision.Overloaded {
		s.lastRow.Degraded++
		s.Degraded[failureModeOf(d)]++
	}
	s.Unlock()
	if !d.Allowed && r.History {
		r.denials.add(c)
	}
}

// failureModeOf returns the failure mode to which a degraded decision is attributed.
func failureModeOf(d *decision.Decision) policy.FailureMode {
	if d.Reason == decision.StoreUnavailable {
		return policy.FailClosed
	}
	for i := range d.Limits {
		l := d.Limits[i].Limit
		if d.Allowed && !l.Shadow && l.OnFailure == policy.FailOpen {
			return policy.FailOpen
		}
	}
	return policy.FailLocal
}

// DecidedByFiles counts a decision that was made from Envoy configuration files, under version 0.
// The name is that of the limit, or empty if none applied. It must come from the operator's files
// and not from a request, since the number of names is not bounded here.
func (r *Recorder) DecidedByFiles(name string, allowed bool, operations int64, took time.Duration) {
	s := r.lockShard()
	defer s.Unlock()
	s.count(s.row(decision.Labels{}), decision.LimitExceeded, allowed, operations, took)
	tally := s.limit(limitName{0, cmp.Or(name, noLimit)}, 0)
	tally.countDecision(allowed)
	if name != "" && allowed {
		tally.Within++
	} else if name != "" {
		tally.Over++
	}
}

// UpstreamResult is what happened to a request after it was admitted. Any field may be left zero if
// it is unknown.
type UpstreamResult struct {
	// Known is true if the upstream responded or failed. Failed is true if it gave a 5xx status or
	// no response.
	Known, Failed bool
	// Shed is true if the request was not sent because the upstream was at capacity.
	Shed bool
	// Took is the upstream's latency.
	Took time.Duration
	// Outcome is a name that the application gave to the result, such as "paid".
	Outcome string
}

// Answered counts the result of an admitted request under the given labels.
func (r *Recorder) Answered(labels decision.Labels, a UpstreamResult) {
	s := r.lockShard()
	defer s.Unlock()
	into := s.row(labels)
	if a.Known {
		into.Responses++
	}
	if a.Failed {
		into.Errors++
	}
	if a.Shed {
		into.Overloads++
	}
	if a.Took > 0 {
		into.AddLatency(a.Took)
	}
	if a.Outcome != "" {
		into.AddOutcome(decision.AsLabel(a.Outcome), 1)
	}
}

// Finished implements engine.Observer. It counts the result that a caller reported with a ticket.
func (r *Recorder) Finished(labels decision.Labels, u decision.Usage) {
	r.Answered(labels, UpstreamResult{
		Known:   u.Status != 0,
		Failed:  u.Status >= http.StatusInternalServerError,
		Took:    u.Latency,
		Outcome: u.Outcome,
	})
}

// drain moves the counts out of every shard, into the totals and the history. The caller must hold
// r.mu.
func (r *Recorder) drain() {
	now := time.Now()
	r.minRemaining.rotate(now)
	for i := range r.shards {
		s := &r.shards[i]
		s.Lock()
		taken := s.tallies
		s.tallies = tallies{}
		s.Unlock()
		r.totals.add(&taken, now)
		r.minRemaining.add(&taken)
		if r.History {
			r.history.add(&taken, r.Region, now)
		}
	}
}
