package memory

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"sort"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// A full store evicts a sixteenth of its counters at once, so the cost for each new key is
// constant. The victims are chosen so that a flood of keys cannot control the choice, whatever it
// spends on each key:
//
//   - Counters that were created while the store was under a quarter full stay. They belong to the
//     callers from before the flood.
//   - The limits with the most remaining counters lose theirs first. Open tickets count as a limit.
//   - Within a limit, the most used two thirds stay. Among equally used counters, the older stay.
//   - Of the last third, the counters that have been idle longest are evicted. So a store that is
//     full of heavily used keys still counts the callers who come later.
//
// An evicted counter that has nothing left is kept in a smaller form, and not forgotten; see
// spentKeys.
const (
	evictedPart = 16
	exposedPart = 3
)

// Evictions returns the totals of what was evicted because of Options.MaxKeys since the store was
// opened. It does not wait for an eviction in progress.
func (s *Store) Evictions() store.Evictions {
	s.evictedMu.Lock()
	defer s.evictedMu.Unlock()
	return s.evicted
}

// OnEviction sets a function that is called with each addition to Evictions. The function may run
// under the store's locks, so it must neither block nor use the store.
func (s *Store) OnEviction(notify func(store.Evictions)) {
	s.evictedMu.Lock()
	defer s.evictedMu.Unlock()
	s.onEviction = notify
}

func (s *Store) countEvictions(more store.Evictions) {
	s.evictedMu.Lock()
	defer s.evictedMu.Unlock()
	s.evicted.Add(more)
	if s.onEviction != nil {
		s.onEviction(more)
	}
}

// countForgotten adds to the totals of evictions n spent counters whose small copies were dropped
// too, for lack of room.
func (s *Store) countForgotten(n int64) {
	if n > 0 {
		s.countEvictions(store.Evictions{Dropped: n, Spent: n, LargestShare: 1})
	}
}

// makeRoom frees space for wanted new keys, if the enforced pool would then hold more than above
// entries. It first removes expired entries, and evicts only if the live keys and the new keys
// still exceed the cap. The caller holds no lock.
func (s *Store) makeRoom(above, wanted int64) {
	s.evicting.Lock()
	defer s.evicting.Unlock()
	held := &s.poolSizes[enforcedPool]
	if held.Load()+wanted <= above {
		return
	}
	s.sweep(0, 1, 0)
	// Counters that other goroutines add meanwhile are left to the next call, so that this call
	// ends.
	excess := held.Load() + wanted - s.maxKeys
	if excess <= 0 {
		return
	}
	for goal := excess + s.maxKeys/evictedPart; goal > s.maxKeys/evictedPart; {
		gone := s.evict(chooseVictims(s.survey(), goal))
		if gone == 0 {
			return
		}
		goal -= gone
	}
}

// class identifies the counters of one table that rank equally for eviction.
type class struct {
	table uint64
	standing
}

type classSize struct {
	class
	size int64
}

// survey returns, by table, the classes whose counters may be evicted, with their sizes.
func (s *Store) survey() map[uint64][]classSize {
	sizes := map[class]int64{}
	var early int64
	for i := range s.shards {
		sh := &s.shards[i]
		sh.Lock()
		for n := range sh.slots {
			if entry := &sh.slots[n]; entry.pool() == enforcedPool {
				sizes[class{entry.table, entry.standing()}]++
			}
		}
		sh.Unlock()
	}
	for c, size := range sizes {
		if c.birth == 0 {
			early += size
		}
	}
	// Counters that were created while the store was under a quarter full are normally kept. But a
	// snapshot from a store with a higher cap can have too many of them.
	sparesEarly := early <= (s.maxKeys+1)/2
	tables := map[uint64][]classSize{}
	for c, size := range sizes {
		if c.birth > 0 || !sparesEarly {
			tables[c.table] = append(tables[c.table], classSize{c, size})
		}
	}
	return tables
}

