package stats

import (
	"maps"
	"math"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
)

const (
	// maxVersions is how many policy versions have totals. The least recently used version is
	// dropped, so that the number of metric series stays bounded.
	maxVersions = 4
	// minRemainingWindow is the least time for which a limit's lowest remaining quota is
	// remembered.
	minRemainingWindow = 15 * time.Second
)

// Reasons lists every reason for a denial, in the order of Outcomes.Denials.
var Reasons = [...]decision.Reason{
	decision.LimitExceeded,
	decision.CostTooLarge,
	decision.MissingAttribute,
	decision.UnknownCaller,
	decision.StoreUnavailable,
	decision.Overloaded,
}

// LatencyBounds lists the inclusive upper bounds of the buckets in Latency. One more bucket holds
// everything above the last bound.
var LatencyBounds = [...]time.Duration{
	10 * time.Microsecond,
	50 * time.Microsecond,
	100 * time.Microsecond,
	250 * time.Microsecond,
	500 * time.Microsecond,
	time.Millisecond,
	2500 * time.Microsecond,
	5 * time.Millisecond,
	10 * time.Millisecond,
	25 * time.Millisecond,
	50 * time.Millisecond,
	100 * time.Millisecond,
	250 * time.Millisecond,
	time.Second,
}

// Latency is a histogram of the time that decisions took. Its counts are not cumulative.
type Latency struct {
	Counts [len(LatencyBounds) + 1]int64
	Sum    time.Duration
}

func (l *Latency) add(took time.Duration) {
	i := 0
	for i < len(LatencyBounds) && took > LatencyBounds[i] {
		i++
	}
	l.Counts[i]++
	l.Sum += took
}

// Outcomes holds the counts of decisions that are not broken down by limit.
type Outcomes struct {
	Latency Latency
	// Denials is indexed like Reasons, and Degraded is indexed by policy.FailureMode.
	Denials  [len(Reasons)]int64
	Degraded [3]int64
}

// LimitTotals holds the counts for one limit in one policy version.
type LimitTotals struct {
	// Allowed and Denied count the requests for which this was the deciding limit, so each request
	// is counted under exactly one limit.
	Allowed, Denied int64
	// Within and Over count the limit's own verdicts on every request that it applied to.
	Within, Over int64
	Shadow       bool
}

// Left is the lowest remaining quota among a limit's keys: as an Amount in the limit's unit, and as
// a Share of the whole quota.
type Left struct{ Amount, Share float64 }

// noneRecorded is the Left of a limit for which no remaining quota has been recorded.
var noneRecorded = Left{math.MaxFloat64, math.MaxFloat64}

// Totals holds a node's counts since it started.
type Totals struct {
	Outcomes
	StoreOperations int64
	// Versions holds the totals by policy version, and then by the limit's name.
	Versions map[int64]map[string]LimitTotals
	// Left is keyed by the limit's name. It has only the limits that applied to recent requests.
	Left map[string]Left
	// Unexplained counts the denials that have no record, and are not counted on the record of a
	// similar denial.
	Unexplained int64

	lastUse map[int64]time.Time
}

func addEach(into, counts []int64) {
	for i, n := range counts {
		into[i] += n
	}
}

func (t *Totals) add(taken *tallies, now time.Time) {
	addEach(t.Latency.Counts[:], taken.Latency.Counts[:])
	addEach(t.Denials[:], taken.Denials[:])
	addEach(t.Degraded[:], taken.Degraded[:])
	t.Latency.Sum += taken.Latency.Sum
	for _, r := range taken.rows {
		t.StoreOperations += r.StoreOperations
	}
	for name, l := range taken.limits {
		limits := t.version(name.version, now)
		sum := limits[name.name]
		sum.Allowed += l.Allowed
		sum.Denied += l.Denied
		sum.Within += l.Within
		sum.Over += l.Over
		sum.Shadow = l.Shadow
		limits[name.name] = sum
	}
}

// version returns the totals of a policy version, and marks it as used. To make room for a new
// version, it drops the least recently used.
func (t *Totals) version(number int64, now time.Time) map[string]LimitTotals {
	if t.Versions == nil {
		t.Versions = map[int64]map[string]LimitTotals{}
		t.lastUse = map[int64]time.Time{}
	}
	if t.Versions[number] == nil {
		if len(t.Versions) == maxVersions {
			byLastUse := func(a, b int64) int { return t.lastUse[a].Compare(t.lastUse[b]) }
			idlest := slices.MinFunc(slices.Sorted(maps.Keys(t.Versions)), byLastUse)
			delete(t.Versions, idlest)
			delete(t.lastUse, idlest)
		}
		t.Versions[number] = map[string]LimitTotals{}
	}
	t.lastUse[number] = now
	return t.Versions[number]
}

// minRemaining tracks each limit's lowest remaining quota, in the current window and the one
// before.
type minRemaining struct {
	windows   [2]map[string]Left
	rotatedAt time.Time
}

// rotate starts a new window if the current one is over.
func (l *minRemaining) rotate(now time.Time) {
	if now.Sub(l.rotatedAt) >= minRemainingWindow {
		l.windows = [2]map[string]Left{{}, l.windows[0]}
		l.rotatedAt = now
	}
}

// keepMin lowers in[name] to left, field by field, or sets it if it is missing.
func keepMin(in map[string]Left, name string, left Left) {
	if known, ok := in[name]; ok {
		left = Left{min(left.Amount, known.Amount), min(left.Share, known.Share)}
	}
	in[name] = left
}

func (l *minRemaining) add(taken *tallies) {
	for name, tally := range taken.limits {
		if tally.left != noneRecorded {
			keepMin(l.windows[0], name.name, tally.left)
		}
	}
}

// Totals returns a copy of the totals, which includes every decision that was counted before the
// call.
func (r *Recorder) Totals() Totals {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.drain()
	t := Totals{
		Outcomes:        r.totals.Outcomes,
		StoreOperations: r.totals.StoreOperations,
		Versions:        map[int64]map[string]LimitTotals{},
		Left:            map[string]Left{},
		Unexplained:     r.denials.dropped.Load(),
	}
	for number, limits := range r.totals.Versions {
		t.Versions[number] = maps.Clone(limits)
	}
	for _, span := range r.minRemaining.windows {
		for name, left := range span {
			keepMin(t.Left, name, left)
		}
	}
	return t
}
