package gateway

import (
	"cmp"
	"net/http"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/gateway/upstream"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/reload"
)

// router is the first handler of every request. It picks the route, and passes the request to that
// route's chain.
type router struct {
	policy *reload.Policy
	routes *routing.Table
	// chains are in the order of the routes.
	chains []chain
}

// Serve sets r.Match and r.Errors, and runs the route's chain. It rejects a request that has no
// route.
func (rt *router) Serve(r *pipeline.Request) {
	err := rt.match(r)
	r.Errors = pipeline.ProblemJSON{}
	if r.Route != nil {
		r.Errors = rt.chains[r.Route.Index].errors
	}
	if err != nil {
		r.Reject(err)
		return
	}
	rt.chains[r.Route.Index].handler.Serve(r)
}

// match picks the route that serves the request, and lists the other routes that an upstream could
// take it for, by another reading of its path or its method. The protections of those other routes
// apply too, so that no spelling escapes them. Their benefits, such as a public cache, do not.
func (rt *router) match(r *pipeline.Request) (err error) {
	r.Path, err = forwardedPath(r.In)
	if err != nil {
		return err
	}
	r.Extractor = rt.policy.Extractor()
	target := r.Target()
	r.Route = rt.routes.First(target)
	if r.Route == nil {
		return httperr.New(http.StatusNotFound, "No route matches this request.")
	}
	r.Overrides = overridingMethods(r, rt.routes.ReadsMethodInBody || r.Extractor.ReadsMethodInBody())
	r.OtherRoutes = rt.routes.Others(target, r.Overrides, r.Route)

	isQueuedBy := func(route *routing.Route) bool {
		return route.Queue.Takes(r.In.Method) || slices.ContainsFunc(r.Overrides, route.Queue.Takes)
	}
	// A route that would meter or queue the request can do so only by serving it.
	mustServe := func(route *routing.Route) bool { return route.LLM != nil || isQueuedBy(route) }
	for i, other := range r.OtherRoutes {
		switch {
		case mustServe(other) && mustServe(r.Route):
			const detail = "Servers differ on which route this request is for. Spell its path and method plainly."
			return httperr.New(http.StatusBadRequest, detail)
		case mustServe(other), other.Fallbacks.Forced() && !mustServe(r.Route):
			r.OtherRoutes[i] = r.Route
			r.Route = other
		}
	}
	r.IsQueued = isQueuedBy(r.Route)
	return nil
}

// overridingMethods returns the other methods that the request asks for. If inBody is set, it reads
// the part of the body that may name one, for which a large upload gets the origin's idle_timeout.
func overridingMethods(r *pipeline.Request, inBody bool) []string {
	isUpload := r.In.ContentLength < 0 || r.In.ContentLength > pipeline.SmallBody
	if inBody && isUpload {
		pipeline.SetReadDeadline(r.Writer, time.Now().Add(r.Route.Origin.IdleTimeout))
		defer func() { pipeline.SetReadDeadline(r.Writer, time.Now().Add(pipeline.SmallBodyTime)) }()
	}
	return httpattrs.OverridingMethods(r.In, inBody)
}

// forwardedPath returns the escaped path as the client spelled it, but with its dot segments
// resolved, so that it cannot climb out of its route.
func forwardedPath(r *http.Request) (string, error) {
	path := r.URL.EscapedPath()
	if raw := r.URL.RawPath; raw != "" && raw != path {
		// This keeps the client's escapes, where net/url would turn a %2F into a slash.
		path = upstream.Escape(raw, "\"<>\\^`{|}")
	}
	path = cmp.Or(path, "/")
	if r.Method == http.MethodConnect || path[0] != '/' || r.URL.Opaque != "" || strings.Contains(r.RequestURI, "#") {
		return "", httperr.New(http.StatusBadRequest, "The request's target must be a path.")
	}
	if !strings.Contains(r.URL.Path, "/.") && !strings.Contains(r.URL.Path, `\.`) {
		return path, nil
	}
	var kept []string
	segments := strings.Split(path[1:], "/")
	for i, segment := range segments {
		plain, _ := url.PathUnescape(segment) // The server has checked the escapes.
		switch {
		case plain == "..":
			kept = kept[:max(len(kept)-1, 0)]
		case plain == ".":
		case hidesDotDot(plain):
			return "", httperr.New(http.StatusBadRequest, "The path hides a .. that some servers would follow.")
		default:
			kept = append(kept, segment)
			continue
		}
		if i == len(segments)-1 {
			kept = append(kept, "") // A final dot segment leaves a trailing slash.
		}
	}
	return "/" + strings.Join(kept, "/"), nil
}

// hidesDotDot reports whether some servers would find a ".." in an unescaped path segment, by
// splitting it at slashes or backslashes, or by dropping what follows a semicolon.
func hidesDotDot(segment string) bool {
	parts := strings.FieldsFunc(segment, func(r rune) bool { return r == '/' || r == '\\' })
	return slices.ContainsFunc(parts, func(part string) bool { return part == ".." || strings.HasPrefix(part, "..;") })
}
