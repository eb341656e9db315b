package fleet

import (
	"encoding/json"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
)

// PointSpan is the length of time that one Point covers, and so the finest step of a chart.
const PointSpan = 5 * time.Second

// Slice is a numbered report of a node's activity since its previous Slice. A node sends them in
// the order of their numbers, so the control plane can ignore one that it already has.
type Slice struct {
	Number int64     `json:"number"`
	At     time.Time `json:"at"`
	Points []Point   `json:"points,omitempty"`
	Period
	// Burn is how much of a canary's error budget was spent during this slice.
	Burn    decision.Burn `json:"burn,omitzero"`
	Denials []Denial      `json:"denials,omitempty"`
	// Issuers holds what is needed to decode denial IDs: first for the node's current process, and
	// then for any earlier processes that ended before they could report.
	Issuers []Issuer `json:"issuers,omitempty"`
}

// Issuer identifies one process of a node, and holds the secret that is needed to decode the IDs of
// that process's denials. Its JSON is a stored format.
type Issuer struct {
	decision.Identity
	Node   string `json:"node"`
	Region string `json:"region,omitempty"`
}

// Point counts the requests in one interval of a chart.
type Point struct {
	// At is the start of the interval, in seconds since the Unix epoch.
	At       int64 `json:"at"`
	Requests int64 `json:"requests"`
	Denied   int64 `json:"denied"`
	Degraded int64 `json:"degraded"`
	Errors   int64 `json:"upstream_errors"`
}

// Add adds the counts of o to p. It leaves p.At unchanged.
func (p *Point) Add(o Point) {
	p.Requests += o.Requests
	p.Denied += o.Denied
	p.Degraded += o.Degraded
	p.Errors += o.Errors
}

// Period holds the request counts for a span of time, by RowKey and by limit. Its JSON is a stored
// format.
type Period struct {
	Rows   []Row        `json:"rows,omitempty"`
	Limits []LimitCount `json:"limits,omitempty"`
}

// LimitCount counts the requests that a limit applied to, and how many of them it refused. For a
// shadow limit, Refused counts the requests that it would have refused.
type LimitCount struct {
	Name     string `json:"name"`
	Shadow   bool   `json:"shadow,omitempty"`
	Requests int64  `json:"requests"`
	Refused  int64  `json:"refused"`
}

// Denial is the record of one denied request. It also stands for any denials with the same cause
// that got no record of their own. Its JSON is a stored format.
type Denial struct {
	decision.Explanation
	// Alike counts the other denials that this record stands for. They happened between First and
	// Last.
	Alike int64     `json:"alike,omitempty"`
	First time.Time `json:"alike_from,omitzero"`
	Last  time.Time `json:"alike_until,omitzero"`
}

// Detail is a node's state at the time of its report.
type Detail struct {
	decision.Status
	// SaveError says why the node cannot write to its data dir, and is empty while it can.
	SaveError string `json:"save_error,omitempty"`
	// Gateway and Queues hold the same JSON as the node's admin API serves for its gateway and its
	// queues. They are empty if the node has none.
	Gateway json.RawMessage `json:"gateway,omitempty"`
	Queues  json.RawMessage `json:"queues,omitempty"`
}

// Reset is an operator's order to clear the usage of one counter. Nodes ignore it after Expires.
// Its JSON is a stored format.
type Reset struct {
	ID string `json:"id"`
	decision.Counter
	Expires time.Time `json:"expires"`
}
