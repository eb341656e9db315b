// Package cache is a read-through cache that keeps load away from a database or a service.
//
// [Cache.Get] looks for a key in the process's memory, then in Redis if the cache has a [Shared]
// tier, and only then calls the loader. Concurrent requests for one key share a single load, even
// across processes. A process that uses the cache is called a node below.
//
// To change a value, commit the change to the database first and then call [Cache.Delete]. An
// [Outbox] does both, and also survives a crash between the two steps. A [Filter] keeps requests
// for keys that do not exist away from the loader.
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

// ErrNotFound reports that a key does not exist. A loader returns it, and [Cache.Get] passes it on.
// Unlike any other error from the loader it is cached, for [Options.NegativeTTL].
var ErrNotFound = errors.New("cache: not found")

// ErrNoCopy is returned by [Cache.Stale] when the cache holds no value for the key.
var ErrNoCopy = errors.New("cache: there is no copy")

const (
	maxKeySize   = 4096
	maxValueSize = 16 << 20
)

var namePattern = regexp.MustCompile(`^[A-Za-z0-9._-]{1,64}$`)

// Shared is a cache tier that several processes have in common. Package rediscache provides the
// implementation.
type Shared interface {
	// Tier returns the underlying tier. It is for this package's own use.
	Tier() tiers.Shared
}

// Options configure a [Cache]. Load and TTL are required, and no duration or size may be negative.
type Options[V any] struct {
	// Load returns the value for a key, or [ErrNotFound] if the key does not exist. It runs on its
	// own goroutine, and may be called concurrently. Its context carries the values of one caller's
	// context, but is not cancelled when callers give up: it ends after LoadTimeout, or when the
	// cache is closed. A panic is returned to the callers as an error.
	Load func(ctx context.Context, key string) (V, error)
	// LoadTimeout bounds a load together with any wait for another node's load of the same key.
	// Load always gets at least a third of it. The default is 10 seconds.
	LoadTimeout time.Duration

	// TTL is how long a loaded value is used. Each value's TTL is shortened by a random amount of
	// up to a tenth, so that values loaded together do not expire together.
	TTL time.Duration
	// NegativeTTL is the TTL of an [ErrNotFound] result. The default is 30 seconds.
	NegativeTTL time.Duration
	// StaleFor is how long a value is kept after its TTL, for [Cache.Stale]. The default is zero.
	StaleFor time.Duration
	// MaxBytes bounds the cache's size in memory. An entry counts as about the size of its JSON
	// plus 256 bytes. The default is 64 MiB.
	MaxBytes int64

	// Shared is the tier that this cache shares with other processes. If it is nil, the cache lives
	// in memory alone.
	Shared Shared
	// Name identifies the cache: caches with the same Name on the same Shared tier hold the same
	// entries. It is required with Shared or an [Outbox], and must then be 1 to 64 letters, digits,
	// dots, underscores or hyphens.
	Name string
	// Journal is the path of a file that records the deletes that have not reached Redis, so that
	// they are retried after a restart. It is optional. Each cache in each process needs its own
	// file.
	Journal string

	// Filter, if not nil, is consulted before a load. For a key that the filter rules out,
	// [Cache.Get] returns [ErrNotFound] without calling Load.
	Filter *Filter
}

// A Cache holds values of type V by key, and loads the missing ones on demand. It is safe for
// concurrent use. Create one with [New].
//
// Every value is encoded and decoded with encoding/json, even without a shared tier, so that it is
// the same on every node. Fields that JSON omits are therefore lost. Callers share the returned
// values, and must not modify them.
type Cache[V any] struct {
	options Options[V]
	tiers   *tiers.Cache[item[V]]
}

// item is a cached result: either a value, or the fact that the key does not exist.
type item[V any] struct {
	value V
	// size is the length of the value's JSON. It is 0 if the key does not exist.
	size int
	// json is the encoded value. It is kept only if it must be sent to the shared tier.
	json []byte
}

// decode builds an item from a value's JSON. Empty content means that the key does not exist.
func decode[V any](content []byte) (i item[V], err error) {
	i.size = len(content)
	if i.size > 0 {
		err = json.Unmarshal(content, &i.value)
	}
	return i, err
}

