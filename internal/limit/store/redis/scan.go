package redis

import (
	"context"
	"maps"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// A scan reads budgets' counters from Redis into the node's copy. Its work is measured in fields
// read.
const (
	// workOfHash is the work of visiting a hash, on top of its fields.
	workOfHash = 8
	// workOfCall is the most work that one script call does.
	workOfCall = 512
	// fleetWork is the work that all nodes together do at each heartbeat, which is about 16,000
	// counters a second.
	fleetWork = 4096
	// firstWork is the work that a node does by itself at each heartbeat while it has yet to copy
	// some table.
	firstWork = 16384
	// scanEvery is the least time between the starts of two passes over all the counters.
	scanEvery = time.Second
	// loneScanEvery replaces scanEvery for a node that is alone. A scan can tell such a node only
	// what its own timed-out calls did.
	loneScanEvery = time.Minute
)

// scan is the state of a pass over a lane's hashes of budgets. A pass copies what the other nodes
// have charged, so that their charges survive even if those nodes are gone when Redis loses data.
type scan struct {
	// pending lists the hashes that the pass has yet to read. cursor is the position in the first
	// of them.
	pending []location
	cursor  string
	began   time.Time
	// tables names the tables that this pass covers, and finished names the tables that the last
	// complete pass covered.
	tables, finished map[string]bool
	// wasAlone says that the node has been the only one since the pass began.
	wasAlone bool
}

// covers reports whether names includes every tracked table.
func covers(names map[string]bool, tracked map[string]store.Counted) bool {
	for name := range tracked {
		if !names[name] {
			return false
		}
	}
	return true
}

// scanSome reads the next part of the budgets' counters from Redis into the node's copy, as much as
// one heartbeat allows. It first begins a new pass if one is due, and blocks on Redis.
func (k *keeper) scanSome(ctx context.Context, tracked map[string]store.Counted, isAlone bool) {
	s := &k.scan
	counters := k.budgets.store
	if !isAlone {
		s.wasAlone = false
		k.exactTables.Store(nil)
	}
	isFirst := !covers(s.finished, tracked)
	if len(s.pending) == 0 {
		pause := scanEvery
		if s.wasAlone && k.exactTables.Load() != nil {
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
	work /= len(counters.lanes)
	for ; len(s.pending) > 0; work -= workOfCall {
		err := k.scanPage(ctx, max(min(work, workOfCall), 2*workOfHash))
		if err != nil || !k.isReady() {
			return
		}
		if work <= workOfCall {
			break
		}
	}
	if len(s.pending) == 0 {
		s.finished = s.tables
		if s.wasAlone {
			k.exactTables.Store(new(s.tables))
		}
	}
}

// beginPass starts a pass over the hashes of the tracked tables, and any other hash that is in the
// node's copy.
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

// scanPage runs scan.lua once, records what it read, and advances the pass. The script's reply is
// either a refusal alone, or 0, the cursor in the last hash that it read, and then the names and
// values from each hash.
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
	if len(reply) < 3 {
		why, _ := reply[0].AsInt64()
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
			// Skip the housekeeping field, the only field with a longer name.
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
