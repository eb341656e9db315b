package gateway

import (
	"cmp"
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/weirhq/weir/fallback"
	"github.com/weirhq/weir/internal/gateway/config"
)

// A queue is retired when the file has no route of its name with a queue. It takes no new jobs.
// This file decides where those that it has are delivered.

var errNoUpstream = errors.New("the job's route is gone, and the file has no upstream that is known to be its own")

// target is where a queue's jobs go under one table. It never changes.
type target struct {
	table *table
	// route has the upstream. It is nil if that is not known, or differs from job to job.
	route *route
	// queue has the pace, and how answers are judged and kept.
	queue *config.Queue

	// checksJobs says that route gets only the jobs that it matches, since the queue's name may have
	// been another route's when they were accepted.
	checksJobs bool
	// former delivers to a retired queue's recorded upstream, where checksJobs is set. It may be nil.
	former *route

	isRetired bool
	// successor has taken over a retired queue's requests, and has a queue whose pace both share. It may be nil.
	successor *route
	// isUnrecorded says that the queue has no routeRecord, so that each job is routed as a new request is.
	isUnrecorded bool
}

// blockedBy says why this node sends the upstream no job, or is empty.
func (t *target) blockedBy() string {
	r := t.route
	if t.isUnrecorded {
		r = t.successor
	}
	switch {
	case r == nil && t.isUnrecorded:
		return ""
	case r == nil:
		return noUpstream
	case r.ladder.Forced():
		return "forced"
	case r.origin.breaker.RetryAfter() > 0:
		return "breaker_open"
	}
	return ""
}

// retiredTarget needs the gateway's lock.
func (g *Gateway) retiredTarget(t *table, q *queued, label string) *target {
	to := &target{table: t, isRetired: true}
	record := decodeRouteRecord(label)
	if record == nil {
		// The route's pace is not known, so its jobs go slowly until their successor is.
		cautious := routeRecord{Rate: "10/s", Concurrency: 1, MaxAnswer: 64 << 10}
		to.isUnrecorded, to.queue = true, cautious.queue()
		to.follow(q.matchedRoute(t))
		return to
	}
	to.queue = record.queue()
	heir := q.heirIn(t, record)
	if heir != nil {
		to.route = heir
		to.follow(heir)
		// Another gateway's queue has an heir only at the recorded address.
		to.checksJobs = q.isOwn()
		if origin := g.recordedUpstream(t, q, record); origin != nil {
			to.former = detachedRoute(q.name, origin, record.CallTime)
		}
		return to
	}
	origin := g.recordedUpstream(t, q, record)
	if origin == nil {
		return to
	}
	to.route = detachedRoute(q.name, origin, record.CallTime)
	if matched := q.matchedRoute(t); matched != nil && matched.origin == origin {
		to.route = matched
		to.follow(matched)
	}
	return to
}

// recordedUpstream returns nil if the upstream is neither in the table nor can be made again.
func (g *Gateway) recordedUpstream(t *table, q *queued, record *routeRecord) *upstream {
	if origin := q.upstreamIn(t, record.Upstream); origin != nil {
		return origin
	}
	return g.removedUpstream(q, record.Upstream)
}

// follow makes a route the successor, if it has a queue.
func (t *target) follow(r *route) {
	if r != nil && r.Queue != nil {
		t.successor = r
		t.queue = r.Queue
	}
}

// isSucceededBy reports whether a route with a queue has taken over a retired queue's requests.
func (t *target) isSucceededBy(r *route) bool {
	if t.successor != nil {
		return t.successor.Name == r.Name
	}
	return t.isUnrecorded && len(t.table.queued) == 1
}

// detachedRoute returns a route that is in no table, and only delivers.
func detachedRoute(name string, origin *upstream, callTime time.Duration) *route {
	ladder, _ := fallback.New(fallback.Options{}) // the defaults are valid
	return &route{
		Route:  &config.Route{Name: name, Upstream: origin.Upstream, OriginTime: callTime},
		origin: origin,
		ladder: ladder,
	}
}

