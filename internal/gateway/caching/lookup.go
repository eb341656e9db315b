package caching

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/adaptive"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/gateway/upstream"
)

// lookup is one request's search of its route's cache.
type lookup struct {
	cache   *Cache
	request *pipeline.Request
	key     requestKey
	// next fetches the responses that are not stored. It is nil in a search for a stale copy.
	next pipeline.Fetcher
}

// fetch serves a cacheable request, from the cache if it can and otherwise from the origin.
func (l *lookup) fetch(ctx context.Context) (*http.Response, error) {
	header := l.request.Out.Request.Header
	directives := rfc9111.ParseRequestDirectives(header)
	// Neither a HEAD nor a range brings a response that could be stored, so they never start a
	// load.
	if l.request.In.Method != http.MethodHead && header["Range"] == nil && !directives.OnlyIfCached {
		return l.getOrLoad(ctx, directives)
	}
	if e := l.peek(ctx); e != nil && e.IsFresh() && l.isRecentEnough(e, directives) {
		return l.respond(e, routing.FromCache, "hit"), nil
	}
	if directives.OnlyIfCached {
		l.request.Source = routing.FromNowhere
		return rfc9111.NewResponse(http.StatusGatewayTimeout, http.Header{"Cache-Control": {"no-store"}}, nil), nil
	}
	return l.forward(ctx, "miss")
}

// isRecentEnough reports whether the origin, the client and the route all allow an entry's use at
// its present age.
func (l *lookup) isRecentEnough(e *entry, directives rfc9111.RequestDirectives) bool {
	isUsable := e.IsFresh() || e.Value.ServesWhileRefreshed(e.Age())
	return isUsable && directives.Accepts(e.Value, e.Age()) && l.cache.route.Cache.StillAllows(e.Value)
}

// getOrLoad returns the cached response, or loads it. If it finds another caller's entry, it tries
// this caller's own slot. If it finds an entry for other values of the Vary headers, it tries the
// slot for this request's values.
func (l *lookup) getOrLoad(ctx context.Context, directives rfc9111.RequestDirectives) (*http.Response, error) {
	r := l.request
	route := l.cache.route
	header := r.Out.Request.Header
	owner := l.key.owner
	slot := l.firstSlot()
	inOwnSlot := slot != l.key.common
	inVarySlot := false
	// An entry for another caller or other Vary values is accepted too, so that no load replaces
	// it. The loop below then tries another slot.
	accept := func(e *entry) bool {
		switch {
		case !e.Value.IsFor(owner):
			return !inOwnSlot
		case !e.Value.MatchesVary(header):
			return !inVarySlot
		}
		return l.isRecentEnough(e, directives)
	}
	for {
		f := &fill{route: route, call: r.Out, owner: owner, client: ctx}
		e, level, err := l.cache.entries.Get(ctx, tiers.Query[*rfc9111.Entry]{
			Slot:    slot,
			Load:    f.load,
			Refresh: f.refresh,
			Timeout: route.OriginTime,
			Alone:   directives.NoCache,
			Accept:  accept,
		})
		if level != tiers.InMemory {
			l.cache.recent.note(l.key.unknownHeaders)
		}
		switch {
		case errors.Is(err, tiers.ErrClosed) || errors.Is(err, context.Canceled) && ctx.Err() == nil:
			// A reload has closed the cache.
			return l.forward(ctx, "bypass")
		case level == tiers.Loaded && f.unstored != nil:
			return l.passOn(f.unstored, f.reason), nil
		case errors.As(err, new(upstream.StatusError)) && !route.HidesErrors:
			// The 5xx went to the request whose load this one joined, and may be private to that
			// caller. So unless the fallback chain has a copy to give, this request calls the
			// origin itself.
			if l.peekForFallback(ctx) != nil {
				return nil, err
			}
			return l.forward(ctx, "miss")
		case errors.Is(err, adaptive.ErrShed) && level != tiers.Loaded && r.Caller.Priority > 0:
			// The load that this request joined may have had a lower priority.
			return l.forward(ctx, "miss")
		case err != nil:
			return nil, err
		case level == tiers.Loaded && f.isRevalidated:
			return l.respond(e, routing.FromCache, "fwd="+f.reason+"; fwd-status=304"), nil
		case level == tiers.Loaded:
			return l.respond(e, routing.FromOrigin, "fwd="+f.reason+"; stored"), nil
		case e.Value.IsFor(owner) && e.Value.MatchesVary(header):
			return l.respondToHit(e, level), nil
		case !e.Value.IsFor(owner) && !inOwnSlot:
			slot = l.key.own()
			inOwnSlot = true
			inVarySlot = false
		case !inVarySlot:
			slot = varySlot(slot, e, header)
			inVarySlot = true
		default:
			return l.forward(ctx, "vary-miss")
		}
	}
}

