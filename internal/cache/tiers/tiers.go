// Package tiers implements the two-tier cache behind package cache and the gateway. A lookup tries
// the node's memory, then a tier that all nodes share, and then calls a loader.
//
// tiers.go has the Cache and its lookups, and flight.go lets concurrent lookups share one load.
// delete.go invalidates entries, owed.go retries the deletes that failed, and history.go repeats
// those that the shared tier may have lost. filter.go is a Bloom filter of the ids that exist.
// shared.go has the interfaces of the shared tier, which package redistier implements.
package tiers

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/maypok86/otter/v2"

	"github.com/weirhq/weir/internal/base/sleep"
)

// DefaultMaxBytes is the default bound on a cache's size in memory.
const DefaultMaxBytes = 64 << 20

const (
	// entryOverhead estimates the bytes that an entry takes in memory besides its key and value.
	entryOverhead = 256
	// An entry is refreshed ahead of its expiry if it gets hotHits hits in the last 1/aheadShare of
	// its fresh time.
	hotHits    = 3
	aheadShare = 10
	// refreshPause is the least time between two refreshes of one entry, so that a failing origin
	// does not get a refresh for every hit.
	refreshPause = time.Second
	// sweepEvery is how often expired entries are removed from memory.
	sweepEvery = 30 * time.Second
)

// ErrClosed is returned by Get when it would have to start a load on a closed cache.
var ErrClosed = errors.New("the cache is closed")

// Options configure a Cache. Shared and Journal are optional.
type Options[V any] struct {
	// Name identifies the cache in the shared tier.
	Name string
	// MaxBytes bounds the cache's size in memory.
	MaxBytes int64
	// Shared is the tier that the nodes share, or nil for a cache in memory alone.
	Shared Shared
	// Journal is the path of the file that keeps failed deletes, which must be retried, across a
	// restart.
	Journal string
	// Encode and Decode convert a value to and from its form in the shared tier.
	Encode func(V) []byte
	Decode func([]byte) (V, error)
	// Size returns the number of bytes that a value takes in memory.
	Size func(V) int
}

// Entry is a cached value with its lifetimes. Callers share an entry, and must not modify it.
type Entry[V any] struct {
	Value V
	// Fresh is how long after its load the entry may be used. An entry with a Fresh of zero tells
	// callers that the key's results cannot be shared, so they do not wait for each other's loads.
	Fresh time.Duration
	// Keep is how long after its load the entry is stored. With zero it is not stored at all.
	Keep time.Duration

	loadedAt time.Time
	slot     Slot
	// id is random, and identifies the load that made the entry on every node.
	id string
	// lateHits counts the hits near the end of the fresh time.
	lateHits atomic.Int32
	// refreshed is the entry's age when its last refresh began, or 0.
	refreshed atomic.Int64
}

// Age returns the time since the entry was loaded, on whichever node that was.
func (e *Entry[V]) Age() time.Duration { return time.Since(e.loadedAt) }

// IsFresh reports whether the entry is younger than its Fresh time.
func (e *Entry[V]) IsFresh() bool { return e.Age() < e.Fresh }

// Jitter returns d shortened by a random amount of up to a tenth, so that entries loaded together
// do not expire together.
func Jitter(d time.Duration) time.Duration { return d - rand.N(max(d/10, 1)) }

// Cache holds entries in the node's memory and, optionally, in a shared tier. It is safe for
// concurrent use.
type Cache[V any] struct {
	options Options[V]
	local   *otter.Cache[string, *Entry[V]]
	// remote is nil without a shared tier.
	remote  Remote
	owed    *owedDeletes
	history history

	// mu orders deletes and stores, so that no load undoes a delete. It guards the four fields
	// below.
	mu sync.Mutex
	// flights holds all lookups in flight, by key.
	flights map[string]map[*flight[V]]struct{}
	// joinable holds, for each slot, the lookup in flight that new callers may join.
	joinable map[Slot]*flight[V]
	// variants indexes the entries in memory by key and variant, so that a delete can find them
	// all.
	variants map[string]map[string]*Entry[V]
	closed   bool

	// ctx ends when the cache is closed.
	ctx     context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
}

// New returns a cache, which runs background goroutines until Close is called. It may block to join
// the shared tier, and fails only if the journal cannot be read.
func New[V any](options Options[V]) (c *Cache[V], err error) {
	c = &Cache[V]{
		options:  options,
		flights:  map[string]map[*flight[V]]struct{}{},
		joinable: map[Slot]*flight[V]{},
		variants: map[string]map[string]*Entry[V]{},
	}
	c.owed, err = openOwedDeletes(options.Journal)
	if err != nil {
		return nil, err
	}
	c.local = otter.Must(&otter.Options[string, *Entry[V]]{
		MaximumWeight: uint64(options.MaxBytes),
		Weigher: func(key string, e *Entry[V]) uint32 {
			return uint32(min(entryOverhead+2*len(key)+options.Size(e.Value), 1<<31-1))
		},
		OnDeletion: func(gone otter.DeletionEvent[string, *Entry[V]]) { c.forgetVariant(gone.Value) },
	})
	c.ctx, c.stop = context.WithCancel(context.Background())
	if options.Shared != nil {
		c.remote = options.Shared.Join(options.Name, listener[V]{c})
		c.running.Go(c.retryLoop)
	}
	c.running.Go(c.sweepLoop)
	return c, nil
}

// Close cancels the loads in flight, waits for them, and makes a last attempt at the deletes that
// have failed. Further calls do nothing.
func (c *Cache[V]) Close() {
	c.mu.Lock()
	was := c.closed
	c.closed = true
	c.mu.Unlock()
	if was {
		return
	}
	c.stop()
	c.running.Wait()
	if c.remote != nil {
		c.retryOwed()
		c.remote.Leave()
	}
}

