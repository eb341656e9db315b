package redis

import (
	"maps"
	"math"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

const (
	// unstamped is the stamp of a value that has none, as in budgets.lua.
	unstamped = 1
	// expiryMargin, in microseconds, allows for the node's idea of the clock of Redis being off.
	expiryMargin = 60e6
	// A full copy gives up the least used of evictionSample counters of its largest hash, if that has
	// at least leastEvicted. It looks for that hash again after largestLife evictions.
	evictionSample, leastEvicted, largestLife = 16, 16, 32
)

// usage is the value of a budget's counter, as Redis had it.
type usage struct {
	expires, used, previous int64
	// stamp is that of the change which left it so.
	stamp int64
}

func parseUsage(kind algorithm.Kind, value []byte) (u usage, ok bool) {
	numbers := kind.Slots()
	if len(value) < numbers*numberSize {
		return u, false
	}
	u = usage{expires: numberAt(value, 0), used: numberAt(value, 1), stamp: unstamped}
	if numbers > 2 {
		u.previous = numberAt(value, 2)
	}
	if len(value) >= (numbers+1)*numberSize {
		u.stamp = numberAt(value, numbers)
	}
	return u, true
}

// encode is the reverse of parseUsage.
func (u usage) encode(kind algorithm.Kind) string {
	window := []int64{u.expires, u.used, u.previous}[:kind.Slots()]
	return string(appendNumbers(appendNumbers(nil, window...), u.stamp))
}

// copies is a node's copy of the budgets' counters. It is safe for concurrent use.
type copies struct {
	// most is how many counters a shard keeps.
	most   int
	shards [shardCount]copyShard
	// unreported counts the evictions that the engine has yet to hear of.
	unreported atomic.Int64
}

type copyShard struct {
	sync.Mutex
	hashes map[location]*hashCopy
	count  int
	// evictions counts the counters that were given up for room.
	evictions int64
	// largest is the hash that had the most counters of late, or nil.
	largest *hashCopy
}

type hashCopy struct {
	counters map[field]usage
	// latest is the last expiry that Redis has shown in this epoch. The hash exists until then.
	latest int64
	// wasSaved says that the hash is in the file. Since then, the unsaved counters have changed.
	wasSaved bool
	// unsaved may name a counter twice, or one that is gone.
	unsaved []field
}

// record takes count values from Redis, which next gives in turn. An empty value is skipped.
func (c *copies) record(at *location, count int, next func(int) (field, []byte)) {
	sh := &c.shards[at.shard]
	sh.Lock()
	defer sh.Unlock()
	var h *hashCopy
	for n := range count {
		f, value := next(n)
		u, ok := parseUsage(at.kind, value)
		if !ok {
			continue
		}
		if h == nil {
			h = sh.hash(at)
		}
		h.latest = max(h.latest, u.expires)
		c.put(sh, h, f, u)
	}
}

func (sh *copyShard) hash(at *location) *hashCopy {
	h := sh.hashes[*at]
	if h == nil {
		if sh.hashes == nil {
			sh.hashes = map[location]*hashCopy{}
		}
		h = &hashCopy{counters: map[field]usage{}}
		sh.hashes[*at] = h
	}
	return h
}

// put keeps the newer of two states, since replies may be read out of order.
func (c *copies) put(sh *copyShard, h *hashCopy, f field, u usage) {
	old, known := h.counters[f]
	if old == u || u.stamp < old.stamp && u.stamp != unstamped {
		return
	}
	h.counters[f] = u
	if h.wasSaved {
		h.unsaved = append(h.unsaved, f)
	}
	// While saves fail, or for a few hot counters, the list would outgrow the hash.
	if len(h.unsaved) > len(h.counters) {
		h.wasSaved = false
		h.unsaved = h.unsaved[:0]
	}
	if known {
		return
	}
	sh.count++
	if sh.count > c.most && sh.evict(h, f) {
		c.unreported.Add(1)
	}
}

// evict drops a counter that has little to lose, after one was added to a hash. A flood of new
// keys thus pushes out its own, and not those of another limit. It reports whether it dropped one.
func (sh *copyShard) evict(grown *hashCopy, newest field) bool {
	if sh.largest == nil || sh.evictions%largestLife == 0 {
		sh.largest = slices.MaxFunc(slices.Collect(maps.Values(sh.hashes)), func(a, b *hashCopy) int {
			return len(a.counters) - len(b.counters)
		})
	}
	if len(grown.counters) > len(sh.largest.counters) {
		sh.largest = grown
	}
	h := sh.largest
	if len(h.counters) < leastEvicted {
		return false
	}
	least := newest
	leastUsed := int64(math.MaxInt64)
	if u, ok := h.counters[newest]; ok {
		leastUsed = u.used + u.previous
	}
	sampled := 0
	for f, u := range h.counters {
		if u.used+u.previous < leastUsed {
			least = f
			leastUsed = u.used + u.previous
		}
		sampled++
		if sampled == evictionSample {
			break
		}
	}
	delete(h.counters, least)
	sh.count--
	sh.evictions++
	return true
}

// mustExist reports whether Redis has lost data if it lacks the hash.
func (c *copies) mustExist(at *location, now int64) bool {
	sh := &c.shards[at.shard]
	sh.Lock()
	defer sh.Unlock()
	h := sh.hashes[*at]
	return h != nil && h.latest > now+expiryMargin
}

// get gives the zero usage for a counter that the copy lacks. With it comes the shard's count of evictions.
func (c *copies) get(at *location, f field) (u usage, evictions int64) {
	sh := &c.shards[at.shard]
	sh.Lock()
	defer sh.Unlock()
	if h := sh.hashes[*at]; h != nil {
		u = h.counters[f]
	}
	return u, sh.evictions
}

// hashesIn lists a shard's hashes, and gives its count of evictions.
func (c *copies) hashesIn(shard uint8) ([]location, int64) {
	sh := &c.shards[shard]
	sh.Lock()
	defer sh.Unlock()
	return slices.Collect(maps.Keys(sh.hashes)), sh.evictions
}

// takeForRestore gives a hash's counters, and no longer expects Redis to have the hash.
func (c *copies) takeForRestore(at *location) map[field]usage {
	sh := &c.shards[at.shard]
	sh.Lock()
	defer sh.Unlock()
	h := sh.hashes[*at]
	if h == nil {
		return nil
	}
	h.latest = 0
	return maps.Clone(h.counters)
}

// sweep forgets a shard's counters whose windows have ended.
func (c *copies) sweep(shard uint8, now int64) {
	sh := &c.shards[shard]
	sh.Lock()
	defer sh.Unlock()
	for at, h := range sh.hashes {
		before := len(h.counters)
		for f, u := range h.counters {
			if u.expires+expiryMargin <= now {
				delete(h.counters, f)
			}
		}
		sh.count -= before - len(h.counters)
		if len(h.counters) == 0 {
			delete(sh.hashes, at)
		}
	}
}