// firstSlot returns the caller's own slot if that has an entry in memory, and else the common slot.
func (l *lookup) firstSlot() tiers.Slot {
	if !l.cache.route.Cache.Public && l.cache.entries.IsInMemory(l.key.own()) {
		return l.key.own()
	}
	return l.key.common
}

// peek returns the newest entry that suits the request, however old, or nil. It starts no load, but
// may block on Redis.
func (l *lookup) peek(ctx context.Context) *entry {
	first := l.firstSlot()
	found := l.peekAt(ctx, first)
	if l.cache.route.Cache.Public || found != nil && found.IsFresh() {
		return found
	}
	second := l.key.common
	if first == l.key.common {
		second = l.key.own()
	}
	other := l.peekAt(ctx, second)
	if found == nil || other != nil && other.Age() < found.Age() {
		return other
	}
	return found
}

// peekAt returns the slot's entry if it suits the request, however old, or nil. If the entry is for
// other values of the Vary headers, it tries the slot for this request's values.
func (l *lookup) peekAt(ctx context.Context, slot tiers.Slot) *entry {
	header := l.request.Out.Request.Header
	e := l.cache.entries.Peek(ctx, slot)
	if e != nil && e.Value.IsFor(l.key.owner) && !e.Value.MatchesVary(header) {
		e = l.cache.entries.Peek(ctx, varySlot(slot, e, header))
	}
	if e == nil || e.Value.Status == 0 || !e.Value.IsFor(l.key.owner) || !e.Value.MatchesVary(header) {
		return nil
	}
	return e
}

// peekForFallback returns an entry that the route allows to stand in for a failed origin, or nil.
func (l *lookup) peekForFallback(ctx context.Context) *entry {
	route := l.cache.route
	e := l.peek(ctx)
	if e == nil || !route.Cache.MayServeStale(e.Value, e.Age()) || !route.Stale && e.Value.FreshFor(e.Age()) <= 0 {
		return nil
	}
	return e
}

// forward gets the response from the next stage, and stores nothing. reason is for Cache-Status.
func (l *lookup) forward(ctx context.Context, reason string) (*http.Response, error) {
	response, err := l.next.Fetch(ctx, l.request)
	if err != nil {
		return nil, err
	}
	return l.passOn(response, reason), nil
}

// passOn adds the cache's headers to a response of the origin that was not stored, and returns it.
func (l *lookup) passOn(response *http.Response, reason string) *http.Response {
	header := response.Header
	l.request.Source = routing.FromOrigin
	addCacheStatus(header, "fwd="+reason)
	if rfc9111.IsSafe(l.request.In.Method) {
		l.cache.recent.note(l.key.unknownHeaders)
		l.setVary(header, rfc9111.VariesBy(header), rfc9111.SaysPublic(header))
	}
	return response
}

// respondToHit returns the response for an entry that this request did not load.
func (l *lookup) respondToHit(e *entry, level tiers.Level) *http.Response {
	if e.Value.FreshFor(e.Age()) <= 0 && e.Value.ServesWhileRefreshed(e.Age()) {
		return l.respond(e, routing.FromStale, "hit")
	}
	switch level {
	case tiers.InMemory:
		return l.respond(e, routing.FromCache, "hit; detail=memory")
	case tiers.InShared:
		return l.respond(e, routing.FromCache, "hit; detail=redis")
	default:
		return l.respond(e, routing.FromCache, "fwd=miss; collapsed")
	}
}

// respond turns an entry into a response, and sets the request's Source. status is for
// Cache-Status.
func (l *lookup) respond(e *entry, source routing.Source, status string) *http.Response {
	conditions := l.request.Out.Request.Header
	held := e.Age()
	if source == routing.FromStale {
		conditions = nil // A 304 would let a cache in front take its own copy for fresh.
	}
	response := e.Value.Respond(conditions)
	l.request.Source = source
	if source != routing.FromOrigin {
		rfc9111.SetAge(response.Header, e.Value.Age(held))
	}
	if response.StatusCode != http.StatusRequestedRangeNotSatisfiable {
		e.Value.Advertise(response.Header, held, e.Fresh)
	}
	l.setVary(response.Header, e.Value.VariesBy(), e.Value.IsPublic())
	ttl := int(e.Value.FreshFor(held).Round(time.Second) / time.Second)
	addCacheStatus(response.Header, status+"; ttl="+strconv.Itoa(ttl))
	return response
}