// Resize changes the bound on the cache's size in memory.
func (c *Cache[V]) Resize(maxBytes int64) { c.local.SetMaximum(uint64(maxBytes)) }

// Bytes returns the estimated size of the entries in memory.
func (c *Cache[V]) Bytes() int64 { return int64(c.local.WeightedSize()) }

// GetFresh returns the key's entry if it is in memory, fresh and not yet due for a refresh.
// Otherwise it returns nil, and the caller should use Get. It does no I/O and does not allocate.
func (c *Cache[V]) GetFresh(key string) *Entry[V] {
	if e, ok := c.local.GetIfPresent(key); ok && e.Age() < e.Fresh-e.Fresh/aheadShare {
		return e
	}
	return nil
}

// IsInMemory reports whether this node's memory has an entry in the slot, whether fresh or stale.
func (c *Cache[V]) IsInMemory(slot Slot) bool {
	return unlessExpired(c.local.GetIfPresent(slot.Key+slot.Variant)) != nil
}

// unlessExpired takes the result of a lookup in memory, and returns nil if it is a miss or past its
// Keep time. The otter cache tracks no expiry itself, so that a hit reads the clock only once.
func unlessExpired[V any](e *Entry[V], found bool) *Entry[V] {
	if !found || e.Age() >= e.Keep {
		return nil
	}
	return e
}

// sweepLoop removes expired entries from memory until the cache is closed.
func (c *Cache[V]) sweepLoop() {
	for sleep.For(c.ctx, sweepEvery) == nil {
		for key, e := range c.local.All() {
			if unlessExpired(e, true) == nil {
				c.local.ComputeIfPresent(key, func(now *Entry[V]) (*Entry[V], otter.ComputeOp) {
					if now != e {
						return now, otter.CancelOp
					}
					return nil, otter.InvalidateOp
				})
			}
		}
	}
}

// Loader makes a new entry. old is the cached entry that is being replaced, or nil.
type Loader[V any] func(ctx context.Context, old *Entry[V]) (*Entry[V], error)

// Query says which value Cache.Get looks for, and how to load it.
type Query[V any] struct {
	Slot
	// Accept reports whether an entry satisfies the caller. If it accepts a stale entry from
	// memory, that entry is refreshed in the background.
	Accept func(*Entry[V]) bool
	// Load makes the entry after a miss. It keeps running if the caller of Get gives up.
	Load Loader[V]
	// Refresh makes a new entry in the background, while callers still get the old one. If it is
	// nil, entries are not refreshed.
	Refresh Loader[V]
	// Timeout bounds a load together with any wait for another node's load. The loader always gets
	// at least a third of it.
	Timeout time.Duration
	// Alone makes the query load for itself: it joins no other caller's load, and none joins it.
	Alone bool
}

// Level says where Cache.Get got an entry from.
type Level uint8

// These are the places that an entry can come from.
const (
	// InMemory means that the entry was in this node's memory.
	InMemory Level = iota
	// InShared means that the entry was in the shared tier.
	InShared
	// Joined means that the entry came from another caller's load.
	Joined
	// Loaded means that the query's own loader made the entry.
	Loaded
)

// Get returns an entry that the query accepts, or else the entry that the query's own loader made,
// and says where it came from. After a miss in memory, it blocks until the shared tier or a load
// gives a result, or until ctx ends. Concurrent callers share one load, and its error.
func (c *Cache[V]) Get(ctx context.Context, q Query[V]) (*Entry[V], Level, error) {
	for tries := 0; ; tries++ {
		old := unlessExpired(c.local.GetIfPresent(q.Key + q.Variant))
		if old != nil && q.Accept(old) {
			c.refreshIfDue(ctx, &q, old)
			return old, InMemory, nil
		}
		q.Alone = q.Alone || tries > 1 || old != nil && old.Fresh == 0
		f, leads := c.joinOrStart(ctx, q, old)
		if f == nil {
			continue
		}
		select {
		case <-f.done:
		case <-ctx.Done():
			return nil, Joined, ctx.Err()
		}
		if leads || f.err != nil || q.Accept(f.entry) {
			if !leads && f.level == Loaded {
				return f.entry, Joined, f.err
			}
			return f.entry, f.level, f.err
		}
		q.Alone = f.entry.Fresh == 0
	}
}

// Peek returns the slot's entry whether it is fresh or stale, or nil if there is none. It never
// loads, but blocks to read the shared tier after a miss in memory.
func (c *Cache[V]) Peek(ctx context.Context, slot Slot) *Entry[V] {
	if e := unlessExpired(c.local.GetIfPresent(slot.Key + slot.Variant)); e != nil || c.remote == nil {
		return e
	}
	query := Query[V]{Slot: slot, Accept: func(*Entry[V]) bool { return true }, Alone: true}
	e, _, _ := c.Get(ctx, query) // an error counts as a miss
	return e
}

// refreshIfDue starts a background refresh if the entry is stale, or is popular and about to become
// stale.
func (c *Cache[V]) refreshIfDue(ctx context.Context, q *Query[V], e *Entry[V]) {
	age := e.Age()
	if q.Refresh == nil || age < e.Fresh-e.Fresh/aheadShare || age < e.Fresh && e.lateHits.Add(1) < hotHits {
		return
	}
	last := e.refreshed.Load()
	isDue := last == 0 || age-time.Duration(last) > refreshPause
	if isDue && e.refreshed.CompareAndSwap(last, int64(age)) {
		c.joinOrStart(ctx, Query[V]{Slot: q.Slot, Accept: (*Entry[V]).IsFresh, Load: q.Refresh, Timeout: q.Timeout}, e)
	}
}
