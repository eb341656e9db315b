// Package caching is the gateway's response cache. It applies the rules of package rfc9111 to
// entries that package tiers keeps in memory and in Redis.
//
// A Manager (manager.go) lasts as long as the gateway, and makes a Set (set.go) for each load of
// the gateway file. A Set has a Cache (cache.go) for each route that is configured with one.
//
// The package has three fetch stages. Invalidate (invalidate.go) deletes what a write outdates.
// IDFilter (ids.go) refuses reads of ids that do not exist. Cache serves reads: key.go names the
// entry, lookup.go finds it, fill.go and gather.go load it from the origin, and vary.go tells the
// caches in front of the gateway what it depends on. admin.go has the operators' commands.
package caching

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/base/atomicfile"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/cache/redistier"
	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/gateway/routing"
)

// recordName is the name of a file in the data dir, whose format is stored. It is a JSON object
// that maps the name of each route with a cache to the route's paths.
const recordName = "cached-routes.json"

// Options configure a Manager.
type Options struct {
	// Redis is opened when the first route needs a cache. Without a URL, caches are in memory
	// alone.
	Redis redistier.Options
	// DataDir keeps failed deletes through a restart. It may be empty.
	DataDir string
	Events  *event.Sink
}

// Manager holds what the caches of all routes and all loads share. Calls to Load and Record must
// not overlap. Otherwise it is safe for concurrent use.
type Manager struct {
	options Options
	// life ends when the gateway closes.
	life context.Context
	// redis is nil until a cache needs it.
	redis          atomic.Pointer[redistier.Tier]
	journalWarning sync.Once
}

// NewManager returns a Manager whose own work stops when life ends. Close it when done.
func NewManager(life context.Context, options Options) *Manager {
	return &Manager{options: options, life: life}
}

// Load returns the caches for a table's routes. A route that has a cache in old keeps its entries.
// After an error, old is still usable and nothing needs to be closed.
func (m *Manager) Load(table *routing.Table, old *Set) (*Set, error) {
	s := &Set{manager: m, table: table}
	for _, route := range table.Routes {
		if route.Cache == nil {
			continue
		}
		c, err := m.newCache(route, old.Cache(route.Name))
		if err != nil {
			s.Retire(old)
			return nil, fmt.Errorf("route %q: %w", route.Name, err)
		}
		s.caches = append(s.caches, c)
	}
	return s, nil
}

// newCache returns a route's cache, which takes over the entries and the filter of old if that is
// not nil.
func (m *Manager) newCache(route *routing.Route, old *Cache) (*Cache, error) {
	shared, err := m.sharedTier()
	if err != nil {
		return nil, err
	}
	old = cmp.Or(old, &Cache{})
	c := &Cache{route: route, entries: old.entries, keyBase: keyBaseOf(route.Route)}
	c.recent.names.Store(old.recent.names.Load())
	if c.entries == nil {
		options := tiers.Options[*rfc9111.Entry]{
			Name:     sharedName(route.Name),
			MaxBytes: route.Cache.Memory,
			Shared:   shared,
			Encode:   (*rfc9111.Entry).Encode,
			Decode:   rfc9111.Decode,
			Size:     (*rfc9111.Entry).Size,
		}
		if m.options.DataDir != "" && shared != nil {
			options.Journal = filepath.Join(m.options.DataDir, "owed-deletes", route.Name+".txt")
		}
		c.entries, err = tiers.New(options)
		if err != nil {
			return nil, err
		}
	}
	ids := route.Cache.IDs
	switch {
	case ids == nil:
	case old.ids != nil && ids.Same(old.ids.source):
		c.ids = old.ids
	default:
		c.ids = newIDList(route.Name, *ids, shared, m.options.Events)
		if old.ids != nil {
			c.ids.InheritAdditions(context.Background(), old.ids.Filter)
		}
	}
	return c, nil
}

// sharedName returns the name of a route's cache and filter in Redis. The colon keeps it apart from
// the names that Go programs give their caches.
func sharedName(route string) string { return "route:" + route }

// sharedTier returns the Redis tier, and opens it on the first call. It returns nil if there is no
// Redis.
func (m *Manager) sharedTier() (tiers.Shared, error) {
	if m.options.Redis.URL == "" {
		return nil, nil
	}
	if m.redis.Load() == nil {
		options := m.options.Redis
		options.OnHealth = func(err error) {
			if err != nil {
				m.options.Events.Failure(event.CacheFailing)(err)
			} else {
				m.options.Events.Emit(slog.LevelInfo, event.CacheRecovered)
			}
		}
		redis, err := redistier.Open(options)
		if err != nil {
			return nil, err
		}
		m.redis.Store(redis)
	}
	return m.redis.Load(), nil
}

// SharedState returns the last known state of Redis: "up", "down", or "none" if no cache has used
// it. It does no I/O.
func (m *Manager) SharedState() string {
	redis := m.redis.Load()
	switch {
	case redis == nil:
		return "none"
	case redis.Up():
		return "up"
	}
	return "down"
}

// Record writes to the data dir which routes of s have a cache, and for which paths. If isStart is
// set, it first clears each cache that the node's last run did not have with the same paths, since
// that run's writes deleted nothing from it. Without both a data dir and Redis, it does nothing.
func (m *Manager) Record(s *Set, isStart bool) error {
	if m.options.DataDir == "" || m.options.Redis.URL == "" {
		return nil
	}
	file := filepath.Join(m.options.DataDir, recordName)
	content, err := os.ReadFile(file)
	isFirstRun := errors.Is(err, fs.ErrNotExist)
	var before map[string]string
	_ = json.Unmarshal(content, &before) // If the record cannot be read, every cache is cleared.

	now := map[string]string{}
	for _, c := range s.caches {
		now[c.route.Name] = c.route.Paths
		if isStart && !isFirstRun && before[c.route.Name] != c.route.Paths {
			m.noteDeleteError(c.entries.Clear(m.life))
		}
	}
	if before != nil && maps.Equal(before, now) {
		return nil
	}
	content, err = json.Marshal(now)
	if err == nil {
		err = atomicfile.Write(file, content)
	}
	if err != nil {
		return fmt.Errorf("record which routes have a cache: %w", err)
	}
	return nil
}

// noteDeleteError logs, once per run, an error which shows that the journal of failed deletes
// cannot be written. It ignores other errors, since a failed delete is retried in the background.
func (m *Manager) noteDeleteError(err error) {
	if errors.Is(err, tiers.ErrJournal) {
		m.journalWarning.Do(func() { m.options.Events.Failure(event.SaveFailed)(err) })
	}
}

// Close closes the connection to Redis. Retire every Set first.
func (m *Manager) Close() {
	if redis := m.redis.Load(); redis != nil {
		redis.Close()
	}
}
