// Package httpapi serves decisions over HTTP.
package httpapi

import (
	"context"
	_ "embed"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"
	"sync"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/frontend/forwardauth"
	"github.com/weirhq/weir/internal/limit/engine"
)

//go:embed openapi.yaml
var openAPI []byte

// Options configure an API. Only Engine is required.
type Options struct {
	Engine  *engine.Engine
	Guard   Guard
	Dialect wire.Dialect
	// ForwardAuth and EnvoyJSON each add their routes.
	ForwardAuth http.Handler
	EnvoyJSON   func(ctx context.Context, body []byte) (status int, answer []byte, err error)
	// Draining reports whether the node is shutting down.
	Draining func() bool
}

// API is an http.Handler.
type API struct {
	Options
	routes    map[string]route
	exchanges sync.Pool
}

type route struct {
	// method is empty for any.
	method string
	serve  http.HandlerFunc
}

// New returns the API.
func New(options Options) *API {
	a := &API{Options: options}
	a.exchanges.New = func() any { return new(exchange) }
	a.routes = map[string]route{
		wire.CheckPath:  a.post(a.check),
		wire.BatchPath:  a.post(a.batch),
		wire.FinishPath: a.post(a.finish),
		wire.RenewPath:  a.post(a.renew),
		wire.RulesPath:  {http.MethodGet, a.rules},
		"/healthz":      {http.MethodGet, healthy},
		"/readyz":       {http.MethodGet, a.ready},
		"/openapi.yaml": {http.MethodGet, describe},
	}
	if a.ForwardAuth != nil {
		a.routes[forwardauth.Path], a.routes[forwardauth.NginxPath] = route{"", a.forwardAuth}, route{"", a.forwardAuth}
	}
	if a.EnvoyJSON != nil {
		a.routes["/json"], a.routes["/healthcheck"] = a.post(a.envoyJSON), route{http.MethodGet, a.envoyHealth}
	}
	return a
}

func (a *API) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	route, ok := a.routes[r.URL.Path]
	switch {
	case !ok:
		refuse(
			w,
			http.StatusNotFound,
			"there is no such route; the routes are "+strings.Join(slices.Sorted(maps.Keys(a.routes)), ", "),
		)
	case r.Method == route.method || route.method == "" || r.Method == http.MethodHead && route.method == http.MethodGet:
		route.serve(w, r)
	default:
		w.Header().Set("Allow", route.method)
		refuse(w, http.StatusMethodNotAllowed, fmt.Sprintf("%s takes %s", r.URL.Path, route.method))
	}
}

func healthy(w http.ResponseWriter, _ *http.Request) {
	send(w, http.StatusOK, jsonType, []byte(`{"status":"ok"}`))
}

// ready does not ask the store: an outage there must not take every node out of
// its load balancer at once.
func (a *API) ready(w http.ResponseWriter, r *http.Request) {
	if a.Draining != nil && a.Draining() {
		refuse(w, http.StatusServiceUnavailable, "the node is shutting down")
		return
	}
	healthy(w, r)
}

func (a *API) envoyHealth(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "text/plain")
	if a.Draining != nil && a.Draining() {
		w.WriteHeader(http.StatusInternalServerError)
		return
	}
	fmt.Fprint(w, "OK")
}

func describe(w http.ResponseWriter, _ *http.Request) {
	w.Header().Set("Content-Type", "application/yaml")
	_, _ = w.Write(openAPI) // a caller that has gone needs no answer
}
