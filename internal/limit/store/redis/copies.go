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
	// unstamped is the logical time of the last change that is assumed for a stored value that
	// records none. It is earlier than any real time.
	unstamped = 1
	// expiryMargin allows for an error in the node's estimate of the clock of Redis. It is in
	// microseconds.
	expiryMargin = 60e6
	// evictionSample is how many counters of its largest hash a full shard compares, in order to
	// evict the least used.
	evictionSample = 16
	// leastEvicted is the fewest counters that a hash must have for one of them to be evicted.
	leastEvicted = 16
	// largestLife is the number of evictions after which a shard looks for its largest hash again.
	largestLife = 32
)

// usage is the value of a budget's counter, as Redis had it.
type usage struct {
	expires, used, previous int64
	// stamp is the logical time of the counter's last change. A later change has a higher stamp.
	stamp int64
}

// parseUsage decodes a stored value, as budgets.lua describes it. It reports false if the value is
// too short.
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

// encode returns the usage in the form that parseUsage reads.
func (u usage) encode(kind algorithm.Kind) string {
	window := []int64{u.expires, u.used, u.previous}[:kind.Slots()]
	return string(appendNumbers(appendNumbers(nil, window...), u.stamp))
}

// copies is a node's copy of the budgets' counters. It is safe for concurrent use.
type copies struct {
	// maxPerShard is how many counters a shard keeps.
	maxPerShard int
	shards      [shardCount]copyShard
	// unreported counts the evictions that TakeEvictions has not returned yet.
	unreported atomic.Int64
}

// copyShard is the part of the copy that belongs to one shard.
type copyShard struct {
	sync.Mutex
	hashes map[location]*hashCopy
	count  int
	// evictions counts the counters that were evicted for lack of room.
	evictions int64
	// largest is the hash that recently had the most counters, or nil.
	largest *hashCopy
}

// hashCopy is the copy of one Redis hash.
type hashCopy struct {
	counters map[field]usage
	// latest is the latest expiry that Redis has shown since it last lost data. If the hash is
	// missing before then, Redis has lost data again.
	latest int64
	// wasSaved says that the checkpoint has the whole hash, but for the counters in unsaved.
	wasSaved bool
	// unsaved lists the counters that have changed since the last save. It may name a counter
	// twice, or a counter that is gone.
	unsaved []field
}

// record stores count values of one hash that were read from Redis. It calls next for each in turn,
// and skips an empty value.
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

// hash returns the copy of a hash, and creates it if necessary. The caller holds the lock.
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

// put stores a counter's usage, unless the copy has a newer one, since replies may be read out of
// order. It evicts if the shard is full. The caller holds the lock.
func (c *copies) put(sh *copyShard, h *hashCopy, f field, u usage) {
	old, known := h.counters[f]
	if old == u || u.stamp < old.stamp && u.stamp != unstamped {
		return
	}
	h.counters[f] = u
	if h.wasSaved {
		h.unsaved = append(h.unsaved, f)
	}
	// While saves fail, or for a few hot counters, the list would outgrow the hash. Save the whole
	// hash next time instead.
	if len(h.unsaved) > len(h.counters) {
		h.wasSaved = false
		h.unsaved = h.unsaved[:0]
	}
	if known {
		return
	}
	sh.count++
	if sh.count > c.maxPerShard && sh.evict(h, f) {
		c.unreported.Add(1)
	}
}

// evict drops a little-used counter of the shard's largest hash, after a new counter (newest) was
// added to a hash (grown). A flood of new keys thus evicts its own counters, and not those of
// another limit. It reports whether it dropped a counter.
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

// mustExist reports whether Redis should have the hash, so that a missing hash means lost data.
func (c *copies) mustExist(at *location, now int64) bool {
	sh := &c.shards[at.shard]
	sh.Lock()
	defer sh.Unlock()
	h := sh.hashes[*at]
	return h != nil && h.latest > now+expiryMargin
}

// get returns a counter's usage, or the zero usage if the copy lacks the counter. It also returns
// the shard's count of evictions.
func (c *copies) get(at *location, f field) (u usage, evictions int64) {
	sh := &c.shards[at.shard]
	sh.Lock()
	defer sh.Unlock()
	if h := sh.hashes[*at]; h != nil {
		u = h.counters[f]
	}
	return u, sh.evictions
}

// hashesIn returns a shard's hashes, and the shard's count of evictions.
func (c *copies) hashesIn(shard uint8) ([]location, int64) {
	sh := &c.shards[shard]
	sh.Lock()
	defer sh.Unlock()
	return slices.Collect(maps.Keys(sh.hashes)), sh.evictions
}

// takeForRestore returns a clone of a hash's counters, and stops expecting Redis to have the hash.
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
