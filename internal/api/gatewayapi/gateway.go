// Package gatewayapi has the JSON messages with which operators inspect and control a node's
// gateway through the admin API. gateway.go covers routes, upstreams and caches, and queues.go
// covers queues and their dead jobs.
package gatewayapi

import "github.com/weirhq/weir/internal/api/fleet"

// Status is what one node's gateway has done since it started.
type Status struct {
	// SharedCache is the state of the Redis that the caches share: none, up or down.
	SharedCache string           `json:"shared_cache"`
	Routes      []RouteStatus    `json:"routes"`
	Upstreams   []UpstreamStatus `json:"upstreams"`
	// Forces lists the states that operators have forced and that have not expired.
	Forces []fleet.Force `json:"forces"`
}

// RouteStatus has the response counts of one route, and the state of its cache.
type RouteStatus struct {
	Name     string `json:"name"`
	Upstream string `json:"upstream"`
	// Answers counts all responses by their Weir-Source header.
	Answers map[string]int64 `json:"answers"`
	// Fallbacks counts degraded responses by their Weir-Cause header.
	Fallbacks map[string]int64 `json:"fallbacks,omitempty"`
	HasCache  bool             `json:"has_cache"`
	// CachedBytes is the size of the cache entries in this node's memory.
	CachedBytes int64 `json:"cached_bytes"`
	// OwedDeletes counts the deletes from the cache that have yet to reach Redis.
	OwedDeletes int `json:"owed_deletes"`
	// IDs counts the ids in the route's valid_ids filter. It is nil if the route has no filter, and
	// 0 while the filter has no list and so passes every id.
	IDs *int `json:"ids,omitempty"`
}

// UpstreamStatus has the state of one upstream's circuit breaker and adaptive concurrency limit.
type UpstreamStatus struct {
	Name string `json:"name"`
	// Breaker is the state of the circuit breaker, or "none" if the upstream has no breaker.
	Breaker string `json:"breaker"`
	// Limit is the adaptive concurrency limit, and is 0 while there is none.
	Limit    int `json:"limit"`
	InFlight int `json:"in_flight"`
}

// Purge is a request to delete cache entries. Either All is set, or at least one of Route and
// Paths.
type Purge struct {
	// Route confines Paths to one route. Without Paths, the route's whole cache is purged.
	Route string `json:"route,omitempty"`
	// Paths lists paths or URLs, without wildcards.
	Paths []string `json:"paths,omitempty"`
	// All purges every cache.
	All bool `json:"all,omitempty"`
	// Reason goes to the audit log.
	Reason string `json:"reason,omitempty"`
}

// NewIDs is a request to add ids to a route's valid_ids filter.
type NewIDs struct {
	Route string   `json:"route"`
	IDs   []string `json:"ids"`
}

// Receipt is the response to a request that purges caches (Purge), or that adds ids to a route's
// valid_ids filter (NewIDs).
type Receipt struct {
	// Routes names the routes whose caches or filters were changed.
	Routes []string `json:"routes"`
	// Pending says that the change has yet to reach Redis, and so the other nodes.
	Pending bool `json:"pending"`
}
