package memory

import (
	"crypto/sha256"
	"encoding/binary"
	"runtime"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// minSpentKeys is the fewest counters that each of the two maps in spentKeys has room for. That
// many take about 6 MB.
const minSpentKeys = 100_000

// fingerprint identifies a counter in 64 bits. Snapshots store it, so its calculation must not
// change.
type fingerprint uint64

func fingerprintOf(table uint64, key *store.Key) fingerprint {
	var space [64]byte
	sum := sha256.Sum256(append(binary.LittleEndian.AppendUint64(space[:0], table), key.Bytes()...))
	return fingerprint(binary.LittleEndian.Uint64(sum[:]))
}

// spentKeys holds small copies (algorithm.Condensed) of evicted counters that had nothing left, so
// that their callers are still denied. It is empty unless most of a full store is spent. It has two
// generations, and forgets the older when the newer is full. So a counter stays until at least
// generationSize others have been added since its latest request.
//
// Its lock is taken after a shard's lock.
type spentKeys struct {
	// inUse is false while there are no counters, which lets a look-up skip the lock and the
	// digest.
	inUse atomic.Bool

	mu             sync.Mutex
	generationSize int
	newer, older   map[fingerprint]algorithm.Condensed
	// expires is when the last of the counters expires.
	expires int64
	// unsaved holds the snapshot's records for the additions since the last save.
	unsaved []byte
	// isSaved says that the store has a snapshot, which needs the unsaved records.
	isSaved bool
}

// add stores a condensed counter. It returns how many unexpired counters it forgot to make room.
func (k *spentKeys) add(name fingerprint, c algorithm.Condensed, now int64) (forgotten int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	return k.addLocked(name, c, now)
}

func (k *spentKeys) addLocked(name fingerprint, c algorithm.Condensed, now int64) (forgotten int64) {
	delete(k.older, name)
	if k.newer == nil || len(k.newer) >= k.generationSize {
		for _, old := range k.older {
			if old.Expires > now {
				forgotten++
			}
		}
		k.older = k.newer
		k.newer = map[fingerprint]algorithm.Condensed{}
	}
	k.newer[name] = c
	k.expires = max(k.expires, c.Expires)
	k.inUse.Store(true)
	if k.isSaved {
		k.unsaved = appendCondensed(k.unsaved, name, c)
	}
	return forgotten
}

// find returns a condensed counter, or the zero value. It moves the counter to the newer
// generation, which may forget other counters as add does.
func (k *spentKeys) find(name fingerprint, now int64) (c algorithm.Condensed, forgotten int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if c, ok := k.older[name]; ok && c.Expires > now {
		return c, k.addLocked(name, c, now)
	}
	return k.newer[name], 0
}

func (k *spentKeys) remove(name fingerprint) {
	k.mu.Lock()
	defer k.mu.Unlock()
	delete(k.newer, name)
	delete(k.older, name)
}

// reclaim frees both generations once all their counters have expired.
func (k *spentKeys) reclaim(now int64) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if now >= k.expires {
		k.newer = nil
		k.older = nil
		k.inUse.Store(false)
	}
}

// takeUnsaved returns the records that the snapshot lacks, and clears them.
func (k *spentKeys) takeUnsaved() []byte {
	k.mu.Lock()
	defer k.mu.Unlock()
	records := k.unsaved
	k.unsaved = nil
	return records
}

// records encodes all the counters that have not expired, the older generation first.
func (k *spentKeys) records(now int64) (records []byte) {
	// Requests for new keys need the lock, so it is released after every so many counters.
	const stretch = 4096
	k.mu.Lock()
	defer k.mu.Unlock()
	seen := 0
	for _, generation := range []map[fingerprint]algorithm.Condensed{k.older, k.newer} {
		for name, c := range generation {
			if c.Expires > now {
				records = appendCondensed(records, name, c)
			}
			seen++
			if seen%stretch == 0 {
				k.mu.Unlock()
				runtime.Gosched()
				k.mu.Lock()
			}
		}
	}
	return records
}

// recall rebuilds c from the small copy that was kept when the counter was evicted, if there is
// such a copy and it has not expired.
func (s *Store) recall(p *place, rule *algorithm.Rule, c *algorithm.Counter, now int64) {
	condensed, forgotten := s.spent.find(fingerprintOf(p.table, p.key), now)
	s.countForgotten(forgotten)
	if condensed.Expires > now {
		*c = rule.Expand(condensed)
	}
}
