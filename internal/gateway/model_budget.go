package gateway

import (
	"context"
	"slices"
	"sort"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/keepalive"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

// The default output takes at most one in this many parts of a quota.
const uncappedShare = 10

// charge is what the limits count of a call.
type charge struct {
	// Bill is what budgets count.
	llm.Bill
	// usualOutput takes the place of the bill's output for other limits. It is less only while the
	// length of an answer with no cap is not known.
	usualOutput int64
}

// chargeOf returns the charge that is the same for all limits.
func chargeOf(b llm.Bill) charge { return charge{b, b.Output} }

// reservation is what one try has been charged, until it is settled.
type reservation struct {
	keepalive.Ticket
	try
	gateway *Gateway
	api     llm.API
	// account is what its usage is recorded under, but for the hour and the unit.
	account fleet.UsageKey
	// price is nil for a model without one.
	price *llm.Price
	// attributes are those of its decision.
	attributes []string
	estimate   charge
	// cap is the one that the gateway adds to the request, if any.
	cap llm.OutputCap
	// isOpenEnded says that the request has no cap, so that the gateway chose what budgets hold.
	isOpenEnded bool
	// releases end what noteHolds has begun.
	releases []func()
	// unseenIn has the budgets of a call whose input is of unknown size.
	unseenIn []*budgetState
	began    time.Time
	settlement
}

// appendCosts adds a cost in every unit that a call has, whichever of them the policy counts.
func (r *reservation) appendCosts(costs []amount.Cost, c charge) []amount.Cost {
	appendBill := func(costs []amount.Cost, b llm.Bill) []amount.Cost {
		costs = b.AppendCosts(costs, r.api)
		if r.price != nil {
			costs = append(costs, r.price.Of(b))
		}
		return costs
	}
	start := len(costs)
	usual := c.Bill
	usual.Output = c.usualOutput
	costs = appendBill(costs, usual)
	if c.Output != c.usualOutput {
		forBudgets := appendBill(make([]amount.Cost, 0, len(costs)-start), c.Bill)
		for i := range forBudgets {
			costs[start+i].ForBudgets = &forBudgets[i].Amount
		}
	}
	for i := range costs {
		costs[i].Checked = true
	}
	return costs
}

func (m *modelCall) setAttributes(t try) {
	m.call.Attributes = append(
		append(m.call.Attributes[:0], m.caller...),
		llm.ModelAttribute,
		t.model,
		llm.UpstreamAttribute,
		t.upstream.Name,
	)
}

// input is the estimate of all that the model reads.
func (m *modelCall) input() int64 { return m.request.Prompt + m.history }

// billFor is the estimate for answers of that length, unless the request has a cap of its own.
func (m *modelCall) billFor(r *reservation, length int64) llm.Bill {
	return r.price.Estimate(m.request, m.input(), m.request.Output(length))
}

// costIn is what that estimate costs in the smallest parts of a limit's unit, which the call must have.
func (m *modelCall) costIn(limit *policy.Limit, r *reservation, length int64) int64 {
	return m.costOf(limit, r, m.billFor(r, length))
}

func (m *modelCall) costOf(limit *policy.Limit, r *reservation, bill llm.Bill) int64 {
	var cost amount.Cost
	if r.price != nil && r.price.Unit == limit.Unit {
		cost = r.price.Of(bill)
	} else {
		var room [8]amount.Cost
		costs := bill.AppendCosts(room[:0], r.api)
		cost = costs[slices.IndexFunc(costs, func(c amount.Cost) bool { return c.Unit == limit.Unit })]
	}
	cost.Rounds = true
	parts, _ := cost.In(limit.Decimals) // it rounds
	return parts
}

// longestWithin returns the longest answer, up to most, with which the call costs a limit no more
// than allowed. That is 0 if there is none.
func (m *modelCall) longestWithin(limit *policy.Limit, r *reservation, most, allowed int64) int64 {
	if m.costIn(limit, r, most) <= allowed {
		return most
	}
	tooLong := sort.Search(int(most), func(length int) bool { return m.costIn(limit, r, int64(length)) > allowed })
	return int64(max(tooLong-1, 0))
}

// reserve has the limits decide on a try's estimate. Without an error, the call has their decision.
func (m *modelCall) reserve(t try, isFirst bool) error {
	c := m.call
	r := &reservation{try: t, gateway: m.Gateway, api: m.request.API}
	r.account = fleet.UsageKey{Tenant: m.tenant, Model: t.model, Route: m.route.Name, Upstream: t.upstream.Name}
	if !m.request.NamesOthers {
		r.price, _ = m.route.LLM.Prices.Find(t.model)
	}
	m.history = m.models.historyOf(t.upstream, m.request.Continues)
	m.setAttributes(t)
	c.Wait = 0
	if isFirst {
		c.Wait = m.route.LLM.MaxWait
	}
	usualLength, budgets, err := m.survey(r)
	if err == nil {
		err = m.awaitUnseen(r)
	}
	if err != nil {
		return err
	}
	if len(budgets) > 0 && m.request.NeedsCap() {
		err = m.decideUncapped(r, usualLength, budgets)
	} else {
		r.estimate = chargeOf(m.billFor(r, usualLength))
		err = m.decide(r)
	}
	if err != nil || !c.Decision.Allowed {
		return err
	}
	r.attributes, r.began = slices.Clone(c.Attributes), time.Now()
	m.noteUnseen(r)
	m.held, m.quota = r, m.headersOf(&c.Decision)
	if c.Decision.Ticket != "" {
		r.Ticket, r.text = keepalive.Of(m.Policy.Engine, &c.Decision), c.Decision.Ticket
		m.pending.put(r.text, r.inProgress(m.request))
		if r.isClaimed {
			m.Policy.Engine.Claim(m.life, r.text)
		}
		// The permits are freed when the client leaves, though the usage may still be awaited.
		r.end = keepalive.Alive(m.in.Context(), r)
	}
	return nil
}

func (m *modelCall) decide(r *reservation) error {
	c := m.call
	c.Costs = r.appendCosts(c.Costs[:0], r.estimate)
	// A charge whose answer is not awaited could not be refunded.
	var ctx context.Context = withValues{m.life, m.in.Context()}
	if c.Wait > 0 {
		ctx = m.in.Context()
	}
	err := m.Policy.Engine.Decide(ctx, c)
	if err == nil {
		m.noteHolds(r)
	}
	return err
}

// survey finds the limits that apply to a try, and asks no store. It returns the length that is
// reserved for an answer with no cap, and the budgets to which that length matters. It refuses a
// call whose cost a limit needs, and cannot know.
func (m *modelCall) survey(r *reservation) (usualLength int64, budgets []*budgetState, err error) {
	c := m.call
	c.Costs = r.appendCosts(c.Costs[:0], chargeOf(m.billFor(r, 0)))
	for _, unit := range m.table.Money {
		if !slices.ContainsFunc(c.Costs, func(cost amount.Cost) bool { return cost.Unit == unit }) {
			c.Costs = append(c.Costs, amount.Cost{Unit: unit, Checked: true})
		}
	}
	applied, err := m.Policy.Engine.Applying(c)
	if err != nil {
		return 0, nil, err
	}
	usualLength = m.route.LLM.DefaultOutput
	for i := range applied {
		a := &applied[i]
		rule := &a.Quota.Rule
		if a.Limit.Shadow || rule.Kind == algorithm.Permits || a.Limit.Unit == amount.Requests {
			continue
		}
		if slices.Contains(m.table.Money, a.Limit.Unit) {
			if err := m.unpriced(r.try, r.price, a.Limit); err != nil {
				return 0, nil, err
			}
		}
		r.keepsNoDebt = r.keepsNoDebt || rule.IsBudget() && a.Limit.OnFailure == policy.FailClosed
		if m.hasUnseenInput() && isSpendable(a) {
			r.unseenIn = append(r.unseenIn, m.models.budget(a))
		}
		if m.request.CapBinds || a.Limit.Unit == llm.InputUnit || a.Limit.Unit == llm.UncachedInputUnit {
			continue
		}
		quota := rule.Limit - a.Floor
		usualLength = m.longestWithin(a.Limit, r, usualLength, min(quota, a.Cost+(quota+uncappedShare-1)/uncappedShare))
		if rule.IsBudget() && !a.Missing && m.request.NeedsCap() {
			budgets = append(budgets, m.models.budget(a))
		}
	}
	return usualLength, budgets, nil
}

// countRequest charges again for one that was undone, and then had no other try.
func (m *modelCall) countRequest(t try) {
	c := m.call
	m.setAttributes(t)
	c.Costs = append(c.Costs[:0], amount.Cost{Unit: amount.Requests, Amount: amount.Decimal{Digits: 1}})
	c.Record = true
	c.Ticket = engine.TicketNever
	_ = m.Policy.Engine.Decide(m.life, c) // the answer is a failure in any case
}
