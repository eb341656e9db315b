package failover

import (
	"math/bits"
	"sync"
)

// seenShard is one shard of lastSeen. A lone node writes to it for every decision, so it is a flat
// hash table, in which a look-up costs one CPU cache miss where a Go map costs three. Only put and
// forget take the lock themselves.
type seenShard struct {
	sync.Mutex
	// cells is open-addressed, with linear probing. Its length is 0 or a power of two, and at most
	// half of its cells are used.
	cells []seenCell
	used  int
}

// seenCell is an entry and its counter's hash. The cell is free if until is 0.
type seenCell struct {
	hash uint64
	cachedRemaining
}

func (c *seenCell) isFree() bool { return c.until == 0 }

// home returns the first position at which a hash may be. The hash's lowest bits chose the shard.
func (sh *seenShard) home(hash uint64) int { return int(hash/seenShards) & (len(sh.cells) - 1) }

func (sh *seenShard) after(position int) int { return (position + 1) & (len(sh.cells) - 1) }

// probe returns the position of the hash's entry, or else of the free cell where it would go. The
// table must have cells.
func (sh *seenShard) probe(hash uint64) int {
	position := sh.home(hash)
	for sh.cells[position].hash != hash && !sh.cells[position].isFree() {
		position = sh.after(position)
	}
	return position
}

// find returns the hash's entry, or nil. The pointer is valid while the lock is held.
func (sh *seenShard) find(hash uint64) *cachedRemaining {
	if sh.used == 0 {
		return nil
	}
	if cell := &sh.cells[sh.probe(hash)]; !cell.isFree() {
		return &cell.cachedRemaining
	}
	return nil
}

// put stores an entry. If the shard is full, put evicts the entry that ends first among the new entry
// and a few of its neighbours.
func (sh *seenShard) put(hash uint64, entry cachedRemaining) {
	entry.until = max(entry.until, 1)
	sh.Lock()
	defer sh.Unlock()
	if known := sh.find(hash); known != nil {
		*known = entry
		return
	}
	if sh.used == seenPerShard {
		victim := sh.firstToEndNear(hash)
		if sh.cells[victim].until >= entry.until {
			return
		}
		sh.remove(victim)
	}
	if 2*sh.used >= len(sh.cells) {
		sh.resize(sh.used + 1)
	}
	sh.cells[sh.probe(hash)] = seenCell{hash, entry}
	sh.used++
}

// firstToEndNear returns the position of the entry that ends first among a few from the hash's home on.
func (sh *seenShard) firstToEndNear(hash uint64) int {
	const candidates = 4
	first := -1
	for position, looked := sh.home(hash), 0; looked < candidates; position = sh.after(position) {
		if cell := &sh.cells[position]; !cell.isFree() {
			looked++
			if first < 0 || cell.until < sh.cells[first].until {
				first = position
			}
		}
	}
	return first
}

// forget removes the hash's entry, if there is one.
func (sh *seenShard) forget(hash uint64) {
	sh.Lock()
	defer sh.Unlock()
	if sh.find(hash) != nil {
		sh.remove(sh.probe(hash))
	}
}

// remove frees a used cell. It moves later entries back, so that no free cell lies between an entry
// and its home.
func (sh *seenShard) remove(hole int) {
	mask := len(sh.cells) - 1
	for next := sh.after(hole); !sh.cells[next].isFree(); next = sh.after(next) {
		fromHome := (next - sh.home(sh.cells[next].hash)) & mask
		if fromHome >= (next-hole)&mask {
			sh.cells[hole] = sh.cells[next]
			hole = next
		}
	}
	sh.cells[hole] = seenCell{}
	sh.used--
}

// sweep removes the entries that have ended, and frees memory if few are left.
func (sh *seenShard) sweep(now int64) {
	for position := range sh.cells {
		for cell := &sh.cells[position]; !cell.isFree() && cell.until <= now; {
			sh.remove(position)
		}
	}
	if 8*sh.used < len(sh.cells) {
		sh.resize(sh.used)
	}
}

// resize moves the entries to the smallest table that has room for that many.
func (sh *seenShard) resize(entries int) {
	old := sh.cells
	sh.cells = nil
	if entries > 0 {
		sh.cells = make([]seenCell, 1<<bits.Len(uint(2*entries-1)))
	}
	for _, cell := range old {
		if !cell.isFree() {
			sh.cells[sh.probe(cell.hash)] = cell
		}
	}
}
