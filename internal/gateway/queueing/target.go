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
	// route is the route through which jobs are delivered. It is nil if the upstream is not known,
	// or differs from job to job.
	route *routing.Route
	// settings give the delivery rate and concurrency, the statuses that end a job, and how much of
	// a response is kept.
	settings *config.Queue

	// checksJobs is true if route gets only the jobs that it matches, since the queue's name may
	// have been another route's when they were accepted.
	checksJobs bool
	// former leads to the upstream that a removed route had, for the jobs that route does not
	// match. It is used only if checksJobs is set, and may be nil.
	former *routing.Route

	isRetired bool
	// successor is the route with a queue that has taken over a removed route's requests, or nil.
	// The old queue and the new one share the successor's rate and concurrency.
	successor *routing.Route
	// isUnrecorded is true if no description of the removed route is stored with the queue, so that
	// each job is routed like a new request.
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

// setSuccessor records that r has taken over the removed route's requests, and adopts r's queue
// settings. It does nothing if r is nil or has no queue.
func (t *target) setSuccessor(r *routing.Route) {
	if r != nil && r.Queue != nil {
		t.successor = r
		t.settings = r.Queue
	}
}

// isSucceededBy reports whether r, a route with a queue, has taken over the requests of the removed
// route whose queue this is.
func (t *target) isSucceededBy(r *routing.Route) bool {
	if t.successor != nil {
		return t.successor.Name == r.Name
	}
	return t.isUnrecorded && len(t.table.live) == 1
}

// retiredTarget decides where the jobs of a removed route go, from the routeRecord in the queue's
// label. They go to the route that has replaced it, or else to its recorded upstream. The manager's
// lock must be held.
func (q *Queue) retiredTarget(t *Table, label string) *target {
	to := &target{table: t, isRetired: true}
	record := decodeRouteRecord(label)
	if record == nil {
		// The route's pace is not known, so the jobs go slowly until a route is found that has
		// taken over its requests.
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
	if replacement := q.replacementIn(t.routes, record); replacement != nil {
		to.route = replacement
		to.setSuccessor(replacement)
		// The jobs of another gateway's queue need no check, since only a route to the recorded
		// address counts as its replacement.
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

// replacementIn returns the route that has replaced a removed one: the route that matches the same
// requests, or else the route with the queue's name, or nil.
func (q *Queue) replacementIn(routes *routing.Table, record *routeRecord) *routing.Route {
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

// matchedRoute returns the route with a queue that one of a removed route's jobs was found to
// match, or nil.
func (q *Queue) matchedRoute(routes *routing.Table) *routing.Route {
	if name := q.matched.Load(); name != nil {
		return routes.Route(*name)
	}
	return nil
}
