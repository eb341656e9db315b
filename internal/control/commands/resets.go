package commands

import (
	"crypto/rand"
	"slices"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
)

// MaxResets is how many counters may be reset within decision.ResetLife.
const MaxResets = 100

// Reset stores and returns a command for every node to empty a counter. The argument denial
// identifies the denial that led to the reset, or is zero.
func Reset(tx *state.Tx, counter decision.Counter, denial decision.ID, reason string) (fleet.Reset, error) {
	tx.Resets = slices.DeleteFunc(tx.Resets, func(old fleet.Reset) bool { return !old.Expires.After(tx.Now) })
	if len(tx.Resets) >= MaxResets {
		const format = "%d counters have been reset in the last %s; for more callers, grant an exemption"
		return fleet.Reset{}, refusal.Conflict.New(format, MaxResets, policy.SpanWords(decision.ResetLife))
	}
	order := fleet.Reset{ID: rand.Text(), Counter: counter, Expires: tx.Now.Add(decision.ResetLife)}
	tx.Resets = append(tx.Resets, order)
	details := audit.Details{"key": db.Storable(counter.Key, 500), "reason": reason, "denial": denial}
	tx.Audit("counter_reset", db.StorableName("limit "+counter.Limit), details)
	tx.Release()
	return order, nil
}