// result returns the item's value, or ErrNotFound if the item records a missing key.
func (i *item[V]) result() (V, error) {
	if i.size == 0 {
		return i.value, ErrNotFound
	}
	return i.value, nil
}

// New returns a cache with nothing in memory. It returns an error if the options are invalid, or if
// the journal exists and cannot be read. The cache runs background goroutines until [Cache.Close]
// is called.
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
	o.LoadTimeout = cmp.Or(o.LoadTimeout, 10*time.Second)
	o.NegativeTTL = min(cmp.Or(o.NegativeTTL, 30*time.Second), longest)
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

// sharedTier validates the name and returns the tier behind shared. It returns nil if shared is
// nil.
func sharedTier(shared Shared, name string) (tiers.Shared, error) {
	if shared == nil {
		return nil, nil
	}
	if !namePattern.MatchString(name) {
		return nil, errors.New("cache: with Shared, Name must be 1 to 64 letters, digits or any of . _ -")
	}
	return shared.Tier(), nil
}

// Get returns the value for key. If neither memory nor the shared tier has a fresh value, Get
// blocks until the value is loaded or ctx ends. Concurrent calls for one key share a single load,
// on however many nodes they are made. If Redis is unavailable, each node loads for itself. A key
// that is read often near the end of its TTL is refreshed in the background.
//
// Get returns [ErrNotFound] if the key does not exist, the loader's error if the load fails, and
// ctx.Err() if ctx ends first, in which case the load continues. A key longer than 4 KiB is an
// error. A value whose JSON exceeds 16 MiB is returned but not stored.
func (c *Cache[V]) Get(ctx context.Context, key string) (V, error) {
	if e := c.tiers.GetFresh(key); e != nil {
		return e.Value.result()
	}
	return c.fetch(ctx, key)
}

// fetch is the slow path of Get, for a key that is not in memory or is close to expiry.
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
		Slot:    tiers.Slot{Key: key},
		Accept:  (*tiers.Entry[item[V]]).IsFresh,
		Load:    load,
		Refresh: load,
		Timeout: c.options.LoadTimeout,
	})
	if err != nil {
		return none, err
	}
	return e.Value.result()
}

// load calls the user's loader and turns its result into a cache entry.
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

// Stale returns the last value that was loaded for key and its age, even if its TTL has passed. A
// value is available until [Options.StaleFor] after its TTL. Stale never calls the loader, but
// blocks to read the shared tier if the key is not in memory. It returns [ErrNoCopy] if it finds no
// value.
func (c *Cache[V]) Stale(ctx context.Context, key string) (value V, age time.Duration, err error) {
	if e := c.tiers.Peek(ctx, tiers.Slot{Key: key}); e != nil && e.Value.size > 0 {
		return e.Value.value, e.Age(), nil
	}
	return value, 0, ErrNoCopy
}

// Delete removes keys from the shared tier and from every node's memory. A load that is in flight
// cannot put an old value back. Delete blocks until Redis has accepted the deletes; other nodes
// drop their copies when its notification reaches them.
//
// If Redis fails, Delete returns an error. The keys are then gone from this node, and the rest is
// retried in the background until it succeeds or the cache is closed. If a key is longer than 4
// KiB, Delete returns an error and deletes nothing.
func (c *Cache[V]) Delete(ctx context.Context, keys ...string) error {
	if err := checkKeys(keys...); err != nil {
		return err
	}
	return wrap(c.tiers.Delete(ctx, keys...))
}

// Clear removes all keys. It blocks, fails and retries in the same way as [Cache.Delete].
func (c *Cache[V]) Clear(ctx context.Context) error { return wrap(c.tiers.Clear(ctx)) }

// Close cancels the loads in flight and waits for them to return. It then makes a last attempt at
// any deletes that have not reached Redis. It does not close [Options.Shared] or [Options.Filter].
// Further calls of Close do nothing.
func (c *Cache[V]) Close() { c.tiers.Close() }

// checkKeys returns an error if any key is too long.
func checkKeys(keys ...string) error {
	for _, key := range keys {
		if len(key) > maxKeySize {
			return fmt.Errorf("cache: the key that starts %.32q is longer than 4 KiB", key)
		}
	}
	return nil
}

// wrap prefixes an error with the package's name. It returns nil for nil.
func wrap(err error) error {
	if err != nil {
		return fmt.Errorf("cache: %w", err)
	}
	return nil
}
