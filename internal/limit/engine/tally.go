package engine

import (
	"cmp"
	"hash/maphash"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// trackedKeys are counted by name. At twice that, the lighter half is forgotten.
	trackedKeys = 1000
	// ListedDifferences is the most limits, and the most keys, that a Comparison lists.
	ListedDifferences = 100
	// seededSlots remember keys that need no seeding. One that is pushed out only costs a step.
	seededSlots = 1 << 20
)

// Comparison is how a candidate in shadow would have answered.
type Comparison struct {
	Run      string `json:"run"`
	Compared int64  `json:"compared"`
	// Skipped requests came while the store was failing or behind.
	Skipped       int64 `json:"skipped"`
	NewlyDenied   int64 `json:"newly_denied"`
	NewlyAdmitted int64 `json:"newly_admitted"`
	// Limits and Keys have the heaviest first. A key's counts may be too low.
	Limits []Difference `json:"limits"`
	Keys   []Difference `json:"keys"`
}

// Difference counts the requests for which a limit, or one of its keys, changes the answer.
type Difference struct {
	Limit         string `json:"limit"`
	Key           string `json:"key,omitempty"`
	NewlyDenied   int64  `json:"newly_denied"`
	NewlyAdmitted int64  `json:"newly_admitted"`
}

// Differences are by limit and key.
type Differences map[[2]string]Difference

// Add takes only the counts of d.
func (ds Differences) Add(limit, key string, d Difference) {
	sum := ds[[2]string{limit, key}]
	ds[[2]string{limit, key}] = Difference{
		limit,
		key,
		sum.NewlyDenied + d.NewlyDenied,
		sum.NewlyAdmitted + d.NewlyAdmitted,
	}
}

// Heaviest lists at most n.
func (ds Differences) Heaviest(n int) []Difference {
	all := slices.AppendSeq([]Difference{}, maps.Values(ds))
	slices.SortFunc(all, func(a, b Difference) int {
		return cmp.Or(
			cmp.Compare(b.NewlyDenied+b.NewlyAdmitted, a.NewlyDenied+a.NewlyAdmitted),
			strings.Compare(a.Limit, b.Limit),
			strings.Compare(a.Key, b.Key),
		)
	})
	return all[:min(n, len(all))]
}

// DifferencesOf sums the lists.
func DifferencesOf(lists ...[]Difference) Differences {
	ds := Differences{}
	for _, d := range slices.Concat(lists...) {
		ds.Add(d.Limit, d.Key, d)
	}
	return ds
}

// Add sums two nodes' comparisons.
func (c *Comparison) Add(other Comparison) {
	c.Compared = c.Compared + other.Compared
	c.Skipped = c.Skipped + other.Skipped
	c.NewlyDenied = c.NewlyDenied + other.NewlyDenied
	c.NewlyAdmitted = c.NewlyAdmitted + other.NewlyAdmitted
	c.Limits, c.Keys = DifferencesOf(
		c.Limits,
		other.Limits,
	).Heaviest(
		ListedDifferences,
	), DifferencesOf(
		c.Keys,
		other.Keys,
	).Heaviest(
		ListedDifferences,
	)
}

// tally is one node's count for a run. It outlives changes of the plan within the run.
type tally struct {
	run               string
	compared, skipped atomic.Int64
	seed              maphash.Seed
	seeded            []atomic.Uint64

	mu           sync.Mutex
	limits, keys Differences
	// guard is a guarded canary's count, in place of those.
	guard guard
}

func newTally(run string) *tally {
	return &tally{
		run:    run,
		seed:   maphash.MakeSeed(),
		seeded: make([]atomic.Uint64, seededSlots),
		limits: Differences{},
		keys:   Differences{},
	}
}

func (t *tally) nameOf(c *store.Charge) uint64 {
	return maphash.Bytes(t.seed, c.Key.Bytes()) ^ c.Table.ID
}

// slots are neighbours, so that looking costs one cache miss.
func (t *tally) slots(name uint64) []atomic.Uint64 { return t.seeded[name%seededSlots&^3:][:4] }

func (t *tally) isSeeded(name uint64) bool {
	slots := t.slots(name)
	for i := range slots {
		if slots[i].Load() == name {
			return true
		}
	}
	return false
}

func (t *tally) noteSeeded(name uint64) {
	slots := t.slots(name)
	for i := range slots {
		if slots[i].Load() == name || slots[i].CompareAndSwap(0, name) {
			return
		}
	}
	slots[name>>62].Store(name)
}

func (t *tally) add(limit, key string, d Difference) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.limits.Add(limit, "", d)
	if key == "" {
		return
	}
	t.keys.Add(limit, key, d)
	if len(t.keys) >= 2*trackedKeys {
		t.keys = DifferencesOf(t.keys.Heaviest(trackedKeys))
	}
}

// Comparison is that of the latest shadow, even if it has ended, or nil if there was none.
func (e *Engine) Comparison() *Comparison {
	t := e.tally.Load()
	if t == nil {
		return nil
	}
	c := &Comparison{Run: t.run, Compared: t.compared.Load(), Skipped: t.skipped.Load()}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, d := range t.limits {
		c.NewlyDenied = c.NewlyDenied + d.NewlyDenied
		c.NewlyAdmitted = c.NewlyAdmitted + d.NewlyAdmitted
	}
	c.Limits, c.Keys = t.limits.Heaviest(ListedDifferences), t.keys.Heaviest(ListedDifferences)
	return c
}
