package decision

import (
	"time"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Explanation is a decision together with everything that led to it. Its JSON is a stored format:
// the control plane keeps it, and it is a line of the decision log.
type Explanation struct {
	Time          time.Time `json:"time"`
	ID            ID        `json:"id,omitzero"`
	Node          string    `json:"node"`
	Region        string    `json:"region,omitempty"`
	PolicyVersion int64     `json:"policy_version"`
	// Canary is the version that was in canary, whether or not it decided, or 0 if there was none.
	Canary   int64  `json:"canary,omitempty"`
	Allowed  bool   `json:"allowed"`
	Reason   Reason `json:"reason"`
	Degraded bool   `json:"degraded,omitempty"`
	// Limit and Key name the limit and the counter that decided.
	Limit      string    `json:"limit,omitempty"`
	Key        string    `json:"key,omitempty"`
	RetryAfter int64     `json:"retry_after_ms,omitempty"`
	Exemption  string    `json:"exemption,omitempty"`
	Limits     []Verdict `json:"limits"`
	// Attributes has the request's attributes, with each secret value replaced by its digest.
	Attributes map[string]string         `json:"attributes"`
	Cost       map[string]amount.Decimal `json:"cost,omitempty"`
	LoosePath  bool                      `json:"from_end_user,omitempty"`
}

// Labels returns the labels under which reports counted the explained request.
func (x *Explanation) Labels() Labels {
	return Labels{
		Version: x.PolicyVersion,
		Canary:  x.Canary,
		Tenant:  AsLabel(x.Attributes[policy.AttributeTenant]),
		Route:   AsLabel(x.Attributes[policy.AttributeRoute]),
	}
}

// Verdict is what one limit said of the request in an Explanation. Amounts are in the limit's unit.
type Verdict struct {
	Name      string `json:"name"`
	Owner     string `json:"owner,omitempty"`
	Key       string `json:"key"`
	Allowed   bool   `json:"allowed"`
	Shadow    bool   `json:"shadow,omitempty"`
	Algorithm string `json:"algorithm"`
	// Quota is the quota that applied to this caller. Override says that it is not the limit's
	// default quota.
	Quota      string         `json:"quota"`
	Override   bool           `json:"override,omitempty"`
	Unit       string         `json:"unit"`
	Cost       amount.Decimal `json:"cost"`
	Remaining  amount.Decimal `json:"remaining"`
	RetryAfter int64          `json:"retry_after_ms,omitempty"`
	ResetAfter int64          `json:"reset_after_ms"`
	// OnFailure is the limit's failure mode. It is set only if the decision was degraded.
	OnFailure string `json:"on_store_failure,omitempty"`
}

// Question describes a hypothetical request that an operator wants explained.
type Question struct {
	Attributes map[string]string         `json:"attributes"`
	Cost       map[string]amount.Decimal `json:"cost,omitempty"`
	LoosePath  bool                      `json:"from_end_user,omitempty"`
}
