// Package admin serves the admin API: the control plane, and a node's gateway and queues, over
// HTTP.
//
// routes.go lists every route with the role that it needs. admin.go authorizes and dispatches a
// request, call.go reads its parameters, and errors.go turns errors into responses. handlers.go has
// helpers for the handlers, which are in the remaining files.
package admin

import (
	"context"
	"encoding/json"
	"log/slog"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/engine"
)

// ownNodeTime is the longest that a call waits for this node to run a change, or to report.
const ownNodeTime = 2 * time.Second

// API serves the admin API. It needs Logger and Engine, and either Plane, or Token and Absent. Once
// its fields are set, it is safe for concurrent use.
type API struct {
	// Plane is nil on a node that holds no control plane.
	Plane *control.Plane
	// Token and Absent are for a node without a Plane. Token is the only token that it accepts, and
	// Absent is the message that says why it holds no control plane.
	Token, Absent string
	Engine        *engine.Engine
	// Node is this node's name.
	Node string
	// Gateway is nil on a node that runs no gateway.
	Gateway Gateway
	Logger  *slog.Logger
	// Await blocks until this node runs a revision, so that a caller's next request sees the
	// caller's own change. It may be nil.
	Await func(ctx context.Context, revision int64) fleet.Status
	// Flush sends this node's latest counts and denials to the Plane. It may be nil.
	Flush func(context.Context)
}

// route is a pattern of http.ServeMux, the role that a caller needs, and the handler.
type route struct {
	pattern string
	role    control.Role
	serve   handler
}

// handler serves an authorized call, and returns the value to send as JSON. If it returns neither a
// value nor an error, it has written the response itself.
type handler func(*call) (any, error)

// Register adds every route to mux. On a node without a Plane, the control plane's routes respond
// with 404 and the text of Absent.
func (a *API) Register(mux *http.ServeMux) {
	served := a.routes()
	if a.Plane == nil {
		served = a.nodeRoutes()
		for _, r := range a.planeRoutes() {
			mux.HandleFunc(r.pattern, func(w http.ResponseWriter, _ *http.Request) {
				send(w, httperr.New(http.StatusNotFound, a.Absent))
			})
		}
	}
	for _, r := range served {
		mux.HandleFunc(r.pattern, func(w http.ResponseWriter, request *http.Request) { a.serve(w, request, r) })
	}
}

// serve authorizes a request, runs the route's handler, and sends its result or its error.
func (a *API) serve(w http.ResponseWriter, request *http.Request, r route) {
	actor, ok := a.authorize(w, request, r.role)
	if !ok {
		return
	}
	result, err := r.serve(&call{Request: request, w: w, actor: actor})
	var body []byte
	if err == nil {
		body, err = json.Marshal(result)
	}
	if err != nil {
		a.fail(w, request, actor, err)
	} else if result != nil {
		w.Header().Set("Content-Type", "application/json")
		w.Header().Set("Cache-Control", "no-store")
		_, _ = w.Write(append(body, '\n')) // A caller that has gone needs no response.
	}
}

// Guard returns a check for the admin listener's other routes, such as /metrics. The check reports
// whether the request's token has the role. If not, it has already sent the error response.
func (a *API) Guard(role control.Role) func(http.ResponseWriter, *http.Request) bool {
	return func(w http.ResponseWriter, r *http.Request) bool {
		_, ok := a.authorize(w, r, role)
		return ok
	}
}

// authorize returns the request's actor, and reports whether the actor has the role. If not, it has
// already sent the error response.
func (a *API) authorize(w http.ResponseWriter, r *http.Request, role control.Role) (control.Actor, bool) {
	actor, err := a.authenticate(r)
	if err == nil && !actor.Role.May(role) {
		const format = "this needs the role %s, and the token %s has the role %s"
		err = problemf(http.StatusForbidden, format, role, actor.Name, actor.Role)
	}
	if err != nil {
		a.fail(w, r, actor, err)
	}
	return actor, err == nil
}

func (a *API) authenticate(r *http.Request) (control.Actor, error) {
	token := authtoken.FromHeaders(r.Header)
	if a.Plane != nil {
		return a.Plane.Authenticate(r.Context(), token)
	}
	if !authtoken.Matches(token, a.Token) {
		const detail = "this node holds no control plane, and takes only its own admin token"
		return control.Actor{}, httperr.New(http.StatusUnauthorized, detail)
	}
	return control.Actor{Name: "admin", Role: control.Admin}, nil
}

// awaitOwnNode blocks until this node runs the latest change, for at most ownNodeTime. If the node
// refuses to run the change, awaitOwnNode returns the node's reason as a warning.
func (a *API) awaitOwnNode(c *call) (warnings []string) {
	if a.Await == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(c.Context(), ownNodeTime)
	defer cancel()
	if status := a.Await(ctx, a.Plane.LatestRevision()); status.Refusal != "" {
		return []string{status.Name + ": " + status.Refusal}
	}
	return nil
}
