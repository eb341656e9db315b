// Package redispace lets the workers of many processes share one rate limit and one concurrency
// limit, through Redis or Valkey.
package redispace

import (
	"errors"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/redis"
)

// Options configure a [Store]. URL is required.
type Options struct {
	// URL is the address of Redis. It starts with redis://, redis+sentinel:// or redis+cluster://,
	// with rediss in place of redis for TLS, or with unix://.
	URL string
	// Namespace prefixes every key, so that several applications can use one Redis. The default is
	// "weir".
	Namespace string
	// Timeout bounds each call to Redis. The default is 100 milliseconds. While Redis is down, each
	// process keeps to its share of the rate and the concurrency.
	Timeout time.Duration
}

// Store implements queue.Shared on a connection to Redis, which any number of queues can use. It is
// safe for concurrent use.
type Store struct{ counters *redis.Store }

// Open connects to Redis. It returns an error if the options are invalid or Redis rejects the
// credentials. If Redis is merely down, Open succeeds and the Store connects in the background.
func Open(o Options) (*Store, error) {
	if o.Timeout < 0 {
		return nil, errors.New("redispace: Timeout cannot be negative")
	}
	counters, err := redis.Open(redis.Options{URL: o.URL, Namespace: o.Namespace, Timeout: o.Timeout})
	if err != nil {
		return nil, fmt.Errorf("redispace: %w", err)
	}
	return &Store{counters}, nil
}

// Counters implements the Shared interface of package queue, and is for that package's own use.
func (s *Store) Counters() store.Store { return s.counters }

// Close closes the connection to Redis. Stop the workers that use the Store first.
func (s *Store) Close() { _ = s.counters.Close() } // it never fails
