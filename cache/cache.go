// Package cache keeps reads away from a database or a service: in the process's
// memory, then in Redis if it is given one, and only then by a loader.
//
// To write, commit first and then call [Cache.Delete], or use an [Outbox].
package cache

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"regexp"
	"time"

	"github.com/weirhq/weir/internal/cache/tiers"
)

// ErrNotFound is a loader's answer for a key that does not exist. Unlike any other error, it is cached.
var ErrNotFound = errors.New("cache: not found")

// ErrNoCopy is [Cache.Stale]'s answer where it has none.
var ErrNoCopy = errors.New("cache: there is no copy")

const (
	maxKeySize   = 4096
	maxValueSize = 16 << 20
)

var namePattern = regexp.MustCompile(`^[A-Za-z0-9._-]{1,64}$`)

// Shared is a level that processes have in common. Package rediscache opens one.
type Shared interface {
	// Tier is for this package's own use.
	Tier() tiers.Shared
}

// Options configure a [Cache]. Load and TTL are required.
type Options[V any] struct {
	// Load gives a key's value, or ErrNotFound. Its context has the values of one
	// caller's, and does not end when callers leave.
	Load func(ctx context.Context, key string) (V, error)
	// LoadTimeout is 10 seconds by default. A wait for another node's load can take up to two thirds of it.
	LoadTimeout time.Duration

	// TTL is how long a value is used, less a random part of up to a tenth.
	TTL time.Duration
	// NegativeTTL is the same for ErrNotFound, 30 seconds by default.
	NegativeTTL time.Duration
	// StaleFor is how much longer a value is kept for [Cache.Stale].
	StaleFor time.Duration
	// MaxBytes bounds the level in memory, 64 MiB by default. A value counts as its JSON, and 256 bytes more.
	MaxBytes int64

	// Shared is nil for a cache in memory alone. With it, caches of one Name are one cache.
	Shared Shared
	Name   string
	// Journal is a file in which failed deletes outlast the process. Each cache of each process needs its own.
	Journal string

	// Filter answers ErrNotFound for keys that it knows not to exist.
	Filter *Filter
}

// Cache is safe for concurrent use. Its values pass through encoding/json, so that
// they are the same on every node. Callers share them, and must not change them.
type Cache[V any] struct {
	options Options[V]
	tiers   *tiers.Cache[item[V]]
}

// item has no JSON if its key does not exist.
type item[V any] struct {
	value V
	size  int
	json  []byte
}

func decode[V any](content []byte) (i item[V], err error) {
	i.size = len(content)
	if i.size > 0 {
		err = json.Unmarshal(content, &i.value)
	}
	return i, err
}

func (i *item[V]) answer() (V, error) {
	if i.size == 0 {
		return i.value, ErrNotFound
	}
	return i.value, nil
}

// New returns an empty cache. Close it when done.
func New[V any](o Options[V]) (*Cache[V], error) {
	switch {
	case o.Load == nil || o.TTL <= 0:
		return nil, errors.New("cache: Load and TTL are required")
	case min(o.LoadTimeout, o.NegativeTTL, o.StaleFor) < 0 || o.MaxBytes < 0:
		return nil, errors.New("cache: no time or size can be negative")
	}
	shared, err := sharedTier(o.Shared, o.Name)
	if err != nil {
		return nil, err
	}
	const longest = 10 * 365 * 24 * time.Hour
	o.TTL = min(o.TTL, longest)
	o.StaleFor = min(o.StaleFor, longest)
	o.LoadTimeout, o.NegativeTTL = cmp.Or(
		o.LoadTimeout,
		10*time.Second,
	), min(
		cmp.Or(o.NegativeTTL, 30*time.Second),
		longest,
	)
	levels, err := tiers.New(tiers.Options[item[V]]{
		Name:     o.Name,
		MaxBytes: cmp.Or(o.MaxBytes, tiers.DefaultMaxBytes),
		Shared:   shared,
		Journal:  o.Journal,
		Encode:   func(i item[V]) []byte { return i.json },
		Decode:   decode[V],
		Size:     func(i item[V]) int { return i.size + len(i.json) },
	})
	if err != nil {
		return nil, fmt.Errorf("cache: %w", err)
	}
	return &Cache[V]{o, levels}, nil
}

