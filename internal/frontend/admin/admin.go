// Package admin serves the control plane over HTTP.
package admin

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/gateway"
	"github.com/weirhq/weir/internal/limit/engine"
)

// ownNodeTime is the longest that a change waits for the node that took it.
const ownNodeTime = 2 * time.Second

// API needs Logger and Engine, and either Plane, or Token and Absent.
type API struct {
	Plane *control.Plane
	// On a node that holds no control plane, Token is its one admin's, and Absent says why.
	Token, Absent string
	Engine        *engine.Engine
	// Node is this one's name.
	Node string
	// Gateway is nil on a node without one.
	Gateway *gateway.Gateway
	Logger  *slog.Logger
	// Await returns once this node runs a revision, so that a caller's next request meets its change.
	Await func(ctx context.Context, revision int64) fleet.Status
	// Flush brings the plane up to date with this node. It may be nil.
	Flush func(context.Context)
}

// route is one of the API's. A nil answer with no error says that it has written its own.
type route struct {
	pattern string
	role    control.Role
	serve   func(*call) (any, error)
}

// Register adds every route.
func (a *API) Register(mux *http.ServeMux) {
	served := a.routes()
	if a.Plane == nil {
		served = a.nodeRoutes()
		for _, r := range a.planeRoutes() {
			mux.HandleFunc(r.pattern, func(w http.ResponseWriter, _ *http.Request) {
				send(w, &control.Refusal{Status: http.StatusNotFound, Detail: a.Absent})
			})
		}
	}
	for _, r := range served {
		mux.HandleFunc(r.pattern, func(w http.ResponseWriter, request *http.Request) {
			actor, ok := a.admit(w, request, r.role)
			if !ok {
				return
			}
			answer, err := r.serve(&call{Request: request, w: w, actor: actor})
			var body []byte
			if err == nil {
				body, err = json.Marshal(answer)
			}
			if err != nil {
				a.fail(w, request, actor, err)
			} else if answer != nil {
				w.Header().Set("Content-Type", "application/json")
				w.Header().Set("Cache-Control", "no-store")
				_, _ = w.Write(append(body, '\n')) // a caller that has gone needs no answer
			}
		})
	}
}

// Guard holds the listener's other routes to a role.
func (a *API) Guard(role control.Role) func(http.ResponseWriter, *http.Request) bool {
	return func(w http.ResponseWriter, r *http.Request) bool {
		_, ok := a.admit(w, r, role)
		return ok
	}
}

// admit answers a caller that it does not admit.
func (a *API) admit(w http.ResponseWriter, r *http.Request, role control.Role) (control.Actor, bool) {
	actor, err := a.authenticate(r)
	if err == nil && !actor.Role.May(role) {
		err = &control.Refusal{
			Status: http.StatusForbidden,
			Detail: fmt.Sprintf(
				"this needs the role %s, and the token %s has the role %s",
				role,
				actor.Name,
				actor.Role,
			),
		}
	}
	if err != nil {
		a.fail(w, r, actor, err)
	}
	return actor, err == nil
}

func (a *API) authenticate(r *http.Request) (control.Actor, error) {
	if a.Plane != nil {
		return a.Plane.Authenticate(r.Context(), authtoken.OrBearer(r.Header))
	}
	if !authtoken.Matches(authtoken.OrBearer(r.Header), a.Token) {
		return control.Actor{}, &control.Refusal{
			Status: http.StatusUnauthorized,
			Detail: "this node holds no control plane, and takes only its own admin token",
		}
	}
	return control.Actor{Name: "admin", Role: control.Admin}, nil
}

func (a *API) fail(w http.ResponseWriter, r *http.Request, actor control.Actor, err error) {
	refusal, refused := errors.AsType[*control.Refusal](err)
	if !refused {
		a.failUnexpectedly(w, r, err)
		return
	}
	if a.Plane != nil &&
		(r.Method != http.MethodGet || refusal.Status == http.StatusUnauthorized || refusal.Status == http.StatusForbidden) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), 10*time.Second)
		defer cancel()
		address, _, _ := net.SplitHostPort(r.RemoteAddr)
		a.Plane.Refused(ctx, actor, control.RefusedCall{Route: routeOf(r), Address: address, Refusal: refusal})
	}
	send(w, refusal)
}

// failUnexpectedly leaves the cause to the log, since it may name the database, and the caller may have no token.
func (a *API) failUnexpectedly(w http.ResponseWriter, r *http.Request, err error) {
	switch {
	case r.Context().Err() != nil:
		send(
			w,
			&control.Refusal{
				Status: http.StatusServiceUnavailable,
				Detail: "the call ended before it could be answered",
			},
		)
	case control.IsUnavailable(err):
		// Nodes call all the time, and log the outage themselves.
		if !strings.HasPrefix(r.URL.Path, "/v1/fleet/") {
			a.Logger.Error("database_failing", "route", r.Pattern, "error", err)
		}
		w.Header().Set("Retry-After", "1")
		send(
			w,
			&control.Refusal{
				Status: http.StatusServiceUnavailable,
				Detail: "the control plane's database is unavailable; its node's log has the cause",
			},
		)
	default:
		a.Logger.Error("admin_call_failed", "route", r.Pattern, "error", err)
		send(
			w,
			&control.Refusal{
				Status: http.StatusInternalServerError,
				Detail: "the node met an unexpected error; its log has the cause, as admin_call_failed",
			},
		)
	}
}

// routeOf fills in only numbers, since a secret typed in the wrong place must not reach the audit log.
func routeOf(r *http.Request) string {
	route := r.Pattern
	if route == "/" {
		return r.Method + " " + r.URL.Path // it is one of the decision API's fixed paths
	}
	for _, name := range []string{"version", "id"} {
		if _, err := strconv.ParseInt(r.PathValue(name), 10, 32); err == nil {
			route = strings.Replace(route, "{"+name+"}", r.PathValue(name), 1)
		}
	}
	return route
}

func send(w http.ResponseWriter, r *control.Refusal) {
	problem := httperr.New(r.Status, r.Detail)
	problem.Type = wire.AdminProblem
	problem.Errors = r.Problems
	problem.Send(w)
}

// settled waits for this node to run a change, and gives its refusal, if any, as a warning.
func (a *API) settled(c *call, err error) (warnings []string) {
	if err != nil || a.Await == nil {
		return nil
	}
	ctx, cancel := context.WithTimeout(c.Context(), ownNodeTime)
	defer cancel()
	if status := a.Await(ctx, a.Plane.LatestRevision()); status.Refusal != "" {
		return []string{status.Name + ": " + status.Refusal}
	}
	return nil
}
