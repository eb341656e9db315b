// Package deletes retries a cache's failed deletes through a queue. A cache retries them by itself
// for as long as its process lives. On a shared engine, any process finishes what a dead one owed.
package deletes

import (
	"context"
	"errors"
	"time"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/queue"
)

// Durable is a cache and its queue of keys to delete, which needs no results: open it with Keep -1.
type Durable[V any] struct {
	Cache *cache.Cache[V]
	Owed  *queue.Queue
}

// Delete comes after the commit. It fails only if Redis and the queue both do.
func (d Durable[V]) Delete(ctx context.Context, key string) error {
	// The write is committed, so the caller's leaving must not stop this.
	ctx = context.WithoutCancel(ctx)
	failed := d.Cache.Delete(ctx, key)
	if failed == nil {
		return nil
	}
	if _, err := d.Owed.Enqueue(ctx, []byte(key)); err != nil {
		return errors.Join(failed, err)
	}
	return nil
}

// Retry runs until the context ends. Deleting twice does no harm, so it needs no record of keys.
func (d Durable[V]) Retry(ctx context.Context) error {
	options := queue.WorkOptions{
		Concurrency: 1,
		Attempts:    1000,
		Backoff:     100 * time.Millisecond,
		MaxBackoff:  time.Minute,
	}
	return d.Owed.WorkBatches(
		ctx,
		options,
		queue.Batching{},
		func(ctx context.Context, batch []queue.Job) []queue.Result {
			keys := make([]string, len(batch))
			for i, job := range batch {
				keys[i] = string(job.Body)
			}
			return []queue.Result{{Err: d.Cache.Delete(ctx, keys...)}}
		},
	)
}
