// Package commands stores the short-lived commands that an operator sends to every node. A force
// holds a gateway's route or breaker in one state, and a reset empties one counter. Both are kept
// in the state.Head, and need no approval.
package commands

import (
	"cmp"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/nodes"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
)

const (
	longestForce = 24 * time.Hour
	maxForces    = 100
)

// ForceRequest asks to force either one route or one upstream's breaker.
type ForceRequest struct {
	Route    string `json:"route,omitempty"`
	Upstream string `json:"upstream,omitempty"`
	// State is the state to hold. The state fleet.Auto ends a force.
	State fleet.ForcedState `json:"state"`
	// Seconds is how long the force lasts. It must be 0 for fleet.Auto.
	Seconds int64  `json:"seconds,omitempty"`
	Reason  string `json:"reason,omitempty"`
}

// Check refuses a request whose fields do not fit together. It needs no database.
func (r ForceRequest) Check() error {
	switch {
	case (r.Route == "") == (r.Upstream == ""):
		return refusal.Invalid.New("name one route, or one upstream")
	case r.State == fleet.Auto && r.Seconds != 0:
		return refusal.Invalid.New("the state auto lasts, and takes no time")
	case r.State == fleet.Auto:
		return refusal.CheckOptionalReason(r.Reason)
	case r.Route != "" && r.State != fleet.Degraded:
		return refusal.Invalid.New("a route's state is degraded or auto")
	case r.Upstream != "" && r.State != fleet.Open && r.State != fleet.Closed:
		return refusal.Invalid.New("a breaker's state is open, closed or auto")
	case r.Seconds < 1 || r.Seconds > int64(longestForce/time.Second):
		return refusal.Invalid.New("a force must end: give it from a second to 24 hours")
	}
	return refusal.CheckReason(r.Reason)
}

// subjectOf names what a force applies to, as the audit log does.
func subjectOf(f fleet.Force) string {
	if f.Route != "" {
		return "route " + f.Route
	}
	return "upstream " + f.Upstream
}

// Force sets, replaces or ends an operator's override of a route's or a breaker's state. The
// request must have passed ForceRequest.Check. The argument own names the routes and upstreams of
// this node's gateway, which may not have reported them yet.
func Force(tx *state.Tx, r ForceRequest, own fleet.GatewayNames) (fleet.Force, error) {
	f := fleet.Force{Route: r.Route, Upstream: r.Upstream, State: r.State, Reason: r.Reason, Author: tx.Actor.Name}
	subject := subjectOf(f)
	hasSameSubject := func(old fleet.Force) bool { return subjectOf(old) == subject }
	others := slices.DeleteFunc(slices.Clone(tx.Forces), hasSameSubject)
	if len(others) == len(tx.Forces) {
		if err := checkNewForce(tx, f, own); err != nil {
			return f, err
		}
	}
	tx.Forces = others
	if f.State == fleet.Auto {
		tx.Audit("force_ended", subject, audit.Details{"reason": f.Reason})
	} else {
		f.Expires = tx.Now.Add(time.Duration(r.Seconds) * time.Second)
		tx.Forces = append(tx.Forces, f)
		tx.Audit("force_set", subject, audit.Details{"state": f.State, "reason": f.Reason, "expires": f.Expires})
	}
	tx.Release()
	return f, nil
}

// checkNewForce checks a force on a route or an upstream that is not forced now. It refuses a name
// that no gateway has, since a typo would leave an operator thinking that the force holds.
func checkNewForce(tx *state.Tx, f fleet.Force, names fleet.GatewayNames) error {
	for _, n := range nodes.List(tx) {
		if n.Gateway != nil {
			names.Routes = slices.Concat(names.Routes, n.Gateway.Routes)
			names.Upstreams = slices.Concat(names.Upstreams, n.Gateway.Upstreams)
		}
	}
	kind := "upstream"
	known := names.Upstreams
	if f.Route != "" {
		kind = "route"
		known = names.Routes
	}
	known = slices.Compact(slices.Sorted(slices.Values(known)))
	name := cmp.Or(f.Route, f.Upstream)
	switch {
	case len(known) == 0:
		return refusal.NotFound.New("no node of this control plane runs a gateway")
	case !slices.Contains(known, name):
		return refusal.NotFound.New("no gateway has the %s %.64q; %s", kind, name, yamlfile.Suggest(name, known))
	case f.State == fleet.Auto:
		return refusal.Conflict.New("%s is not forced", subjectOf(f))
	case len(tx.Forces) >= maxForces:
		return refusal.Conflict.New("%d forces hold; end some", maxForces)
	}
	return nil
}

// ExpireForces ends the forces whose time is up.
func ExpireForces(tx *state.Tx) {
	tx.Forces = slices.DeleteFunc(tx.Forces, func(f fleet.Force) bool {
		if f.Expires.After(tx.Now) {
			return false
		}
		tx.Audit("force_expired", subjectOf(f), audit.Details{"state": f.State, "expires": f.Expires})
		return true
	})
}
