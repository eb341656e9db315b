package admin

import (
	"context"
	"errors"
	"net/http"

	"github.com/weirhq/weir/internal/api/gatewayapi"
)

// This file has the handlers for a gateway's queues. They act on the broker, and so reach every
// node that shares the broker.

// withQueues is like withGateway, but responds with 404 for a route that has no queue, and with 503
// for any other error from the gateway.
func (a *API) withQueues(serve handler) handler {
	return a.withGateway(func(c *call) (any, error) {
		result, err := serve(c)
		if errors.Is(err, gatewayapi.ErrNoQueue) {
			c.refuse(http.StatusNotFound, "%v", err)
		} else if err != nil {
			c.refuse(http.StatusServiceUnavailable, "%v", err)
		}
		return result, err
	})
}

func (a *API) queues(c *call) (any, error) {
	return map[string]any{"queues": a.Gateway.QueueStatuses(c.Context())}, nil
}

// setPaused returns the handler that pauses a queue, or the handler that resumes it.
func (a *API) setPaused(paused bool) handler {
	type request struct {
		Reason string `json:"reason"`
	}
	return func(c *call) (any, error) {
		reason := decode[request](c, maxBodySize).Reason
		c.checkReason(reason)
		return queryIfValid(c, func(ctx context.Context) (gatewayapi.QueueStatus, error) {
			return a.Gateway.PauseQueue(ctx, c.PathValue("route"), paused, c.actor.Name, reason)
		})
	}
}

func (a *API) deadJobs(c *call) (any, error) {
	c.allowParams("after", "limit")
	after := c.count("after")
	limit := c.limit()
	return queryIfValid(c, func(ctx context.Context) (gatewayapi.DeadPage, error) {
		return a.Gateway.DeadJobs(ctx, c.PathValue("route"), after, limit)
	})
}

// takeDead returns the handler that discards dead jobs, or the handler that queues them again.
func (a *API) takeDead(discard bool) handler {
	return func(c *call) (any, error) {
		request := decode[gatewayapi.DeadJobsRequest](c, maxBodySize)
		c.checkReason(request.Reason)
		if len(request.IDs) == 0 || len(request.IDs) > gatewayapi.MaxJobs {
			c.refuse(http.StatusBadRequest, "give from 1 to %d ids", gatewayapi.MaxJobs)
		}
		return queryIfValid(c, func(ctx context.Context) (gatewayapi.DeadReceipt, error) {
			return a.Gateway.TakeDead(ctx, c.PathValue("route"), discard, c.actor.Name, request)
		})
	}
}
