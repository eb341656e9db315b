// Package engine answers "may this request pass?": it matches a request against
// the policy, charges the store, and explains the outcome.
package engine

import (
	"context"
	"errors"
	"hash/maphash"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/hotkeys"
	"github.com/weirhq/weir/internal/limit/lease"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/region"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/carry"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// Engine is safe for concurrent use. It does not own its store.
type Engine struct {
	// store is the one that was given, put inside carry, and region and leases where there are those.
	store  store.Store
	carry  *carry.Store
	region *region.Store
	leases *lease.Store
	// shared is nil for a store in memory, and fallback unless some counter can be out of reach.
	shared   store.Shared
	fallback *fallback
	// durable is nil unless the store keeps a copy of its budgets on this node.
	durable store.Durable
	// tables is how far the store knows of the plan's.
	tables  tableSync
	timeout time.Duration
	// unobserved is the store, if that is in memory and no observer must hear of each decision.
	unobserved *memory.Store

	current      atomic.Pointer[Plan]
	observer     Observer
	issuer       *Issuer
	began        time.Time
	seed         maphash.Seed
	storeErrors  atomic.Int64
	hotKeys      *hotkeys.Tracker
	clock        func() int64
	node         uint32
	nodes        int
	regionName   string
	calls        sync.Pool
	events       *event.Sink
	overload     event.Health
	lines        lines
	unpacker     store.Unpacker
	publishing   sync.Mutex
	tally, guard atomic.Pointer[tally]
	trials       *trials
	jobs         sync.Pool
	unknownUnits unknownUnits
	evictions    evictions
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
	// TakesDigests is for an operator's or a log's request; see policy.Evaluation.
	TakesDigests bool
	// IsWatched says that the way in reports the upstream's answer itself, so a finish need not.
	IsWatched bool
}

// Call is a request and, once decided, its decision. Calls are recycled, so
// that deciding allocates nothing.
type Call struct {
	Request
	Decision Decision
	// Took leaves out any wait for a turn. It is measured only for an observer.
	Took time.Duration

	evaluation policy.Evaluation
	// policy is the version that answers, and canary the number of any in canary.
	policy *policy.Policy
	canary int64
	// caller tells apart those that a canary picks among, and cause tells apart denials.
	caller, cause uint64
	// region replaces the node's, for an operator.
	region string
	// isObserved says that a finish is of use to someone's reports.
	isObserved bool
	// trial is nil unless a candidate is in shadow, and candidate is its evaluation.
	trial     *trial
	candidate *policy.Evaluation
	step      store.Step
	// owners has the limit of each of the step's charges.
	owners []*policy.Applied
	local  localStep
	// While the step is with the store, unsent has the debt that each charge leaves room for,
	// and paced the index of the charge that each of the ramp's own goes with.
	unsent          []int64
	paced           []int
	ticket          string
	peeks, degraded bool
	// ticketed says that it needs a ticket, and optional that no enforced limit does.
	ticketed, optional bool
	// serial starts at random, and tells apart decisions of one microsecond.
	serial uint32
}

// NewCall returns an empty call.
func (e *Engine) NewCall() *Call {
	c, ok := e.calls.Get().(*Call)
	if !ok {
		return &Call{serial: rand.Uint32(), isObserved: e.observer != nil}
	}
	c.Attributes = c.Attributes[:0]
	c.Costs = c.Costs[:0]
	c.Peek = false
	c.Ticket = TicketForUnits
	c.Wait = 0
	c.LoosePath = false
	c.Record = false
	c.TakesDigests = false
	c.IsWatched = false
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
	var deadline time.Time
	if c.Wait > 0 && !c.Peek {
		deadline = time.Now().Add(c.Wait)
	}
	began := e.elapsed()
	err := e.attemptInTime(ctx, c)
	c.Took = e.elapsed() - began
	if err == nil && !deadline.IsZero() {
		err = e.awaitTurn(ctx, c, deadline)
	}
	if err == nil {
		e.observe(ctx, c)
	}
	return err
}

func (e *Engine) observe(ctx context.Context, c *Call) {
	if x := c.evaluation.Exemption; x != nil && !c.Peek && !c.Record {
		x.Uses.Add(1)
	}
	if c.trial != nil && !c.Peek {
		e.compare(c.trial, c)
	}
	if e.hotKeys != nil {
		e.sample(c)
	}
	if e.observer != nil && !c.Peek && !c.Record {
		e.observer.Decided(ctx, c)
	}
}

func (e *Engine) attempt(ctx context.Context, c *Call) (err error) {
	if err := e.prepare(c); err != nil {
		return err
	}
	if c.needsStore() {
		e.beforeStore(c)
		err = e.store.Apply(ctx, &c.step)
		if err != nil && ctx.Err() != nil && !errors.Is(context.Cause(ctx), errAnswerNow) {
			return ctx.Err()
		}
		err = e.afterStore(c, err)
	}
	e.conclude(c, err)
	return nil
}

var errAnswerNow = errors.New("the caller's deadline is near")

const (
	// A deadline nearer than this is the caller's failure, and brings in no failure mode.
	leastTime = 5 * time.Millisecond
	// answerTime is the most that is kept back for the answer to reach the caller.
	answerTime = 25 * time.Millisecond
)

// attemptInTime takes the store as unavailable shortly before the context's
// deadline, while the caller can still be told so.
func (e *Engine) attemptInTime(ctx context.Context, c *Call) error {
	if e.fallback == nil {
		return e.attempt(ctx, c)
	}
	if deadline, ok := ctx.Deadline(); ok {
		if left := time.Until(deadline); left >= leastTime && (left < e.timeout+answerTime || e.region != nil) {
			var cancel context.CancelFunc
			ctx, cancel = context.WithDeadlineCause(ctx, deadline.Add(-min(left/4, answerTime)), errAnswerNow)
			defer cancel()
		}
	}
	return e.attempt(ctx, c)
}

// DecideEach decides the calls in order, each on its own, and holds none for
// its turn. If one is invalid, it returns that one's index and charges none.
func (e *Engine) DecideEach(ctx context.Context, calls []*Call) (invalid int, err error) {
	steps := make([]*store.Step, 0, len(calls))
	began := e.elapsed()
	for i, c := range calls {
		if err := e.prepare(c); err != nil {
			return i, err
		}
	}
	for _, c := range calls {
		c.step.Err = nil
		if c.needsStore() {
			e.beforeStore(c)
			steps = append(steps, &c.step)
		}
	}
	e.store.ApplyEach(ctx, steps)
	if err := ctx.Err(); err != nil {
		return 0, err
	}
	took := e.elapsed() - began
	for _, c := range calls {
		c.Took = took
		if c.needsStore() {
			c.step.Err = e.afterStore(c, c.step.Err)
		}
		e.conclude(c, c.step.Err)
		e.observe(ctx, c)
	}
	return 0, nil
}