func sharedTier(shared Shared, name string) (tiers.Shared, error) {
	if shared == nil {
		return nil, nil
	}
	if !namePattern.MatchString(name) {
		return nil, errors.New("cache: with Shared, Name must be 1 to 64 letters, digits or any of . _ -")
	}
	return shared.Tier(), nil
}

// Get gives a key's value. However many ask at once, on however many nodes, it is
// loaded once. A key has at most 4 KiB, and a value above 16 MiB is not stored.
func (c *Cache[V]) Get(ctx context.Context, key string) (V, error) {
	if e := c.tiers.Calm(key); e != nil {
		return e.Value.answer()
	}
	return c.fetch(ctx, key)
}

func (c *Cache[V]) fetch(ctx context.Context, key string) (none V, err error) {
	if err := checkKeys(key); err != nil {
		return none, err
	}
	if c.options.Filter != nil && !c.options.Filter.MayHave(ctx, key) {
		return none, ErrNotFound
	}
	load := func(ctx context.Context, _ *tiers.Entry[item[V]]) (*tiers.Entry[item[V]], error) {
		return c.load(ctx, key)
	}
	e, _, err := c.tiers.Get(ctx, tiers.Query[item[V]]{
		Slot: tiers.Slot{
			Key: key,
		},
		Accept:  (*tiers.Entry[item[V]]).IsFresh,
		Load:    load,
		Refresh: load,
		Timeout: c.options.LoadTimeout,
	})
	if err != nil {
		return none, err
	}
	return e.Value.answer()
}

func (c *Cache[V]) load(ctx context.Context, key string) (*tiers.Entry[item[V]], error) {
	value, err := c.options.Load(ctx, key)
	if errors.Is(err, ErrNotFound) {
		fresh := tiers.Jitter(c.options.NegativeTTL)
		return &tiers.Entry[item[V]]{Fresh: fresh, Keep: fresh}, nil
	}
	if err != nil {
		return nil, err
	}
	e := &tiers.Entry[item[V]]{Fresh: tiers.Jitter(c.options.TTL)}
	content, err := json.Marshal(value)
	if err == nil {
		e.Value, err = decode[V](content)
	}
	if err != nil {
		return nil, fmt.Errorf("cache: the value does not pass through JSON: %w", err)
	}
	if len(content) <= maxValueSize {
		e.Keep = e.Fresh + c.options.StaleFor
	}
	if c.options.Shared != nil {
		e.Value.json = content
	}
	return e, nil
}

// Stale gives the last value loaded and its age, even past its TTL, and loads nothing.
func (c *Cache[V]) Stale(ctx context.Context, key string) (value V, age time.Duration, err error) {
	if e := c.tiers.Peek(ctx, tiers.Slot{Key: key}); e != nil && e.Value.size > 0 {
		return e.Value.value, e.Age(), nil
	}
	return value, 0, ErrNoCopy
}

// Delete removes keys from Redis and from every node's memory, and no load in
// progress can put their old values back. If Redis fails, they are gone from this
// node, and the rest is tried again until it succeeds or the cache is closed.
func (c *Cache[V]) Delete(ctx context.Context, keys ...string) error {
	if err := checkKeys(keys...); err != nil {
		return err
	}
	return wrap(c.tiers.Delete(ctx, keys...))
}

// Clear is [Cache.Delete] for all keys.
func (c *Cache[V]) Clear(ctx context.Context) error { return wrap(c.tiers.Clear(ctx)) }

// Close ends the loads in progress. It leaves Shared and Filter open.
func (c *Cache[V]) Close() { c.tiers.Close() }

func checkKeys(keys ...string) error {
	for _, key := range keys {
		if len(key) > maxKeySize {
			return fmt.Errorf("cache: the key that starts %.32q is longer than 4 KiB", key)
		}
	}
	return nil
}

func wrap(err error) error {
	if err != nil {
		return fmt.Errorf("cache: %w", err)
	}
	return nil
}
