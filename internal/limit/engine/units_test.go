package engine

import (
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/testenv"
)

const spendLimits = "{name: spend, unit: usd, rate: 50/month}, {name: prompts, unit: input_tokens, rate: 1k/day}"

func wantUnitNamed(t *testing.T, err error, meant string) {
	t.Helper()
	if !errors.As(err, new(decision.InvalidError)) || !strings.Contains(err.Error(), fmt.Sprintf("did you mean %q?", meant)) {
		t.Errorf("got %v, want an invalid request that names %s", err, meant)
	}
}

func TestAMisspelledUnitIsRefused(t *testing.T) {
	r := newRig(t, nil)
	r.publish(spendLimits)
	for given, meant := range map[string]string{
		"USD": "usd", " " + "usd": "usd", "usd\t": "usd", "Requests": "requests", "request": "requests",
		"inputTokens": "input_tokens", "input-tokens": "input_tokens", "input_token": "input_tokens",
	} {
		wantUnitNamed(t, r.engine().Decide(t.Context(), &Call{Request: decision.Request{Costs: cost(given, 1)}}), meant)
	}
	fraction := []amount.Cost{{Unit: "USD", Amount: amount.Decimal{Digits: 5, Decimals: 1}}}
	index, err := r.engine().DecideEach(t.Context(), []*Call{{Request: decision.Request{Costs: cost("usd", 1)}}, {Request: decision.Request{Costs: fraction}}})
	wantUnitNamed(t, err, "usd")
	testenv.Equal(t, "the invalid check", index, 1)
	testenv.Equal(t, "left after the batch", r.left(decision.Request{Costs: cost("usd", 0)}), "50")

	_, err = r.engine().Explain(t.Context(), "node", decision.Question{Cost: map[string]amount.Decimal{"USD": {Digits: 1}}})
	wantUnitNamed(t, err, "usd")

	renaming := decision.Request{Costs: slices.Concat(cost("input_token", 5), cost("input_tokens", 5))}
	testenv.Equal(t, "a cost under both names is admitted", r.decide(renaming).Allowed, true)
}

func TestAMisspelledUnitLeavesItsTicketOpen(t *testing.T) {
	r := newRig(t, nil)
	r.publish(spendLimits)
	ticket := r.decide(decision.Request{Costs: cost("usd", 1)}).Ticket
	_, err := r.engine().Settle(t.Context(), ticket, decision.Usage{Used: cost("USD", 30)})
	wantUnitNamed(t, err, "usd")

	// The ticket's own units stay known under a later policy.
	r.publish("{name: other, unit: Input_Tokens, rate: 1/s}")
	e := r.engine()
	_, err = e.Settle(t.Context(), ticket, decision.Usage{Used: cost("Usd", 30)})
	wantUnitNamed(t, err, "usd")
	before := len(e.Status().UnknownUnits)
	if _, err := e.Settle(t.Context(), ticket, decision.Usage{Used: cost("usd", 30)}); err != nil {
		t.Fatal(err)
	}
	testenv.Equal(t, "unknown units", len(e.Status().UnknownUnits), before)
	r.publish(spendLimits)
	testenv.Equal(t, "left", r.left(decision.Request{Costs: cost("usd", 0)}), "20")
}

func TestUnknownUnitsAreLoggedOnceAndCounted(t *testing.T) {
	var logged []string
	events := event.NewSink(func(e event.Event) { logged = append(logged, e.Details[0].Value.String()) })
	counters := closing[*memory.Store](t)(memory.Open(memory.Options{}))
	e := start(t, Options{Store: counters, Policy: parse(t, spendLimits+", {name: pace, match: {k: slow}, rate: 50/s, burst: 1}"), Events: events})
	e.SetPlan(Plan{Enforced: e.Plan().Enforced, Candidate: Version{parse(t, "{name: next, unit: credits, rate: 5/s}"), 2}, Run: "run"})
	send := func(request decision.Request) {
		t.Helper()
		call := &Call{Request: request}
		if err := e.Decide(t.Context(), call); err != nil || !call.Decision.Allowed {
			t.Fatalf("%v: got %v, %v", request.Costs, call.Decision.Reason, err)
		}
	}
	for range 3 {
		send(decision.Request{Attributes: []string{"k", "slow"}, Costs: cost("usdc", 1), Wait: time.Minute})
	}
	send(decision.Request{Costs: []amount.Cost{{Unit: "eur", Amount: amount.Decimal{Digits: 25, Decimals: 2}}}})
	send(decision.Request{Costs: cost("credits", 1)})
	send(decision.Request{Costs: []amount.Cost{{Unit: "USD", Checked: true}}})
	testenv.Equal(t, "counts", fmt.Sprint(e.Status().UnknownUnits), "[{eur 1} {usdc 3}]")

	for i := range 100 {
		send(decision.Request{Costs: cost(fmt.Sprint("unit", i), 1)})
	}
	all := e.Status().UnknownUnits
	testenv.Equal(t, "names", len(all), maxUnknownUnits+1)
	testenv.Equal(t, "the rest", all[0], decision.UnknownUnit{Unit: otherUnits, Costs: 102 - maxUnknownUnits})
	events.Close()
	testenv.Equal(t, "lines logged", len(logged), maxUnknownUnits+1)
	testenv.Equal(t, "the first lines", fmt.Sprint(logged[:2]), "[usdc eur]")
}
