package tiers

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
)

const retryEvery = 100 * time.Millisecond

// Delete removes keys from both tiers and from every node's memory. It blocks until the shared tier
// has accepted the deletes. After an error the keys are gone from this node, and the rest is
// retried in the background. The error wraps ErrJournal if a restart would end those retries.
func (c *Cache[V]) Delete(ctx context.Context, keys ...string) error {
	err := c.DeleteOnce(ctx, keys)
	if err != nil {
		err = errors.Join(
			fmt.Errorf("delete from the shared cache, which will be tried again: %w", err),
			c.owed.add(keys),
		)
		c.drop(keys...)
	}
	return err
}

// DeleteOnce is like Delete, but does not retry after an error. It is for a caller that tracks
// failures itself.
func (c *Cache[V]) DeleteOnce(ctx context.Context, keys []string) error {
	// Memory is cleared last. Until the shared tier has dropped the old value, a read could copy it
	// back into memory.
	defer c.drop(keys...)
	if c.remote == nil {
		return nil
	}
	err := c.remote.Delete(ctx, keys)
	if err == nil {
		c.history.recordDeletes(keys)
	}
	return err
}

// Clear removes all keys. It blocks, fails and retries in the same way as Delete.
func (c *Cache[V]) Clear(ctx context.Context) error {
	defer c.dropAll()
	if c.remote == nil {
		return nil
	}
	if err := c.clearShared(ctx); err != nil {
		return errors.Join(fmt.Errorf("clear the shared cache, which will be tried again: %w", err), c.owed.addAll())
	}
	return nil
}

func (c *Cache[V]) clearShared(ctx context.Context) error {
	err := c.remote.Clear(ctx)
	if err == nil {
		c.history.recordClear()
	}
	return err
}

// Owed returns the number of deletes that have yet to reach the shared tier. A clear counts as one.
func (c *Cache[V]) Owed() int { return int(c.owed.count.Load()) }

// retryLoop retries the deletes that failed to reach the shared tier, until the cache is closed.
func (c *Cache[V]) retryLoop() {
	for sleep.For(c.ctx, retryEvery) == nil {
		c.retryOwed()
	}
}

func (c *Cache[V]) retryOwed() {
	c.owed.retry(
		func(keys []string) error { return c.DeleteOnce(context.Background(), keys) },
		func() error { return c.clearShared(context.Background()) },
	)
}

// drop removes keys and all their variants from the node's memory, and keeps their loads in flight
// from storing results there.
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

// dropAll empties the node's memory, and keeps all loads in flight from storing results there.
func (c *Cache[V]) dropAll() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for key := range c.flights {
		c.outdate(key)
	}
	c.local.InvalidateAll()
	clear(c.variants)
}

// outdate keeps the key's loads in flight from storing their results in memory, and keeps later
// callers from joining them, since they may have read the old value. The caller must hold c.mu.
func (c *Cache[V]) outdate(key string) {
	for f := range c.flights[key] {
		f.outdated = true
		if c.joinable[f.Slot] == f {
			delete(c.joinable, f.Slot)
		}
	}
}

// listener implements Listener for a Cache, without adding those methods to the Cache's API.
type listener[V any] struct{ *Cache[V] }

func (l listener[V]) Deleted(key string) { l.drop(key) }
func (l listener[V]) Reset()             { l.dropAll() }
