package gateway

import (
	"bytes"
	"io"
	"net/http"
	"net/url"
	"slices"

	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Jobs are stored under their route's name, which a later file may give to another route.
// This file keeps them from following the name to another service.

func (s *storedRequest) target() policy.Target {
	return policy.Target{Method: s.method, Host: httpattrs.HostName(s.host), Path: s.path}
}

// routesOf returns the routes that a stored request matches, under each reading of its path and
// its method, with the plain reading first. It leaves out a model's routes, since a delivery would
// bypass their meter.
func (t *table) routesOf(request *storedRequest) []*route {
	target := request.target()
	first := t.Selector.First(target)
	if first < 0 {
		return nil
	}
	overrides := httpattrs.OverridingMethods(&http.Request{
		Method: request.method, URL: &url.URL{RawQuery: request.query}, Header: request.header,
		Body: io.NopCloser(bytes.NewReader(request.body)), ContentLength: int64(len(request.body)),
	}, t.readsMethodInBody)
	routes := append([]*route{t.routes[first]}, t.otherRoutes(target, overrides, t.routes[first])...)
	return slices.DeleteFunc(routes, func(r *route) bool { return r.LLM != nil })
}

// reroute returns the usual route of a queue's jobs if it matches this one. Otherwise it returns
// another that leads to the job's own service, or nil if none is known to.
func (t *target) reroute(usual *route, request *storedRequest) *route {
	matches := t.table.routesOf(request)
	if slices.Contains(matches, usual) {
		return usual
	}
	acceptedFor := request.upstream()
	for _, r := range matches {
		if r.Queue != nil || r.Upstream.Name == acceptedFor {
			return r
		}
	}
	// A route without a queue may be one for all the rest, so the job's own upstream comes first.
	if usual.Upstream.Name == acceptedFor {
		return usual
	}
	for _, u := range t.table.upstreams {
		if u.Name == acceptedFor {
			return detachedRoute(usual.Name, u, u.Timeout+u.MaxWait)
		}
	}
	if t.former != nil && (acceptedFor == "" || acceptedFor == t.former.Upstream.Name) {
		return t.former
	}
	if len(matches) > 0 && t.table.namesAPath(matches[0]) {
		return matches[0]
	}
	// An earlier release's job names no upstream. With one upstream there is no other service.
	if acceptedFor == "" && len(t.table.upstreams) == 1 {
		return usual
	}
	return nil
}

// namesAPath is false for a route that takes every path.
func (t *table) namesAPath(r *route) bool {
	paths := t.Selector.Named(r.index, "path")
	return paths != nil && !slices.Contains(paths, "/*") && !slices.Contains(paths, "*")
}
