package gateway

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"sort"
	"time"

	"github.com/weirhq/weir/internal/algorithm"
	"github.com/weirhq/weir/internal/amount"
	"github.com/weirhq/weir/internal/engine"
	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/fleet"
	"github.com/weirhq/weir/internal/keep"
	"github.com/weirhq/weir/internal/llm"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/sleep"
)

const (
	// An answer with no cap reserves at most one in this many parts of a quota.
	uncappedShare = 10
	// So many settlements may wait for the store, each for as long as a ticket lasts.
	maxUnsettled  = 10_000
	unsettledTime = 10 * time.Minute
)

// reservation is what one try has been charged, until it is settled.
type reservation struct {
	keep.Ticket
	try
	gateway *Gateway
	text    string
	// price is nil for a model without one.
	price    *llm.Price
	estimate llm.Usage
	used     []amount.Cost
	end      func(status int)
}

func (m *modelCall) setAttributes(t try) {
	m.call.Attributes = append(append(m.call.Attributes[:0], m.caller...), llm.ModelAttribute, t.model, llm.UpstreamAttribute, t.upstream.Name)
}

// appendCosts adds a cost in every unit that a call has, whichever of them the policy counts.
func (m *modelCall) appendCosts(costs []amount.Cost, price *llm.Price, u llm.Usage) []amount.Cost {
	costs = u.AppendCosts(costs, m.request.API)
	if price != nil {
		costs = append(costs, price.Of(u))
	}
	for i := range costs {
		costs[i].Checked = true
	}
	return costs
}

// reserve has the limits decide on a try's estimate. Without an error, the call has their decision.
func (m *modelCall) reserve(t try, isFirst bool) (err error) {
	c, r := m.call, &reservation{try: t, gateway: m.Gateway, end: func(int) {}}
	if !m.request.NamesOthers {
		r.price, _ = m.route.LLM.Prices.Find(t.model)
	}
	m.setAttributes(t)
	if r.estimate, err = m.estimate(t, r.price); err != nil {
		return err
	}
	if c.Costs, c.Wait = m.appendCosts(c.Costs[:0], r.price, r.estimate), 0; isFirst {
		c.Wait = m.route.LLM.MaxWait
	}
	// A charge whose answer is not awaited could not be refunded.
	ctx := context.Context(withValues{m.life, m.in.Context()})
	if c.Wait > 0 {
		ctx = m.in.Context()
	}
	if err := m.Policy.Engine.Decide(ctx, c); err != nil || !c.Decision.Allowed {
		return err
	}
	if m.held, m.quota = r, m.headersOf(&c.Decision); c.Decision.Ticket != "" {
		r.Ticket, r.text = keep.Of(m.Policy.Engine, &c.Decision), c.Decision.Ticket
		r.end = keep.Alive(context.Background(), r)
	}
	return nil
}

// estimate also refuses a model whose cost a limit needs, and cannot know.
func (m *modelCall) estimate(t try, price *llm.Price) (llm.Usage, error) {
	usage := func(assumed int64) llm.Usage {
		return llm.Usage{Input: m.request.Prompt, Output: m.request.Output(assumed)}
	}
	c, assumed := m.call, m.route.LLM.DefaultOutput
	c.Costs = m.appendCosts(c.Costs[:0], price, usage(0))
	least := c.Costs
	for _, unit := range m.table.Money {
		if !hasUnit(c.Costs, unit) {
			c.Costs = append(c.Costs, amount.Cost{Unit: unit, Checked: true})
		}
	}
	applied, err := m.Policy.Engine.Applying(c)
	for i := 0; err == nil && i < len(applied); i++ {
		switch a := &applied[i]; {
		case a.Limit.Shadow || a.Quota.Rule.Kind == algorithm.Permits || a.Limit.Unit == amount.Requests:
		case !hasUnit(least, a.Limit.Unit) && m.request.NamesOthers:
			err = refusedOthers("model_not_priced")
		case !hasUnit(least, a.Limit.Unit):
			err = llm.Refusal{Status: http.StatusForbidden, Code: "model_not_priced", Param: "model",
				Message: fmt.Sprintf("The model %q has no price in %s, which the limit %q needs.", t.model, a.Limit.Unit, a.Limit.Name)}
		case m.request.Cap == 0:
			if isTooMuch := func(n int) bool { return !fits(a, m.appendCosts(nil, price, usage(int64(n)))) }; isTooMuch(int(assumed)) {
				assumed = int64(max(sort.Search(int(assumed), isTooMuch)-1, 0))
			}
		}
	}
	return usage(assumed), err
}

