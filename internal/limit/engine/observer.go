package engine

import (
	"context"
	"crypto/sha256"
	"fmt"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/policy"
)

// Observer hears on the caller's goroutine. It must be quick, and must copy what it keeps.
type Observer interface {
	// Decided is for each final decision, and not for a peek or a record.
	Decided(context.Context, *Call)
	// Finished is for the first finish of each ticket, unless its request IsWatched.
	Finished(Labels, Usage)
	// Issuer is asked for once. It is nil unless the observer reports to a control plane.
	Issuer() *Issuer
}

// Labels are what reports break requests down by.
type Labels struct {
	Version int64 `json:"version"`
	// Canary is the version that was in canary, whether or not it gave the answer, or 0.
	Canary int64  `json:"canary,omitempty"`
	Tenant string `json:"tenant,omitempty"`
	Route  string `json:"route,omitempty"`
}

// maxLabelSize keeps tickets and reports small.
const maxLabelSize = 128

// Labels are a decided call's, and last as long as its decision.
func (c *Call) Labels() Labels {
	return Labels{
		c.Decision.PolicyVersion,
		c.canary,
		AsLabel(
			c.policy.Shown(&c.evaluation, c.Attributes, policy.AttributeTenant),
		),
		AsLabel(c.policy.Shown(&c.evaluation, c.Attributes, policy.AttributeRoute)),
	}
}

// AsLabel shortens a long text, and keeps it apart from others.
func AsLabel(text string) string {
	if len(text) <= maxLabelSize {
		return text
	}
	return fmt.Sprintf("%s…%.6x", strings.ToValidUTF8(text[:maxLabelSize-16], ""), sha256.Sum256([]byte(text)))
}

// Clone gives labels that outlast their call.
func (l Labels) Clone() Labels {
	return Labels{l.Version, l.Canary, strings.Clone(l.Tenant), strings.Clone(l.Route)}
}

// StoreOperations counts the counters that the store was asked about for a decided call.
func (c *Call) StoreOperations() (n int64) {
	for i := 0; i < len(c.step.Charges) && !c.Decision.Degraded; i++ {
		if !c.step.Charges[i].Outcome.Recalled {
			n++
		}
	}
	return n
}

// elapsed spares an engine with no observer the clock.
func (e *Engine) elapsed() time.Duration {
	if e.observer == nil {
		return 0
	}
	return time.Since(e.began)
}
