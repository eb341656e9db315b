package memory

import (
	"math/bits"
	"sync"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

// shard is a hash table made for counters. A Go map of the same slots takes half as much memory
// again and never shrinks. Slots hold no pointers, so the garbage collector does not scan them. The
// caller of a method holds the lock, unless the method says otherwise.
type shard struct {
	sync.Mutex
	// index is open-addressed. A cell holds the top byte of a hash, and a slot's number counted
	// from 1. An empty cell is 0.
	index []uint32
	slots []slot
	// lists has the Entries of the counters that have any.
	lists [][]algorithm.Entry
	// swept is the number of slots that the last sweep left.
	swept int
	// unsaved says that some slot has changed since the last save.
	unsaved bool
	_       [32]byte // keeps neighbouring locks off one cache line
}

// slot holds one counter or one ticket's record.
type slot struct {
	table uint64
	key   store.Key
	flags uint8
	state algorithm.State
	hash  uint32
	// listNumber is the position of the slot's entries in shard.lists, counted from 1, or 0 if
	// there are none. It takes only three bytes, which leaves a byte for the field grade.
	listNumber [3]byte
	grade      grade
}

// slotMask selects the slot's number from a cell of the index.
const slotMask = 1<<24 - 1

// From the lowest bit, a slot's flags hold whether it is unsaved, its pool, and the fields
// standing.birth and standing.idle.
const (
	flagUnsaved = 1
	poolShift   = 1
	poolMask    = 3
	birthShift  = 3
	idleShift   = 5
)

func (s *slot) pool() pool { return pool(s.flags >> poolShift & poolMask) }

func (s *slot) setPool(p pool) { s.flags = s.flags&^(poolMask<<poolShift) | uint8(p)<<poolShift }

func (s *slot) list() int {
	return int(s.listNumber[0]) | int(s.listNumber[1])<<8 | int(s.listNumber[2])<<16
}

func (s *slot) setList(n int) { s.listNumber = [3]byte{byte(n), byte(n >> 8), byte(n >> 16)} }

// find returns the key's slot, or nil. The pointer stays valid until the next insert or sweep.
func (sh *shard) find(hash uint32, table uint64, key *store.Key) *slot {
	if len(sh.index) == 0 {
		return nil
	}
	mask := uint32(len(sh.index) - 1)
	for i := hash & mask; sh.index[i] != 0; i = (i + 1) & mask {
		if cell := sh.index[i]; cell&^slotMask == hash&^slotMask {
			// The hash and the table lie at a slot's two ends, so its cache lines load together.
			if s := &sh.slots[cell&slotMask-1]; s.hash == hash && s.table == table && s.key == *key {
				return s
			}
		}
	}
	return nil
}

// insert adds an empty slot for a key that has none, and returns it.
func (sh *shard) insert(hash uint32, table uint64, key *store.Key) *slot {
	n := len(sh.slots)
	if n == cap(sh.slots) {
		// Grow by an eighth. The doubling of append would waste as much memory as the counters
		// take.
		sh.slots = append(make([]slot, 0, n+n/8+4), sh.slots...)
	}
	sh.slots = append(sh.slots, slot{table: table, key: *key, hash: hash})
	if 4*(n+1) > 3*len(sh.index) {
		sh.reindex()
	} else {
		sh.link(n)
	}
	return &sh.slots[n]
}

// link enters slot n in the index.
func (sh *shard) link(n int) {
	hash := sh.slots[n].hash
	mask := uint32(len(sh.index) - 1)
	i := hash & mask
	for sh.index[i] != 0 {
		i = (i + 1) & mask
	}
	sh.index[i] = hash&^slotMask | uint32(n+1)
}

func (sh *shard) reindex() {
	sh.index = make([]uint32, 1<<bits.Len(uint(len(sh.slots)*4/3+4)))
	for n := range sh.slots {
		sh.link(n)
	}
}

func (sh *shard) load(s *slot, c *algorithm.Counter) {
	c.State = s.state
	c.Entries = nil
	if s.list() != 0 {
		c.Entries = sh.lists[s.list()-1]
	}
}

// put writes the counter to the slot, and marks the slot unsaved.
func (sh *shard) put(s *slot, c *algorithm.Counter) {
	s.state = c.State
	if s.list() != 0 {
		sh.lists[s.list()-1] = c.Entries
	} else if len(c.Entries) > 0 {
		sh.lists = append(sh.lists, c.Entries)
		s.setList(len(sh.lists))
	}
	sh.markUnsaved(s)
}

func (sh *shard) markUnsaved(s *slot) {
	s.flags |= flagUnsaved
	sh.unsaved = true
}

// sweep removes the slots that had expired by the given instant, and frees their memory.
func (sh *shard) sweep(then int64, sizes *poolSizes) {
	live := 0
	for i := range sh.slots {
		if sh.slots[i].state.Expires() > then {
			live++
		}
	}
	sh.swept = live
	if live == len(sh.slots) {
		return
	}
	slots := make([]slot, 0, live+live/16)
	var lists [][]algorithm.Entry
	var dropped [poolCount]int64
	for i := range sh.slots {
		s := &sh.slots[i]
		if s.state.Expires() <= then {
			dropped[s.pool()]++
			continue
		}
		if s.list() != 0 {
			lists = append(lists, sh.lists[s.list()-1])
			s.setList(len(lists))
		}
		slots = append(slots, *s)
	}
	for p, n := range dropped {
		sizes[p].Add(-n)
	}
	sh.slots = slots
	sh.lists = lists
	sh.reindex()
}

// overgrown reports whether the shard has doubled since its last sweep. Sweeping in step with
// inserts bounds memory, however fast the store's clock runs.
func (sh *shard) overgrown() bool { return len(sh.slots) >= 2*sh.swept+32 }
