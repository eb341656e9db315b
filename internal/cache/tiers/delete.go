package tiers

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
)

const repayEvery = 100 * time.Millisecond

// Delete removes keys from every level and node. After an error they are gone
// from this node, and the rest is tried again until it succeeds.
func (c *Cache[V]) Delete(ctx context.Context, keys ...string) error {
	err := c.DeleteOnce(ctx, keys)
	if err != nil {
		err = errors.Join(
			fmt.Errorf("delete from the shared cache, which will be tried again: %w", err),
			c.debts.add(keys),
		)
		c.drop(keys...)
	}
	return err
}

// DeleteOnce is Delete for a caller that keeps its own account of failures.
func (c *Cache[V]) DeleteOnce(ctx context.Context, keys []string) error {
	// Only afterwards can no read fetch the old value back from the shared level.
	defer c.drop(keys...)
	if c.remote == nil {
		return nil
	}
	err := c.remote.Delete(ctx, keys)
	if err == nil {
		c.history.noteDeletes(keys)
	}
	return err
}

// Clear is Delete for all keys.
func (c *Cache[V]) Clear(ctx context.Context) error {
	defer c.dropAll()
	if c.remote == nil {
		return nil
	}
	if err := c.clearShared(ctx); err != nil {
		return errors.Join(fmt.Errorf("clear the shared cache, which will be tried again: %w", err), c.debts.addAll())
	}
	return nil
}

func (c *Cache[V]) clearShared(ctx context.Context) error {
	err := c.remote.Clear(ctx)
	if err == nil {
		c.history.noteClearing()
	}
	return err
}

// Owed is how many deletes have yet to reach the shared level.
func (c *Cache[V]) Owed() int { return int(c.debts.count.Load()) }

func (c *Cache[V]) keepRepaying() {
	for sleep.For(c.life, repayEvery) == nil {
		c.repay()
	}
}

func (c *Cache[V]) repay() {
	c.debts.repay(
		func(keys []string) error { return c.DeleteOnce(context.Background(), keys) },
		func() error { return c.clearShared(context.Background()) },
	)
}

func (c *Cache[V]) drop(keys ...string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, key := range keys {
		c.outdate(key)
		c.local.Invalidate(key)
		for variant := range c.variants[key] {
			c.local.Invalidate(key + variant)
		}
		delete(c.variants, key)
	}
}

func (c *Cache[V]) dropAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key := range c.flights {
		c.outdate(key)
	}
	c.local.InvalidateAll()
	clear(c.variants)
}

// outdate also keeps later callers from joining loads that began before the write.
func (c *Cache[V]) outdate(key string) {
	for f := range c.flights[key] {
		f.outdated = true
		if c.joinable[f.Slot] == f {
			delete(c.joinable, f.Slot)
		}
	}
}

type listener[V any] struct{ *Cache[V] }

func (l listener[V]) Deleted(key string) { l.drop(key) }
func (l listener[V]) Reset()             { l.dropAll() }
