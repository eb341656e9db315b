package queueing

import (
	"cmp"
	"maps"
	"slices"

	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/gateway/upstream"
)

// stateNoUpstream is the state of a queue whose jobs have nowhere to go.
const stateNoUpstream = "no_upstream"

// target says where a queue's jobs go under one Table. It never changes.
type target struct {
	table *Table
	// route has the upstream. It is nil if the upstream is not known, or differs from job to job.
	route *routing.Route
	// settings have the pace, and say which responses are final and how much of them is kept.
	settings *config.Queue

	// checksJobs says that route gets only the jobs that it matches, since the queue's name may
	// have been another route's when they were accepted.
	checksJobs bool
	// former delivers to a retired queue's recorded upstream, where checksJobs is set. It may be
	// nil.
	former *routing.Route

	isRetired bool
	// successor is the route with a queue that has taken over a retired queue's requests, or nil.
	// The two queues share its pace.
	successor *routing.Route
	// isUnrecorded says that the queue has no routeRecord, so that each job is routed like a new
	// request.
	isUnrecorded bool
}

// blockedBy returns the state that keeps this node from delivering, or "" if nothing does.
func (t *target) blockedBy() string {
	r := t.route
	if t.isUnrecorded {
		r = t.successor
	}
	switch {
	case r == nil && t.isUnrecorded:
		return ""
	case r == nil:
		return stateNoUpstream
	case r.Fallbacks.Forced():
		return "forced"
	case r.Origin.Circuit.RetryAfter() > 0:
		return "breaker_open"
	}
	return ""
}

// setSuccessor makes r the successor, unless r is nil or has no queue.
func (t *target) setSuccessor(r *routing.Route) {
	if r != nil && r.Queue != nil {
		t.successor = r
		t.settings = r.Queue
	}
}

// isSucceededBy reports whether r, a route with a queue, has taken over a retired queue's requests.
func (t *target) isSucceededBy(r *routing.Route) bool {
	if t.successor != nil {
		return t.successor.Name == r.Name
	}
	return t.isUnrecorded && len(t.table.live) == 1
}

// retiredTarget decides where a retired queue's jobs go, from the routeRecord in its label. They go
// to the route that has inherited its requests, or else to its recorded upstream. The manager's
// lock must be held.
func (q *Queue) retiredTarget(t *Table, label string) *target {
	to := &target{table: t, isRetired: true}
	record := decodeRouteRecord(label)
	if record == nil {
		// The route's pace is not known, so the jobs go slowly until a successor is found.
		cautious := routeRecord{Rate: "10/s", Concurrency: 1, MaxAnswer: 64 << 10}
		to.isUnrecorded = true
		to.settings = cautious.queueSettings()
		to.setSuccessor(q.matchedRoute(t.routes))
		return to
	}
	to.settings = record.queueSettings()
	var recorded *routing.Route
	origin := q.upstreamIn(t.routes, record.Upstream)
	if origin == nil {
		origin = q.removedUpstream(record.Upstream)
	}
	if origin != nil {
		recorded = routing.Detached(q.name, origin, record.CallTime)
	}
	if heir := q.heirIn(t.routes, record); heir != nil {
		to.route = heir
		to.setSuccessor(heir)
		// Another gateway's queue needs no check, since its heir is always at the recorded address.
		to.checksJobs = q.isOwn()
		to.former = recorded
		return to
	}
	to.route = recorded
	if matched := q.matchedRoute(t.routes); matched != nil && matched.Origin == origin {
		to.route = matched
		to.setSuccessor(matched)
	}
	return to
}

// isOwn reports whether the queue is known to come from this gateway's file. On a shared broker it
// may be another gateway's, whose names mean other things.
func (q *Queue) isOwn() bool { return q.lastOrigin != nil || !q.IsShared() }

// heirIn returns the route that takes the same requests as the recorded one, or else the route with
// the queue's name, or nil.
func (q *Queue) heirIn(routes *routing.Table, record *routeRecord) *routing.Route {
	var sameMatch, sameName *routing.Route
	for _, r := range routes.Routes {
		// A model route meters its calls, which a delivery would bypass.
		if r.LLM != nil || !q.isOwn() && upstreamRecordOf(r.Upstream).Address != record.Upstream.Address {
			continue
		}
		if r.Name == q.name {
			sameName = r
		}
		if sameMatch == nil && r.Match == record.Match {
			sameMatch = r
		}
	}
	return cmp.Or(sameMatch, sameName)
}

// upstreamIn finds the recorded upstream in the table, by its name or else by its address. It
// returns nil if the table does not have it.
func (q *Queue) upstreamIn(routes *routing.Table, record upstreamRecord) *upstream.Upstream {
	var renamed *upstream.Upstream
	for _, u := range routes.Upstreams {
		candidate := upstreamRecordOf(u.Upstream)
		isAtAddress := candidate.Address == record.Address
		if u.Name == record.Name && (isAtAddress || q.isOwn()) {
			return u
		}
		// Two upstreams at one address may be two accounts.
		isSameAccount := candidate.IsWhole && record.IsWhole || q.lastOrigin != nil && haveSameSettings(u, q.lastOrigin)
		if renamed == nil && isAtAddress && isSameAccount {
			renamed = u
		}
	}
	return renamed
}

func haveSameSettings(a, b *upstream.Upstream) bool {
	return a.Settings == b.Settings && maps.EqualFunc(a.Headers, b.Headers, slices.Equal)
}

// removedUpstream returns an upstream that the file no longer has: as this node last had it, or
// else rebuilt from its record. It returns nil if the record lacks something that a call needs.
func (q *Queue) removedUpstream(record upstreamRecord) *upstream.Upstream {
	for _, u := range []*upstream.Upstream{q.lastOrigin, q.rebuiltOrigin} {
		if u != nil && upstreamRecordOf(u.Upstream) == record {
			return u
		}
	}
	if !record.IsWhole {
		return nil
	}
	settings, err := record.settings()
	if err == nil {
		q.rebuiltOrigin, err = upstream.New(settings, nil, q.manager.observers)
	}
	if err != nil {
		q.logFault(err)
		return nil
	}
	return q.rebuiltOrigin
}

// matchedRoute returns the route with a queue that one of the jobs was found to match, or nil.
func (q *Queue) matchedRoute(routes *routing.Table) *routing.Route {
	if name := q.matched.Load(); name != nil {
		return routes.Route(*name)
	}
	return nil
}
