// Package stats counts what a node decides, and what comes of it, in bounded memory.
// It gives totals for metrics, and slices for a control plane.
package stats

import (
	"cmp"
	"context"
	"hash/maphash"
	"math"
	"net/http"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	drainEvery = time.Second
	maxShards  = 32
	// Between drains a shard names this many tenants, and then this many more routes.
	shardRows, shardRoutes = 512, 128
)

// noLimit is the name under which a decision is counted when no limit gave it.
const noLimit = "(none)"

// Options configure a Recorder.
type Options struct {
	Node, Region string
	// History says that someone takes slices. Without it only totals are kept.
	History bool
	// DataDir keeps what the control plane needs to read this run's IDs until it has that. It may be empty.
	DataDir string
}

// Recorder is an engine.Observer. It is safe for concurrent use.
type Recorder struct {
	Options
	shards []shard
	// nearby hands a processor the shard that it had last.
	nearby  sync.Pool
	denials denials

	mu      sync.Mutex
	totals  Totals
	lowest  lowest
	history history
	issuers issuers

	stop    context.CancelFunc
	running sync.WaitGroup
}

// shard takes what comes between two drains.
type shard struct {
	sync.Mutex
	tallies
	_ [64]byte
}

type tallies struct {
	rows   map[uint64]*row
	seed   maphash.Seed
	limits map[limitName]*limitTally
	// These spare most decisions the maps.
	lastRow, lastOthers *row
	lastLimits          [4]*limitTally
	Outcomes
}

type row struct {
	engine.Labels
	fleet.Counts
}

type limitName struct {
	version int64
	name    string
}

type limitTally struct {
	limitName
	LimitTotals
	left Left
}

// New starts a recorder. Close it when done.
func New(options Options) *Recorder {
	r := &Recorder{
		Options: options,
		shards:  make([]shard, min(2*runtime.GOMAXPROCS(0), maxShards)),
		issuers: openIssuers(options),
	}
	var next atomic.Uint32
	r.nearby.New = func() any { return &r.shards[int(next.Add(1))%len(r.shards)] }
	var ctx context.Context
	ctx, r.stop = context.WithCancel(context.Background())
	r.running.Go(func() {
		for sleep.For(ctx, drainEvery-time.Duration(time.Now().UnixNano())%drainEvery) == nil {
			r.mu.Lock()
			r.drain()
			r.issuers.save()
			r.mu.Unlock()
		}
	})
	return r
}

// Close leaves what has been counted for a last slice.
func (r *Recorder) Close() {
	r.stop()
	r.running.Wait()
}

// Issuer implements engine.Observer.
func (r *Recorder) Issuer() *engine.Issuer { return r.issuers.own }

func (r *Recorder) lock() *shard {
	s := r.nearby.Get().(*shard)
	r.nearby.Put(s)
	s.Lock()
	return s
}

func (t *tallies) row(labels engine.Labels) *row {
	if t.lastRow != nil && t.lastRow.Labels == labels {
		return t.lastRow
	}
	found := t.named(labels, shardRows)
	labels.Tenant = fleet.Others
	if found == nil && t.lastOthers != nil && t.lastOthers.Labels == labels {
		found = t.lastOthers
	} else if found == nil {
		found = t.named(labels, shardRows+shardRoutes)
		if found == nil {
			labels.Route = fleet.Others
			found = t.named(labels, math.MaxInt)
		}
		t.lastOthers = found
	}
	t.lastRow = found
	return found
}

// named gives nil for new labels if there are that many rows. A map by the labels themselves takes twice as long.
func (t *tallies) named(labels engine.Labels, most int) *row {
	if t.rows == nil {
		t.rows, t.seed = map[uint64]*row{}, maphash.MakeSeed()
	}
	hash := maphash.String(t.seed, labels.Tenant) + uint64(labels.Version)<<20 + uint64(labels.Canary)<<40
	if labels.Route != "" {
		hash += 3 * maphash.String(t.seed, labels.Route)
	}
	found := t.rows[hash]
	for ; found != nil && found.Labels != labels; found = t.rows[hash] {
		hash++
	}
	if found == nil && len(t.rows) < most {
		found = &row{Labels: labels.Clone()}
		t.rows[hash] = found
	}
	return found
}

// limit takes its position among the request's limits.
func (t *tallies) limit(name limitName, position int) *limitTally {
	last := &t.lastLimits[position%len(t.lastLimits)]
	if *last != nil && (*last).limitName == name {
		return *last
	}
	*last = t.limits[name]
	if *last == nil {
		*last = (&limitTally{limitName: name, left: unseen})
		if t.limits == nil {
			t.limits = map[limitName]*limitTally{}
		}
		t.limits[name] = *last
	}
	return *last
}

