package caching

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/gateway/upstream"
)

// unstorableFor is how long the cache remembers that a response could not be stored. Meanwhile its
// callers go straight to the origin, and do not wait for each other's loads.
const unstorableFor = 2 * time.Minute

// fill loads one cache entry from the origin. It runs on when its client has hung up, since other
// requests may be waiting for the entry.
type fill struct {
	route *routing.Route
	call  upstream.Call
	// owner identifies the caller for whom the response is loaded. It is empty on a public route.
	owner string
	// client ends with the request that began the load.
	client context.Context

	// The remaining fields are results, which load sets for the request that began the load.

	// unstored is a response that could not be stored, and is only for the request that began the
	// load.
	unstored *http.Response
	// reason says why the origin was called, in the words of Cache-Status.
	reason string
	// isRevalidated is true if the origin has confirmed the old entry with a 304.
	isRevalidated bool
}

// couldUse reports whether an entry is for this caller, and for this request's Vary headers.
func (f *fill) couldUse(e *entry) bool {
	return e.Value.IsFor(f.owner) && e.Value.MatchesVary(f.call.Request.Header)
}

// refresh reloads an entry in the background, while the request is served the old one.
func (f *fill) refresh(ctx context.Context, old *entry) (*entry, error) {
	if !f.couldUse(old) {
		return &entry{Value: &rfc9111.Entry{}}, nil
	}
	ctx, end := context.WithCancel(ctx)
	defer end()
	background := &fill{route: f.route, call: f.call, owner: f.owner, client: ctx}
	return background.load(ctx, old)
}

// load calls the origin, and returns the entry that replaces old, which may be nil.
func (f *fill) load(ctx context.Context, old *entry) (*entry, error) {
	life, end := context.WithCancel(context.Background())
	defer func() {
		if f.unstored == nil {
			end()
		} else {
			context.AfterFunc(f.client, end)
		}
	}()
	// Only a cancellation of ctx ends the call. The call keeps ctx's deadline itself, since a body
	// that is still arriving may go on past it.
	stop := context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.Canceled) {
			end()
		}
	})
	defer stop()
	call, isConditional := f.prepare(old)
	var storable *rfc9111.Entry
	began := time.Now()
	rules := f.route.Cache.Rules
	call.Deadline, _ = ctx.Deadline()
	call.Read = func(response *http.Response) (err error) {
		rfc9111.DropHopByHop(response.Header)
		if response.Header["Date"] == nil {
			response.Header.Set("Date", time.Now().UTC().Format(http.TimeFormat))
		}
		f.isRevalidated = isConditional && response.StatusCode == http.StatusNotModified
		if f.isRevalidated {
			_ = response.Body.Close() // A 304 has no body.
			header := old.Value.MergeHeader(response.Header)
			//nolint:bodyclose // The body is in memory.
			*response = *rfc9111.NewResponse(old.Value.Status, header, old.Value.Body)
		}
		storable = rules.NewEntry(call.Request.Header, f.owner, response.StatusCode, response.Header, time.Since(began))
		isWhole := f.isRevalidated
		if storable != nil && isWhole {
			storable.Body = old.Value.Body
		} else if storable != nil && response.Trailer == nil {
			storable.Body, isWhole, err = gather(life, response, f.route.Cache.MaxBody, call.Deadline)
		}
		if !isWhole {
			storable = nil
		}
		return err
	}
	response, err := f.route.CallOrigin(ctx, life, &call) //nolint:bodyclose // It is gathered, or handed on.
	if err != nil {
		return nil, err
	}
	if storable != nil {
		fresh, keep := rules.Times(storable)
		return &entry{Value: storable, Fresh: tiers.Jitter(fresh), Keep: keep}, nil
	}
	f.unstored = response
	if upstream.IsFailure(response.StatusCode) {
		return nil, upstream.FailedWith(response.StatusCode)
	}
	return unstorableEntry(response.StatusCode, old), nil
}

// prepare sets f.reason and returns the call to make. In place of the client's own conditions, the
// call asks for the whole response, or revalidates old, in which case isConditional is true.
func (f *fill) prepare(old *entry) (call upstream.Call, isConditional bool) {
	call = f.call
	switch {
	case old == nil:
		f.reason = "miss"
	case old.Value.Status == 0:
		// The response will most likely be unstorable again, so the client's conditions stay.
		f.reason = "miss"
		return call, false
	case old.IsFresh():
		f.reason = "request"
	default:
		f.reason = "stale"
	}
	call.Request = call.Request.Clone(context.WithoutCancel(call.Request.Context()))
	delete(call.Request.Header, "If-None-Match")
	delete(call.Request.Header, "If-Modified-Since")
	isConditional = old != nil && f.couldUse(old) && old.Value.SetConditionals(call.Request.Header)
	return call, isConditional
}

// unstorableEntry returns the entry for a response that cannot be stored. Usually that replaces old
// with an "unstorable" marker that lasts for unstorableFor. The entry has no Keep, and so leaves
// old in place, if old is a recent marker already, or if the status is about the caller and not the
// resource.
func unstorableEntry(status int, old *entry) *entry {
	isAboutCaller := status >= http.StatusBadRequest && status != http.StatusNotFound && status != http.StatusGone
	if old != nil && (old.Value.Status == 0 && old.Age() < unstorableFor/2 || old.Value.Status != 0 && isAboutCaller) {
		return &entry{Value: &rfc9111.Entry{}}
	}
	return &entry{Value: &rfc9111.Entry{}, Keep: unstorableFor}
}
