package storestack

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// Signal names a flag in the shared store that expires by itself. One node raises the flag, and all
// the others can read how long it has left. The name is part of a key in the store.
type Signal string

const (
	// SignalRamp is a flag that stays raised until the recovery ramp after an outage ends.
	SignalRamp Signal = "ramp"
	// SignalPressed is a flag that stays raised while the recovery ramp still throttles some
	// counter.
	SignalPressed Signal = "pressed"
	// signalNewTable is a flag that is raised when a limit gets a new table, which other nodes must
	// read too.
	signalNewTable Signal = "new table"
)

var signalTable = store.NewTable(store.Own, "signals", "")

// charge returns a charge on the counter that stores the flag, which is a bucket that takes span to
// drain.
func (s Signal) charge(mode store.Mode, cost int64, span time.Duration) store.Charge {
	c := store.Charge{
		Table: signalTable,
		Rule:  onceIn(max(span, time.Millisecond).Microseconds()),
		Mode:  mode,
		Cost:  cost,
	}
	c.Key.Set([]byte(s))
	return c
}

// Raise sets the flag in the store, to expire after span. It blocks for one call to the store,
// which must be shared.
func (s *Stack) Raise(ctx context.Context, signal Signal, span time.Duration) {
	step := &store.Step{
		Charges: []store.Charge{signal.charge(store.Reset, 0, span), signal.charge(store.Force, 1, span)},
	}
	_ = s.Shared.Apply(ctx, step) // If the store is down, no node could read the signal anyway.
}

// TimeLeft returns how much longer the flag stays raised, or 0 if it is not raised or the store
// fails. It blocks for one call to the store, which must be shared.
func (s *Stack) TimeLeft(ctx context.Context, signal Signal) time.Duration {
	step := &store.Step{Charges: []store.Charge{signal.charge(store.Peek, 0, time.Second)}}
	if s.Shared.Apply(ctx, step) != nil {
		return 0
	}
	return time.Duration(step.Charges[0].Outcome.Reset) * time.Microsecond
}
