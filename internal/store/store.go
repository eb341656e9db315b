// Package store is the seam between deciding and counting. A store applies a
// list of charges as one atomic step, and knows no policy.
package store

import (
	"context"
	"errors"

	"github.com/weirhq/weir/internal/algorithm"
)

// Store keeps counters and tickets.
type Store interface {
	// Apply runs the step and fills in its results. It keeps no reference to
	// the step. After an error other than ErrOverloaded the step may or may not
	// have been applied, so it must not be sent again.
	Apply(ctx context.Context, step *Step) error
	// ApplyEach applies the steps in order, each on its own, and gives each
	// one's error in its Err.
	ApplyEach(ctx context.Context, steps []*Step)
	Close() error
}

// ErrOverloaded says that the store had no room for a step and charged nothing.
var ErrOverloaded = errors.New("the store is overloaded")

// Mode says how a charge takes part in its step.
type Mode uint8

const (
	// Enforce is charged only if every Enforce charge of the step fits.
	Enforce Mode = iota
	// Shadow is charged if it and every Enforce charge fit, and refuses nothing.
	Shadow
	// Peek is judged and never charged.
	Peek
	// Force is judged and then charged, whatever the verdicts.
	Force
	// Refund returns Cost, or frees the ticket's permit.
	Refund
)

// Charge is one counter's part in a step. Only Force and Refund charges may
// name a counter twice in one step.
type Charge struct {
	Table *Table
	Key   Key
	Rule  *algorithm.Rule
	// Cost is 1 for a permit.
	Cost int64
	// Floor is how much must be left after the charge.
	Floor int64
	Mode  Mode
	// Otherwise makes this a second counter for the charge before it, tried
	// only if that one does not fit.
	Otherwise bool

	Outcome Outcome
}

// Outcome is the store's answer to one charge. Durations are microseconds.
type Outcome struct {
	// Wait is 0 if the cost fits, else the time until it does, or algorithm.Never.
	Wait int64
	// Delay is the time until a leaky bucket's turn.
	Delay int64
	// Remaining and Reset describe the counter after the step.
	Remaining, Reset int64
	// Excess is how far a Force charge left a fixed window beyond its limit.
	Excess  int64
	Charged bool
	// Skipped marks a second counter that was not needed, or a charge of a
	// ticket that was closed or never made it.
	Skipped bool
}

// Step is one atomic change.
type Step struct {
	Charges []Charge
	Ticket  Ticket

	// Now is the store's clock at the step, in microseconds since the epoch.
	Now int64
	Err error
}

// Admitted reports whether every Enforce charge, or its second counter, fits.
func (s *Step) Admitted() bool {
	for i := range s.Charges {
		c := &s.Charges[i]
		hasSecond := i+1 < len(s.Charges) && s.Charges[i+1].Otherwise
		if c.Mode == Enforce && c.Outcome.Wait != 0 && !hasSecond {
			return false
		}
	}
	return true
}
