package admin

import (
	"context"
	"net/http"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/gateway"
)

// gatewayRoutes are the node's own, and need no control plane.
func (a *API) gatewayRoutes() []route {
	return append([]route{
		{"GET /v1/gateway", control.Viewer, a.withGateway(func(*call) (any, error) { return a.Gateway.Status(), nil })},
		{"POST /v1/gateway/purge", control.Editor, a.withGateway(func(c *call) (any, error) {
			purge := decode[gateway.Purge](c, maxBodySize)
			return unless(
				c,
				func(ctx context.Context) (gateway.Receipt, error) { return a.Gateway.Purge(ctx, c.actor.Name, purge) },
			)
		})},
		{"POST /v1/gateway/ids", control.Editor, a.withGateway(func(c *call) (any, error) {
			ids := decode[gateway.NewIDs](c, maxBodySize)
			return unless(c, func(ctx context.Context) (gateway.Receipt, error) { return a.Gateway.AddIDs(ctx, ids) })
		})},
	}, a.queueRoutes()...)
}

func (a *API) withGateway(serve func(*call) (any, error)) func(*call) (any, error) {
	return func(c *call) (any, error) {
		if a.Gateway == nil {
			return nil, &control.Refusal{
				Status: http.StatusNotFound,
				Detail: "this node runs no gateway; pass --admin with the admin address of one that does",
			}
		}
		answer, err := serve(c)
		if err != nil && c.err == nil {
			c.refuse(http.StatusBadRequest, "%v", err)
		}
		return answer, c.err
	}
}

func (a *API) force(ctx context.Context, actor control.Actor, r control.ForceRequest) (fleet.Force, error) {
	return a.Plane.Force(ctx, actor, r, a.Gateway.Names())
}
