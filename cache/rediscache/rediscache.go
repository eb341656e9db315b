// Package rediscache is the level that caches and filters share, in Redis or Valkey.
package rediscache

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/cache/redistier"
	"github.com/weirhq/weir/internal/cache/tiers"
)

// Options configure a [Store]. URL is required.
type Options struct {
	// URL starts with redis://, redis+sentinel://, redis+cluster://, their rediss forms or unix://.
	URL string
	// Namespace keeps applications apart on one Redis. It is "weir" by default.
	Namespace string
	// Timeout bounds each call, 250 milliseconds by default. A read then goes on without Redis.
	Timeout time.Duration
	// Dedicated says that this Redis holds nothing but caches, so that they may fill its maxmemory.
	// By default they take at most a tenth of it, or 64 MiB where none is set, and give that up as
	// Redis fills, so that a limiter's counters never lack room.
	Dedicated bool
	// OnHealth hears why the connection was lost or cannot be made, and nil when it is back.
	OnHealth func(error)
}

// Store is one connection, for any number of caches and filters.
type Store struct{ tier *redistier.Tier }

// Open fails if the URL is wrong, or Redis refuses the account. It succeeds if
// Redis is down, and connects when it can.
func Open(o Options) (*Store, error) {
	if o.Timeout < 0 {
		return nil, errors.New("rediscache: Timeout cannot be negative")
	}
	tier, err := redistier.Open(redistier.Options{
		URL:       o.URL,
		Namespace: cmp.Or(o.Namespace, "weir"),
		Timeout:   o.Timeout,
		Dedicated: o.Dedicated,
		OnHealth:  o.OnHealth,
	})
	if err != nil {
		return nil, fmt.Errorf("rediscache: %w", err)
	}
	return &Store{tier}, nil
}

// Tier is for package cache's own use.
func (s *Store) Tier() tiers.Shared { return s.tier }

// Close comes after that of the caches and filters.
func (s *Store) Close() { s.tier.Close() }
