// Package fleet defines the messages between a control plane and its nodes. The two are upgraded
// separately, and nodes keep some messages on disk, so a message may only gain fields. A type that
// is marked as a stored format must also stay readable by every later release.
//
// fleet.go has the watch and report messages. activity.go has the statistics in a report, sums.go
// adds them up, and usage.go has the usage of models.
package fleet

import (
	"context"
	"encoding/json"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// These are the routes of Control, on a control plane's admin listener.
const (
	WatchPath  = "/v1/fleet/watch"
	ReportPath = "/v1/fleet/report"
)

// ReportEvery is the longest pause between a node's reports.
const ReportEvery = 5 * time.Second

// FileTable is the name of the table that holds the rows of a lookup's file. Through it, the node
// that has the file shares the rows with the nodes that follow it.
const FileTable = "(file)"

// Control is the interface through which a node talks to its control plane. Implementations must be
// safe for concurrent use.
type Control interface {
	// Watch blocks until something has changed since the cursor, or the cursor's Wait has passed.
	// It returns the changes, if any.
	Watch(context.Context, Cursor) (State, error)
	// Report returns nil once the report's events are stored. It is safe to retry.
	Report(context.Context, Report) error
}

// Cursor tells the control plane which State a node already has, and how long to wait for a newer
// one.
type Cursor struct {
	Epoch    string `json:"epoch"`
	Revision int64  `json:"revision"`
	// NeedsRelease asks for the Release even if it has not changed.
	NeedsRelease bool `json:"needs_release"`
	// HasFile is true if the node has its own policy file, and so does not need the rows of
	// FileTable.
	HasFile bool `json:"has_file"`
	// Wait is how long the control plane may wait for a change, in milliseconds.
	Wait int64 `json:"wait_ms"`
	// Timeout is how long after Wait a remote control plane has to begin its response.
	Timeout time.Duration `json:"-"`
}

// State is the response to a watch: everything that has changed since a Cursor.
type State struct {
	// Epoch identifies the control plane's database. Revisions from different epochs cannot be
	// compared.
	Epoch    string `json:"epoch"`
	Revision int64  `json:"revision"`
	// Release is nil if it has not changed and the cursor did not ask for it.
	Release *Release `json:"release,omitempty"`
	// Whole is true if Rows replaces all the rows that the node has.
	Whole bool        `json:"whole"`
	Rows  []RowChange `json:"rows,omitempty"`
}

// RowChange sets one row of a lookup table, or removes the row if Cells is nil.
type RowChange struct {
	Table string            `json:"table"`
	Key   string            `json:"key"`
	Cells map[string]string `json:"cells"`
}

// Release is everything that nodes need to make decisions, except for the rows of lookup tables.
type Release struct {
	Enforced Version `json:"enforced"`
	// Candidate and Rollout are both set during a rollout, and both nil otherwise.
	Candidate *Version       `json:"candidate,omitempty"`
	Rollout   *Rollout       `json:"rollout,omitempty"`
	Grants    []policy.Grant `json:"exemptions,omitempty"`
	Forces    []Force        `json:"forces,omitempty"`
	Resets    []Reset        `json:"resets,omitempty"`
}

// ForcedState is a state into which an operator has forced a gateway's route or circuit breaker.
type ForcedState string

// Degraded applies to a route. Open and Closed apply to an upstream's circuit breaker. Auto ends a
// forced state.
const (
	Degraded ForcedState = "degraded"
	Open     ForcedState = "open"
	Closed   ForcedState = "closed"
	Auto     ForcedState = "auto"
)

// Force is an operator's order to keep a route or an upstream in a ForcedState. Exactly one of
// Route and Upstream is set. Its JSON is a stored format.
type Force struct {
	Route    string      `json:"route,omitempty"`
	Upstream string      `json:"upstream,omitempty"`
	State    ForcedState `json:"state"`
	Expires  time.Time   `json:"expires,omitzero"`
	Reason   string      `json:"reason,omitempty"`
	Author   string      `json:"author"`
}

// GatewayNames lists the routes and upstreams in a node's gateway file.
type GatewayNames struct {
	Routes    []string `json:"routes"`
	Upstreams []string `json:"upstreams"`
}

// Version is one numbered version of the policy. It never changes.
type Version struct {
	Number int64 `json:"version"`
	policy.Document
	// Starter marks the default policy that a new control plane publishes by itself.
	Starter bool `json:"starter,omitempty"`
	// LacksRows is true if the policy's lookup has a file whose rows the control plane could not
	// load into FileTable.
	LacksRows bool `json:"lacks_rows,omitempty"`
}

// Stage is the step that a rollout has reached.
type Stage string

// These are the stages of a rollout.
const (
	// Shadow evaluates the candidate for comparison only. It affects no decision.
	Shadow Stage = "shadow"
	// Canary enforces the candidate for some of the callers.
	Canary Stage = "canary"
	// Scheduled enforces the candidate for all callers from the time in Rollout.At.
	Scheduled Stage = "scheduled"
)

// Rollout describes how a candidate version is being introduced, before it is fully enforced.
type Rollout struct {
	Version int64     `json:"version"`
	Stage   Stage     `json:"stage"`
	Since   time.Time `json:"since"`
	// Run identifies the candidate's most recent period in shadow.
	Run string `json:"run,omitempty"`
	// By, Percent and Include choose the callers in a canary: a percentage of the values of the
	// attribute By, and the values in Include.
	By      string   `json:"by,omitempty"`
	Percent float64  `json:"percent,omitempty"`
	Include []string `json:"include,omitempty"`
	// At is when a scheduled version takes effect.
	At time.Time `json:"at,omitzero"`
	// Budget is the canary's error budget: the percentage of its requests that it may deny although
	// the enforced version would admit them.
	Budget *float64 `json:"error_budget,omitempty"`
	// Guard identifies the period in which the canary's extra denials are counted against Budget.
	// That period began at GuardedSince.
	Guard        string    `json:"guard,omitempty"`
	GuardedSince time.Time `json:"guarded_since,omitzero"`
}

// Status tells which policy versions a node runs, and how up to date it is. Its durations are in
// milliseconds.
type Status struct {
	Name      string  `json:"name"`
	Region    string  `json:"region,omitempty"`
	Version   int64   `json:"version"`
	Candidate int64   `json:"candidate,omitempty"`
	Stage     Stage   `json:"stage,omitempty"`
	Percent   float64 `json:"percent,omitempty"`
	// HasFile is true if the node runs its own policy file.
	HasFile bool          `json:"has_file,omitempty"`
	Uptime  int64         `json:"uptime_ms"`
	Gateway *GatewayNames `json:"gateway,omitempty"`
	// Epoch and Revision identify the last State that the node received.
	Epoch    string `json:"epoch"`
	Revision int64  `json:"revision"`
	// Refusal explains why the node is not running the release that it was sent. It is empty
	// otherwise.
	Refusal string `json:"refusal,omitempty"`
	// Age is the time since the node last heard from the control plane. Stale is true once it
	// exceeds StaleAfter.
	Age        int64 `json:"age_ms"`
	StaleAfter int64 `json:"stale_after_ms"`
	Stale      bool  `json:"stale"`
}

// Report is the message in which a node tells the control plane its status and activity. A lost or
// repeated report does no harm: its shadow counts are running totals, and its events, usage and
// Slice have IDs or numbers by which repeats are ignored.
type Report struct {
	// Instance identifies the node's process. It is new at each start.
	Instance string `json:"instance"`
	Status   Status `json:"status"`
	// Leaving is true in the last report before the node stops.
	Leaving bool                 `json:"leaving,omitempty"`
	Shadow  *decision.Comparison `json:"shadow,omitempty"`
	Events  []Event              `json:"events,omitempty"`
	Usage   []UsageBatch         `json:"usage,omitempty"`
	Slice   *Slice               `json:"slice,omitempty"`
	Detail  *Detail              `json:"detail,omitempty"`
	// Sent is the time of sending by the node's clock, which also gave the times in Slice. The
	// control plane uses it to correct for clock skew.
	Sent time.Time `json:"sent,omitzero"`
}

// Event is a node's entry for the audit log. The log stores each ID only once.
type Event struct {
	ID      string          `json:"id"`
	Time    time.Time       `json:"time"`
	Node    string          `json:"node"`
	Kind    string          `json:"kind"`
	Subject string          `json:"subject,omitempty"`
	Details json.RawMessage `json:"details"`
}

// ExemptionUse is the Details of an event that counts the requests that used an exemption.
type ExemptionUse struct {
	Temporary bool  `json:"temporary"`
	Requests  int64 `json:"requests"`
}

// Receipt is the response to a Report. Stored confirms that the report was saved.
type Receipt struct {
	Stored bool `json:"stored"`
}

// NodeStatus is the response from a node's status route.
type NodeStatus struct {
	decision.Status
	// SaveError says why the node cannot write to its data dir, and is empty while it can.
	SaveError string `json:"save_error,omitempty"`
	// Policy is nil for a node that runs only Envoy configuration files.
	Policy *Status `json:"policy,omitempty"`
}
