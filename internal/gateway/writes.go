package gateway

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/policy"
)

// idsIn returns the ids that a path can name on a route with a filter, under each of its spellings.
func (t *table) idsIn(r *route, path string) (ids []string) {
	if r.filter == nil {
		return nil
	}
	for _, spelling := range t.Selector.Spellings(r.index, path) {
		segment, _ := t.Selector.Segment(r.index, spelling, r.Cache.IDs.Segment)
		id, _ := url.PathUnescape(segment) // a normal path has no faulty escape
		if id != "" {
			ids = append(ids, id)
		}
	}
	return ids
}

// namesAbsentID reports whether the filter of the request's route, or of another reading's, refuses its id.
func (x *exchange) namesAbsentID(ctx context.Context) bool {
	isRefusedBy := func(r *route) bool {
		ids := x.table.idsIn(r, x.path)
		return ids != nil && !slices.ContainsFunc(ids, func(id string) bool { return r.filter.MayHave(ctx, id) })
	}
	return isRefusedBy(x.route) || slices.ContainsFunc(x.otherRoutes, isRefusedBy)
}

// screen answers a read of an id that does not exist. A PUT may create its id, which must pass before that commits.
func (x *exchange) screen(ctx context.Context) *http.Response {
	if x.in.Method == http.MethodPut {
		x.addIDs(ctx, x.path)
	}
	isRead := x.in.Method == http.MethodGet || x.in.Method == http.MethodHead
	if !isRead || !x.namesAbsentID(ctx) {
		return nil
	}
	x.source = fromCache
	header := http.Header{"Content-Type": {httperr.ContentType}, "Cache-Control": {"no-store"}}
	addCacheStatus(header, "hit; detail=filter")
	return httpcache.Whole(
		http.StatusNotFound,
		header,
		[]byte(`{"type":"about:blank","title":"Not Found","status":404}`+"\n"),
	)
}

func (x *exchange) addIDs(ctx context.Context, path string) {
	for _, r := range x.table.cached {
		for _, id := range x.table.idsIn(r, path) {
			_ = r.filter.Add(ctx, id) // it goes on trying
		}
	}
}

// lifeOfCall lets a write that a cache must hear of run on until it is answered, even if
// its client hangs up, since a delete before the commit would be of no use.
func (x *exchange) lifeOfCall(client context.Context) (life context.Context, answered func()) {
	if httpcache.IsSafe(x.in.Method) || x.in.ContentLength < 0 ||
		!slices.ContainsFunc(x.table.cached, func(r *route) bool {
			return r.filter != nil || x.table.Selector.Spellings(r.index, x.path) != nil
		}) {
		return client, func() {}
	}
	life, end := context.WithCancel(x.life)
	return life, func() { context.AfterFunc(client, end) }
}

// afterWrite deletes what a write has outdated, or may have, before its client hears of it.
func (x *exchange) afterWrite(ctx context.Context, response *http.Response) {
	if len(x.table.cached) == 0 || httpcache.IsSafe(x.in.Method) {
		return
	}
	paths := []string{x.path}
	if response != nil && x.status > 0 && x.status < http.StatusBadRequest {
		paths = append(paths, x.localPaths(response.Header)...)
	} else if !x.inDoubt {
		return
	}
	ctx = context.WithoutCancel(ctx)
	for i, path := range paths {
		if x.in.Method != http.MethodDelete && (i > 0 || x.in.Method != http.MethodPut) {
			x.addIDs(ctx, path)
		}
		for _, r := range x.table.cached {
			for _, spelling := range x.table.Selector.Spellings(r.index, path) {
				x.noteJournal(r.cache.Delete(ctx, policy.PlainPath(spelling)))
			}
		}
	}
}

// noteJournal passes over a failed delete, which is tried again, unless it would not outlast a restart.
func (g *Gateway) noteJournal(err error) {
	if errors.Is(err, tiers.ErrJournal) {
		g.journalWarning.Do(func() { g.Events.Failure(event.SaveFailed)(err) })
	}
}

// localPaths are those of this site that an answer points to.
func (x *exchange) localPaths(header http.Header) (paths []string) {
	u := x.route.origin
	hosts := []string{
		"",
		httpattrs.HostName(x.in.Host),
		httpattrs.HostName(x.out.request.Header.Get("X-Forwarded-Host")),
		u.URL.Hostname(),
	}
	base, _ := url.Parse("//host" + u.basePath + x.path) // both parts have been checked
	for _, location := range slices.Concat(header["Location"], header["Content-Location"]) {
		target, err := url.Parse(location)
		if err != nil ||
			!slices.ContainsFunc(hosts, func(host string) bool { return strings.EqualFold(host, target.Hostname()) }) {
			continue
		}
		path := base.ResolveReference(target).EscapedPath()
		if inner, ok := strings.CutPrefix(path, u.basePath+"/"); ok {
			path = "/" + inner
		}
		if path != x.path && !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
	}
	return paths
}
