// Package redispace lets the workers of many processes keep one rate and one concurrency, through Redis or Valkey.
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
	// URL starts with redis://, redis+sentinel://, redis+cluster://, their rediss forms or unix://.
	URL string
	// Namespace keeps applications apart on one Redis. It is "weir" by default.
	Namespace string
	// Timeout bounds each call, 100 milliseconds by default. While Redis is down, each process keeps to its share of the pace.
	Timeout time.Duration
}

// Store is a queue.Shared, for any number of queues.
type Store struct{ counters *redis.Store }

// Open fails if the URL is wrong, or Redis refuses the account. It succeeds if Redis is down, and connects when it can.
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

// Counters is for package queue's own use.
func (s *Store) Counters() store.Store { return s.counters }

// Close comes after the end of the workers.
func (s *Store) Close() { _ = s.counters.Close() } // it never fails
