package gateway

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/httpcache"
)

const (
	// unstorableFor is how long it is remembered that an answer could not be stored, so that its callers do not queue.
	unstorableFor = 2 * time.Minute
)

// fill asks the origin for the cache. It runs on when its client has left, since others may be waiting.
type fill struct {
	route  *route
	call   call
	owner  string
	client context.Context

	// These are for the exchange whose load it was. own is an answer that is for it alone.
	own         *http.Response
	reason      string
	revalidated bool
}

// couldUse is false for the entry of another caller, or of a request with other headers.
func (f *fill) couldUse(e *entry) bool {
	return e.Value.IsFor(f.owner) && e.Value.Suits(f.call.request.Header)
}

func (f *fill) refresh(ctx context.Context, old *entry) (*entry, error) {
	if !f.couldUse(old) {
		return &entry{Value: &httpcache.Answer{}}, nil
	}
	ctx, end := context.WithCancel(ctx)
	defer end()
	return (&fill{route: f.route, call: f.call, owner: f.owner, client: ctx}).load(ctx, old)
}

func (f *fill) load(ctx context.Context, old *entry) (*entry, error) {
	life, end := context.WithCancel(context.Background())
	defer func() {
		if f.own == nil {
			end()
		} else {
			context.AfterFunc(f.client, end)
		}
	}()
	// The call keeps the deadline itself, since a body that is arriving may go on past it.
	defer context.AfterFunc(ctx, func() {
		if errors.Is(ctx.Err(), context.Canceled) {
			end()
		}
	})()
	c, asksAboutOld := f.prepare(old)
	var answer *httpcache.Answer
	began := time.Now()
	rules := f.route.Cache.Rules
	c.by, _ = ctx.Deadline()
	c.read = func(response *http.Response) (err error) {
		httpcache.DropHopByHop(response.Header)
		if response.Header["Date"] == nil {
			response.Header.Set("Date", time.Now().UTC().Format(http.TimeFormat))
		}
		f.revalidated = asksAboutOld && response.StatusCode == http.StatusNotModified
		if f.revalidated {
			_ = response.Body.Close()                                                                          // it has none
			*response = *httpcache.Whole(old.Value.Status, old.Value.Updated(response.Header), old.Value.Body) //nolint:bodyclose // it is in memory
		}
		answer = rules.Judge(c.request.Header, f.owner, response.StatusCode, response.Header, time.Since(began))
		isWhole := f.revalidated
		if answer != nil && isWhole {
			answer.Body = old.Value.Body
		} else if answer != nil && response.Trailer == nil {
			answer.Body, isWhole, err = gather(life, response, f.route.Cache.MaxBody, c.by)
		}
		if !isWhole {
			answer = nil
		}
		return err
	}
	response, err := f.route.askOrigin(ctx, life, &c) //nolint:bodyclose // it has been gathered, or is handed on
	switch {
	case err != nil:
		return nil, err
	case answer != nil:
		fresh, keep := rules.Times(answer)
		return &entry{Value: answer, Fresh: tiers.Jitter(fresh), Keep: keep}, nil
	case isFailure(response.StatusCode):
		f.own = response
		return nil, sentError{statusError(response.StatusCode)}
	}
	f.own = response
	return unstorable(response.StatusCode, old), nil
}

// prepare asks for the whole answer, or whether the old one holds, in place of what the client asked.
func (f *fill) prepare(old *entry) (c call, asksAboutOld bool) {
	c = f.call
	switch {
	case old == nil:
		f.reason = "miss"
	case old.Value.Status == 0:
		f.reason = "miss"
		return c, false // it is likely to be the client's own again
	case old.IsFresh():
		f.reason = "request"
	default:
		f.reason = "stale"
	}
	c.request = c.request.Clone(context.WithoutCancel(c.request.Context()))
	delete(c.request.Header, "If-None-Match")
	delete(c.request.Header, "If-Modified-Since")
	return c, old != nil && f.couldUse(old) && old.Value.Ask(c.request.Header)
}

// unstorable replaces an old copy, unless the answer was about the caller and not the resource.
func unstorable(status int, old *entry) *entry {
	isAboutCaller := status >= http.StatusBadRequest && status != http.StatusNotFound && status != http.StatusGone
	if old != nil && (old.Value.Status == 0 && old.Age() < unstorableFor/2 || old.Value.Status != 0 && isAboutCaller) {
		return &entry{Value: &httpcache.Answer{}}
	}
	return &entry{Value: &httpcache.Answer{}, Keep: unstorableFor}
}
