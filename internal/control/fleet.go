package control

import (
	"context"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/commands"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/denials"
	"github.com/weirhq/weir/internal/control/exemptions"
	"github.com/weirhq/weir/internal/control/nodes"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/rollout"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/traffic"
	"github.com/weirhq/weir/internal/control/usage"
	"github.com/weirhq/weir/internal/limit/decision"
)

// This file has the Plane's methods for nodes: their polls, their reports, and commands to them.

// Local returns the control plane as its own node uses it, with no token and no network.
func (p *Plane) Local() fleet.Control { return local{p} }

type local struct{ *Plane }

func (l local) Report(ctx context.Context, r fleet.Report) error {
	return l.Plane.Report(ctx, access.System, r)
}

// Watch returns what has changed since the state that a node already has, which c identifies. If
// nothing has, it blocks until something does, for at most c.Wait or 30 seconds.
func (p *Plane) Watch(ctx context.Context, c fleet.Cursor) (fleet.State, error) {
	return p.watchers.Watch(ctx, c)
}

// EndWaits makes every call to Watch, now and later, return without waiting. It is for a shutdown.
func (p *Plane) EndWaits() { p.watchers.EndWaits() }

// LatestRevision returns the last revision that this control plane has seen. It does no I/O.
func (p *Plane) LatestRevision() int64 { return p.watchers.Revision() }

// Report stores a node's report. Whatever the node has sent before is counted only once.
func (p *Plane) Report(ctx context.Context, actor Actor, r fleet.Report) error {
	r.Instance = db.StorableName(r.Instance)
	if r.Instance == "" {
		return refusal.Invalid.New("a report needs an instance")
	}
	// Accept the claim of a policy file only from the control plane's own node, since no other
	// node's file can be the source of truth.
	r.Status.HasFile = r.Status.HasFile && actor == access.System
	return p.change(ctx, actor, func(tx *state.Tx) error {
		nodes.Record(tx, &r)
		if s := r.Slice; s != nil && nodes.AcceptSlice(tx, r.Instance, s.Number) {
			traffic.Record(tx, s, r.Sent)
			denials.RecordIssuers(tx, s.Issuers)
			denials.Record(tx, s.Denials, p.options.denialsSize)
			rollout.RecordBurn(tx, s.Burn)
		}
		if r.Leaving {
			nodes.Remove(tx, r.Instance)
		}
		nodes.Prune(tx)
		rollout.RecordShadow(tx, r.Instance, r.Shadow)
		for _, e := range r.Events {
			if nodes.RecordEvent(tx, &e) {
				exemptions.CountUse(tx, e)
			}
		}
		usage.Record(tx, r.Usage)
		return nil
	})
}

// FleetStatus says which versions the nodes should run, and which they do run.
type FleetStatus struct {
	// Version is the enforced version.
	Version int64          `json:"version"`
	Rollout *fleet.Rollout `json:"rollout,omitempty"`
	// File is the path of the policy file, if that is the source of truth.
	File string `json:"file,omitempty"`
	// Open lists the latest versions that await review or promotion.
	Open []Version `json:"open"`
	// Shadow sums all nodes' counts of how the candidate's decisions differed from the enforced
	// version's, since the candidate was last put in shadow.
	Shadow *decision.Comparison `json:"shadow,omitempty"`
	// Guard is how much of its error budget the canary has used. It is nil unless there is a canary
	// with an error budget.
	Guard *Guard `json:"guard,omitempty"`
	// Burned is the last canary that was rolled back for spending its error budget. The next
	// promotion clears it.
	Burned *Burned      `json:"burned,omitempty"`
	Nodes  []NodeStatus `json:"nodes"`
}

// Status returns the state of the rollout and of the nodes, as last reported. It contacts no node.
func (p *Plane) Status(ctx context.Context) (FleetStatus, error) {
	return query(ctx, p, func(tx *state.Tx) (FleetStatus, error) {
		return FleetStatus{
			Version: tx.Enforced,
			Rollout: tx.Rollout,
			File:    p.options.File,
			Open:    p.versions(tx).Open(),
			Shadow:  rollout.ShadowTotals(tx),
			Guard:   rollout.ReadGuard(tx),
			Burned:  tx.Burned,
			Nodes:   nodes.List(tx),
		}, nil
	})
}

// Nodes returns each node's whole last report, by name. It contacts no node.
func (p *Plane) Nodes(ctx context.Context) ([]NodeDetail, error) {
	return query(ctx, p, func(tx *state.Tx) ([]NodeDetail, error) { return nodes.ListDetails(tx), nil })
}

// Forced returns the operators' overrides of routes and breakers that are in effect.
func (p *Plane) Forced(ctx context.Context) ([]fleet.Force, error) {
	return query(ctx, p, func(tx *state.Tx) ([]fleet.Force, error) {
		return append([]fleet.Force{}, tx.Forces...), nil
	})
}

// Force holds a route or a breaker in one state on every node's gateway, in place of any earlier
// force. It is meant for emergencies, so it needs no approval. The argument own names the routes
// and upstreams of this node's gateway.
func (p *Plane) Force(ctx context.Context, actor Actor, r ForceRequest, own fleet.GatewayNames) (fleet.Force, error) {
	if err := r.Check(); err != nil {
		return fleet.Force{}, err
	}
	return update(ctx, p, actor, func(tx *state.Tx) (fleet.Force, error) { return commands.Force(tx, r, own) })
}

// Reset stores and returns a command for every node to empty a counter. It does not wait for the
// nodes. The argument denial identifies the denial that led to the reset, or is zero.
func (p *Plane) Reset(
	ctx context.Context, actor Actor, counter decision.Counter, denial decision.ID, reason string,
) (fleet.Reset, error) {
	if err := refusal.CheckReason(reason); err != nil {
		return fleet.Reset{}, err
	}
	return update(ctx, p, actor, func(tx *state.Tx) (fleet.Reset, error) {
		return commands.Reset(tx, counter, denial, reason)
	})
}
