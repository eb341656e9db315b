package gatewayapi

import (
	"errors"
	"time"
)

// MaxJobs is the most jobs that one request to list, redrive or discard dead jobs may cover.
const MaxJobs = 1000

// ErrNoQueue is returned for a route that does not exist or has no queue.
var ErrNoQueue = errors.New("there is no route with a queue")

// QueueStatus describes one route's queue. It holds for the whole fleet, except for the states
// breaker_open, forced, no_upstream and unavailable, which describe the node that was asked.
type QueueStatus struct {
	Route string `json:"route"`
	// Retired says that the gateway file no longer has a route of this name with a queue.
	Retired bool `json:"retired,omitempty"`
	// State is idle, draining, paused, retry_after, breaker_open, forced, no_upstream or
	// unavailable.
	State string `json:"state"`
	// Depth counts the jobs that have not ended, and MaxDepth is the most that the queue accepts.
	Depth    int64 `json:"depth"`
	MaxDepth int64 `json:"max_depth"`
	// Dead counts the jobs that were given up on.
	Dead int64 `json:"dead"`
	// OldestMS is the age of the oldest job that has not ended, in milliseconds.
	OldestMS int64 `json:"oldest_ms"`
	// PerSecond is the measured rate of deliveries.
	PerSecond float64 `json:"per_second"`
	// DrainMS estimates the milliseconds until the queue is empty, from PerSecond or else from the
	// route's configured rate. It is nil if neither is known.
	DrainMS *int64 `json:"drain_ms"`
	// Pause is nil unless the queue is paused.
	Pause *Pause `json:"pause,omitempty"`
	// Error says why the state is unavailable.
	Error string `json:"error,omitempty"`
}

// Pause says who paused a queue, why and when.
type Pause struct {
	By     string    `json:"by"`
	Reason string    `json:"reason"`
	Since  time.Time `json:"since"`
}

// DeadJob describes a queued request that was given up on. It leaves out the request's query and
// body, which are private to the caller.
type DeadJob struct {
	ID       string    `json:"id"`
	Method   string    `json:"method"`
	Path     string    `json:"path"`
	Reason   string    `json:"reason"`
	Attempts int       `json:"attempts"`
	Error    string    `json:"error"`
	Accepted time.Time `json:"accepted_at"`
	Ended    time.Time `json:"ended_at"`
}

// DeadPage is one page of a queue's dead jobs, oldest first.
type DeadPage struct {
	Jobs []DeadJob `json:"jobs"`
	// Next is the cursor from which the following page starts. It is 0 if Jobs is empty.
	Next int64 `json:"next,omitempty"`
}

// DeadJobsRequest names dead jobs to redrive or discard.
type DeadJobsRequest struct {
	IDs []string `json:"ids"`
	// Reason goes to the audit log.
	Reason string `json:"reason,omitempty"`
}

// DeadReceipt is the response to a DeadJobsRequest.
type DeadReceipt struct {
	// Done counts the jobs that were redriven or discarded.
	Done int `json:"done"`
	// Missing lists the ids that were not among the dead jobs.
	Missing []string `json:"missing"`
}
