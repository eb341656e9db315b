package admin

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/frontend/admin/advice"
)

// problemf returns a Problem whose detail is formatted as by fmt.Sprintf.
func problemf(status int, format string, args ...any) httperr.Problem {
	return httperr.New(status, fmt.Sprintf(format, args...))
}

// statusOf returns the HTTP status for a kind of refusal.
func statusOf(kind refusal.Kind) int {
	switch kind {
	case refusal.Invalid:
		return http.StatusBadRequest
	case refusal.Unauthenticated:
		return http.StatusUnauthorized
	case refusal.Forbidden:
		return http.StatusForbidden
	case refusal.NotFound:
		return http.StatusNotFound
	case refusal.Conflict:
		return http.StatusConflict
	}
	return http.StatusInternalServerError
}

// problemOf returns the response for an error that is meant for the caller: a refusal by the
// control plane, or a Problem. It returns false for any other error.
func problemOf(err error) (httperr.Problem, bool) {
	refused, ok := errors.AsType[*control.Refusal](err)
	if !ok {
		return errors.AsType[httperr.Problem](err)
	}
	problem := httperr.New(statusOf(refused.Kind), advice.Describe(refused))
	problem.Errors = refused.Problems
	return problem, true
}

// fail sends the response for err. It audits each refusal, except for a mistake in a GET request by
// an authorized caller.
func (a *API) fail(w http.ResponseWriter, r *http.Request, actor control.Actor, err error) {
	problem, ok := problemOf(err)
	if !ok {
		a.failUnexpectedly(w, r, err)
		return
	}
	lacksAccess := problem.Status == http.StatusUnauthorized || problem.Status == http.StatusForbidden
	if a.Plane != nil && (r.Method != http.MethodGet || lacksAccess) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(r.Context()), 10*time.Second)
		defer cancel()
		address, _, _ := net.SplitHostPort(r.RemoteAddr)
		refused := control.RefusedCall{Route: routeOf(r), Address: address, Status: problem.Status, Why: problem.Detail}
		a.Plane.Refused(ctx, actor, refused)
	}
	send(w, problem)
}

// failUnexpectedly responds to an error that is not a refusal. The cause goes only to the log,
// since it may name the database, and the caller may have no token.
func (a *API) failUnexpectedly(w http.ResponseWriter, r *http.Request, err error) {
	switch {
	case r.Context().Err() != nil:
		send(w, httperr.New(http.StatusServiceUnavailable, "the call ended before it could be answered"))
	case control.IsUnavailable(err):
		// Do not log the failed calls of nodes, which call all the time and log the outage
		// themselves.
		if !strings.HasPrefix(r.URL.Path, "/v1/fleet/") {
			a.Logger.Error("database_failing", "route", r.Pattern, "error", err)
		}
		w.Header().Set("Retry-After", "1")
		const detail = "the control plane's database is unavailable; its node's log has the cause"
		send(w, httperr.New(http.StatusServiceUnavailable, detail))
	default:
		a.Logger.Error("admin_call_failed", "route", r.Pattern, "error", err)
		const detail = "the node met an unexpected error; its log has the cause, as admin_call_failed"
		send(w, httperr.New(http.StatusInternalServerError, detail))
	}
}

// routeOf names a request's route for the audit log. It fills in only the path's numbers, since a
// secret that was typed in the wrong place must not reach the log.
func routeOf(r *http.Request) string {
	route := r.Pattern
	if route == "/" {
		return r.Method + " " + r.URL.Path // This is one of the decision API's fixed paths.
	}
	for _, name := range []string{"version", "id"} {
		if _, err := strconv.ParseInt(r.PathValue(name), 10, 32); err == nil {
			route = strings.Replace(route, "{"+name+"}", r.PathValue(name), 1)
		}
	}
	return route
}

// send writes an error response. It sets the problem's type, by which clients tell the admin API
// from other servers.
func send(w http.ResponseWriter, problem httperr.Problem) {
	problem.Type = wire.AdminProblem
	problem.Send(w)
}