// isOwn reports whether the queue is known to come from this gateway's file. On a shared broker it
// may be another gateway's, whose names mean other things.
func (q *queued) isOwn() bool { return q.lastOrigin != nil || !q.IsShared() }

// heirIn returns the route that takes the same requests, or else the one with the queue's name.
func (q *queued) heirIn(t *table, record *routeRecord) *route {
	var sameMatch, sameName *route
	for _, r := range t.routes {
		// A model's route meters its calls, which a delivery would bypass.
		if r.LLM != nil || !q.isOwn() && upstreamRecordOf(r.Upstream).Address != record.Upstream.Address {
			continue
		}
		if r.Name == q.name {
			sameName = r
		}
		if sameMatch == nil && r.match == record.Match {
			sameMatch = r
		}
	}
	return cmp.Or(sameMatch, sameName)
}

// upstreamIn finds the recorded upstream in the table, by its name or else by its address.
func (q *queued) upstreamIn(t *table, record upstreamRecord) *upstream {
	var renamed *upstream
	for _, u := range t.upstreams {
		has := upstreamRecordOf(u.Upstream)
		isAtAddress := has.Address == record.Address
		if u.Name == record.Name && (isAtAddress || q.isOwn()) {
			return u
		}
		// Two upstreams at one address may be two accounts.
		isSameAccount := has.IsWhole && record.IsWhole || q.lastOrigin != nil && haveSameHeaders(u, q.lastOrigin)
		if renamed == nil && isAtAddress && isSameAccount {
			renamed = u
		}
	}
	return renamed
}

func haveSameHeaders(a, b *upstream) bool {
	return a.Settings == b.Settings && maps.EqualFunc(a.Headers, b.Headers, slices.Equal)
}

// removedUpstream returns the upstream as this node last had it, or else as it was recorded.
// It returns nil if the record lacks something that a call needs.
func (g *Gateway) removedUpstream(q *queued, record upstreamRecord) *upstream {
	for _, u := range []*upstream{q.lastOrigin, q.rebuiltOrigin} {
		if u != nil && upstreamRecordOf(u.Upstream) == record {
			return u
		}
	}
	if !record.IsWhole {
		return nil
	}
	config, err := record.parse()
	if err == nil {
		q.rebuiltOrigin, err = newUpstream(config, nil, g.Events, &g.Watchers)
	}
	if err != nil {
		g.warnOfQueue(q, err)
		return nil
	}
	return q.rebuiltOrigin
}

// matchedRoute returns the route with a queue that one of the jobs was found to match, or nil.
func (q *queued) matchedRoute(t *table) *route {
	if name := q.matched.Load(); name != nil {
		return t.route(*name)
	}
	return nil
}

// routeOf returns the route that delivers one job, or nil if there is none.
func (g *Gateway) routeOf(q *queued, to *target, request *storedRequest) *route {
	if to.checksJobs {
		return to.reroute(to.route, request)
	}
	if to.successor != nil && !to.isUnrecorded {
		return to.route
	}
	t := to.table
	var matched *route
	if index := t.Selector.First(request.target()); index >= 0 {
		matched = t.routes[index]
	}
	isQueued := matched != nil && matched.Queue.Takes(request.method)
	if isQueued && q.matched.CompareAndSwap(nil, &matched.Name) {
		g.census.wake()
	}
	if !to.isUnrecorded {
		return to.route
	}
	if named := t.route(q.name); named != nil && named.LLM == nil {
		return to.reroute(named, request)
	}
	if isQueued {
		return matched
	}
	// Any other route may lead to another service, whose answer would end the job. With one upstream there is no other.
	if len(t.upstreams) == 1 && !q.IsShared() && !t.upstreams[0].HasCredentials {
		only := t.upstreams[0]
		return detachedRoute(q.name, only, only.Timeout+only.MaxWait)
	}
	return nil
}
