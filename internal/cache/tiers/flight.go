package tiers

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
)

// A node that waits for another's load asks at these intervals.
const leastPoll, mostPoll = 2 * time.Millisecond, 50 * time.Millisecond

var errMiss = errors.New("there is no such entry")

// flight is one trip past the node's memory, for all who wait on it.
type flight[V any] struct {
	Query[V]
	// outdated says that the key was deleted after it began. The cache's mutex guards it.
	outdated bool
	// The rest may be read once landed is closed.
	landed chan struct{}
	entry  *Entry[V]
	level  Level
	err    error
}

// board joins a flight or starts one. It gives nil if one has landed since the caller saw old.
func (c *Cache[V]) board(ctx context.Context, q Query[V], old *Entry[V]) (f *flight[V], leads bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !q.Alone {
		if f := c.joinable[q.Slot]; f != nil {
			return f, false
		}
		if now, ok := c.local.GetEntryQuietly(
			q.Key + q.Variant,
		); ok && now.Value != old &&
			now.Value.Age() < now.Value.Keep {
			return nil, false
		}
	}
	f = &flight[V]{Query: q, landed: make(chan struct{})}
	if c.closed {
		f.err = ErrClosed
		close(f.landed)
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
		defer context.AfterFunc(c.life, cancel)()
		defer c.land(f)
		f.err = errors.New("the loader ended its goroutine")
		f.entry, f.level, f.err = c.fly(ctx, f, old)
	})
	return f, true
}

func (c *Cache[V]) land(f *flight[V]) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.joinable[f.Slot] == f {
		delete(c.joinable, f.Slot)
	}
	delete(c.flights[f.Key], f)
	if len(c.flights[f.Key]) == 0 {
		delete(c.flights, f.Key)
	}
	close(f.landed)
}

func (c *Cache[V]) fly(ctx context.Context, f *flight[V], old *Entry[V]) (*Entry[V], Level, error) {
	seen := ""
	deadline := time.Now().Add(f.Timeout)
	if old != nil {
		seen = old.id
	}
	var lease *Lease
	for pause := leastPoll; lease == nil && c.remote != nil && !c.debts.has(f.Key); {
		found, granted, err := c.remote.Claim(ctx, f.Slot, seen, f.mode(old))
		lease = granted
		if err != nil || found == nil && f.Load == nil {
			break
		}
		if found != nil {
			seen = found.ID
			// One that another release wrote in a shape of its own is loaded anew.
			if value, err := c.options.Decode(found.Data); err == nil {
				old = &Entry[V]{
					Value: value,
					Fresh: found.Fresh,
					Keep:  found.Keep,
					id:    found.ID,
					born:  time.Now().Add(-found.Age),
				}
				c.keep(f, old)
				if f.Accept(old) {
					return old, InShared, nil
				}
				if old.Fresh == 0 {
					deadline = time.Now().Add(f.Timeout) // the wait was for an answer that cannot be shared
				}
			}
		} else if lease == nil {
			pause = min(2*pause, mostPoll)
			if sleep.For(ctx, pause) != nil || time.Now().After(deadline) {
				return nil, Joined, fmt.Errorf("wait for another node's load: %w", context.DeadlineExceeded)
			}
		}
	}
	if f.Load == nil {
		return nil, InShared, errMiss
	}
	// A Redis that is slow, or a holder that has died, must not leave the origin no time.
	if least := time.Now().Add(f.Timeout / 3); deadline.Before(least) {
		deadline = least
	}
	e, err := c.load(ctx, f, old, lease, deadline)
	return e, Loaded, err
}

func (f *flight[V]) mode(old *Entry[V]) Mode {
	switch {
	case f.Load == nil:
		return Look
	case f.Alone || old != nil && old.Fresh == 0:
		return Alone
	}
	return Lock
}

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
		e.id, e.born = rand.Text(), time.Now()
	}
	stores := err == nil && e.Keep > 0
	if lease != nil && (stores || f.mode(old) == Lock) {
		var packed *Packed
		if stores {
			packed = &Packed{ID: e.id, Data: c.options.Encode(e.Value), Fresh: e.Fresh, Keep: e.Keep}
		}
		// Without an answer it is kept: a delete that was missed still comes, or a reset does.
		current, unknown := c.remote.Settle(context.WithoutCancel(ctx), f.Slot, lease, packed)
		stores = stores && (current || unknown != nil)
	}
	if stores {
		c.keep(f, e)
	}
	return e, err
}

func (c *Cache[V]) callLoader(ctx context.Context, f *flight[V], old *Entry[V], lease *Lease) (e *Entry[V], err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	if lease != nil {
		c.running.Go(func() {
			for sleep.For(ctx, LockLife/5) == nil {
				_ = c.remote.Renew(ctx, f.Slot, lease) // at worst another node loads too
			}
		})
	}
	// No caller could recover from a panic on this goroutine.
	defer func() {
		if cause := recover(); cause != nil {
			err = fmt.Errorf("the loader panicked: %v", cause)
		}
	}()
	return f.Load(ctx, old)
}

func (c *Cache[V]) keep(f *flight[V], e *Entry[V]) {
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

func (c *Cache[V]) forgetVariant(e *Entry[V]) {
	if e.slot.Variant == "" {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if all := c.variants[e.slot.Key]; all[e.slot.Variant] == e {
		delete(all, e.slot.Variant)
		if len(all) == 0 {
			delete(c.variants, e.slot.Key)
		}
	}
}
