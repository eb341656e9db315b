package queueing

import (
	"bytes"
	"io"
	"net/http"
	"net/url"
	"slices"

	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/limit/httpattrs"
)

// Jobs are stored under their route's name, which a later file may give to another route.
// This file keeps them from following the name to another service.

// routeOf returns the route that delivers one job, or nil if there is none. For the queue of a
// removed route, it also records the first route with a queue that a job matches, since that route
// may take over the remaining jobs.
func (q *Queue) routeOf(to *target, request *storedRequest) *routing.Route {
	if to.checksJobs {
		return to.reroute(to.route, request)
	}
	if to.successor != nil && !to.isUnrecorded {
		return to.route
	}
	routes := to.table.routes
	matched := routes.First(request.target())
	isQueued := matched != nil && matched.Queue.Takes(request.method)
	if isQueued && q.matched.CompareAndSwap(nil, &matched.Name) {
		q.manager.census.wake()
	}
	if !to.isUnrecorded {
		return to.route
	}
	if named := routes.Route(q.name); named != nil && named.LLM == nil {
		return to.reroute(named, request)
	}
	if isQueued {
		return matched
	}
	// Any other route may lead to another service, whose response would end the job. But with one
	// upstream there is no other service.
	if len(routes.Upstreams) == 1 && !q.IsShared() && !routes.Upstreams[0].HasCredentials {
		only := routes.Upstreams[0]
		return routing.Detached(q.name, only, only.CallTime())
	}
	return nil
}

// reroute returns usual, the route of the queue's jobs, if it matches this job. Otherwise it
// returns another route that leads to the job's own service, or nil if none is known to.
func (t *target) reroute(usual *routing.Route, request *storedRequest) *routing.Route {
	routes := t.table.routes
	matches := matchesOf(routes, request)
	if slices.Contains(matches, usual) {
		return usual
	}
	acceptedFor := request.acceptedFor()
	for _, r := range matches {
		if r.Queue != nil || r.Upstream.Name == acceptedFor {
			return r
		}
	}
	// A matching route without a queue may be a catch-all, so the job's own upstream comes first.
	if usual.Upstream.Name == acceptedFor {
		return usual
	}
	if u := routes.Upstream(acceptedFor); u != nil {
		return routing.Detached(usual.Name, u, u.CallTime())
	}
	if t.former != nil && (acceptedFor == "" || acceptedFor == t.former.Upstream.Name) {
		return t.former
	}
	if len(matches) > 0 && !takesEveryPath(routes, matches[0]) {
		return matches[0]
	}
	// An earlier release's job names no upstream. With one upstream there is no other service.
	if acceptedFor == "" && len(routes.Upstreams) == 1 {
		return usual
	}
	return nil
}

// matchesOf returns the routes that a stored request matches, under each reading of its path and
// its method, with the plain reading first. It leaves out model routes, since a delivery would
// bypass their meter.
func matchesOf(routes *routing.Table, request *storedRequest) []*routing.Route {
	target := request.target()
	first := routes.First(target)
	if first == nil {
		return nil
	}
	replayed := &http.Request{
		Method:        request.method,
		URL:           &url.URL{RawQuery: request.query},
		Header:        request.header,
		Body:          io.NopCloser(bytes.NewReader(request.body)),
		ContentLength: int64(len(request.body)),
	}
	overrides := httpattrs.OverridingMethods(replayed, routes.ReadsMethodInBody)
	matches := append([]*routing.Route{first}, routes.Others(target, overrides, first)...)
	return slices.DeleteFunc(matches, func(r *routing.Route) bool { return r.LLM != nil })
}

func takesEveryPath(routes *routing.Table, r *routing.Route) bool {
	paths := routes.File.Selector.Patterns(r.Index, "path")
	return paths == nil || slices.Contains(paths, "/*") || slices.Contains(paths, "*")
}
