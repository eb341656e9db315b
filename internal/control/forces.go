package control

import (
	"cmp"
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/yamlfile"
)

const (
	longestForce = 24 * time.Hour
	maxForces    = 100
)

// ForceRequest names a route or an upstream.
type ForceRequest struct {
	Route    string            `json:"route,omitempty"`
	Upstream string            `json:"upstream,omitempty"`
	State    fleet.ForcedState `json:"state"`
	Seconds  int64             `json:"seconds,omitempty"`
	Reason   string            `json:"reason,omitempty"`
}

func forceSubject(f fleet.Force) string {
	if f.Route != "" {
		return "route " + f.Route
	}
	return "upstream " + f.Upstream
}

func (r ForceRequest) check() error {
	switch {
	case (r.Route == "") == (r.Upstream == ""):
		return invalid("name one route, or one upstream")
	case r.State == fleet.Auto && r.Seconds != 0:
		return invalid("the state auto lasts, and takes no time")
	case r.State == fleet.Auto:
		return checkText("reason", r.Reason, maxReasonSize)
	case r.Route != "" && r.State != fleet.Degraded:
		return invalid("a route's state is degraded or auto")
	case r.Upstream != "" && r.State != fleet.Open && r.State != fleet.Closed:
		return invalid("a breaker's state is open, closed or auto")
	case r.Seconds < 1 || r.Seconds > int64(longestForce/time.Second):
		return invalid("a force must end: give it from a second to 24 hours")
	}
	return checkReason(r.Reason)
}

// Forced lists the forces that hold.
func (p *Plane) Forced(ctx context.Context) (all []fleet.Force, err error) {
	err = p.read(ctx, func(t *tx) error {
		all = append([]fleet.Force{}, t.Forces...)
		return nil
	})
	return all, err
}

// Force holds a part of every node's gateway in a state, in place of any earlier force.
// It needs no approval, being for an emergency. own has the names of this node's gateway.
func (p *Plane) Force(
	ctx context.Context,
	actor Actor,
	r ForceRequest,
	own fleet.GatewayNames,
) (f fleet.Force, err error) {
	if err := r.check(); err != nil {
		return f, err
	}
	err = p.change(ctx, actor, func(t *tx) error {
		f = fleet.Force{Route: r.Route, Upstream: r.Upstream, State: r.State, Reason: r.Reason, Author: actor.Name}
		others := slices.DeleteFunc(
			slices.Clone(t.Forces),
			func(old fleet.Force) bool { return forceSubject(old) == forceSubject(f) },
		)
		if len(others) == len(t.Forces) {
			if err := t.checkNewForce(f, own); err != nil {
				return err
			}
		}
		t.Forces = others
		if f.State == fleet.Auto {
			t.audit("force_ended", forceSubject(f), details{"reason": f.Reason})
		} else {
			f.Expires = t.at.Add(time.Duration(r.Seconds) * time.Second)
			t.Forces = append(t.Forces, f)
			t.audit("force_set", forceSubject(f), details{"state": f.State, "reason": f.Reason, "expires": f.Expires})
		}
		t.released()
		return nil
	})
	return f, err
}

// checkNewForce refuses a slip in a name, which would leave an operator thinking that the force holds.
func (t *tx) checkNewForce(f fleet.Force, names fleet.GatewayNames) error {
	for _, n := range t.nodes() {
		if n.Gateway != nil {
			names.Routes, names.Upstreams = slices.Concat(
				names.Routes,
				n.Gateway.Routes,
			), slices.Concat(
				names.Upstreams,
				n.Gateway.Upstreams,
			)
		}
	}
	kind := map[bool]string{true: "route", false: "upstream"}[f.Route != ""]
	name := cmp.Or(f.Route, f.Upstream)
	known := slices.Compact(
		slices.Sorted(slices.Values(map[string][]string{"route": names.Routes, "upstream": names.Upstreams}[kind])),
	)
	switch {
	case len(known) == 0:
		return refusal(http.StatusNotFound, "no node of this control plane runs a gateway")
	case !slices.Contains(known, name):
		return refusal(
			http.StatusNotFound,
			"no gateway has the %s %.64q; %s",
			kind,
			name,
			yamlfile.Suggest(name, known),
		)
	case f.State == fleet.Auto:
		return conflict("%s is not forced", forceSubject(f))
	case len(t.Forces) >= maxForces:
		return conflict("%d forces hold; end some", maxForces)
	}
	return nil
}

func (t *tx) expireForces() {
	t.Forces = slices.DeleteFunc(t.Forces, func(f fleet.Force) bool {
		if f.Expires.After(t.at) {
			return false
		}
		t.audit("force_expired", forceSubject(f), details{"state": f.State, "expires": f.Expires})
		return true
	})
}
