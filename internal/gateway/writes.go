package gateway

import (
	"context"
	"errors"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/extract"
	"github.com/weirhq/weir/internal/httpcache"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/tiers"
	"github.com/weirhq/weir/internal/wire"
)

// idIn gives a path's id on a route with a filter, and reports whether the route has that path.
func (t *table) idIn(r *route, path string) (id string, matches bool) {
	name := ""
	if r.filter != nil {
		name = r.Cache.IDs.Segment
	}
	segment, matches := t.Selector.Segment(r.index, path, name)
	id, _ = url.PathUnescape(segment) // a normal path has no faulty escape
	return id, matches
}

// screen answers a read of an id that does not exist. A PUT may create its id, which must pass before that commits.
func (x *exchange) screen(ctx context.Context) *http.Response {
	if x.in.Method == http.MethodPut {
		x.addIDs(ctx, x.path)
	}
	if x.route.filter == nil || x.in.Method != http.MethodGet && x.in.Method != http.MethodHead {
		return nil
	}
	if id, _ := x.table.idIn(x.route, x.path); id == "" || x.route.filter.MayHave(ctx, id) {
		return nil
	}
	x.source = fromCache
	header := http.Header{"Content-Type": {wire.ProblemType}, "Cache-Control": {"no-store"}}
	addCacheStatus(header, "hit; detail=filter")
	return httpcache.Whole(http.StatusNotFound, header, []byte(`{"type":"about:blank","title":"Not Found","status":404}`+"\n"))
}

func (x *exchange) addIDs(ctx context.Context, path string) {
	for _, r := range x.table.cached {
		if r.filter != nil {
			if id, matches := x.table.idIn(r, path); matches && id != "" {
				_ = r.filter.Add(ctx, id) // it goes on trying
			}
		}
	}
}

// lifeOfCall lets a write that a cache must hear of run on until it is answered, even if
// its client hangs up, since a delete before the commit would be of no use.
func (x *exchange) lifeOfCall(client context.Context) (life context.Context, answered func()) {
	if httpcache.IsSafe(x.in.Method) || x.in.ContentLength < 0 || !slices.ContainsFunc(x.table.cached, func(r *route) bool {
		_, matches := x.table.idIn(r, x.path)
		return matches || r.filter != nil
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
			if _, matches := x.table.idIn(r, path); matches {
				x.noteJournal(r.cache.Delete(ctx, policy.NormalPath(path)))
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
	hosts := []string{"", extract.HostName(x.in.Host), extract.HostName(x.out.request.Header.Get("X-Forwarded-Host")), u.URL.Hostname()}
	base, _ := url.Parse("//host" + u.basePath + x.path) // both parts have been checked
	for _, location := range slices.Concat(header["Location"], header["Content-Location"]) {
		target, err := url.Parse(location)
		if err != nil || !slices.ContainsFunc(hosts, func(host string) bool { return strings.EqualFold(host, target.Hostname()) }) {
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
