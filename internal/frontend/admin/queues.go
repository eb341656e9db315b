package admin

import (
	"context"
	"errors"
	"net/http"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/gateway"
)

const maxReasonSize = 1000

// queueRoutes go to the broker, and so reach every node on it. A job's id lets one read its answer, so listing takes an editor.
func (a *API) queueRoutes() []route {
	pause := func(paused bool) func(*call) (any, error) {
		return a.withQueues(func(c *call) (any, error) {
			body := decode[struct {
				Reason string `json:"reason"`
			}](c, maxBodySize)
			c.checkReason(body.Reason)
			return unless(c, func(ctx context.Context) (gateway.QueueStatus, error) {
				return a.Gateway.PauseQueue(ctx, c.PathValue("route"), paused, c.actor.Name, body.Reason)
			})
		})
	}
	take := func(discard bool) func(*call) (any, error) {
		return a.withQueues(func(c *call) (any, error) {
			choice := decode[gateway.DeadJobsRequest](c, maxBodySize)
			c.checkReason(choice.Reason)
			if len(choice.IDs) == 0 || len(choice.IDs) > gateway.MaxJobs {
				c.refuse(http.StatusBadRequest, "give from 1 to %d ids", gateway.MaxJobs)
			}
			return unless(c, func(ctx context.Context) (gateway.DeadReceipt, error) {
				return a.Gateway.TakeDead(ctx, c.PathValue("route"), discard, c.actor.Name, choice)
			})
		})
	}
	return []route{
		{"GET /v1/queues", control.Viewer, a.withQueues(func(c *call) (any, error) {
			return map[string]any{"queues": a.Gateway.QueueStatuses(c.Context())}, nil
		})},
		{"POST /v1/queues/{route}/pause", control.Editor, pause(true)},
		{"POST /v1/queues/{route}/resume", control.Editor, pause(false)},
		{"GET /v1/queues/{route}/dead", control.Editor, a.withQueues(func(c *call) (any, error) {
			c.takes("after", "limit")
			after := c.count("after")
			limit := c.limit()
			return unless(c, func(ctx context.Context) (gateway.DeadPage, error) {
				return a.Gateway.DeadJobs(ctx, c.PathValue("route"), after, limit)
			})
		})},
		{"POST /v1/queues/{route}/redrive", control.Editor, take(false)},
		{"POST /v1/queues/{route}/discard", control.Admin, take(true)},
	}
}

func (c *call) checkReason(reason string) {
	if len(reason) > maxReasonSize {
		c.refuse(http.StatusBadRequest, "the reason is longer than %d bytes", maxReasonSize)
	}
}

func (a *API) withQueues(serve func(*call) (any, error)) func(*call) (any, error) {
	return a.withGateway(func(c *call) (any, error) {
		answer, err := serve(c)
		if errors.Is(err, gateway.ErrNoQueue) {
			c.refuse(http.StatusNotFound, "%v", err)
		} else if err != nil {
			c.refuse(http.StatusServiceUnavailable, "%v", err)
		}
		return answer, err
	})
}
