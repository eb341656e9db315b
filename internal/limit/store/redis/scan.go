package redis

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// Work is counted in fields, and a hash costs workOfHash more.
const (
	workOfHash, workOfCall = 8, 512
	// At each beat all nodes together do fleetWork, which is about 16,000 counters a second.
	fleetWork = 4096
	// A node that has yet to copy a table does firstWork by itself.
	firstWork = 16384
	// scanEvery is the least time between the starts of two passes.
	scanEvery = time.Second
	// A node that is alone has nothing to learn from a pass but what its timed-out calls did.
	loneScanEvery = time.Minute
)

// scan is a pass over a lane's hashes of budgets. It brings the node what the other nodes
// have charged, so that nothing is lost with them.
type scan struct {
	pending []location
	cursor  string
	began   time.Time
	// tables has the names of those that the pass covers, and finished those of the last whole pass.
	tables, finished map[string]bool
	// wasAlone says that the node has been the only one since the pass began.
	wasAlone bool
}

func covers(names map[string]bool, tracked map[string]store.Counted) bool {
	for name := range tracked {
		if !names[name] {
			return false
		}
	}
	return true
}

func (k *keeper) scanSome(ctx context.Context, tracked map[string]store.Counted, isAlone bool) {
	s := &k.scan
	counters := k.budgets.store
	if !isAlone {
		s.wasAlone = false
		k.known.Store(nil)
	}
	isFirst := !covers(s.finished, tracked)
	if len(s.pending) == 0 {
		pause := scanEvery
		if s.wasAlone && k.known.Load() != nil {
			pause = loneScanEvery
		}
		if !isFirst && time.Since(s.began) < pause {
			return
		}
		k.beginPass(tracked, isAlone)
	}
	work := fleetWork / max(counters.Health().Nodes, 1)
	if isFirst {
		work = firstWork
	}
	for work /= len(counters.lanes); len(s.pending) > 0; work -= workOfCall {
		if k.scanPage(ctx, max(min(work, workOfCall), 2*workOfHash)) != nil || !k.isReady() {
			return
		}
		if work <= workOfCall {
			break
		}
	}
	if len(s.pending) == 0 {
		s.finished = s.tables
		if s.wasAlone {
			k.known.Store(new(s.tables))
		}
	}
}

// beginPass covers the tracked tables, and any other hash that the node has met.
func (k *keeper) beginPass(tracked map[string]store.Counted, isAlone bool) {
	tables := map[string]bool{}
	hashes := map[location]bool{}
	for _, shard := range k.shards() {
		met, _ := k.budgets.copies.hashesIn(shard)
		for _, at := range met {
			hashes[at] = true
		}
		for name, t := range tracked {
			tables[name] = true
			hashes[budgetHash(t.Table, t.Rule, shard)] = true
		}
	}
	k.scan = scan{
		pending:  slices.Collect(maps.Keys(hashes)),
		cursor:   "0",
		began:    time.Now(),
		tables:   tables,
		finished: k.scan.finished,
		wasAlone: isAlone,
	}
}

// scanPage makes one call. Its reply is a refusal alone, or else 0, the cursor in the last
// hash that it read, and the names and values that it read from each.
func (k *keeper) scanPage(ctx context.Context, work int) error {
	s := &k.scan
	b := k.budgets
	at := k.position()
	hashes := s.pending[:min(len(s.pending), work/workOfHash)]
	c := maintenanceCall{script: scanScript()}
	expected := make([]any, len(hashes))
	for i := range hashes {
		c.keys = append(c.keys, hashes[i].name(b.store.namespace))
		expected[i] = b.copies.mustExist(&hashes[i], b.store.now())
	}
	c.arguments = map[string]any{
		"epoch":      at.epoch,
		"seen":       at.seen,
		"cursor":     s.cursor,
		"work":       work,
		"workOfHash": workOfHash,
		"expected":   expected,
	}
	message, err := k.call(ctx, c)
	if err != nil {
		return err
	}
	reply, err := message.ToArray()
	if err != nil || len(reply) == 0 || len(reply) > 2+len(hashes) {
		return errBadReply
	}
	if why, _ := reply[0].AsInt64(); len(reply) < 3 {
		k.refused(refusal(why), at.epoch)
		return refusal(why)
	}
	pages := reply[2:]
	for i := range pages {
		items, err := pages[i].AsStrSlice()
		if err != nil {
			return errBadReply
		}
		b.copies.record(&hashes[i], len(items)/2, func(n int) (f field, value []byte) {
			// Only the housekeeping has a longer name.
			if len(items[2*n]) > fieldSize {
				return f, nil
			}
			f.size = uint8(copy(f.bytes[:], items[2*n]))
			return f, []byte(items[2*n+1])
		})
	}
	cursor, err := reply[1].ToString()
	if err != nil {
		return errBadReply
	}
	done := len(pages)
	if cursor != "0" {
		done--
	}
	s.pending = s.pending[done:]
	s.cursor = cursor
	return nil
}
