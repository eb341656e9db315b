// Package deletes retries a cache's failed deletes through a queue. A cache retries them by itself,
// but only while its process lives. With a queue on a shared engine, any process can finish the
// deletes of a process that has died.
package deletes

import (
	"context"
	"errors"
	"time"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/queue"
)

// Durable pairs a cache with a queue of the keys that are still to be deleted. The queue needs no
// results, so open it with Keep set to -1. A Durable is safe for concurrent use.
type Durable[V any] struct {
	Cache *cache.Cache[V]
	Owed  *queue.Queue
}

// Delete deletes the key from the cache, or if that fails, enqueues the key for Retry. Call it
// after the database's commit. It returns an error only if Redis and the queue both fail.
func (d Durable[V]) Delete(ctx context.Context, key string) error {
	// The write is committed, so the delete must go on even if the caller has left.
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

// Retry deletes the queued keys from the cache, and blocks until the context ends. Deleting a key
// twice does no harm, so a job that is delivered again needs no special care.
func (d Durable[V]) Retry(ctx context.Context) error {
	options := queue.WorkOptions{
		Concurrency: 1,
		Attempts:    1000,
		Backoff:     100 * time.Millisecond,
		MaxBackoff:  time.Minute,
	}
	return d.Owed.WorkBatches(ctx, options, queue.Batching{}, d.deleteBatch)
}

// deleteBatch deletes the key of each job. Its single result stands for the whole batch.
func (d Durable[V]) deleteBatch(ctx context.Context, batch []queue.Job) []queue.Result {
	keys := make([]string, len(batch))
	for i, job := range batch {
		keys[i] = string(job.Body)
	}
	return []queue.Result{{Err: d.Cache.Delete(ctx, keys...)}}
}
