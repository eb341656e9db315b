package memory

import "sync/atomic"

// pool is a share of the store with a cap of its own, so that what is only
// informative can never crowd out what is enforced.
type pool uint8

const (
	// enforcedPool has enforced counters and their open tickets. At its cap, a step is refused.
	enforcedPool pool = iota
	// shadowPool has counters in shadow. At its cap, a new one is not kept, and a candidate's step is refused.
	shadowPool
	// sparePool has tickets that are optional or finished, and is like shadowPool.
	sparePool
	poolCount
)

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
	most := s.maxKeys
	if p != enforcedPool {
		most = (most + 1) / 2
	}
	return keys == 0 || s.census[p].Load()+keys <= most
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

// makeRoom sweeps every shard, so that only live entries count against a cap.
// It pauses between sweeps for many times what one takes. The caller holds no lock.
func (s *Store) makeRoom() (swept bool) {
	now, due := s.clock(), s.nextSweep.Load()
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
