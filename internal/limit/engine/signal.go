package engine

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// signal is a timer in the shared store, by which a node tells all the others of something.
type signal string

const (
	// signalRamp runs until the ramp ends.
	signalRamp signal = "ramp"
	// signalPressed runs while a counter still presses against its pace.
	signalPressed signal = "pressed"
	// signalNewTable starts when a limit gets a table that other nodes must read too.
	signalNewTable signal = "new table"
)

var signalTable = store.NewTable(store.Own, "signals", "")

// charge is on a bucket that takes the span to drain.
func (s signal) charge(mode store.Mode, cost int64, span time.Duration) store.Charge {
	c := store.Charge{
		Table: signalTable,
		Rule:  onceIn(max(span, time.Millisecond).Microseconds()),
		Mode:  mode,
		Cost:  cost,
	}
	c.Key.Set([]byte(s))
	return c
}

// raise starts the signal anew, to run for the span.
func (e *Engine) raise(ctx context.Context, s signal, span time.Duration) {
	step := &store.Step{Charges: []store.Charge{s.charge(store.Reset, 0, span), s.charge(store.Force, 1, span)}}
	_ = e.shared.Apply(ctx, step) // a store that is down has no one to tell
}

// timeLeft is how much longer the signal runs, or 0 if the store does not say.
func (e *Engine) timeLeft(ctx context.Context, s signal) time.Duration {
	step := &store.Step{Charges: []store.Charge{s.charge(store.Peek, 0, time.Second)}}
	if e.shared.Apply(ctx, step) != nil {
		return 0
	}
	return micros(step.Charges[0].Outcome.Reset)
}
