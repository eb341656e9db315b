// Package history is the record of one robustness run: what was asked and answered, which faults
// were injected, and what the nodes reported. Every time is an offset from the start of the run, on
// the clock of the test. Nodes are numbered from 0.
package history

import "time"

// History is all that the model knows about a run. It is plain data, with no lock.
type History struct {
	Setup  Setup
	Calls  []Call
	Faults []Fault
	Events []Event
}

// Setup describes the fleet and its policy.
type Setup struct {
	Seed uint64 `json:"seed"`
	// Sources lists, for each node, the number of the node whose control plane assigns its policy
	// versions.
	Sources      []int         `json:"sources"`
	StoreTimeout time.Duration `json:"store_timeout"`
	// Ramp is how long a node takes to return to the full rate after an outage of the store.
	Ramp   time.Duration    `json:"ramp"`
	Limits map[string]Limit `json:"limits"`
	// Editions are the policies that the run may enforce, indexed by their number.
	Editions []Edition `json:"editions"`
}

// Edition is one of the policies that a run may enforce, reduced to the settings that differ among
// them. Each policy has limits that are named after its edition, so a response shows which edition
// decided it, whatever version the response names.
type Edition struct {
	Budget   float64 `json:"budget"`
	Decimals int     `json:"decimals"`
	Timezone string  `json:"timezone,omitempty"`
}

// LimitKind selects the guarantees that hold for a limit.
type LimitKind string

// The kinds of limit.
const (
	// Budget is a limit with a monthly window. The enforced policy's Edition.Budget is its size.
	Budget LimitKind = "budget"
	// Bucket is a token bucket of Size that refills at PerSecond. Each call costs 1.
	Bucket LimitKind = "bucket"
	// Quota admits Size calls, refills nothing within a run, and fails closed.
	Quota LimitKind = "quota"
	// Permits lets Size callers in at once, and fails closed.
	Permits LimitKind = "permits"
	// ModelBudget is a monthly window of Size tokens, which the gateway charges for calls to a model.
	ModelBudget LimitKind = "model_budget"
)

// Limit is a limit that the model checks.
type Limit struct {
	Kind      LimitKind `json:"kind"`
	Size      float64   `json:"size,omitempty"`
	PerSecond float64   `json:"per_second,omitempty"`
}

// Op is the operation that a call asked for.
type Op string

// The operations.
const (
	// Check decides a request, and charges it if it is admitted.
	Check Op = "check"
	// Peek reads a counter.
	Peek Op = "peek"
	// Probe is a check that no limit denies. Probes show when a node was running, and with Redis.
	Probe Op = "probe"
	// Finish ends the ticket of an earlier check.
	Finish Op = "finish"
	// Reset empties a counter.
	Reset Op = "reset"
	// Enforce makes an edition the policy: by applying it, promoting it or rolling back to it.
	Enforce Op = "enforce"
	// ReadVersion asks a control plane which version is enforced.
	ReadVersion Op = "read_version"

	// Submit sends a request to a queued route. It is OK if it got a 202.
	Submit Op = "submit"
	// Deliver is an attempt at a job, as the backend saw it.
	Deliver Op = "deliver"
	// ListJobs reads the depth of all of a node's queues, and then their dead jobs.
	ListJobs Op = "list_jobs"

	// AskModel calls a model through the gateway. It is OK once an answer has begun.
	AskModel Op = "ask_model"
	// Bill is a call to a model, as the provider saw it.
	Bill Op = "bill"
)

// Outcome is how a call ended.
type Outcome string

// The outcomes.
const (
	// OK means that a request was admitted, or that an operation took effect.
	OK Outcome = "ok"
	// Denied means that a request was not admitted.
	Denied Outcome = "denied"
	// NoEffect means that the call reached no node, or that its ticket was gone.
	NoEffect Outcome = "no_effect"
	// Unknown means that the call may have taken effect, or may yet.
	Unknown Outcome = "unknown"
	// Invalid means a response that the manual does not allow. Call.Detail describes the response.
	Invalid Outcome = "invalid"
)

