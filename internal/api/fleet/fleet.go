// Package fleet is what a control plane and its nodes say to each other. They are
// upgraded apart, and nodes keep some of it on disk, so it may only gain fields.
package fleet

import (
	"context"
	"encoding/json"
	"time"

	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

// The routes, on a control plane's admin listener.
const (
	WatchPath  = "/v1/fleet/watch"
	ReportPath = "/v1/fleet/report"
)

// ReportEvery is the longest between a node's reports.
const ReportEvery = 5 * time.Second

// FileTable has the rows of a lookup's file, for the nodes that follow the one with that file.
const FileTable = "(file)"

// Control is a control plane, as a node sees it.
type Control interface {
	// Watch answers once there is something after the cursor, or its wait is over.
	Watch(context.Context, Cursor) (State, error)
	// Report succeeds once the events are stored. It is safe to repeat.
	Report(context.Context, Report) error
}

// Cursor is how far a node has come.
type Cursor struct {
	Epoch    string `json:"epoch"`
	Revision int64  `json:"revision"`
	// NeedsRelease asks for it even if it has not changed.
	NeedsRelease bool `json:"needs_release"`
	// HasFile says that the node reads FileTable's rows itself.
	HasFile bool  `json:"has_file"`
	Wait    int64 `json:"wait_ms"`
	// Patience is how long after that wait a remote control plane has to begin its answer.
	Patience time.Duration `json:"-"`
}

// State is what has changed after a cursor.
type State struct {
	// Epoch names a database. Revisions of different ones cannot be compared.
	Epoch    string   `json:"epoch"`
	Revision int64    `json:"revision"`
	Release  *Release `json:"release,omitempty"`
	// Whole says that Rows replaces all that the node has.
	Whole bool        `json:"whole"`
	Rows  []RowChange `json:"rows,omitempty"`
}

// RowChange has no cells for a row that was removed.
type RowChange struct {
	Table string            `json:"table"`
	Key   string            `json:"key"`
	Cells map[string]string `json:"cells"`
}

// Release is all that nodes decide by, but for rows.
type Release struct {
	Enforced Version `json:"enforced"`
	// Candidate and Rollout come together.
	Candidate *Version       `json:"candidate,omitempty"`
	Rollout   *Rollout       `json:"rollout,omitempty"`
	Grants    []policy.Grant `json:"exemptions,omitempty"`
	Forces    []Force        `json:"forces,omitempty"`
	Resets    []Reset        `json:"resets,omitempty"`
}

// ForcedState is what an operator holds a part of the gateways in.
type ForcedState string

// Degraded is for a route, and Open and Closed for an upstream's breaker. Auto ends a force.
const (
	Degraded ForcedState = "degraded"
	Open     ForcedState = "open"
	Closed   ForcedState = "closed"
	Auto     ForcedState = "auto"
)

// Force has one of Route and Upstream. It is stored data.
type Force struct {
	Route    string      `json:"route,omitempty"`
	Upstream string      `json:"upstream,omitempty"`
	State    ForcedState `json:"state"`
	Expires  time.Time   `json:"expires,omitzero"`
	Reason   string      `json:"reason,omitempty"`
	Author   string      `json:"author"`
}

// GatewayNames are those in a node's gateway file.
type GatewayNames struct {
	Routes    []string `json:"routes"`
	Upstreams []string `json:"upstreams"`
}

// Version is one immutable policy.
type Version struct {
	Number int64 `json:"version"`
	policy.Document
	// Starter marks the one that a new control plane publishes by itself.
	Starter bool `json:"starter,omitempty"`
	// LacksRows says that FileTable does not have the rows of its lookup's file.
	LacksRows bool `json:"lacks_rows,omitempty"`
}

// Stage is how far a rollout has come.
type Stage string

// The stages.
const (
	Shadow Stage = "shadow"
	Canary Stage = "canary"
	// Scheduled is enforced from the rollout's At.
	Scheduled Stage = "scheduled"
)

// Rollout is a version on its way to being enforced.
type Rollout struct {
	Version int64     `json:"version"`
	Stage   Stage     `json:"stage"`
	Since   time.Time `json:"since"`
	// Run names its latest stay in shadow.
	Run     string    `json:"run,omitempty"`
	By      string    `json:"by,omitempty"`
	Percent float64   `json:"percent,omitempty"`
	Include []string  `json:"include,omitempty"`
	At      time.Time `json:"at,omitzero"`
	// Budget is the percentage of a canary's requests that it may newly deny. Guard names the count against it, which began at GuardedSince.
	Budget       *float64  `json:"error_budget,omitempty"`
	Guard        string    `json:"guard,omitempty"`
	GuardedSince time.Time `json:"guarded_since,omitzero"`
}

// Status is what a node runs.
type Status struct {
	Name      string  `json:"name"`
	Region    string  `json:"region,omitempty"`
	Version   int64   `json:"version"`
	Candidate int64   `json:"candidate,omitempty"`
	Stage     Stage   `json:"stage,omitempty"`
	Percent   float64 `json:"percent,omitempty"`
	// HasFile says that it runs its own policy file.
	HasFile bool          `json:"has_file,omitempty"`
	Uptime  int64         `json:"uptime_ms"`
	Gateway *GatewayNames `json:"gateway,omitempty"`
	// Epoch and Revision are those of the last state that it took in.
	Epoch    string `json:"epoch"`
	Revision int64  `json:"revision"`
	// Refusal says why it does not run what it was sent.
	Refusal string `json:"refusal,omitempty"`
	// Age is how long ago it last heard from the control plane.
	Age        int64 `json:"age_ms"`
	StaleAfter int64 `json:"stale_after_ms"`
	Stale      bool  `json:"stale"`
}

// Report is the one channel from a node to the control plane. Its counts are
// totals since the instance began, so a lost or repeated report does no harm.
type Report struct {
	// Instance is new for each start of a node.
	Instance string             `json:"instance"`
	Status   Status             `json:"status"`
	Leaving  bool               `json:"leaving,omitempty"`
	Shadow   *engine.Comparison `json:"shadow,omitempty"`
	Events   []Event            `json:"events,omitempty"`
	Usage    []UsageBatch       `json:"usage,omitempty"`
	Slice    *Slice             `json:"slice,omitempty"`
	Detail   *Detail            `json:"detail,omitempty"`
	// Sent is by the node's clock, as the slice's times are.
	Sent time.Time `json:"sent,omitzero"`
}

// Event is for the audit log, which takes each ID once.
type Event struct {
	ID      string          `json:"id"`
	Time    time.Time       `json:"time"`
	Node    string          `json:"node"`
	Kind    string          `json:"kind"`
	Subject string          `json:"subject,omitempty"`
	Details json.RawMessage `json:"details"`
}

// Use is the details of an event that counts an exemption's use.
type Use struct {
	Temporary bool  `json:"temporary"`
	Requests  int64 `json:"requests"`
}

// Receipt answers a report.
type Receipt struct {
	Stored bool `json:"stored"`
}

// NodeStatus is all that a node says of itself when it is asked.
type NodeStatus struct {
	engine.Status
	// SaveError says why the node cannot write to its data dir, and is empty while it can.
	SaveError string `json:"save_error,omitempty"`
	// Policy is nil for a node with only Envoy files.
	Policy *Status `json:"policy,omitempty"`
}
