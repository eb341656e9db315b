package gateway

import (
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/policy"
)

// target is what routes are matched against.
func (x *exchange) target() policy.Target {
	return policy.Target{Method: x.in.Method, Host: httpattrs.HostName(x.in.Host), Path: x.path}
}

// findRoute picks the route that serves the request, and lists the others that an upstream could
// take it for, by another reading of its path or its method. No spelling may escape what those do to
// protect their upstreams. But it gains nothing from them either, such as a public cache.
func (x *exchange) findRoute() error {
	target := x.target()
	first := x.table.Selector.First(target)
	if first < 0 {
		return httperr.New(http.StatusNotFound, "No route matches this request.")
	}
	x.route = x.table.routes[first]
	x.overrides = x.overridingMethods()
	x.otherRoutes = x.table.otherRoutes(target, x.overrides, x.route)

	isQueuedBy := func(r *route) bool {
		return r.Queue.Takes(x.in.Method) || slices.ContainsFunc(x.overrides, r.Queue.Takes)
	}
	mustServe := func(r *route) bool { return r.LLM != nil || isQueuedBy(r) }
	for i, other := range x.otherRoutes {
		switch {
		case mustServe(other) && mustServe(x.route):
			return httperr.New(
				http.StatusBadRequest,
				"Servers differ on which route this request is for. Spell its path and method plainly.",
			)
		case mustServe(other), other.ladder.Forced() && !mustServe(x.route):
			x.route, x.otherRoutes[i] = other, x.route
		}
	}
	x.isQueued = isQueuedBy(x.route)
	return nil
}

// overridingMethods gives an upload the route's idle_timeout for the part that may name a method.
func (x *exchange) overridingMethods() []string {
	inBody := x.table.readsMethodInBody || x.extractor.ReadsMethodInBody()
	if isUpload := x.in.ContentLength < 0 || x.in.ContentLength > smallBody; inBody && isUpload {
		connection := http.NewResponseController(x.w)
		_ = connection.SetReadDeadline(time.Now().Add(x.route.origin.IdleTimeout)) // Both protocols have one.
		defer func() { _ = connection.SetReadDeadline(time.Now().Add(smallBodyTime)) }()
	}
	return httpattrs.OverridingMethods(x.in, inBody)
}

// otherRoutes lists the first match under each other reading, less the route that is known.
func (t *table) otherRoutes(target policy.Target, overrides []string, known *route) (others []*route) {
	indexes := t.Selector.Others(target)
	// Servers answer HEAD with the handler for GET, unless it has one of its own.
	if strings.EqualFold(target.Method, http.MethodHead) && t.Selector.Named(known.index, "method") == nil {
		overrides = append(slices.Clip(overrides), http.MethodGet)
	}
	for _, target.Method = range overrides {
		indexes = append(append(indexes, t.Selector.First(target)), t.Selector.Others(target)...)
	}
	for _, i := range indexes {
		if i >= 0 && t.routes[i] != known && !slices.Contains(others, t.routes[i]) {
			others = append(others, t.routes[i])
		}
	}
	return others
}

// appendRoutes adds the attributes by which limits know the request's routes.
func (x *exchange) appendRoutes(attributes []string) []string {
	attributes = append(attributes, policy.AttributeRoute, x.route.Name)
	if x.otherRoutes == nil {
		return attributes
	}
	names := make([]string, len(x.otherRoutes))
	for i, r := range x.otherRoutes {
		names[i] = r.Name
	}
	return append(attributes, policy.OtherRoutes, strings.Join(names, ","))
}
