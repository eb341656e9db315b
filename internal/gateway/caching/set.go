package caching

import (
	"cmp"

	"github.com/weirhq/weir/internal/gateway/routing"
)

// Set holds the caches of one routing table. It never changes, and is safe for concurrent use. The
// zero Set has no caches, and stands for the time before the first load or after the last.
type Set struct {
	manager *Manager
	table   *routing.Table
	// caches are in the order of their routes.
	caches []*Cache
}

// IsEmpty reports whether no route has a cache.
func (s *Set) IsEmpty() bool { return len(s.caches) == 0 }

// Cache returns the cache of the route with that name, or nil.
func (s *Set) Cache(route string) *Cache {
	for _, c := range s.caches {
		if c.route.Name == route {
			return c
		}
	}
	return nil
}

// Activate readies s to take the place of old. It applies the caches' new sizes. It also clears
// each cache that is in only one of s and old, or whose paths differ between them, since writes do
// not delete from a cache while it is off or covers other paths. It may block on Redis.
func (s *Set) Activate(old *Set) {
	for _, c := range s.caches {
		c.entries.Resize(c.route.Cache.Memory)
	}
	if old.table != nil && old.table.Routes != nil {
		s.clearUnshared(old)
		old.clearUnshared(s)
	}
}

// clearUnshared clears the caches of s that other does not have for the same paths.
func (s *Set) clearUnshared(other *Set) {
	for _, c := range s.caches {
		if counterpart := other.Cache(c.route.Name); counterpart == nil || counterpart.route.Paths != c.route.Paths {
			s.manager.noteDeleteError(c.entries.Clear(s.manager.life))
		}
	}
}

// Retire closes the caches and filters of s, except those that kept also uses.
func (s *Set) Retire(kept *Set) {
	for _, c := range s.caches {
		counterpart := cmp.Or(kept.Cache(c.route.Name), &Cache{})
		if c.entries != counterpart.entries {
			c.entries.Close()
		}
		if c.ids != nil && c.ids != counterpart.ids {
			c.ids.close()
		}
	}
}

// spellings returns the paths on the cache's route that some server would treat as equal to path.
func (s *Set) spellings(c *Cache, path string) []string {
	return s.table.File.Selector.Spellings(c.route.Index, path)
}
