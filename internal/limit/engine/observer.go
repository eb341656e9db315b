package engine

import (
	"context"

	"github.com/weirhq/weir/internal/limit/decision"
)

// Observer is told of an engine's decisions. Its methods run on the goroutines of the engine's
// callers, so they must be quick and safe for concurrent use, and must copy whatever they keep.
type Observer interface {
	// Decided is called for each final decision, but not for a request with Peek or Record.
	Decided(context.Context, *Call)
	// Finished is called for the first finish of each ticket, unless the ticket's request had
	// IsWatched set.
	Finished(decision.Labels, decision.Usage)
	// Issuer is called once, when the engine opens. It returns the issuer that encodes the causes
	// of denials in their IDs, or nil if the observer does not report to a control plane.
	Issuer() *decision.Issuer
}
