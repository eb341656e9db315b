package fleet

import (
	"encoding/json"
	"time"

	"github.com/weirhq/weir/internal/limit/engine"
)

// PointSpan is the step of the finest chart.
const PointSpan = 5 * time.Second

// Slice is what a node has done since its last one. It is taken once, since they are sent in the order of their numbers.
type Slice struct {
	Number int64     `json:"number"`
	At     time.Time `json:"at"`
	Points []Point   `json:"points,omitempty"`
	Period
	Burn    engine.Burn `json:"burn,omitzero"`
	Denials []Denial    `json:"denials,omitempty"`
	// Issuers has this run of the node, and then any earlier ones that died before they could report.
	Issuers []Issuer `json:"issuers,omitempty"`
}

// Issuer is one run of a node, with the secret that its denials' IDs are read by. It is stored data.
type Issuer struct {
	engine.Identity
	Node   string `json:"node"`
	Region string `json:"region,omitempty"`
}

// Point counts what happened from an instant, in seconds since the epoch, until the next.
type Point struct {
	At       int64 `json:"at"`
	Requests int64 `json:"requests"`
	Denied   int64 `json:"denied"`
	Degraded int64 `json:"degraded"`
	Errors   int64 `json:"upstream_errors"`
}

// Add keeps the point's own instant.
func (p *Point) Add(o Point) {
	p.Requests = p.Requests + o.Requests
	p.Denied = p.Denied + o.Denied
	p.Degraded = p.Degraded + o.Degraded
	p.Errors = p.Errors + o.Errors
}

// Period is the sums of some span of time. It is stored data.
type Period struct {
	Rows   []Row        `json:"rows,omitempty"`
	Limits []LimitCount `json:"limits,omitempty"`
}

// LimitCount has the requests that a limit applied to, and those that it refused, or in shadow would have.
type LimitCount struct {
	Name     string `json:"name"`
	Shadow   bool   `json:"shadow,omitempty"`
	Requests int64  `json:"requests"`
	Refused  int64  `json:"refused"`
}

// Denial is the record of one, and of any like it that had no room for their own. It is stored data.
type Denial struct {
	engine.Explanation
	// Alike counts those others. They came between First and Last.
	Alike int64     `json:"alike,omitempty"`
	First time.Time `json:"alike_from,omitzero"`
	Last  time.Time `json:"alike_until,omitzero"`
}

// Detail is a node's state at the time of its report.
type Detail struct {
	engine.Status
	// SaveError says why the node cannot write to its data dir, and is empty while it can.
	SaveError string `json:"save_error,omitempty"`
	// Gateway and Queues are as the node's own admin API has them, if it has either.
	Gateway json.RawMessage `json:"gateway,omitempty"`
	Queues  json.RawMessage `json:"queues,omitempty"`
}

// Reset is an operator's order to empty a counter. It is stored data.
type Reset struct {
	ID string `json:"id"`
	engine.Counter
	Expires time.Time `json:"expires"`
}