// chooseVictims returns how many counters of each class to evict, at most goal in all. It cuts the
// largest tables down towards a common size.
func chooseVictims(tables map[uint64][]classSize, goal int64) map[class]int64 {
	var sizes []classSize
	var largest int64
	for table, classes := range tables {
		var size int64
		for _, c := range classes {
			size += c.size
		}
		sizes = append(sizes, classSize{class{table: table}, size})
		largest = max(largest, size)
	}
	// Never cut below the protected two thirds of the largest table, which spares smaller tables.
	lowest := largest - exposed(largest)
	level := lowest + int64(sort.Search(int(largest-lowest), func(step int) bool {
		var above int64
		for _, table := range sizes {
			above += max(table.size-(lowest+int64(step)+1), 0)
		}
		return above < goal
	}))
	slices.SortFunc(sizes, func(a, b classSize) int { return cmp.Compare(b.size, a.size) })
	victims := map[class]int64{}
	for _, table := range sizes {
		cut := min(table.size-level, goal)
		if cut <= 0 {
			break
		}
		goal -= cut
		for _, c := range victimsInTable(tables[table.table], exposed(table.size), cut) {
			victims[c.class] = c.size
		}
	}
	return victims
}

// exposed returns how many counters of a table of that size may be evicted in one round: a third.
func exposed(size int64) int64 { return (size + exposedPart - 1) / exposedPart }

// victimsInTable chooses cut counters of one table to evict. It takes the least used counters, as
// many as leastUsed, and picks among them those that have been idle longest.
func victimsInTable(classes []classSize, leastUsed, cut int64) []classSize {
	slices.SortFunc(classes, func(a, b classSize) int {
		return cmp.Or(cmp.Compare(a.grade, b.grade), cmp.Compare(b.birth, a.birth), cmp.Compare(a.idle, b.idle))
	})
	classes = firstOf(classes, leastUsed)
	slices.SortStableFunc(classes, func(a, b classSize) int { return cmp.Compare(b.idle, a.idle) })
	return firstOf(classes, cut)
}

// firstOf returns the leading classes that hold n counters in all, and shrinks the last of them to
// fit.
func firstOf(classes []classSize, n int64) []classSize {
	for i := range classes {
		if classes[i].size >= n {
			classes[i].size = n
			return classes[:i+1]
		}
		n -= classes[i].size
	}
	return classes
}

// evict removes the victims, raises the idle count of the other counters, and returns how many it
// removed.
func (s *Store) evict(victims map[class]int64) (gone int64) {
	var counts store.Evictions
	// Counters of one class are evicted in shard order, so a fixed start would unbalance the
	// shards.
	first := rand.IntN(shardCount)
	for i := range shardCount {
		sh := &s.shards[(first+i)%shardCount]
		sh.Lock()
		before := gone
		for n := range sh.slots {
			entry := &sh.slots[n]
			c := class{entry.table, entry.standing()}
			if entry.pool() == enforcedPool && victims[c] > 0 {
				victims[c]--
				gone++
				s.evictSlot(sh, entry, &counts)
			} else if c.idle < maxIdle {
				c.idle++
				entry.setStanding(c.standing)
			}
		}
		if gone > before {
			sh.sweep(0, &s.poolSizes)
		}
		sh.Unlock()
	}
	s.countEvictions(counts)
	return gone
}

// evictSlot evicts one slot and counts the eviction. It keeps a small copy of a counter that may
// have nothing left, and empties the slot for the next sweep to remove.
func (s *Store) evictSlot(sh *shard, entry *slot, counts *store.Evictions) {
	var counter algorithm.Counter
	sh.load(entry, &counter)
	entry.state = algorithm.State{}
	if entry.table == ticketTable {
		counts.Tickets++
		return
	}
	if entry.grade.mayBeSpent() {
		if condensed, ok := counter.Condense(); ok {
			s.countForgotten(s.spent.add(fingerprintOf(entry.table, &entry.key), condensed, s.clock()))
			counts.Condensed++
			return
		}
		counts.Spent++
	}
	counts.Dropped++
	counts.LargestShare = max(counts.LargestShare, entry.grade.share())
}
