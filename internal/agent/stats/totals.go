package stats

import (
	"maps"
	"math"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/limit/engine"
)

const (
	// keptVersions have totals. An older one's series end, so that their number stays bounded.
	keptVersions = 4
	// lowestSpan is how long a limit's lowest quota is remembered, at least.
	lowestSpan = 15 * time.Second
)

// Reasons are those of a denial.
var Reasons = [...]engine.Reason{
	engine.LimitExceeded,
	engine.CostTooLarge,
	engine.MissingAttribute,
	engine.UnknownCaller,
	engine.StoreUnavailable,
	engine.Overloaded,
}

// LatencyBounds are where the buckets of Latency end, but for the last.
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

// Latency is a histogram of the time that deciding took.
type Latency struct {
	Counts [len(LatencyBounds) + 1]int64
	Sum    time.Duration
}

func (l *Latency) add(took time.Duration) {
	i := 0
	for i < len(LatencyBounds) && took > LatencyBounds[i] {
		i++
	}
	l.Counts[i] = l.Counts[i] + 1
	l.Sum = l.Sum + took
}

// Outcomes count decisions, whatever their limits.
type Outcomes struct {
	Latency Latency
	// Denials is by Reasons, and Degraded by policy.FailureMode.
	Denials  [len(Reasons)]int64
	Degraded [3]int64
}

// LimitTotals are a limit's in one version.
type LimitTotals struct {
	// Allowed and Denied count the requests that it decided, so that each request is counted once.
	Allowed, Denied int64
	// Within and Over count its own verdicts on all that it applied to.
	Within, Over int64
	Shadow       bool
}

// Left is the least that any key of a limit had left: in its unit, and as a share of its quota.
type Left struct{ Amount, Share float64 }

var unseen = Left{math.MaxFloat64, math.MaxFloat64}

// Totals count from the node's start.
type Totals struct {
	Outcomes
	StoreOperations int64
	// Versions has each limit's totals, by its name.
	Versions map[int64]map[string]LimitTotals
	// Left is by the limit's name, for those that have decided of late.
	Left map[string]Left
	// Unexplained counts the denials that no record stands for.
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
		limits[name.name] = LimitTotals{
			sum.Allowed + l.Allowed,
			sum.Denied + l.Denied,
			sum.Within + l.Within,
			sum.Over + l.Over,
			l.Shadow,
		}
	}
}

func (t *Totals) version(number int64, now time.Time) map[string]LimitTotals {
	if t.Versions == nil {
		t.Versions, t.lastUse = map[int64]map[string]LimitTotals{}, map[int64]time.Time{}
	}
	if t.Versions[number] == nil {
		if len(t.Versions) == keptVersions {
			idlest := slices.MinFunc(
				slices.Sorted(maps.Keys(t.Versions)),
				func(a, b int64) int { return t.lastUse[a].Compare(t.lastUse[b]) },
			)
			delete(t.Versions, idlest)
			delete(t.lastUse, idlest)
		}
		t.Versions[number] = map[string]LimitTotals{}
	}
	t.lastUse[number] = now
	return t.Versions[number]
}

// lowest has the span in progress, and the one before.
type lowest struct {
	spans  [2]map[string]Left
	turned time.Time
}

func (l *lowest) turn(now time.Time) {
	if now.Sub(l.turned) >= lowestSpan {
		l.spans = [2]map[string]Left{{}, l.spans[0]}
		l.turned = now
	}
}

func lower(in map[string]Left, name string, left Left) {
	if known, ok := in[name]; ok {
		left = Left{min(left.Amount, known.Amount), min(left.Share, known.Share)}
	}
	in[name] = left
}

func (l *lowest) add(taken *tallies) {
	for name, tally := range taken.limits {
		if tally.left != unseen {
			lower(l.spans[0], name.name, tally.left)
		}
	}
}

// Totals includes every decision that has been answered.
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
	for _, span := range r.lowest.spans {
		for name, left := range span {
			lower(t.Left, name, left)
		}
	}
	return t
}
