package admin

import (
	"context"
	"net/http"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/control"
)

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
	return a.Plane.Force(ctx, actor, r, a.Gateway.Names())
}
