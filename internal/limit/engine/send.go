package engine

import (
	"context"
	"errors"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// callerGone is the error of a step that failed after its caller had given up. It holds the
// context's error.
type callerGone struct{ error }

// IsLocal reports whether every counter is in the node's memory, so that Send never waits.
func (e *Engine) IsLocal() bool { return e.failover == nil }

// RouteOf tells which steps can be passed to Send together without one of them delaying another. It
// does no I/O.
func (e *Engine) RouteOf(step *store.Step) store.Route { return e.stores.RouteOf(step) }

// Send applies steps from Begin or BeginCount for which RouteOf has returned the route. It is like
// SendOne in all else.
func (e *Engine) Send(ctx context.Context, route store.Route, steps []*store.Step) {
	if len(steps) == 1 {
		e.SendOne(ctx, steps[0])
		return
	}
	ctx, cancel := e.leaveTimeToRespond(ctx, len(steps))
	defer cancel()
	// A layer may take several round trips, each of which has the whole timeout.
	if e.stores.Timeout > 0 && route >= store.MaxRoutes {
		ctx, cancel = context.WithTimeoutCause(ctx, e.stores.Timeout, errRespondNow)
		defer cancel()
	}
	e.applyEach(ctx, steps)
}

// applyEach applies the steps in order, in a context from leaveTimeToRespond.
func (e *Engine) applyEach(ctx context.Context, steps []*store.Step) {
	e.stores.ApplyEach(ctx, steps)
	for _, step := range steps {
		noteIfGone(ctx, step)
	}
}

// SendOne applies a step from Begin or BeginCount, and blocks until the store responds. If it has not
// responded within its timeout, or shortly before the context's deadline, the step fails, so that End
// can still decide by the failure modes.
func (e *Engine) SendOne(ctx context.Context, step *store.Step) {
	// The store in memory never waits, and a decision in it is quick enough for this test to pay.
	if !e.IsLocal() {
		var cancel context.CancelFunc
		ctx, cancel = e.leaveTimeToRespond(ctx, 1)
		defer cancel()
	}
	step.Err = e.stores.Apply(ctx, step)
	noteIfGone(ctx, step)
}

// noteIfGone replaces the error of a step that failed, if its caller has given up.
func noteIfGone(ctx context.Context, step *store.Step) {
	if step.Err != nil && ctx.Err() != nil && !errors.Is(context.Cause(ctx), errRespondNow) {
		step.Err = callerGone{ctx.Err()}
	}
}

// errRespondNow is the cause with which leaveTimeToRespond ends its context.
var errRespondNow = errors.New("the caller's deadline is near")

const (
	// leastTime is the least time that a caller's deadline must leave for the store. If a shorter
	// deadline is missed, the caller gets the context's error instead of a failure mode's decision.
	leastTime = 5 * time.Millisecond
	// responseTime is the most that is kept back from a deadline for the response to reach the
	// caller.
	responseTime = 25 * time.Millisecond
)

// leaveTimeToRespond returns the context in which to send the given number of steps. If the store
// can fail, the context ends shortly before the caller's deadline, so that the failure modes can
// decide while the caller is still listening.
func (e *Engine) leaveTimeToRespond(ctx context.Context, steps int) (context.Context, context.CancelFunc) {
	deadline, ok := ctx.Deadline()
	if !ok || e.failover == nil {
		return ctx, func() {}
	}
	left := time.Until(deadline)
	// One step in one region ends within the store's timeout, so a distant deadline needs no timer.
	endsInTime := steps == 1 && e.stores.Region == nil && left >= e.stores.Timeout+responseTime
	if left < leastTime || endsInTime {
		return ctx, func() {}
	}
	return context.WithDeadlineCause(ctx, deadline.Add(-min(left/4, responseTime)), errRespondNow)
}
