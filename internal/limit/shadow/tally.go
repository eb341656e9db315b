package shadow

import (
	"hash/maphash"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// trackedKeys is how many keys a tally is sure to have room for. At twice that number, the half
	// with the fewest differences is forgotten.
	trackedKeys = 1000
	// seededSlots is the size of the table that remembers which shadow counters already have a copy
	// of the live usage. A counter that is evicted from the table only costs one needless step.
	seededSlots = 1 << 20
)

// tally holds one node's counts for one Rollout.Run. It outlives a Trial, so that the counts go on
// when the plan changes within the run. It is safe for concurrent use.
type tally struct {
	run               string
	compared, skipped atomic.Int64
	seed              maphash.Seed
	// seeded is a hash table of the shadow counters into which the live usage has been copied.
	seeded []atomic.Uint64

	mu           sync.Mutex
	limits, keys decision.Differences
	// guard holds the counts of a trial from StartGuard. Such a trial leaves limits and keys empty.
	guard guard
}

func newTally(run string) *tally {
	return &tally{
		run:    run,
		seed:   maphash.MakeSeed(),
		seeded: make([]atomic.Uint64, seededSlots),
		limits: decision.Differences{},
		keys:   decision.Differences{},
	}
}

// hashOf returns the hash under which seeded remembers the charge's counter.
func (t *tally) hashOf(c *store.Charge) uint64 {
	return maphash.Bytes(t.seed, c.Key.Bytes()) ^ c.Table.ID
}

// slots returns the four slots in which a hash may be kept. They are adjacent, so a lookup costs
// one cache miss.
func (t *tally) slots(hash uint64) []atomic.Uint64 { return t.seeded[hash%seededSlots&^3:][:4] }

func (t *tally) isSeeded(hash uint64) bool {
	slots := t.slots(hash)
	for i := range slots {
		if slots[i].Load() == hash {
			return true
		}
	}
	return false
}

// noteSeeded remembers that live usage was copied into the shadow counter with that hash. If the
// hash's slots are full, it evicts another hash.
func (t *tally) noteSeeded(hash uint64) {
	slots := t.slots(hash)
	for i := range slots {
		if slots[i].Load() == hash || slots[i].CompareAndSwap(0, hash) {
			return
		}
	}
	slots[hash>>62].Store(hash)
}

// add counts a difference for the limit and, unless key is empty, for the key.
func (t *tally) add(limit, key string, d decision.Difference) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.limits.Add(limit, "", d)
	if key == "" {
		return
	}
	t.keys.Add(limit, key, d)
	if len(t.keys) >= 2*trackedKeys {
		t.keys = decision.DifferencesOf(t.keys.Heaviest(trackedKeys))
	}
}

// comparison returns a copy of the counts.
func (t *tally) comparison() *decision.Comparison {
	c := &decision.Comparison{Run: t.run, Compared: t.compared.Load(), Skipped: t.skipped.Load()}
	t.mu.Lock()
	defer t.mu.Unlock()
	for _, d := range t.limits {
		c.NewlyDenied += d.NewlyDenied
		c.NewlyAdmitted += d.NewlyAdmitted
	}
	c.Limits = t.limits.Heaviest(decision.ListedDifferences)
	c.Keys = t.keys.Heaviest(decision.ListedDifferences)
	return c
}
