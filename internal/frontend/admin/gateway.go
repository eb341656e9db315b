package admin

import (
	"context"
	"net/http"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/control"
)

// Gateway is what the admin API needs of the node's gateway. It must be safe for concurrent use.
type Gateway interface {
	// Status returns the gateway's counts and the state of its upstreams, without I/O.
	Status() gatewayapi.Status
	// Names returns the names of the routes and the upstreams.
	Names() fleet.GatewayNames
	// Purge deletes cached responses. An error means that the request is invalid.
	Purge(ctx context.Context, actor string, p gatewayapi.Purge) (gatewayapi.Receipt, error)
	// AddIDs adds IDs to a route's filter. An error means that the request is invalid.
	AddIDs(ctx context.Context, ids gatewayapi.NewIDs) (gatewayapi.Receipt, error)
	// QueueStatuses asks the broker for the state of every queue.
	QueueStatuses(ctx context.Context) []gatewayapi.QueueStatus
	// PauseQueue pauses or resumes delivery from a route's queue, on every node.
	PauseQueue(ctx context.Context, route string, paused bool, actor, reason string) (gatewayapi.QueueStatus, error)
	// DeadJobs returns a page of a route's dead jobs.
	DeadJobs(ctx context.Context, route string, after int64, limit int) (gatewayapi.DeadPage, error)
	// TakeDead queues the chosen dead jobs again, or discards them.
	TakeDead(
		ctx context.Context, route string, discard bool, actor string, choice gatewayapi.DeadJobsRequest,
	) (gatewayapi.DeadReceipt, error)
}

// withGateway wraps a handler that needs this node's gateway. It responds with 404 on a node that
// has none, and turns the gateway's errors into 400 responses.
func (a *API) withGateway(serve handler) handler {
	return func(c *call) (any, error) {
		if a.Gateway == nil {
			const detail = "this node runs no gateway; pass --admin with the admin address of one that does"
			return nil, httperr.New(http.StatusNotFound, detail)
		}
		result, err := serve(c)
		if err != nil {
			c.refuse(http.StatusBadRequest, "%v", err)
		}
		return result, c.err
	}
}

func (a *API) gatewayStatus(*call) (any, error) { return a.Gateway.Status(), nil }

func (a *API) purge(c *call) (any, error) {
	purge := decode[gatewayapi.Purge](c, maxBodySize)
	return queryIfValid(c, func(ctx context.Context) (gatewayapi.Receipt, error) {
		return a.Gateway.Purge(ctx, c.actor.Name, purge)
	})
}

func (a *API) addIDs(c *call) (any, error) {
	ids := decode[gatewayapi.NewIDs](c, maxBodySize)
	return queryIfValid(c, func(ctx context.Context) (gatewayapi.Receipt, error) { return a.Gateway.AddIDs(ctx, ids) })
}

func (a *API) forces(c *call) (any, error) { return listAs("forces")(a.Plane.Forced(c.Context())) }

func (a *API) force(ctx context.Context, actor control.Actor, r control.ForceRequest) (fleet.Force, error) {
	var names fleet.GatewayNames
	if a.Gateway != nil {
		names = a.Gateway.Names()
	}
	return a.Plane.Force(ctx, actor, r, names)
}
