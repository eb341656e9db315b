package gateway

import (
	"context"
	"errors"
	"net/http"
	"strconv"
	"time"

	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/adaptive"
	"github.com/weirhq/weir/internal/gateway/httpcache"
)

type entry = tiers.Entry[*httpcache.Answer]

func addCacheStatus(header http.Header, parameters string) {
	header["Cache-Status"] = append(header["Cache-Status"], "weir; "+parameters)
}

// nextSlot is for a request that the slot's answer does not suit, by the headers that it varies by.
func nextSlot(slot tiers.Slot, e *entry, request http.Header) tiers.Slot {
	return tiers.Slot{Key: slot.Key, Variant: digest([]byte(slot.Variant + e.Value.Selector(request)))}
}

// peek gives the newest answer that suits the request, however old, or nil.
func (x *exchange) peek(ctx context.Context) *entry {
	first := x.firstSlot()
	found := x.peekAt(ctx, first)
	if x.route.Cache.Public || found != nil && found.IsFresh() {
		return found
	}
	second := x.slot
	if first == x.slot {
		second = x.ownSlot()
	}
	other := x.peekAt(ctx, second)
	if found == nil || other != nil && other.Age() < found.Age() {
		return other
	}
	return found
}

func (x *exchange) peekAt(ctx context.Context, slot tiers.Slot) *entry {
	request := x.out.request.Header
	e := x.route.cache.Peek(ctx, slot)
	if e != nil && e.Value.IsFor(x.key.owner) && !e.Value.Suits(request) {
		e = x.route.cache.Peek(ctx, nextSlot(slot, e, request))
	}
	if e == nil || e.Value.Status == 0 || !e.Value.IsFor(x.key.owner) || !e.Value.Suits(request) {
		return nil
	}
	return e
}

// firstSlot is the caller's own if that is in use, and otherwise the common one.
func (x *exchange) firstSlot() tiers.Slot {
	if !x.route.Cache.Public && x.route.cache.IsInMemory(x.ownSlot()) {
		return x.ownSlot()
	}
	return x.slot
}

func (x *exchange) askCache(ctx context.Context) (*http.Response, error) {
	request := x.out.request.Header
	wish := httpcache.WishOf(request)
	takes := func(e *entry) bool {
		return (e.IsFresh() || e.Value.ServesWhileRefreshed(e.Age())) && wish.Takes(e.Value, e.Age()) &&
			x.route.Cache.StillAllow(e.Value)
	}
	// Neither a HEAD nor a range brings an answer that could be stored.
	if x.in.Method == http.MethodHead || request["Range"] != nil || wish.OnlyIfCached {
		if e := x.peek(ctx); e != nil && e.IsFresh() && takes(e) {
			return x.respond(e, fromCache, "hit"), nil
		} else if wish.OnlyIfCached {
			x.source = fromNowhere
			return httpcache.Whole(http.StatusGatewayTimeout, http.Header{"Cache-Control": {"no-store"}}, nil), nil
		}
		return x.pass(ctx, "miss")
	}
	// An answer for another caller leads to the own slot, and one for other headers to the next.
	slot := x.firstSlot()
	isOwn := slot != x.slot
	isNext := false
	accept := func(e *entry) bool {
		switch {
		case !e.Value.IsFor(x.key.owner):
			return !isOwn
		case !e.Value.Suits(request):
			return !isNext
		}
		return takes(e)
	}
	for {
		f := &fill{route: x.route, call: x.out, owner: x.key.owner, client: ctx}
		e, level, err := x.route.cache.Get(ctx, tiers.Query[*httpcache.Answer]{
			Slot:    slot,
			Load:    f.load,
			Refresh: f.refresh,
			Timeout: x.route.OriginTime,
			Alone:   wish.NoCache,
			Accept:  accept,
		})
		if level != tiers.InMemory {
			x.route.recent.note(x.key.unknown)
		}
		switch {
		case errors.Is(err, tiers.ErrClosed) || errors.Is(err, context.Canceled) && ctx.Err() == nil: // a reload has taken the cache
			return x.pass(ctx, "bypass")
		case level == tiers.Loaded && f.own != nil:
			return x.fromOrigin(f.own, f.reason)
		case errors.As(err, new(statusError)) && !x.route.HidesErrors:
			return x.afterAnothersFailure(ctx, err)
		case errors.Is(err, adaptive.ErrShed) && level != tiers.Loaded && x.priority > 0: // the call that it joined may have been a lower one's
			return x.pass(ctx, "miss")
		case err != nil:
			return nil, err
		case level == tiers.Loaded && f.revalidated:
			return x.respond(e, fromCache, "fwd="+f.reason+"; fwd-status=304"), nil
		case level == tiers.Loaded:
			return x.respond(e, fromOrigin, "fwd="+f.reason+"; stored"), nil
		case e.Value.IsFor(x.key.owner) && e.Value.Suits(request):
			return x.hit(e, level), nil
		case !e.Value.IsFor(x.key.owner) && !isOwn:
			slot = x.ownSlot()
			isOwn = true
			isNext = false
		case !isNext:
			slot = nextSlot(slot, e, request)
			isNext = true
		default:
			return x.pass(ctx, "vary-miss")
		}
	}
}

// afterAnothersFailure asks for itself what it has no copy of, since the other's 5xx may be for that one's eyes only.
func (x *exchange) afterAnothersFailure(ctx context.Context, err error) (*http.Response, error) {
	if x.copyToStandIn(ctx) != nil {
		return nil, err
	}
	return x.pass(ctx, "miss")
}

func (x *exchange) hit(e *entry, level tiers.Level) *http.Response {
	if e.Value.Left(e.Age()) <= 0 && e.Value.ServesWhileRefreshed(e.Age()) {
		return x.respond(e, fromStale, "hit")
	}
	switch level {
	case tiers.InMemory:
		return x.respond(e, fromCache, "hit; detail=memory")
	case tiers.InShared:
		return x.respond(e, fromCache, "hit; detail=redis")
	default:
		return x.respond(e, fromCache, "fwd=miss; collapsed")
	}
}

func (x *exchange) respond(e *entry, from source, status string) *http.Response {
	request := x.out.request.Header
	held := e.Age()
	if from == fromStale {
		request = nil // a 304 would let a cache in front take its copy for fresh
	}
	response := e.Value.Respond(request)
	x.source = from
	if from != fromOrigin {
		httpcache.SetAge(response.Header, e.Value.Age(held))
	}
	if response.StatusCode != http.StatusRequestedRangeNotSatisfiable {
		e.Value.Advertise(response.Header, held, e.Fresh)
	}
	x.guardAnswer(response.Header, e.Value.VariesBy(), e.Value.IsPublic())
	addCacheStatus(
		response.Header,
		status+"; ttl="+strconv.Itoa(int(e.Value.Left(held).Round(time.Second)/time.Second)),
	)
	return response
}

func (x *exchange) copyToStandIn(ctx context.Context) *entry {
	e := x.peek(ctx)
	if e == nil || !x.route.Cache.StandsIn(e.Value, e.Age()) || !x.route.Stale && e.Value.Left(e.Age()) <= 0 {
		return nil
	}
	return e
}

// standIn is the ladder's first rung. Its copy is still fresh if the request was over a limit, or wanted a newer one.
func (x *exchange) standIn(ctx context.Context) (*http.Response, time.Duration, error) {
	e := x.copyToStandIn(ctx)
	if e == nil {
		return nil, 0, errNoCopy
	}
	from := fromStale
	if e.IsFresh() {
		from = fromCache
	}
	return x.respond(e, from, "hit"), e.Value.Age(e.Age()), nil
}
