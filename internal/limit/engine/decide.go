package engine

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
)

// Every decision, alone or in a batch, takes the same path:
//
//	prepare      evaluates the policy, and builds the store step
//	beforeStore  adjusts the step for an earlier outage
//	Send         sends the step to the store, and bounds the wait by the caller's deadline
//	complete     falls back if the store failed, and fills in the decision
//	observe      reports the decision
//
// Decide and DecideEach run all of that. A frontend that gathers unrelated calls runs Begin for each,
// Send for those with the same route, and then End for each.

// Decide decides the call's request, and fills in c.Decision. It blocks until the store responds,
// and then for up to c.Wait if the request must wait for its turn.
//
// A failure of the store is not an error: the limits' failure modes then decide. They also decide
// if the store has not responded shortly before the context's deadline. The error is a
// decision.InvalidError, or the context's error if the context ended before there was a decision.
func (e *Engine) Decide(ctx context.Context, c *Call) error {
	var waitUntil time.Time
	if c.Wait > 0 && !c.Peek {
		waitUntil = time.Now().Add(c.Wait)
	}
	began := e.elapsed()
	err := e.attempt(ctx, c)
	c.Took = e.elapsed() - began
	if err == nil && !waitUntil.IsZero() {
		err = e.awaitTurn(ctx, c, waitUntil)
	}
	if err == nil {
		e.observe(ctx, c)
	}
	return err
}

// attempt decides the call once, and does not wait for its turn.
func (e *Engine) attempt(ctx context.Context, c *Call) error {
	if err := e.prepare(c); err != nil {
		return err
	}
	if step := e.beforeStore(c); step != nil {
		e.SendOne(ctx, step)
	}
	return e.complete(c)
}

// Begin starts to decide a call that does not wait, and returns the step to pass to Send, or nil if
// the decision needs no store. End must follow, unless there is an error, which is a
// decision.InvalidError. Begin does no I/O.
func (e *Engine) Begin(c *Call) (*store.Step, error) {
	c.began = e.elapsed()
	if err := e.prepare(c); err != nil {
		return nil, err
	}
	return e.beforeStore(c), nil
}

// End fills in the decision of a call whose step has been sent. It does not call the store. ctx only
// passes the caller's trace on. The error is that of the context given to Send, if that ended before
// the store responded.
func (e *Engine) End(ctx context.Context, c *Call) error {
	if err := e.complete(c); err != nil {
		return err
	}
	c.Took = e.elapsed() - c.began
	e.observe(ctx, c)
	return nil
}

// DecideEach decides the calls in order, each as Decide would, but sends their steps to the store
// together and ignores Wait. It blocks until the store responds.
//
// If a call is invalid, DecideEach charges none of the calls, and returns that call's index with a
// decision.InvalidError. If the context ends before every call has a decision, DecideEach returns
// the index of the first call without one, and the context's error.
func (e *Engine) DecideEach(ctx context.Context, calls []*Call) (invalid int, err error) {
	began := e.elapsed()
	for i, c := range calls {
		if err := e.prepare(c); err != nil {
			return i, err
		}
	}
	steps := make([]*store.Step, 0, len(calls))
	for _, c := range calls {
		if step := e.beforeStore(c); step != nil {
			steps = append(steps, step)
		}
	}
	storeCtx, cancel := e.leaveTimeToRespond(ctx, len(calls))
	defer cancel()
	e.applyEach(storeCtx, steps)
	took := e.elapsed() - began
	for i, c := range calls {
		c.Took = took
		callErr := e.complete(c)
		if callErr == nil {
			e.observe(ctx, c)
		} else if err == nil {
			invalid = i
			err = callErr
		}
	}
	return invalid, err
}

// Applying returns the limits that would decide the call, without calling the store. They are valid
// until the call is next used. The error is a decision.InvalidError.
func (e *Engine) Applying(c *Call) ([]policy.Applied, error) {
	c.SetUpEvaluation(&c.evaluation, e.stores.RegionName)
	if c.region != "" {
		c.evaluation.Region = c.region
	}
	plan := e.plan.Load()
	if len(c.Costs) > 0 {
		if err := e.units.checkCosts(plan, &c.Request); err != nil {
			return nil, decision.InvalidError{Cause: err}
		}
	}
	v := plan.versionFor(c)
	var now int64
	if v.Timed() {
		now = e.stores.Clock()
	}
	if err := v.Evaluate(&c.evaluation, c.Attributes, c.Costs, now); err != nil {
		return nil, decision.InvalidError{Cause: err}
	}
	c.Decision.PolicyVersion = v.Number
	c.policy = v.Policy
	c.trial = plan.trial
	c.canary = 0
	if plan.Canary != nil {
		c.canary = plan.Candidate.Number
		// During a canary, only the calls that the candidate decides are compared in shadow.
		if v != &plan.Candidate {
			c.trial = nil
		}
	}
	return c.evaluation.Applied, nil
}

// prepare evaluates the policy for the call, and builds its store step and its ticket.
func (e *Engine) prepare(c *Call) error {
	if _, err := e.Applying(c); err != nil {
		return err
	}
	c.transaction.Build(&c.Request, &c.evaluation)
	if c.transaction.NeedsTicket {
		c.transaction.IssueTicket(&c.Request, c.ticketLabels())
	}
	return nil
}

// beforeStore returns the call's step, or nil if the call needs no store. After an outage of the
// store, it adjusts the step for usage that the store has not yet been told of, and for the recovery
// ramp.
func (e *Engine) beforeStore(c *Call) *store.Step {
	c.transaction.Step.Err = nil
	if !c.transaction.NeedsStore() {
		return nil
	}
	if e.failover != nil {
		e.failover.BeforeStore(&c.transaction, &c.failover)
	}
	return &c.transaction.Step
}

// complete fills in the decision from the step's outcomes or, if the store failed, from the limits'
// failure modes. It gives no decision, and returns the context's error, only if the step failed and
// the caller has given up.
func (e *Engine) complete(c *Call) error {
	storeErr := c.transaction.Step.Err
	if gone, ok := storeErr.(callerGone); ok { //nolint:errorlint // Send does not wrap it
		return gone.error
	}
	if c.transaction.NeedsStore() {
		if e.failover != nil {
			storeErr = e.failover.AfterStore(&c.transaction, &c.failover, storeErr)
		} else {
			e.stores.Overload.Note(storeErr)
		}
	}
	now := c.transaction.Step.Now
	if now == 0 {
		now = e.stores.Clock()
	}
	c.conclude(now, e.ids.node, storeErr != nil)
	if !c.Decision.Allowed {
		e.ids.nameDenial(c, e.plan.Load())
	}
	return nil
}

// observe passes a final decision to everything that counts decisions: the exemption that was used,
// the policy in shadow, the tracker of hot keys and the observer.
func (e *Engine) observe(ctx context.Context, c *Call) {
	isTraffic := !c.Peek && !c.Record
	if exemption := c.evaluation.Exemption; exemption != nil && isTraffic {
		exemption.Uses.Add(1)
	}
	if c.trial != nil && !c.Peek {
		c.compareInShadow()
	}
	if e.hotKeys != nil {
		c.sampleKeys(e.hotKeys)
	}
	if e.observer != nil && isTraffic {
		e.observer.Decided(ctx, c)
	}
}

// elapsed returns the time since the engine was opened. Without an observer no one needs that time,
// so elapsed returns 0 and does not read the clock.
func (e *Engine) elapsed() time.Duration {
	if e.observer == nil {
		return 0
	}
	return time.Since(e.began)
}
