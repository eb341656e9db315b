package caching

import (
	"context"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/gateway/upstream"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Invalidate is the fetch stage that deletes the cache entries which a write has outdated. It
// belongs on every route of a table that has caches, since a write on one route may outdate another
// route's entries. It is safe for concurrent use.
type Invalidate struct {
	Caches *Set
}

// Fetch returns next's result. For a write, it deletes the outdated cache entries before it
// returns, so that the client's next read is fresh. That may block on Redis.
func (s Invalidate) Fetch(ctx context.Context, r *pipeline.Request, next pipeline.Fetcher) (*http.Response, error) {
	if rfc9111.IsSafe(r.In.Method) {
		return next.Fetch(ctx, r)
	}
	// The write runs on until the upstream responds, even if its client hangs up, since a delete
	// before the upstream's commit would be of no use.
	if r.In.ContentLength >= 0 && s.Caches.mayBeAffectedBy(r.Path) {
		r.WriteLife = s.Caches.manager.life
	}
	response, err := next.Fetch(ctx, r)
	s.Caches.AfterWrite(ctx, Write{
		Request:  r.Out.Request,
		Path:     r.Path,
		Origin:   r.Route.Origin,
		Response: response,
		Status:   r.Status,
		InDoubt:  r.InDoubt,
	})
	return response, err
}

// mayBeAffectedBy reports whether a write to the path could concern a cache or an id filter.
func (s *Set) mayBeAffectedBy(path string) bool {
	return slices.ContainsFunc(s.caches, func(c *Cache) bool { return c.ids != nil || s.spellings(c, path) != nil })
}

// Write describes a request that may have changed what an upstream serves, and how it ended.
type Write struct {
	// Request is the outgoing request, and Path its escaped path.
	Request *http.Request
	Path    string
	// Origin is the route's upstream, against whose URL a Location header is resolved.
	Origin *upstream.Upstream
	// Response is nil if there was none. Only its header is read.
	Response *http.Response
	// Status is the upstream's status, or 0 if that is not known.
	Status int
	// InDoubt is true if an upstream may have received the request, and gave no response.
	InDoubt bool
}

// BeforeWrite must be called before a request goes to an upstream. A PUT may create the id in its
// path, so that id is added to the filters before the upstream commits. It may block on Redis.
func (s *Set) BeforeWrite(ctx context.Context, method, path string) {
	if method == http.MethodPut {
		s.addIDsIn(ctx, path)
	}
}

// AfterWrite deletes the entries that a write has outdated, or may have, and adds the ids that it
// may have created. It does nothing for a safe method or a write that surely failed. It may block
// on Redis, and goes on even if ctx is cancelled.
func (s *Set) AfterWrite(ctx context.Context, w Write) {
	method := w.Request.Method
	if s.IsEmpty() || rfc9111.IsSafe(method) {
		return
	}
	paths := []string{w.Path}
	if w.Response != nil && w.Status > 0 && w.Status < http.StatusBadRequest {
		paths = append(paths, w.locations()...)
	} else if !w.InDoubt {
		return
	}
	ctx = context.WithoutCancel(ctx)
	for i, path := range paths {
		// BeforeWrite has added the id in a PUT's own path.
		if method != http.MethodDelete && (i > 0 || method != http.MethodPut) {
			s.addIDsIn(ctx, path)
		}
		for _, c := range s.caches {
			for _, spelling := range s.spellings(c, path) {
				s.manager.noteDeleteError(c.entries.Delete(ctx, policy.PlainPath(spelling)))
			}
		}
	}
}

// locations returns the other paths on this site that the response's Location and Content-Location
// headers point to.
func (w Write) locations() (paths []string) {
	ownHosts := []string{
		"",
		httpattrs.HostName(w.Request.Host),
		httpattrs.HostName(w.Request.Header.Get("X-Forwarded-Host")),
		w.Origin.URL.Hostname(),
	}
	base, _ := url.Parse("//host" + w.Origin.BasePath + w.Path) // Both paths have been checked.
	for _, location := range slices.Concat(w.Response.Header["Location"], w.Response.Header["Content-Location"]) {
		target, err := url.Parse(location)
		if err != nil {
			continue
		}
		isTargetHost := func(host string) bool { return strings.EqualFold(host, target.Hostname()) }
		if !slices.ContainsFunc(ownHosts, isTargetHost) {
			continue
		}
		path := base.ResolveReference(target).EscapedPath()
		if inner, ok := strings.CutPrefix(path, w.Origin.BasePath+"/"); ok {
			path = "/" + inner
		}
		if path != w.Path && !slices.Contains(paths, path) {
			paths = append(paths, path)
		}
	}
	return paths
}
