package memory

import (
	"strings"
	"sync/atomic"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// pool is a share of the store with a cap of its own, so that what is only
// informative can never crowd out what is enforced.
type pool uint8

const (
	// enforcedPool has enforced counters and their open tickets. At its cap, some are evicted.
	enforcedPool pool = iota
	// shadowPool has counters in shadow. At its cap, a new one is not kept, and a candidate's step is refused.
	shadowPool
	// sparePool has tickets that are optional or finished, and is like shadowPool.
	sparePool
	// ownPool has what Weir keeps for itself, which is never evicted. At its cap a new note is
	// refused, so a region makes no more loans. Callers cannot add anything else to it.
	ownPool
	poolCount
)

// leastWithSlack is the smallest cap at which an eviction takes long enough to hold up a caller.
const leastWithSlack = 4096

func poolOf(c *store.Charge) pool {
	switch {
	case c.Mode == store.Shadow || c.Table.Trial:
		return shadowPool
	case c.Rule.Kind == algorithm.Note || strings.HasPrefix(c.Table.Name, string(store.Own)+":"):
		return ownPool
	}
	return enforcedPool
}

func poolIf(condition bool, p pool) pool {
	if condition {
		return p
	}
	return enforcedPool
}

// census counts each pool's entries, expired ones included until they are swept.
type census [poolCount]atomic.Int64

// hasRoom may let concurrent steps pass the cap by a few keys each.
func (s *Store) hasRoom(p pool, keys int64) bool {
	return keys == 0 || s.census[p].Load()+keys <= s.capOf(p)
}

// capOf gives a large enforced pool some slack, so that the upkeep evicts and no caller has to.
func (s *Store) capOf(p pool) int64 {
	switch {
	case p != enforcedPool:
		return (s.maxKeys + 1) / 2
	case s.maxKeys < leastWithSlack:
		return s.maxKeys
	}
	return s.maxKeys + s.maxKeys/evictedPart
}

// birth is that of a counter made now; see standing.
func (s *Store) birth() uint8 {
	return uint8(min(4*s.census[enforcedPool].Load()/s.maxKeys, lastBirth))
}

// Len is the number of counters and tickets held.
func (s *Store) Len() (n int) {
	for p := range poolCount {
		n += int(s.census[p].Load())
	}
	return n
}

// Uncounted is the number of charges in shadow that found no room.
func (s *Store) Uncounted() int64 { return s.uncounted.Load() }

// sweepIfDue sweeps every shard, so that only live entries count against a cap.
// It pauses between sweeps for many times what one takes. The caller holds no lock.
func (s *Store) sweepIfDue() (swept bool) {
	now := s.clock()
	due := s.nextSweep.Load()
	if now < due || !s.nextSweep.CompareAndSwap(due, now+s.maxKeys/2) {
		return false
	}
	s.sweep(0, 1, 0)
	return true
}

func (s *Store) sweep(first, stride int, grace int64) {
	for i := first; i < shardCount; i += stride {
		sh := &s.shards[i]
		sh.Lock()
		sh.sweep(s.clock()-grace, &s.census)
		sh.Unlock()
	}
}
