// Package memory is the store that keeps counters in the process, and optionally in a snapshot file
// that survives a restart.
//
// apply.go and ticket.go apply steps, on the hash tables of shard.go. pools.go caps the number of
// keys. evict.go chooses which counters a full store evicts, by what standing.go records of each,
// and spent.go remembers the evicted counters that had nothing left. snapshot.go and
// snapshot_format.go save and load the file.
package memory

import (
	"cmp"
	"hash/maphash"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// DefaultMaxKeys is the default of Options.MaxKeys. That many counters and tickets take about
	// 250 MB.
	DefaultMaxKeys = 2_000_000

	// highestCap is the highest cap. It keeps every shard within the number of slots that its index
	// can address.
	highestCap = 1_000_000_000

	shardBits  = 8
	shardCount = 1 << shardBits
	// upkeepEvery is the interval of the background work, which saves the snapshot and reclaims
	// memory.
	upkeepEvery = time.Second
	// sweepRounds is how many rounds of background work it takes to sweep every shard.
	sweepRounds = 8
	// idleGrace is how long an expired counter keeps its slot, in microseconds, since it is likely
	// to be used again at once.
	idleGrace = 2_000_000
)

// Options configure a Store. The zero value is usable.
type Options struct {
	// MaxKeys caps the enforced counters and their open tickets together. Beyond the cap some are
	// evicted, as evict.go describes. Other entries, such as counters in shadow, have caps of their
	// own; see pool. Zero means DefaultMaxKeys.
	MaxKeys int
	// Snapshot is the file to restore from and save to, if any. The caller must own its folder.
	Snapshot string
	// OnSaveError, if set, is called with the error of each failed save. The save is retried a
	// second later.
	OnSaveError func(error)
	// SaveGate, if set, holds back all saves until it is opened.
	SaveGate *journal.Gate
	// Clock replaces the monotonic clock, in microseconds since the epoch.
	Clock func() int64
}

// Store is a store.Store in memory. It is safe for concurrent use.
type Store struct {
	shards    [shardCount]shard
	seed      maphash.Seed
	clock     func() int64
	maxKeys   int64
	poolSizes poolSizes
	// nextSweep is when sweepIfDue may run again, and uncounted is what Uncounted returns.
	nextSweep, uncounted atomic.Int64

	spent spentKeys
	// evicting lets only one goroutine at a time make room.
	evicting sync.Mutex
	// evictedMu guards evicted and onEviction.
	evictedMu  sync.Mutex
	evicted    store.Evictions
	onEviction func(store.Evictions)
	// needsRewrite says that the snapshot may hold a counter that no longer has a slot. Appending
	// to the file cannot remove such a counter.
	needsRewrite atomic.Bool

	snapshot *snapshot
	stop     chan struct{}
	upkeep   sync.WaitGroup
	close    func() error
}

// Open returns a store with the counters of the snapshot file, if there is one, and starts the
// store's background work. It fails if the file is damaged. The caller must call Close.
func Open(options Options) (*Store, error) {
	s := &Store{
		seed:    maphash.MakeSeed(),
		clock:   options.Clock,
		maxKeys: int64(min(cmp.Or(options.MaxKeys, DefaultMaxKeys), highestCap)),
		stop:    make(chan struct{}),
	}
	s.spent.generationSize = max(int(s.maxKeys/2), minSpentKeys)
	var savedAt int64
	if options.Snapshot != "" {
		var err error
		s.snapshot, savedAt, err = restore(s, options.Snapshot)
		if err != nil {
			return nil, err
		}
		s.snapshot.file.Gate = options.SaveGate
		s.spent.isSaved = true
	}
	if s.clock == nil {
		s.clock = monotonicClock(savedAt)
	}
	s.close = sync.OnceValue(s.shutDown)
	s.upkeep.Go(func() { s.runUpkeep(options.OnSaveError) })
	return s, nil
}

// monotonicClock returns a clock in microseconds that starts at the wall clock's time, or at
// notBefore if that is later. It reads the wall clock only once, so that a later jump of the wall
// clock neither refills nor freezes a counter.
func monotonicClock(notBefore int64) func() int64 {
	start := time.Now()
	origin := max(start.UnixMicro(), notBefore)
	return func() int64 { return origin + time.Since(start).Microseconds() }
}

// Close stops the background work and saves the snapshot a last time. It blocks until both are
// done. Further calls return the same result.
func (s *Store) Close() error { return s.close() }

func (s *Store) shutDown() error {
	close(s.stop)
	s.upkeep.Wait()
	if s.snapshot == nil {
		return nil
	}
	return s.snapshot.close()
}

// runUpkeep runs until the store is closed. In each round it saves the snapshot, sweeps some
// shards, and evicts if the store is over its cap.
func (s *Store) runUpkeep(onSaveError func(error)) {
	ticker := time.NewTicker(upkeepEvery)
	defer ticker.Stop()
	for round := 0; ; round++ {
		select {
		case <-s.stop:
			return
		case <-ticker.C:
		}
		if s.snapshot != nil {
			if err := s.snapshot.save(); err != nil && onSaveError != nil {
				onSaveError(err)
			}
		}
		s.sweep(round%sweepRounds, sweepRounds, idleGrace)
		s.makeRoom(s.maxKeys, 0)
		s.spent.reclaim(s.clock())
	}
}
