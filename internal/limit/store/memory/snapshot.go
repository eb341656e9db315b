package memory

import (
	"errors"
	"fmt"
	"iter"

	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/limit/store"
)

// snapshot saves a store in a journal file. The file has all the counters, and then a frame of
// changes for each later save.
type snapshot struct {
	store *Store
	file  *journal.File
}

// restore loads the file into s, and returns the store's clock at the last save.
func restore(s *Store, path string) (sn *snapshot, savedAt int64, err error) {
	file, err := journal.Open(path, snapshotHeader, func(frame journal.Frame) bool {
		savedAt = frame.Stamp
		return s.decodeRecords(frame.Records, savedAt)
	})
	if err != nil {
		return nil, 0, fmt.Errorf("%w; move the file away to start with empty counters", err)
	}
	return &snapshot{store: s, file: file}, savedAt, nil
}

// save appends the changes since the last save, or rewrites the whole file if that is due.
func (sn *snapshot) save() error {
	condensed := sn.store.spent.takeUnsaved()
	var closeErr error
	if sn.store.needsRewrite.Swap(false) {
		// Closing the journal makes the next save rewrite the whole file.
		closeErr = sn.file.Close()
	}
	err := sn.file.Save(func(all bool) iter.Seq[journal.Frame] {
		if all {
			return sn.everything
		}
		return sn.changes(condensed)
	})
	err = errors.Join(closeErr, err)
	if err != nil {
		return fmt.Errorf("save counters: %w", err)
	}
	return nil
}

// changes yields one frame with the unsaved records. It reads tickets after counters, so that a
// crash never keeps a refund but forgets that the ticket was finished. The small copies of evicted
// counters, in condensed, come first, since a counter's full record must replace such a copy.
func (sn *snapshot) changes(condensed []byte) iter.Seq[journal.Frame] {
	return func(yield func(journal.Frame) bool) {
		records := condensed
		for _, wantsTickets := range []bool{false, true} {
			for i := range sn.store.shards {
				records = sn.store.shards[i].appendSlots(records, func(s *slot) bool {
					return s.flags&flagUnsaved != 0 && (s.table == ticketTable) == wantsTickets
				}, onlyIfUnsaved)
			}
		}
		if len(records) > 0 {
			yield(journal.Frame{Stamp: sn.store.clock(), Records: records})
		}
	}
}

// everything yields a frame with each shard's live counters, and then a frame with the small copies
// of evicted counters that had nothing left.
func (sn *snapshot) everything(yield func(journal.Frame) bool) {
	var records []byte
	for i := range sn.store.shards {
		now := sn.store.clock()
		isLive := func(s *slot) bool { return s.state.Expires() > now }
		records = sn.store.shards[i].appendSlots(records[:0], isLive, always)
		if len(records) > 0 && !yield(journal.Frame{Stamp: now, Records: records}) {
			return
		}
	}
	now := sn.store.clock()
	records = sn.store.spent.records(now)
	if len(records) > 0 {
		yield(journal.Frame{Stamp: now, Records: records})
	}
}

func (sn *snapshot) close() error {
	// A rewrite leaves out the evicted counters, which the next start would have to evict again.
	if sn.store.Evictions() != (store.Evictions{}) {
		sn.store.needsRewrite.Store(true)
	}
	return errors.Join(sn.save(), sn.file.Close())
}
