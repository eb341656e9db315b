// Package rediscache provides the tier that caches and filters of package cache share between
// processes, in Redis or Valkey. Open one [Store], and set it as the Shared option of each cache
// and filter.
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
	// URL is the address of Redis. It starts with redis://, redis+sentinel:// or redis+cluster://,
	// with rediss in place of redis for TLS, or with unix://.
	URL string
	// Namespace prefixes every key, so that several applications can use one Redis. The default is
	// "weir".
	Namespace string
	// Timeout bounds each call to Redis. A cache read that times out continues without Redis. The
	// default is 250 milliseconds.
	Timeout time.Duration
	// Dedicated declares that this Redis holds nothing but caches, which may then fill its
	// maxmemory. By default the caches use at most a tenth of maxmemory, or 64 MiB if none is set.
	// They also shrink as Redis fills, so that a rate limiter's counters on the same server never
	// lack memory.
	Dedicated bool
	// OnHealth, if not nil, is called with the cause when the connection is lost or cannot be made,
	// and with nil when it is restored. It runs on the goroutine that reconnects, so it should
	// return quickly.
	OnHealth func(error)
}

// A Store is a connection to Redis that any number of caches and filters can share. It reconnects
// by itself, and is safe for concurrent use.
type Store struct{ tier *redistier.Tier }

// Open connects to Redis. It waits for the first attempt for up to one second, or for Timeout if
// that is longer. It returns an error if the options are invalid or Redis rejects the credentials.
// If Redis is merely down, Open succeeds and the Store connects in the background.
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

// Tier implements the Shared interface of package cache, and is for that package's own use.
func (s *Store) Tier() tiers.Shared { return s.tier }

// Close closes the connection, and waits for the Store's goroutines to end. Close the caches and
// filters that use the Store first.
func (s *Store) Close() { s.tier.Close() }