func hasUnit(costs []amount.Cost, unit string) bool {
	return slices.ContainsFunc(costs, func(c amount.Cost) bool { return c.Unit == unit })
}

// fits takes a limit whose cost is that of the prompt alone.
func fits(a *policy.Applied, costs []amount.Cost) bool {
	i := slices.IndexFunc(costs, func(c amount.Cost) bool { return c.Unit == a.Limit.Unit })
	cost, err := costs[i].In(a.Limit.Decimals)
	quota := a.Quota.Rule.Limit - a.Floor
	return err == nil && cost <= quota && cost-a.Cost <= (quota+uncappedShare-1)/uncappedShare
}

// settle does so once. Usage of nothing is a refund.
func (m *modelCall) settle(u llm.Usage, isReported bool, status int) {
	r := m.held
	if r == nil {
		return
	}
	m.held, r.used = nil, m.appendCosts(r.used, r.price, u)
	if r.end(status); m.OnUsage == nil || u == (llm.Usage{}) {
		return
	}
	row := fleet.Usage{
		UsageKey:    fleet.UsageKey{Hour: time.Now().Unix() / 3600, Tenant: m.tenant, Model: r.model, Route: m.route.Name, Upstream: r.upstream.Name},
		UsageCounts: fleet.UsageCounts{Calls: 1, Input: u.Input, Cached: u.Cached, CacheWrite: u.CacheWrite, Output: u.Output},
	}
	if !isReported {
		row.Estimated = 1
	}
	if r.price != nil {
		row.Unit = r.price.Unit
		row.Money, _ = r.price.Of(u).In(fleet.MoneyDecimals) // it rounds
	}
	m.OnUsage(row)
}

func (m *modelCall) settleAsReserved(status int) {
	if m.held != nil {
		m.settle(m.held.estimate, false, status)
	}
}

// undo refunds the request too, since the next try is decided as a whole.
func (m *modelCall) undo() {
	m.held.used = append(m.held.used, amount.Cost{Unit: amount.Requests})
	m.settle(llm.Usage{}, true, 0)
}

// countRequest charges again for one that was undone, and then had no other try.
func (m *modelCall) countRequest(t try) {
	c := m.call
	m.setAttributes(t)
	c.Costs, c.Record, c.Ticket = append(c.Costs[:0], amount.Cost{Unit: amount.Requests, Amount: amount.Decimal{Digits: 1}}), true, engine.TicketNever
	_ = m.Policy.Engine.Decide(m.life, c) // the answer is a failure in any case
}

// Finish goes on trying in the background while the store is down.
func (r *reservation) Finish(ctx context.Context, status int) {
	g, text, usage := r.gateway, r.text, engine.Usage{Used: r.used, Status: status}
	var err error
	isOwed := func() bool {
		_, err = g.Policy.Engine.Finish(ctx, text, usage)
		return errors.Is(err, engine.ErrStoreUnavailable)
	}
	if !isOwed() {
		r.warnOf(err)
		return
	} else if g.unsettled.Add(1) > maxUnsettled {
		g.unsettled.Add(-1)
		r.warnOf(err)
		return
	}
	g.running.Go(func() {
		defer g.unsettled.Add(-1)
		pause := 50 * time.Millisecond
		for began := time.Now(); time.Since(began) < unsettledTime && sleep.For(g.life, pause) == nil && isOwed(); {
			pause = min(2*pause, 2*time.Second)
		}
		r.warnOf(err)
	})
}

func (r *reservation) warnOf(err error) {
	if err != nil {
		r.gateway.Events.Emit(slog.LevelWarn, event.UsageUnsettled, slog.String("model", r.model), slog.Int64("reserved_tokens", r.estimate.Input+r.estimate.Output), slog.Any("error", err))
	}
}