// Decided implements engine.Observer.
func (r *Recorder) Decided(_ context.Context, c *engine.Call) {
	d := &c.Decision
	labels := c.Labels()
	operations := c.StoreOperations()
	s := r.lock()
	s.count(s.row(labels), d.Reason, d.Allowed, operations, c.Took)
	for i := range d.Limits {
		l := &d.Limits[i]
		tally := s.limit(limitName{d.PolicyVersion, l.Limit.Name}, i)
		tally.judge(l)
		if l == d.Deciding {
			tally.decide(d.Allowed)
		}
	}
	if d.Deciding == nil && d.Reason == engine.UnknownCaller {
		s.limit(limitName{d.PolicyVersion, engine.ByLookup}, 0).decide(false)
	} else if d.Deciding == nil {
		s.limit(limitName{d.PolicyVersion, noLimit}, len(d.Limits)).decide(d.Allowed)
	}
	if d.Degraded && d.Reason != engine.Overloaded {
		s.lastRow.Degraded++
		s.Degraded[failureModeOf(d)]++
	}
	s.Unlock()
	if !d.Allowed && r.History {
		r.denials.add(c)
	}
}

func (t *tallies) count(into *row, reason engine.Reason, allowed bool, operations int64, took time.Duration) {
	into.Requests = into.Requests + 1
	into.StoreOperations = into.StoreOperations + operations
	t.Latency.add(took)
	if allowed {
		return
	}
	into.Denied++
	if reason == engine.Overloaded {
		into.Overloads++
	}
	t.Denials[slices.Index(Reasons[:], reason)]++
}

func (t *limitTally) judge(l *engine.LimitResult) {
	t.Shadow = l.Limit.Shadow
	if l.Allowed {
		t.Within++
	} else {
		t.Over++
	}
	// A leaky bucket's Limit bounds one cost, and is no allowance.
	if whole := l.Quota.Rule.Limit; whole > 0 && !l.Missing && l.Quota.Rule.Kind != algorithm.LeakyBucket {
		t.left.Share = min(t.left.Share, float64(l.Remaining.Digits)/float64(whole))
		t.left.Amount = min(t.left.Amount, l.Remaining.Float())
	}
}

func (t *limitTally) decide(allowed bool) {
	if allowed {
		t.Allowed++
	} else {
		t.Denied++
	}
}

func failureModeOf(d *engine.Decision) policy.FailureMode {
	if d.Reason == engine.StoreUnavailable {
		return policy.FailClosed
	}
	for i := range d.Limits {
		if l := d.Limits[i].Limit; d.Allowed && !l.Shadow && l.OnFailure == policy.FailOpen {
			return policy.FailOpen
		}
	}
	return policy.FailLocal
}

// DecidedByFiles counts an answer from Envoy's files, which have no version. The name must be the operator's.
func (r *Recorder) DecidedByFiles(name string, allowed bool, operations int64, took time.Duration) {
	s := r.lock()
	defer s.Unlock()
	s.count(s.row(engine.Labels{}), engine.LimitExceeded, allowed, operations, took)
	tally := s.limit(limitName{0, cmp.Or(name, noLimit)}, 0)
	tally.decide(allowed)
	if name != "" && allowed {
		tally.Within++
	} else if name != "" {
		tally.Over++
	}
}

// Answer is what came of an admitted request. Any part of it may be unknown.
type Answer struct {
	// Known says that the upstream answered or failed, and Failed that it gave a 5xx or nothing.
	Known, Failed bool
	// Shed says that the request was kept from an upstream that had no room.
	Shed    bool
	Took    time.Duration
	Outcome string
}

// Answered counts it for reports.
func (r *Recorder) Answered(labels engine.Labels, a Answer) {
	s := r.lock()
	defer s.Unlock()
	into := s.row(labels)
	if a.Known {
		into.Answers++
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
		into.AddOutcome(engine.AsLabel(a.Outcome), 1)
	}
}

// Finished implements engine.Observer.
func (r *Recorder) Finished(labels engine.Labels, u engine.Usage) {
	r.Answered(
		labels,
		Answer{
			Known:   u.Status != 0,
			Failed:  u.Status >= http.StatusInternalServerError,
			Took:    u.Latency,
			Outcome: u.Outcome,
		},
	)
}

// drain needs the recorder's lock.
func (r *Recorder) drain() {
	now := time.Now()
	r.lowest.turn(now)
	for i := range r.shards {
		s := &r.shards[i]
		s.Lock()
		taken := s.tallies
		s.tallies = tallies{}
		s.Unlock()
		r.totals.add(&taken, now)
		r.lowest.add(&taken)
		if r.History {
			r.history.add(&taken, r.Region, now)
		}
	}
}
