package tiers

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
)

// A node that waits for another node's load polls with exponential backoff between these bounds.
const (
	minPoll = 2 * time.Millisecond
	maxPoll = 50 * time.Millisecond
)

var errMiss = errors.New("there is no such entry")

// flight is one lookup in flight after a miss in memory. As with singleflight, concurrent callers
// wait for it and share its result.
type flight[V any] struct {
	Query[V]
	// outdated is true if the key was deleted after the flight began. Cache.mu guards it.
	outdated bool
	// done is closed once the fields below are set.
	done  chan struct{}
	entry *Entry[V]
	level Level
	err   error
}

// joinOrStart joins the lookup in flight for the query's slot, or starts one in a new goroutine,
// and reports whether it started one. old is the entry that the caller found in memory. It returns
// nil if a newer entry has been stored since, so that the caller should look again.
func (c *Cache[V]) joinOrStart(ctx context.Context, q Query[V], old *Entry[V]) (f *flight[V], leads bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !q.Alone {
		if f := c.joinable[q.Slot]; f != nil {
			return f, false
		}
		now, ok := c.local.GetEntryQuietly(q.Key + q.Variant)
		if ok && now.Value != old && now.Value.Age() < now.Value.Keep {
			return nil, false
		}
	}
	f = &flight[V]{Query: q, done: make(chan struct{})}
	if c.closed {
		f.err = ErrClosed
		close(f.done)
		return f, true
	}
	if c.flights[q.Key] == nil {
		c.flights[q.Key] = map[*flight[V]]struct{}{}
	}
	c.flights[q.Key][f] = struct{}{}
	if !q.Alone {
		c.joinable[q.Slot] = f
	}
	c.running.Go(func() {
		ctx, cancel := context.WithCancel(context.WithoutCancel(ctx))
		defer cancel()
		defer context.AfterFunc(c.ctx, cancel)()
		defer c.finish(f)
		// This error remains only if the loader calls runtime.Goexit.
		f.err = errors.New("the loader ended its goroutine")
		f.entry, f.level, f.err = c.fetch(ctx, f, old)
	})
	return f, true
}

// finish unregisters a lookup that has ended, and wakes its waiters.
func (c *Cache[V]) finish(f *flight[V]) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.joinable[f.Slot] == f {
		delete(c.joinable, f.Slot)
	}
	delete(c.flights[f.Key], f)
	if len(c.flights[f.Key]) == 0 {
		delete(c.flights, f.Key)
	}
	close(f.done)
}

// fetch looks up an entry after a miss in memory. It returns an acceptable entry from the shared
// tier, waiting while another node holds the lock to load one, or else calls the loader. If the
// shared tier fails, it loads without it.
func (c *Cache[V]) fetch(ctx context.Context, f *flight[V], old *Entry[V]) (*Entry[V], Level, error) {
	seen := ""
	deadline := time.Now().Add(f.Timeout)
	if old != nil {
		seen = old.id
	}
	var lease *Lease
	pause := minPoll
	// While a failed delete of the key awaits its retry, the shared tier may still hold the old
	// value.
	for lease == nil && c.remote != nil && !c.owed.has(f.Key) {
		found, granted, err := c.remote.Claim(ctx, f.Slot, seen, f.mode(old))
		lease = granted
		if err != nil || found == nil && f.Load == nil {
			break
		}
		if found != nil {
			seen = found.ID
			// A value that cannot be decoded, as from another release, is loaded again.
			value, err := c.options.Decode(found.Data)
			if err == nil {
				old = &Entry[V]{
					Value:    value,
					Fresh:    found.Fresh,
					Keep:     found.Keep,
					id:       found.ID,
					loadedAt: time.Now().Add(-found.Age),
				}
				c.storeInMemory(f, old)
				if f.Accept(old) {
					return old, InShared, nil
				}
				if old.Fresh == 0 {
					// The other node's result cannot be shared, so the timeout starts again.
					deadline = time.Now().Add(f.Timeout)
				}
			}
		} else if lease == nil {
			pause = min(2*pause, maxPoll)
			if sleep.For(ctx, pause) != nil || time.Now().After(deadline) {
				return nil, Joined, fmt.Errorf("wait for another node's load: %w", context.DeadlineExceeded)
			}
		}
	}
	if f.Load == nil {
		return nil, InShared, errMiss
	}
	// A slow Redis, or a lock holder that has died, must not leave the loader without time.
	least := time.Now().Add(f.Timeout / 3)
	if deadline.Before(least) {
		deadline = least
	}
	e, err := c.load(ctx, f, old, lease, deadline)
	return e, Loaded, err
}

// mode returns whether the lookup only reads the shared tier, or loads with or without locking out
// other nodes.
func (f *flight[V]) mode(old *Entry[V]) Mode {
	switch {
	case f.Load == nil:
		return ReadOnly
	case f.Alone || old != nil && old.Fresh == 0:
		return NoLock
	}
	return Lock
}

// load calls the loader, ends the lease if there is one, and stores the new entry in both tiers.
func (c *Cache[V]) load(
	ctx context.Context,
	f *flight[V],
	old *Entry[V],
	lease *Lease,
	deadline time.Time,
) (*Entry[V], error) {
	within, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	e, err := c.callLoader(within, f, old, lease)
	if err == nil {
		e.id = rand.Text()
		e.loadedAt = time.Now()
	}
	stores := err == nil && e.Keep > 0
	if lease != nil && (stores || f.mode(old) == Lock) {
		var packed *EncodedEntry
		if stores {
			packed = &EncodedEntry{ID: e.id, Data: c.options.Encode(e.Value), Fresh: e.Fresh, Keep: e.Keep}
		}
		// If the shared tier does not reply, the entry is still stored in memory. Should the key
		// have been deleted meanwhile, the listener will get either that delete or a reset.
		current, sharedErr := c.remote.Complete(context.WithoutCancel(ctx), f.Slot, lease, packed)
		stores = stores && (current || sharedErr != nil)
	}
	if stores {
		c.storeInMemory(f, e)
	}
	return e, err
}

// callLoader runs the query's loader, and renews the lease meanwhile. It turns a panic into an
// error.
func (c *Cache[V]) callLoader(ctx context.Context, f *flight[V], old *Entry[V], lease *Lease) (e *Entry[V], err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if lease != nil {
		c.running.Go(func() {
			for sleep.For(ctx, LockTTL/5) == nil {
				_ = c.remote.Renew(ctx, f.Slot, lease) // if the lock lapses, another node merely loads too
			}
		})
	}
	// The loader runs on the flight's goroutine, where no caller could recover from a panic.
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the loader panicked: %v", cause)
		}
	}()
	return f.Load(ctx, old)
}

// storeInMemory stores a lookup's entry in the node's memory, unless the key was deleted during the
// lookup.
func (c *Cache[V]) storeInMemory(f *flight[V], e *Entry[V]) {
	e.slot = f.Slot
	c.mu.Lock()
	defer c.mu.Unlock()
	if f.outdated {
		return
	}
	c.local.Set(f.Key+f.Variant, e)
	if f.Variant != "" {
		if c.variants[f.Key] == nil {
			c.variants[f.Key] = map[string]*Entry[V]{}
		}
		c.variants[f.Key][f.Variant] = e
	}
}

// forgetVariant removes an entry that has left memory from the index of variants.
func (c *Cache[V]) forgetVariant(e *Entry[V]) {
	if e.slot.Variant == "" {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	all := c.variants[e.slot.Key]
	if all[e.slot.Variant] == e {
		delete(all, e.slot.Variant)
		if len(all) == 0 {
			delete(c.variants, e.slot.Key)
		}
	}
}
