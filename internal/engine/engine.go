// Package engine answers "may this request pass?": it matches a request against
// the policy, charges the store, and explains the outcome.
package engine

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/amount"
	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/store"
)

// Options configure an Engine. Store and Policy are required.
type Options struct {
	Store  store.Store
	Policy *policy.Policy
	Events *event.Sink
	// Observer sees each final decision, peeks included, on the caller's
	// goroutine. It must be quick, and must copy what it keeps.
	Observer func(*Call)
	// FinishObserver likewise sees the first finish of each ticket.
	FinishObserver func(Usage)
	// Clock replaces the wall clock for not_before and expires, in
	// microseconds since the epoch.
	Clock func() int64
}

// Engine is safe for concurrent use. It does not own its store.
type Engine struct {
	store          store.Store
	current        atomic.Pointer[version]
	observer       func(*Call)
	finishObserver func(Usage)
	clock          func() int64
	node           uint32
	calls          sync.Pool
	health         event.Health
	lines          lines
	zones          zoneCache
}

type version struct {
	*policy.Policy
	number int64
}

// New returns an engine whose policy is version 1.
func New(options Options) *Engine {
	e := &Engine{store: options.Store, observer: options.Observer, finishObserver: options.FinishObserver, clock: options.Clock, node: rand.Uint32()}
	if e.clock == nil {
		e.clock = func() int64 { return time.Now().UnixMicro() }
	}
	e.health = event.Health{Events: options.Events, Failing: event.StoreFailing, Recovered: event.StoreRecovered}
	e.lines.ended = make(chan struct{})
	e.current.Store(&version{options.Policy, 1})
	return e
}

// SetPolicy swaps the policy for the next decision on, and returns its version.
func (e *Engine) SetPolicy(p *policy.Policy) int64 {
	for {
		old := e.current.Load()
		if e.current.CompareAndSwap(old, &version{p, old.number + 1}) {
			return old.number + 1
		}
	}
}

// Policy is the policy in force, and its version.
func (e *Engine) Policy() (*policy.Policy, int64) {
	v := e.current.Load()
	return v.Policy, v.number
}

// Request is a question to the engine.
type Request struct {
	// Attributes has names and values in turn.
	Attributes []string
	Costs      []amount.Cost
	// Peek answers without charging.
	Peek   bool
	Ticket TicketWish
	// Wait is how long the call may be held for its turn.
	Wait time.Duration
	// LoosePath says that an end user spelled the path; see policy.Evaluation.
	LoosePath bool
	// Record charges Costs that were already spent, whether or not they fit, and
	// only in their own units. The answer is always yes.
	Record bool
}

// Call is a request and, once decided, its decision. Calls are recycled, so
// that deciding allocates nothing.
type Call struct {
	Request
	Decision Decision

	evaluation policy.Evaluation
	step       store.Step
	ticket     string
	// serial starts at random, and tells apart decisions of one microsecond.
	serial uint32
}

// NewCall returns an empty call.
func (e *Engine) NewCall() *Call {
	c, ok := e.calls.Get().(*Call)
	if !ok {
		return &Call{serial: rand.Uint32()}
	}
	c.Attributes, c.Costs, c.Peek, c.Ticket, c.Wait = c.Attributes[:0], c.Costs[:0], false, TicketForUnits, 0
	c.LoosePath, c.Record = false, false
	return c
}

// Recycle ends a call, and with it the life of its decision's Limits.
func (e *Engine) Recycle(c *Call) { e.calls.Put(c) }

// InvalidError says what is wrong with a request. Nothing was charged.
type InvalidError struct{ Cause error }

func (e InvalidError) Error() string { return e.Cause.Error() }

func (e InvalidError) Unwrap() error { return e.Cause }

// Decide fills in the call's decision. A failure of the store is a decision
// too; the error is an InvalidError, or that of the context.
func (e *Engine) Decide(ctx context.Context, c *Call) error {
	var err error
	if c.Wait > 0 && !c.Peek {
		err = e.decideInTurn(ctx, c)
	} else {
		err = e.attempt(ctx, c)
	}
	if err == nil && e.observer != nil {
		e.observer(c)
	}
	return err
}

func (e *Engine) attempt(ctx context.Context, c *Call) (err error) {
	if err := e.prepare(c); err != nil {
		return err
	}
	if c.needsStore() {
		if err = e.store.Apply(ctx, &c.step); err != nil && ctx.Err() != nil && !errors.Is(context.Cause(ctx), errAnswerNow) {
			return ctx.Err()
		}
		e.health.Note(err)
	}
	e.conclude(c, err)
	return nil
}

var errAnswerNow = errors.New("the caller's deadline is near")

// AnswerInTime gives a context under which Decide takes the store as unavailable
// shortly before the deadline, while the caller can still be told so.
func AnswerInTime(ctx context.Context) (context.Context, context.CancelFunc) {
	deadline, ok := ctx.Deadline()
	if !ok {
		return ctx, func() {}
	}
	return context.WithDeadlineCause(ctx, deadline.Add(-min(time.Until(deadline)/4, 25*time.Millisecond)), errAnswerNow)
}

// Apply runs a step that no policy made. Its error is ErrStoreUnavailable, or
// that of the context.
func (e *Engine) Apply(ctx context.Context, step *store.Step) error {
	err := e.store.Apply(ctx, step)
	if err != nil && ctx.Err() != nil {
		return ctx.Err()
	}
	if e.health.Note(err); err != nil {
		return fmt.Errorf("%w: %w", ErrStoreUnavailable, err)
	}
	return nil
}

// DecideEach decides the calls in order, each on its own, and holds none for
// its turn. If one is invalid, it returns that one's index and charges none.
func (e *Engine) DecideEach(ctx context.Context, calls []*Call) (invalid int, err error) {
	steps := make([]*store.Step, 0, len(calls))
	for i, c := range calls {
		if err := e.prepare(c); err != nil {
			return i, err
		}
		if c.step.Err = nil; c.needsStore() {
			steps = append(steps, &c.step)
		}
	}
	e.store.ApplyEach(ctx, steps)
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	for _, c := range calls {
		if c.needsStore() {
			e.health.Note(c.step.Err)
		}
		if e.conclude(c, c.step.Err); e.observer != nil {
			e.observer(c)
		}
	}
	return 0, nil
}
