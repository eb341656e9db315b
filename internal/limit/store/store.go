// Package store is the seam between deciding and counting. A store applies a
// list of charges as one atomic step, and knows no policy.
package store

import (
	"context"
	"errors"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// Store keeps counters and tickets.
type Store interface {
	// Apply runs the step and fills in its results. It keeps no reference to
	// the step. After an error that is not ErrNotApplied, the step may or may not
	// have been applied, so it must not be sent again.
	Apply(ctx context.Context, step *Step) error
	// ApplyEach applies the steps in order, each on its own, and gives each
	// one's error in its Err.
	ApplyEach(ctx context.Context, steps []*Step)
	Close() error
}

var (
	// ErrOverloaded says that the node had no room or no time for a step. The store is not down.
	ErrOverloaded = errors.New("the node is overloaded")
	// ErrNotApplied marks an error after which the step is certain to have changed nothing.
	ErrNotApplied = errors.New("the step was not applied")
)

type notApplied struct{ error }

func (e notApplied) Is(target error) bool { return target == ErrNotApplied }

func (e notApplied) Unwrap() error { return e.error }

// NotApplied marks the error with ErrNotApplied, and keeps its text.
func NotApplied(err error) error { return notApplied{err} }

// MaybeApplied takes that mark off again.
func MaybeApplied(err error) error {
	if marked, ok := errors.AsType[notApplied](err); ok {
		return MaybeApplied(marked.error)
	}
	return err
}

// Mode says how a charge takes part in its step.
type Mode uint8

const (
	// Enforce is charged only if every Enforce charge of the step fits.
	Enforce Mode = iota
	// Shadow is charged if it and every Enforce charge fit, and refuses nothing.
	Shadow
	// Partial is Shadow for as much of Cost as is left. Its receipt says how much that was.
	Partial
	// Peek is judged and never charged.
	Peek
	// Force is judged and then charged, whatever the verdicts.
	Force
	// Refund returns Cost, or frees the ticket's permit.
	Refund
	// Reset empties the counter, if every Enforce charge of the step fits.
	Reset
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
	// Slack is how much of the counter all nodes together may hold as leases.
	Slack int64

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
	// Recalled says that the node answered from what the store said earlier.
	Recalled bool
	// Note is the text of a note that did not fit. Remaining is its version.
	Note string
}

// Step is one atomic change.
type Step struct {
	Charges []Charge
	Ticket  Ticket
	// Receipts has one for each charge. Try gives them, and Undo takes them.
	Receipts []algorithm.Receipt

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

// SetAside makes the charge leave room for usage that its counter does not have. After the
// step, call Discount with the same amount.
func (c *Charge) SetAside(used int64) { c.Floor += used }

// Discount undoes SetAside, and corrects the outcome for that usage, which counts for freeIn
// more microseconds.
func (c *Charge) Discount(used, freeIn int64) {
	c.Floor -= used
	o := &c.Outcome
	if used == 0 || o.Skipped || c.Rule.Closed {
		return
	}
	needed := c.Cost + c.Floor
	if o.Wait == algorithm.Never && needed <= c.Rule.Limit {
		o.Wait = max(freeIn, 1)
		if o.Remaining < needed {
			o.Wait = max(o.Wait, o.Reset)
		}
	}
	o.Remaining = max(o.Remaining-used, 0)
	o.Reset = max(o.Reset, freeIn)
}
