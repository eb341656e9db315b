package gateway

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/gateway/queueing"
)

// Status returns what the gateway has done since it started, and the last known state of its
// upstreams and caches. It does no I/O, but waits for a Load in progress.
func (g *Gateway) Status() gatewayapi.Status {
	t := g.table.Load()
	s := gatewayapi.Status{SharedCache: g.caches.SharedState(), Forces: []fleet.Force{}}
	g.mu.Lock()
	for _, f := range g.forces {
		if time.Until(f.Expires) > 0 {
			s.Forces = append(s.Forces, f)
		}
	}
	g.mu.Unlock()
	for _, r := range t.routes.Routes {
		status := gatewayapi.RouteStatus{
			Name:      r.Name,
			Upstream:  r.Origin.Name,
			Answers:   r.Tally.BySource(),
			Fallbacks: r.Tally.ByCause(),
		}
		if cache := t.caches.Cache(r.Name); cache != nil {
			cache.Report(&status)
		}
		s.Routes = append(s.Routes, status)
	}
	for _, u := range t.routes.Upstreams {
		s.Upstreams = append(s.Upstreams, u.Status())
	}
	return s
}

// Names returns the names of the routes and the upstreams.
func (g *Gateway) Names() (names fleet.GatewayNames) {
	routes := g.table.Load().routes
	for _, r := range routes.Routes {
		names.Routes = append(names.Routes, r.Name)
	}
	for _, u := range routes.Upstreams {
		names.Upstreams = append(names.Upstreams, u.Name)
	}
	return names
}

// SetForces replaces the list of the states that operators have forced on routes and breakers. The
// forces take effect at once, and hold across reloads until they expire.
func (g *Gateway) SetForces(forces []fleet.Force) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.forces = forces
	g.table.Load().routes.Force(forces)
}

// Purge deletes cache entries from every node that shares this node's Redis, and logs that actor
// did so. It may block on Redis. An error means that the request is faulty, and that nothing was
// deleted.
func (g *Gateway) Purge(ctx context.Context, actor string, p gatewayapi.Purge) (gatewayapi.Receipt, error) {
	return g.table.Load().caches.Purge(ctx, actor, p)
}

// AddIDs adds ids to a route's valid_ids filter on every node that shares this node's Redis. It may
// block on Redis. An error means that the request is faulty.
func (g *Gateway) AddIDs(ctx context.Context, n gatewayapi.NewIDs) (gatewayapi.Receipt, error) {
	return g.table.Load().caches.AddIDs(ctx, n)
}

// QueueStatuses returns the status of each route's queue, and then of each removed route's queue
// that still has jobs, dead or not. It blocks on the broker.
func (g *Gateway) QueueStatuses(ctx context.Context) []gatewayapi.QueueStatus {
	return queueing.Admin{Manager: g.queues}.Statuses(ctx)
}

// PauseQueue pauses or resumes a route's queue on every node, together with the queues of removed
// routes whose requests the route has taken over, and returns the new status. It blocks on the
// broker, and fails with gatewayapi.ErrNoQueue if there is no such queue.
func (g *Gateway) PauseQueue(
	ctx context.Context,
	route string,
	paused bool,
	actor, reason string,
) (gatewayapi.QueueStatus, error) {
	return queueing.Admin{Manager: g.queues}.Pause(ctx, route, paused, actor, reason)
}

// DeadJobs returns up to limit of a queue's dead jobs, oldest first. after is the Next of the page
// before, or 0. It blocks on the broker, and fails with gatewayapi.ErrNoQueue if there is no such
// queue.
func (g *Gateway) DeadJobs(ctx context.Context, route string, after int64, limit int) (gatewayapi.DeadPage, error) {
	return queueing.Admin{Manager: g.queues}.DeadJobs(ctx, route, after, limit)
}

// TakeDead queues the chosen dead jobs again, or deletes them if discard is set. It blocks on the
// broker, and fails with gatewayapi.ErrNoQueue if there is no such queue. After any other error,
// the receipt counts the jobs that were done before it.
func (g *Gateway) TakeDead(
	ctx context.Context,
	route string,
	discard bool,
	actor string,
	choice gatewayapi.DeadJobsRequest,
) (gatewayapi.DeadReceipt, error) {
	return queueing.Admin{Manager: g.queues}.TakeDead(ctx, route, discard, actor, choice)
}
