package llmproxy

import (
	"context"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/keepalive"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

const (
	// The output that is assumed for an uncapped call costs at most 1/uncappedShare of a limit's
	// quota.
	uncappedShare = 10
	// A reservation is announced to other nodes if its refundable part is more than 1/claimShare of
	// what remains of a budget. So no call pays for that extra write until the budget is nearly
	// spent.
	claimShare = 16
)

// reserver checks one attempt against the limits, and reserves its estimated cost.
type reserver struct {
	attempt *attempt
	request *pipeline.Request
	// moneyUnits are the units in which a call must have a price, if a limit counts them.
	moneyUnits []string
}

// reserve estimates the attempt's cost, and leaves the limits' decision in the request. If they
// allow the attempt, it must be settled. An error means that there is no decision. reserve may
// block on the store, and while the call waits for a limit or for other calls on its budget.
func (v reserver) reserve() error {
	a := v.attempt
	usualLength, budgets, err := v.survey()
	if err != nil {
		return err
	}
	if err := v.awaitUnseen(); err != nil {
		return err
	}
	if len(budgets) > 0 && a.prompt.NeedsCap() {
		err = v.decideUncapped(usualLength, budgets)
	} else {
		a.held.estimate = chargeOf(a.billFor(usualLength))
		err = v.decide()
	}
	if err == nil && v.request.Limits.Decision.Allowed {
		v.begin()
	}
	return err
}

// survey finds the limits that apply to the attempt, without I/O. It returns the length that is
// reserved for an uncapped answer, and the budgets to which that length matters. It refuses a call
// whose cost a limit needs and cannot know.
func (v reserver) survey() (usualLength int64, budgets []*budgetState, err error) {
	a := v.attempt
	limits := v.request.Limits
	limits.Costs = a.held.appendCosts(limits.Costs[:0], chargeOf(a.billFor(0)))
	for _, unit := range v.moneyUnits {
		if !slices.ContainsFunc(limits.Costs, func(cost amount.Cost) bool { return cost.Unit == unit }) {
			limits.Costs = append(limits.Costs, amount.Cost{Unit: unit, Checked: true})
		}
	}
	applying, err := a.service.options.Engine.Applying(limits)
	if err != nil {
		return 0, nil, err
	}
	usualLength = a.settings.DefaultOutput
	for i := range applying {
		applied := &applying[i]
		limit := applied.Limit
		rule := &applied.Quota.Rule
		if limit.Shadow || rule.Kind == algorithm.Permits || limit.Unit == amount.Requests {
			continue
		}
		if slices.Contains(v.moneyUnits, limit.Unit) {
			if err := a.checkPriced(a.model, limit); err != nil {
				return 0, nil, err
			}
		}
		if rule.IsBudget() && limit.OnFailure == policy.FailClosed {
			a.held.keepsNoDebt = true
		}
		if a.hasUnseenInput() && isSpendable(applied) {
			a.unseenIn = append(a.unseenIn, a.service.memory.budget(applied))
		}
		if a.prompt.CapBinds || limit.Unit == llm.InputUnit || limit.Unit == llm.UncachedInputUnit {
			continue
		}
		quota := rule.Limit - applied.Floor
		outputShare := (quota + uncappedShare - 1) / uncappedShare
		usualLength = a.longestWithin(limit, usualLength, min(quota, applied.Cost+outputShare))
		if rule.IsBudget() && !applied.Missing && a.prompt.NeedsCap() {
			budgets = append(budgets, a.service.memory.budget(applied))
		}
	}
	return usualLength, budgets, nil
}

// decide checks the attempt's current estimate against the limits, and leaves the decision in the
// request. It may block on the store.
func (v reserver) decide() error {
	a := v.attempt
	limits := v.request.Limits
	limits.Costs = a.held.appendCosts(limits.Costs[:0], a.held.estimate)
	// After a kill, only the ticket's record can tell whether the call was settled, and which window
	// it was charged to. So the record must last however long the node stays down.
	limits.Prolongs = a.service.journal.isOpen()
	// A hang-up does not cut the decision short, since a charge whose result is not awaited could
	// not be refunded. A call that may wait for its turn is the exception.
	ctx := v.request.In.Context()
	if limits.Wait <= 0 {
		ctx = withValues{a.service.life, ctx}
	}
	if err := a.service.options.Engine.Decide(ctx, limits); err != nil {
		return err
	}
	v.noteHolds()
	return nil
}

// noteHolds records what the decision has left of each budget. For an admitted attempt, it also
// records how much of each budget the attempt has reserved and may refund, until the attempt is
// settled.
func (v reserver) noteHolds() {
	a := v.attempt
	d := &v.request.Limits.Decision
	for i := range d.Limits {
		l := &d.Limits[i]
		if !isSpendable(l.Applied) {
			continue
		}
		b := a.service.memory.budget(l.Applied)
		b.left.Store(l.Remaining.Digits)
		if !d.Allowed {
			continue
		}
		if a.isOpenEnded {
			b.uncappedCalls.Add(1)
			a.releases = append(a.releases, func() { b.uncappedCalls.Add(-1) })
		}
		refundable := l.Cost - a.costOf(l.Limit, a.price.Estimate(a.prompt, a.input(), 0))
		b.refundable.Add(refundable)
		a.releases = append(a.releases, func() { b.refundable.Add(-refundable) })
		if refundable > l.Remaining.Digits/claimShare && !d.Degraded {
			a.held.isClaimed = true
		}
	}
}

// begin starts an attempt that the limits have admitted. Its ticket, if any, is written to the
// journal, and is kept alive until the attempt is settled. begin may block on the store.
func (v reserver) begin() {
	a := v.attempt
	held := a.held
	limits := v.request.Limits
	held.attributes = slices.Clone(limits.Attributes)
	held.began = time.Now()
	held.charged = time.UnixMicro(limits.Decision.ID.Time)
	v.noteUnseen()
	if limits.Decision.Ticket == "" {
		return
	}
	e := a.service.options.Engine
	held.ticket = limits.Decision.Ticket
	var openAnswers int64
	if a.isOpenEnded {
		openAnswers = a.prompt.Answers
	}
	held.journalStart(openAnswers)
	if limits.Prolongs {
		held.Ticket = keepalive.Prolonged(e, &limits.Decision)
	} else {
		held.Ticket = keepalive.Of(e, &limits.Decision)
	}
	if held.isClaimed {
		e.Claim(a.service.life, held.ticket)
	}
	// The permits are freed when the client leaves, though the usage may still be awaited.
	a.finish = keepalive.Alive(v.request.In.Context(), held)
}

// withValues is a context with the deadline and cancellation of its embedded Context. It also
// exposes the values, such as a trace, of a second context.
type withValues struct {
	context.Context
	values context.Context
}

func (c withValues) Value(key any) any {
	if value := c.Context.Value(key); value != nil {
		return value
	}
	return c.values.Value(key)
}