// Call is one request and its response. The request was sent after Start, and the response came
// before End.
type Call struct {
	ID    int           `json:"id"`
	Op    Op            `json:"op"`
	Node  int           `json:"node"`
	Start time.Duration `json:"start"`
	End   time.Duration `json:"end"`
	Limit string        `json:"limit,omitempty"`
	Key   string        `json:"key,omitempty"`
	// Cost is what a check charges, what a finish refunds, or the tokens that a provider bills.
	Cost float64 `json:"cost,omitempty"`
	// CheckID is the ID of the check whose ticket a finish ends.
	CheckID int `json:"check_id,omitempty"`
	// Request identifies a request through the gateway. The client's call and the upstream's call
	// have the same value.
	Request string `json:"request,omitempty"`

	Outcome    Outcome       `json:"outcome"`
	Degraded   bool          `json:"degraded,omitempty"`
	Remaining  float64       `json:"remaining,omitempty"`
	RetryAfter time.Duration `json:"retry_after,omitempty"`
	Version    int           `json:"version,omitempty"`
	// Editions lists policy editions by number. For a decision, they are read from the names of the
	// limits in the response, and so show which policy decided. For Enforce, it is the edition to
	// enforce.
	Editions []int  `json:"editions,omitempty"`
	Detail   string `json:"detail,omitempty"`

	// Job is the job id that came with a 202.
	Job string `json:"job,omitempty"`
	// Status is the HTTP status with which the backend responded to a delivery.
	Status int `json:"status,omitempty"`
	// Depth and Dead are the result of ListJobs: the number of the node's queued or running jobs,
	// and the ids of its dead jobs.
	Depth int      `json:"depth,omitempty"`
	Dead  []string `json:"dead,omitempty"`

	// Complete is set if the client read a model's answer to its end.
	Complete bool `json:"complete,omitempty"`
	// PromptError is how many more tokens the provider billed for the prompt than the manual's
	// formula estimates.
	PromptError float64 `json:"prompt_error,omitempty"`
}

// Answered reports whether the caller learned the result, which is when the outcome is OK or
// Denied.
func (c *Call) Answered() bool { return c.Outcome == OK || c.Outcome == Denied }

// Exact reports whether the call was answered and not marked as degraded, so that its result claims
// to come from the store's counters alone.
func (c *Call) Exact() bool { return c.Answered() && !c.Degraded }

// FaultKind says what a fault did to a node or to the store.
type FaultKind string

// The kinds of fault. A control plane is a node, and has a node's faults.
const (
	NodeKilled  FaultKind = "node_killed"
	NodeStopped FaultKind = "node_stopped"
	NodePaused  FaultKind = "node_paused"

	StoreKilled       FaultKind = "store_killed"
	StorePaused       FaultKind = "store_paused"
	StoreFlushed      FaultKind = "store_flushed"
	StoreFailedOver   FaultKind = "store_failed_over"
	StoreDisconnected FaultKind = "store_disconnected"
)

// Fault is one injected failure. It took effect between Start and Applied, and was undone between
// Healing and End, so it was certainly in force from Applied to Healing. Faults of the store never
// overlap each other.
type Fault struct {
	Kind    FaultKind     `json:"kind"`
	Node    int           `json:"node"`
	Start   time.Duration `json:"start"`
	Applied time.Duration `json:"applied"`
	Healing time.Duration `json:"healing"`
	End     time.Duration `json:"end"`
	// Loses is set if the store forgot what was written between LostSince and the fault.
	Loses     bool          `json:"loses,omitempty"`
	LostSince time.Duration `json:"lost_since,omitempty"`
}

// OnNode reports whether the fault hit the node that the field Node numbers, rather than the store.
func (f *Fault) OnNode() bool {
	return f.Kind == NodeKilled || f.Kind == NodeStopped || f.Kind == NodePaused
}

// IsOutage reports whether the store gave no answer while the fault was in force.
func (f *Fault) IsOutage() bool {
	return f.Kind == StoreKilled || f.Kind == StorePaused || f.Kind == StoreFailedOver
}

// Event is a line of a node's log, or an entry of an audit log.
type Event struct {
	Name    string        `json:"name"`
	Node    int           `json:"node"`
	Time    time.Duration `json:"time"`
	Audited bool          `json:"audited,omitempty"`
}
