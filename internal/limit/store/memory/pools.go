package memory

import (
	"strings"
	"sync/atomic"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// pool is a share of the store with a cap of its own, so that entries which are only informative
// can never crowd out enforced counters.
type pool uint8

const (
	// enforcedPool holds enforced counters and their open tickets. At its cap, some are evicted.
	enforcedPool pool = iota
	// shadowPool holds counters in shadow. At its cap, a new one is not kept, and a candidate's
	// step is refused.
	shadowPool
	// sparePool holds tickets that are optional or finished. At its cap, a new record is not kept.
	sparePool
	// ownPool holds the entries that Weir keeps for itself, which are never evicted. At its cap a
	// new versioned text (algorithm.Note) is refused, so a region makes no more loans. Callers
	// cannot add anything else to this pool.
	ownPool
	poolCount
)

// minCapWithSlack is the smallest Options.MaxKeys that the store may briefly exceed. Below it, an
// eviction is quick enough for a caller to do.
const minCapWithSlack = 4096

// poolOf returns the pool for a new counter of that charge.
func poolOf(c *store.Charge) pool {
	switch {
	case c.Mode == store.Shadow || c.Table.Trial:
		return shadowPool
	case c.Rule.Kind == algorithm.Note || strings.HasPrefix(c.Table.Name, string(store.Own)+":"):
		return ownPool
	}
	return enforcedPool
}

// poolIf returns p if the condition holds, and otherwise enforcedPool.
func poolIf(condition bool, p pool) pool {
	if condition {
		return p
	}
	return enforcedPool
}

// poolSizes counts each pool's entries, expired ones included until they are swept.
type poolSizes [poolCount]atomic.Int64

// hasRoom reports whether that many more keys fit in the pool. It reserves nothing, so concurrent
// steps may pass the cap by a few keys each.
func (s *Store) hasRoom(p pool, keys int64) bool {
	return keys == 0 || s.poolSizes[p].Load()+keys <= s.capOf(p)
}

// capOf returns the most entries that a pool may hold. A large enforced pool may exceed maxKeys a
// little, so that the background work evicts and no caller has to.
func (s *Store) capOf(p pool) int64 {
	switch {
	case p != enforcedPool:
		return (s.maxKeys + 1) / 2
	case s.maxKeys < minCapWithSlack:
		return s.maxKeys
	}
	return s.maxKeys + s.maxKeys/evictedPart
}

// birth returns how many quarters of the store are full, for the standing of a counter that is
// created now.
func (s *Store) birth() uint8 {
	return uint8(min(4*s.poolSizes[enforcedPool].Load()/s.maxKeys, lastBirth))
}

// Len returns the number of counters and tickets in the store, including expired ones that have not
// been swept yet.
func (s *Store) Len() (n int) {
	for p := range poolCount {
		n += int(s.poolSizes[p].Load())
	}
	return n
}

// Uncounted returns how many charges in shadow were not recorded because their pool was full.
func (s *Store) Uncounted() int64 { return s.uncounted.Load() }

// sweepIfDue removes the expired entries of every shard, so that only live entries count against a
// cap, and reports whether it did. It leaves a pause between sweeps that is many times as long as a
// sweep takes. The caller holds no lock.
func (s *Store) sweepIfDue() (swept bool) {
	now := s.clock()
	due := s.nextSweep.Load()
	if now < due || !s.nextSweep.CompareAndSwap(due, now+s.maxKeys/2) {
		return false
	}
	s.sweep(0, 1, 0)
	return true
}

// sweep removes the expired entries of every stride-th shard from first on, but keeps entries that
// expired less than grace ago.
func (s *Store) sweep(first, stride int, grace int64) {
	for i := first; i < shardCount; i += stride {
		sh := &s.shards[i]
		sh.Lock()
		sh.sweep(s.clock()-grace, &s.poolSizes)
		sh.Unlock()
	}
}
