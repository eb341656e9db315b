// Package tiers is the cache behind the public one and the gateway's: the node's
// memory, then a level that the fleet shares, then a loader.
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

// DefaultMaxBytes bounds the level in memory.
const DefaultMaxBytes = 64 << 20

const (
	// entryOverhead is what an entry takes besides its key and value, with its bookkeeping.
	entryOverhead = 256
	// A key is refreshed ahead if it gets hotHits in the last tenth of its time.
	hotHits    = 3
	aheadShare = 10
	// refreshPause keeps a failing origin from getting a refresh for every hit.
	refreshPause = time.Second
	// sweepEvery is how long an entry that has expired can go on taking memory.
	sweepEvery = 30 * time.Second
)

// ErrClosed says that a load could not start.
var ErrClosed = errors.New("the cache is closed")

// Options configure a Cache. Shared and Journal may be left out.
type Options[V any] struct {
	Name     string
	MaxBytes int64
	Shared   Shared
	// Journal is the file that keeps failed deletes through a restart.
	Journal string
	Encode  func(V) []byte
	Decode  func([]byte) (V, error)
	Size    func(V) int
}

// Entry is a value and its times. It is shared, and must not be changed.
type Entry[V any] struct {
	Value V
	// Fresh is how long it may be used, and Keep how long it is stored, if at all.
	// One that is never fresh tells callers not to wait for each other's loads.
	Fresh, Keep time.Duration

	born      time.Time
	slot      Slot
	id        string
	lateHits  atomic.Int32
	refreshed atomic.Int64
}

// Age is the time since it was loaded, on whichever node.
func (e *Entry[V]) Age() time.Duration { return time.Since(e.born) }

// IsFresh reports whether it may still be used.
func (e *Entry[V]) IsFresh() bool { return e.Age() < e.Fresh }

// Jitter takes up to a tenth off a time, so that what was loaded together does not expire together.
func Jitter(d time.Duration) time.Duration { return d - rand.N(max(d/10, 1)) }

// Cache is safe for concurrent use.
type Cache[V any] struct {
	options Options[V]
	local   *otter.Cache[string, *Entry[V]]
	// remote is nil without a shared level.
	remote  Remote
	debts   *debts
	history history

	// mu orders deletes and stores, so that no load undoes a delete.
	mu       sync.Mutex
	flights  map[string]map[*flight[V]]struct{}
	joinable map[Slot]*flight[V]
	variants map[string]map[string]*Entry[V]
	closed   bool

	life    context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
}

// New fails only if the journal cannot be read.
func New[V any](options Options[V]) (c *Cache[V], err error) {
	c = &Cache[V]{
		options:  options,
		flights:  map[string]map[*flight[V]]struct{}{},
		joinable: map[Slot]*flight[V]{},
		variants: map[string]map[string]*Entry[V]{},
	}
	c.debts, err = openDebts(options.Journal)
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
	c.life, c.stop = context.WithCancel(context.Background())
	if options.Shared != nil {
		c.remote = options.Shared.Join(options.Name, listener[V]{c})
		c.running.Go(c.keepRepaying)
	}
	c.running.Go(c.keepSweeping)
	return c, nil
}

// Close ends the loads in progress, and waits for them.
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
		c.repay()
		c.remote.Leave()
	}
}

// Resize changes MaxBytes.
func (c *Cache[V]) Resize(maxBytes int64) { c.local.SetMaximum(uint64(maxBytes)) }

// Bytes is what the level in memory holds.
func (c *Cache[V]) Bytes() int64 { return int64(c.local.WeightedSize()) }

// Calm gives an entry in memory that is fresh and needs no refresh, or nil. It is Get's quick half.
func (c *Cache[V]) Calm(key string) *Entry[V] {
	if e, ok := c.local.GetIfPresent(key); ok && e.Age() < e.Fresh-e.Fresh/aheadShare {
		return e
	}
	return nil
}

// IsInMemory reports whether this node has an entry in the slot, however old.
func (c *Cache[V]) IsInMemory(slot Slot) bool {
	return unlessExpired(c.local.GetIfPresent(slot.Key+slot.Variant)) != nil
}

// unlessExpired takes what the level in memory has. That keeps no times itself, so that a hit reads the clock once.
func unlessExpired[V any](e *Entry[V], found bool) *Entry[V] {
	if !found || e.Age() >= e.Keep {
		return nil
	}
	return e
}

func (c *Cache[V]) keepSweeping() {
	for sleep.For(c.life, sweepEvery) == nil {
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

// Loader makes an entry. old is the one that was not good enough, or nil.
type Loader[V any] func(ctx context.Context, old *Entry[V]) (*Entry[V], error)

// Query asks for a value.
type Query[V any] struct {
	Slot
	// Accept says whether an entry will do. If it takes one that is not fresh, that is refreshed.
	Accept func(*Entry[V]) bool
	// Load runs on if its caller leaves. Refresh is a load that no one waits for, or nil for none.
	Load, Refresh Loader[V]
	// Timeout is for a load and any wait for another node's, though the load gets at least a third of it.
	Timeout time.Duration
	// Alone shares its load with no one.
	Alone bool
}

// Level says where an entry was found.
type Level uint8

// The levels. Joined is another caller's load.
const (
	InMemory Level = iota
	InShared
	Joined
	Loaded
)

// Get gives an entry that the query accepts, or whatever its own load made.
func (c *Cache[V]) Get(ctx context.Context, q Query[V]) (*Entry[V], Level, error) {
	for tries := 0; ; tries++ {
		old := unlessExpired(c.local.GetIfPresent(q.Key + q.Variant))
		if old != nil && q.Accept(old) {
			c.refreshIfDue(ctx, &q, old)
			return old, InMemory, nil
		}
		q.Alone = q.Alone || tries > 1 || old != nil && old.Fresh == 0
		f, leads := c.board(ctx, q, old)
		if f == nil {
			continue
		}
		select {
		case <-f.landed:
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

// Peek gives the slot's entry however old it is, or nil. It loads nothing.
func (c *Cache[V]) Peek(ctx context.Context, slot Slot) *Entry[V] {
	if e := unlessExpired(c.local.GetIfPresent(slot.Key + slot.Variant)); e != nil || c.remote == nil {
		return e
	}
	e, _, _ := c.Get(
		ctx,
		Query[V]{Slot: slot, Accept: func(*Entry[V]) bool { return true }, Alone: true},
	) // an error is a miss
	return e
}

func (c *Cache[V]) refreshIfDue(ctx context.Context, q *Query[V], e *Entry[V]) {
	age := e.Age()
	if q.Refresh == nil || age < e.Fresh-e.Fresh/aheadShare || age < e.Fresh && e.lateHits.Add(1) < hotHits {
		return
	}
	if last := e.refreshed.Load(); (last == 0 || age-time.Duration(last) > refreshPause) &&
		e.refreshed.CompareAndSwap(last, int64(age)) {
		c.board(ctx, Query[V]{Slot: q.Slot, Accept: (*Entry[V]).IsFresh, Load: q.Refresh, Timeout: q.Timeout}, e)
	}
}
