package caching

import (
	"context"
	"crypto/sha256"
	"errors"
	"net/http"

	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/gateway/routing"
)

var errNoCopy = errors.New("the cache has no entry that may stand in")

// entry is a cache entry. One whose Value has Status 0 is a marker that the response could not be
// stored.
type entry = tiers.Entry[*rfc9111.Entry]

// Cache is one route's cache, and the fetch stage that serves reads from it. It is safe for
// concurrent use.
type Cache struct {
	route   *routing.Route
	entries *tiers.Cache[*rfc9111.Entry]
	// ids is nil if the route has no valid_ids filter.
	ids *idList
	// keyBase is a digest of the route's settings that affect the origin's responses. Every key
	// depends on it, so changing a setting leaves the old entries unused.
	keyBase [sha256.Size]byte
	recent  recentHeaders
}

// Fetch returns a cached response, or loads one from the origin and stores it. Concurrent misses
// share one load. Only a request whose response cannot be stored goes to next, since a load may
// outlive the request that began it.
func (c *Cache) Fetch(ctx context.Context, r *pipeline.Request, next pipeline.Fetcher) (*http.Response, error) {
	l := &lookup{cache: c, request: r, key: c.keyOf(r), next: next}
	switch {
	case l.key.isCacheable():
		return l.fetch(ctx)
	case rfc9111.IsSafe(r.In.Method):
		return l.forward(ctx, "bypass")
	}
	return l.forward(ctx, "method")
}

// StaleCopy returns a cached response that may stand in for the origin's, or an error if there is
// none. The copy may still be fresh, if the request was over a limit or asked for a newer one.
func (c *Cache) StaleCopy(ctx context.Context, r *pipeline.Request) (*http.Response, error) {
	l := &lookup{cache: c, request: r, key: c.keyOf(r)}
	if !l.key.isCacheable() {
		return nil, errNoCopy
	}
	e := l.peekForFallback(ctx)
	if e == nil {
		return nil, errNoCopy
	}
	if e.IsFresh() {
		return l.respond(e, routing.FromCache, "hit"), nil
	}
	return l.respond(e, routing.FromStale, "hit"), nil
}

// Report fills in the fields of a route's status that describe its cache. It does no I/O.
func (c *Cache) Report(status *gatewayapi.RouteStatus) {
	status.HasCache = true
	status.CachedBytes = c.entries.Bytes()
	status.OwedDeletes = c.entries.Owed()
	if c.ids != nil {
		status.IDs = new(c.ids.IDs())
	}
}

// addCacheStatus appends the gateway's item to the Cache-Status header of RFC 9211.
func addCacheStatus(header http.Header, parameters string) {
	header["Cache-Status"] = append(header["Cache-Status"], "weir; "+parameters)
}
