package versions

import (
	"sync"

	"github.com/weirhq/weir/internal/limit/policy"
)

// maxCached is how many compiled policies a Cache holds before it is emptied.
const maxCached = 8

// Cache keeps a few compiled policies between transactions, by the digests of their documents. Its
// zero value is ready to use, and it is safe for concurrent use.
type Cache struct {
	mu       sync.Mutex
	byDigest map[string]*policy.Policy
}

func (c *Cache) get(digest string) *policy.Policy {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.byDigest[digest]
}

func (c *Cache) put(digest string, p *policy.Policy) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.byDigest == nil || len(c.byDigest) >= maxCached {
		c.byDigest = map[string]*policy.Policy{}
	}
	c.byDigest[digest] = p
}
