// Package memory keeps counters in the process, and optionally in a snapshot
// file that outlives it.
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
	// DefaultMaxKeys bounds counters and tickets to about 250 MB.
	DefaultMaxKeys = 2_000_000

	// mostKeys keeps every shard within what its index can number.
	mostKeys = 1_000_000_000

	shardBits  = 8
	shardCount = 1 << shardBits
	// upkeepEvery is the pace of reclaiming and of saving.
	upkeepEvery = time.Second
	// sweepRounds is how many upkeeps it takes to visit every shard.
	sweepRounds = 8
	// idleGrace spares a counter that is likely to be used again at once.
	idleGrace = 2_000_000
)

// Options configure a Store. The zero value is usable.
type Options struct {
	// MaxKeys caps counters and tickets together. Beyond it some give way, as evict.go
	// describes. What no enforced limit needs has caps of its own; see pool.
	MaxKeys int
	// Snapshot is the file to restore from and save to, if any. The caller must own its folder.
	Snapshot string
	// OnSaveError hears of a failed save. The next upkeep tries again.
	OnSaveError func(error)
	// SaveGate, if set, holds back all saves until it is opened.
	SaveGate *journal.Gate
	// Clock replaces the monotonic clock, in microseconds since the epoch.
	Clock func() int64
}

// Store is a store.Store in memory.
type Store struct {
	shards  [shardCount]shard
	seed    maphash.Seed
	clock   func() int64
	maxKeys int64
	census  census
	// nextSweep is when sweepIfDue may run again.
	nextSweep, uncounted atomic.Int64

	spent      spentKeys
	evicting   sync.Mutex
	evictedMu  sync.Mutex
	evicted    store.Evictions
	onEviction func(store.Evictions)
	// needsRewrite says that the snapshot may hold a counter that has no slot any more, which
	// appending cannot remove.
	needsRewrite atomic.Bool

	snapshot *snapshot
	stop     chan struct{}
	upkeep   sync.WaitGroup
	close    func() error
}

// Open returns a store with the snapshot's counters, if there is one.
func Open(options Options) (*Store, error) {
	s := &Store{
		seed:    maphash.MakeSeed(),
		clock:   options.Clock,
		maxKeys: int64(min(cmp.Or(options.MaxKeys, DefaultMaxKeys), mostKeys)),
		stop:    make(chan struct{}),
	}
	s.spent.generationSize = max(int(s.maxKeys/2), leastSpentKeys)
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
	s.upkeep.Go(func() { s.keepUp(options.OnSaveError) })
	return s, nil
}

// monotonicClock reads the wall clock once, so that later steps in it neither
// refill nor freeze a counter.
func monotonicClock(notBefore int64) func() int64 {
	start := time.Now()
	origin := max(start.UnixMicro(), notBefore)
	return func() int64 { return origin + time.Since(start).Microseconds() }
}

// Close saves the snapshot a last time.
func (s *Store) Close() error { return s.close() }

func (s *Store) shutDown() error {
	close(s.stop)
	s.upkeep.Wait()
	if s.snapshot == nil {
		return nil
	}
	return s.snapshot.close()
}

func (s *Store) keepUp(onSaveError func(error)) {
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
