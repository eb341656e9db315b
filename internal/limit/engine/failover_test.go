package engine

import (
	"context"
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/failover"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

func TestFailureModes(t *testing.T) {
	for limits, want := range map[string]struct {
		admitted int
		last     decision.Reason
	}{
		"rate: 40/h, on_store_failure: open":                 {100, decision.OK},
		"rate: 40/h, on_store_failure: closed":               {0, decision.StoreUnavailable},
		"rate: 40/h, on_store_failure: closed, shadow: true": {100, decision.OK},
		"rate: 40/h":                                          {40, decision.LimitExceeded},
		"rate: 43/h, algorithm: fixed_window":                 {40, decision.LimitExceeded},
		"rate: 40/h, algorithm: sliding_log":                  {40, decision.LimitExceeded},
		"rate: 40/h, algorithm: sliding_window":               {40, decision.LimitExceeded},
		"rate: 4/min, algorithm: leaky_bucket, max_wait: 2m":  {12, decision.LimitExceeded},
		"concurrency: 8":                                      {8, decision.LimitExceeded},
		"concurrency: 8, emergency_rate: 1":                   {4, decision.LimitExceeded},
		"rate: 2/h":                                           {4, decision.LimitExceeded},
		"rate: 40/h, emergency_rate: 3/h":                     {12, decision.LimitExceeded},
		"rate: 40/h, emergency_rate: 0/h":                     {0, decision.StoreUnavailable},
		"rate: 20/day, emergency_rate: 2/s":                   {80, decision.LimitExceeded},
		"rate: 0/h":                                           {0, decision.CostTooLarge},
		"rate: 40/h, reserve: {match: {plan: a}, share: 50%}": {20, decision.LimitExceeded},
		"rate: 40/h, guarantee: {per: tenant, rates: {acme: 8/h, other: 12/h}}": {28, decision.LimitExceeded},
		"rate: 40/h, on_store_failure: open}, {name: b, rate: 8/h":              {8, decision.LimitExceeded},
		"rate: 40/h}, {name: b, rate: 8/h, on_store_failure: closed":            {0, decision.StoreUnavailable},
	} {
		inFleet(t, "{name: a, "+limits+"}", 0, func(f fleet) {
			f.store.fail(errRefused)
			request := with("tenant", "acme")
			testenv.Equal(f, limits, f.offer(50, 0, request)+f.admitted(13, request)+f.admitted(13, request)+f.admitted(12, request)+f.admitted(12, request), want.admitted)
			d := f.ask(f.engine(), request)
			testenv.Equal(f, limits, fmt.Sprint(d.Reason, d.Degraded), fmt.Sprint(want.last, true))
		})
	}
}

func TestClosedLimitSpendsNoEmergencyBudget(t *testing.T) {
	inFleet(t, "{name: a, rate: 40/h}, {name: b, match: {pay: x}, rate: 8/h, on_store_failure: closed}", 0, func(f fleet) {
		f.store.fail(errRefused)
		f.offer(100, 0, with("pay", "x"))
		testenv.Equal(f, "admitted", f.offer(100, 0, with()), 40)
	})
}

func TestOutageGivesNoMoreThanWasLastSeen(t *testing.T) {
	for _, algorithm := range rateAlgorithms() {
		inFleet(t, "{name: a, per: k, rate: 40/h, algorithm: "+algorithm+"}", 0, func(f fleet) {
			f.offer(44, 0, with("k", "spent"))
			f.engines = f.engines[:1]
			f.offer(37, 0, with("k", "low"))
			f.store.fail(errRefused)
			testenv.Equal(f, algorithm+" with none left", f.offer(100, 0, with("k", "spent")), 0)
			testenv.Equal(f, algorithm+" with 3 left", f.offer(100, 0, with("k", "low")), 3)
		})
	}
}

func TestOutageKnowsOfFinishes(t *testing.T) {
	for _, c := range []struct {
		limit          string
		estimate, used int64
		want           int
	}{
		{"concurrency: 1", 1, 1, 1},
		{"unit: tokens, rate: 400k/month", 399_900, 10, 10},
		{"unit: tokens, rate: 400k/month", 100, 2_000_000, 0},
		{"unit: tokens, rate: 400k/month", 100, 399_700, 3},
	} {
		inFleet(t, "{name: a, "+c.limit+"}", 0, func(f fleet) {
			f.engines = f.engines[:1]
			_, err := f.engine().Finish(f.Context(), f.ask(f.engine(), tokens(c.estimate)).Ticket, used(c.used))
			testenv.Equal(f, "error", err, nil)
			f.store.fail(errRefused)
			testenv.Equal(f, fmt.Sprint(c), f.offer(20, 0, tokens(100)), c.want)
		})
	}
}

func TestRefundInAnOutageRestoresWhatWasLastSeen(t *testing.T) {
	inFleet(t, "{name: a, unit: tokens, rate: 400k/month}", 0, func(f fleet) {
		f.engines = f.engines[:1]
		f.ask(f.engine(), tokens(399_500))
		f.store.fail(errRefused)
		_, err := f.engine().Finish(f.Context(), f.ask(f.engine(), tokens(500)).Ticket, used(100))
		testenv.Equal(f, "error", err, nil)
		testenv.Equal(f, "admitted", f.offer(20, 0, tokens(100)), 4)
	})
}

func TestSpentEmergencyBudgetAsksForAShortWait(t *testing.T) {
	inFleet(t, "{name: a, per: k, rate: 40/day}", 0, func(f fleet) {
		f.offer(44, 0, with("k", "spent"))
		f.store.fail(errRefused)
		f.offer(40, 0, with("k", "fresh"))
		testenv.Equal(f, "by the budget", f.ask(f.engine(), with("k", "fresh")).RetryAfter, time.Second)
		testenv.Equal(f, "by the quota", f.ask(f.engine(), with("k", "spent")).RetryAfter, 24*time.Hour)
	})
}

func TestRampSpendsNoEmergencyBudget(t *testing.T) {
	for limit, inRamp := range map[string]int{"rate: 400/h": 10, "rate: 40k/day": 120, "rate: 400/h, count_if: {status: 401}": 120} {
		inFleet(t, "{name: a, "+limit+"}", 10*time.Second, func(f fleet) {
			f.engines = f.engines[:1]
			f.store.fail(nil)
			testenv.Equal(f, limit+" in the ramp", f.offer(120, 0, with()), inRamp)
			f.store.fail(errRefused)
			testenv.Equal(f, limit+" in the next outage", f.offer(120, 0, with()), 100)
		})
	}
}

func TestFlappingGivesNoFreshAllowance(t *testing.T) {
	inFleet(t, "{name: a, rate: 40/h}", 0, func(f fleet) {
		admitted := 0
		for range 5 {
			f.store.fail(errRefused)
			admitted += f.offer(100, 0, with())
			f.store.fail(nil)
			time.Sleep(2 * time.Second)
		}
		testenv.Equal(f, "admitted", admitted, 40)
	})
}

func TestRampRisesFromTheEmergencyRate(t *testing.T) {
	inFleet(t, "{name: a, rate: 100/s, burst: 1000, emergency_rate: 10/s}", 10*time.Second, func(f fleet) {
		f.store.fail(errRefused)
		within(f, "in the outage", f.offer(5000, 5*time.Second, with()), 4*59, 4*60)
		f.store.fail(nil)
		within(f, "in the first second", f.offer(1000, time.Second, with()), 40, 50)
		f.admitted(20, with())
		if d := f.ask(f.engine(), with()); !d.Degraded || d.RetryAfter > 100*time.Millisecond || d.Reason != decision.LimitExceeded {
			f.Errorf("a denial by the ramp is %+v", d)
		}
		f.offer(8000, 8*time.Second, with())
		within(f, "in the tenth", f.offer(1000, time.Second, with()), 90, 100)
		time.Sleep(5 * time.Second)
		testenv.Equal(f, "a burst once the flood has ended", f.admitted(2000, with()), 1000)
	})
}

func TestRampReleasesNoBurst(t *testing.T) {
	for limit, rate := range map[string]int{
		"rate: 1000/10s":                           100,
		"rate: 20/s, burst: 1000":                  20,
		"rate: 1000/10s, on_store_failure: closed": 100,
		"rate: 1000/10s, guarantee: {per: tenant, rates: {acme: 400/10s}}": 100,
		"rate: 1000/10s, reserve: {match: {plan: paid}, share: 30%}":       100,
		"rate: 6000/min, algorithm: sliding_log":                           100,
		"rate: 6000/min, algorithm: sliding_window":                        100,
		"rate: 6000/min, algorithm: fixed_window":                          100,
	} {
		inFleet(t, "{name: a, "+limit+"}", 10*time.Second, func(f fleet) {
			request := with("tenant", "acme")
			f.store.fail(errRefused)
			f.offer(1500, 3*time.Second, request)
			f.store.fail(nil)
			for second := range 15 {
				within(f, fmt.Sprintf("%s in second %d", limit, second), f.offer(500, time.Second, request), rate*9/10, rate*3/2+10)
			}
		})
	}
}

func TestPaceEndsUnderAFloodThatDoesNot(t *testing.T) {
	inFleet(t, "{name: a, rate: 100/s, burst: 200}", time.Second, func(f fleet) {
		f.store.fail(nil)
		f.offer(6000, 15*time.Second, with())
		f.admitted(10, with())
		testenv.Equal(f, "degraded", f.ask(f.engine(), with()).Degraded, false)
	})
}

func TestABatchThatIsCancelledSpendsNoneOfThePace(t *testing.T) {
	inFleet(t, "{name: a, rate: 400/h}", 10*time.Second, func(f fleet) {
		f.engines = f.engines[:1]
		f.store.fail(nil)
		f.store.silent.Store(true)
		ctx, cancel := context.WithCancel(f.Context())
		cancel()
		calls := make([]*Call, 100)
		for i := range calls {
			calls[i] = &Call{}
		}
		_, err := f.engine().DecideEach(ctx, calls)
		testenv.Equal(f, "error", err, context.Canceled)
		f.store.silent.Store(false)
		testenv.Equal(f, "admitted", f.admitted(10, with()), 10)
	})
}

func TestOutageNeverLengthensAWait(t *testing.T) {
	limits := []string{"rate: 10/h", "rate: 10/h, algorithm: leaky_bucket, max_wait: 30m", "rate: 100/s", "concurrency: 2", "rate: 10/day"}
	for _, algorithm := range rateAlgorithms() {
		limits = append(limits, "rate: 10/h, algorithm: "+algorithm, "rate: 10/day, algorithm: "+algorithm)
	}
	for _, limit := range limits {
		inFleet(t, "{name: a, "+limit+"}", 0, func(f fleet) {
			f.engines = f.engines[:1]
			f.offer(4, 20*time.Minute, with())
			f.offer(200, 0, with())
			before := f.ask(f.engine(), with()).RetryAfter
			f.store.fail(errRefused)
			if d := f.ask(f.engine(), with()); d.Allowed || d.RetryAfter <= 0 || d.RetryAfter > before+time.Microsecond {
				f.Errorf("%s: a wait of %v became %+v", limit, before, d)
			}
		})
	}
}

func TestOutageAdmitsAHundredthOfABudget(t *testing.T) {
	for _, c := range []struct {
		keys       string
		cost, want int64
	}{
		{"rate: 900/month", 900, 0},
		{"rate: 900/month", 1, 8},
		{"rate: 900/week, algorithm: sliding_window", 1, 8},
		{"rate: 900/day, algorithm: sliding_log", 2, 8},
		{"rate: 100/month", 1, 4},
		{"rate: 100/month", 2, 0},
		{"rate: 1M/day", 500, 10_000},
	} {
		inFleet(t, "{name: a, unit: tokens, "+c.keys+"}", 0, func(f fleet) {
			f.store.fail(errRefused)
			testenv.Equal(f, fmt.Sprint(c), int64(f.offer(100, 0, tokens(c.cost)))*c.cost, c.want)
		})
	}
}

func TestARefundFollowsADebtThatWasChargedBack(t *testing.T) {
	inFleet(t, "{name: a, unit: tokens, rate: 400k/day}", 0, func(f fleet) {
		f.engines = f.engines[:1]
		f.store.fail(errRefused)
		d := f.ask(f.engine(), tokens(500))
		f.store.fail(nil)
		time.Sleep(time.Second)
		testenv.Equal(f, "before the finish", f.left(tokens(0)), "399500")
		f.finish(d, used(100))
		time.Sleep(time.Second)
		testenv.Equal(f, "after it", f.left(tokens(0)), "399900")
	})
}

func TestADebtIsChargedOnceHoweverOftenItTimesOut(t *testing.T) {
	inFleet(t, "{name: a, rate: 40k/day}", 0, func(f fleet) {
		f.store.fail(errRefused)
		f.offer(20, 0, with())
		f.store.losesReplies.Store(true)
		f.store.fail(nil)
		time.Sleep(time.Second)
		f.store.losesReplies.Store(false)
		time.Sleep(time.Second)
		testenv.Equal(f, "left", f.left(with()), "39980")
	})
}

func TestADebtCountsBeforeItIsChargedBack(t *testing.T) {
	inFleet(t, "{name: a, rate: 10/day, on_store_failure: open}", 0, func(f fleet) {
		f.engines = f.engines[:1]
		f.store.fail(errRefused)
		f.offer(7, 0, with())
		f.store.fail(nil)
		testenv.Equal(f, "degraded", f.ask(f.engine(), decision.Request{Peek: true}).Degraded, true)
		testenv.Equal(f, "admitted", f.offer(10, 0, with()), 3)
	})
}

func TestAFloodOfKeysInAnOutageKeepsTheLargeDebts(t *testing.T) {
	inFleet(t, "{name: a, per: k, rate: 40k/day}", 0, func(f fleet) {
		f.engines = f.engines[:1]
		f.store.fail(errRefused)
		testenv.Equal(f, "a heavy caller", f.offer(200, 0, with("k", "heavy")), 100)
		for n := range failover.MaxDebts + 20_000 {
			if !f.ask(f.engine(), with("k", fmt.Sprint(n))).Allowed {
				f.Fatalf("new caller %d was denied", n)
			}
		}
		testenv.Equal(f, "debts", f.engine().failover.Stats().Debts, failover.MaxDebts)
		testenv.Equal(f, "the heavy caller afterwards", f.offer(10, 0, with("k", "heavy")), 0)
	})
}

func TestEmergencyUseIsChargedBack(t *testing.T) {
	for _, c := range []struct {
		keys  string
		cause error
		left  string
	}{
		{"rate: 4000/day", errRefused, "3980"},
		{"rate: 400/month, on_store_failure: open", errRefused, "380"},
		{"rate: 4000/day", errLate, "4000"},
		{"rate: 400/h, algorithm: fixed_window", errRefused, "400"},
	} {
		inFleet(t, "{name: a, "+c.keys+"}", 0, func(f fleet) {
			f.store.fail(c.cause)
			f.offer(20, time.Second, with())
			f.store.fail(nil)
			time.Sleep(time.Minute)
			testenv.Equal(f, fmt.Sprint(c), f.left(with()), c.left)
		})
	}
}

func TestTicketsInAnOutage(t *testing.T) {
	inFleet(t, "{name: a, concurrency: 4}, {name: b, unit: tokens, rate: 40k/day}", 0, func(f fleet) {
		issuer, other := f.engines[0], f.engines[1]
		finish := func(e *Engine, d decision.Decision) error {
			_, err := e.Finish(f.Context(), d.Ticket, used(10))
			return err
		}
		before := f.ask(other, tokens(50))
		f.store.fail(errRefused)
		testenv.Equal(f, "an earlier ticket is refused", errors.Is(finish(issuer, before), decision.ErrStoreUnavailable), true)
		during := f.ask(issuer, tokens(50))
		testenv.Equal(f, "a second permit", f.ask(issuer, with()).Allowed, false)
		testenv.Equal(f, "through another node", finish(other, during), decision.ErrTicketGone)
		testenv.Equal(f, "through its own", finish(issuer, during), nil)
		testenv.Equal(f, "once it is freed", f.ask(issuer, with()).Allowed, true)
		f.store.fail(nil)
		testenv.Equal(f, "the earlier ticket again", finish(issuer, before), nil)
		time.Sleep(time.Second)
		testenv.Equal(f, "tokens left", f.ask(other, decision.Request{Peek: true, Costs: cost("tokens", 0)}).Limits[1].Remaining.String(), "39980")
	})
}

func TestAnOutageTicketRefundsOnlyTheWindowThatItCharged(t *testing.T) {
	// The ticket reserves 50 tokens at 23:00 and uses 10. Before its finish, another request uses 45.
	for later, want := range map[time.Duration]string{30 * time.Minute: "39945", 2 * time.Hour: "39955"} {
		inFleet(t, "{name: b, unit: tokens, rate: 40k/day, algorithm: fixed_window, timezone: Etc/GMT+1}", 0, func(f fleet) {
			issuer := f.engines[0]
			f.store.fail(errRefused)
			request := tokens(50)
			request.Prolongs = true
			during := f.ask(issuer, request)
			time.Sleep(later)
			testenv.Equal(f, "the other request", f.ask(issuer, tokens(45)).Allowed, true)
			_, err := issuer.Finish(f.Context(), during.Ticket, used(10))
			testenv.NoError(f, err)
			f.store.fail(nil)
			time.Sleep(time.Second)
			left := f.ask(f.engines[1], decision.Request{Peek: true, Costs: cost("tokens", 0)}).Limits[0].Remaining
			testenv.Equal(f, "tokens left", left.String(), want)
		})
	}
}

func TestOverloadOpensNoLimit(t *testing.T) {
	inFleet(t, "{name: a, rate: 40/h, on_store_failure: open}", 0, func(f fleet) {
		f.store.fail(store.ErrOverloaded)
		testenv.Equal(f, "reason", f.ask(f.engine(), with()).Reason, decision.Overloaded)
		testenv.Equal(f, "event", (<-f.events).Kind, event.Overloaded)
	})
}

func TestAnswerComesBeforeTheDeadline(t *testing.T) {
	inFleet(t, "{name: a, rate: 40/h}", 0, func(f fleet) {
		f.store.silent.Store(true)
		ctx, cancel := context.WithTimeout(f.Context(), 20*time.Millisecond)
		defer cancel()
		call, start := &Call{}, time.Now()
		testenv.Equal(f, "error", f.engine().Decide(ctx, call), nil)
		testenv.Equal(f, "answer", fmt.Sprint(call.Decision.Allowed, call.Decision.Degraded, time.Since(start)), "true true 15ms")
	})
}

func TestOutageIsReportedWithCounts(t *testing.T) {
	inFleet(t, "{name: a, rate: 4000/day}", 0, func(f fleet) {
		f.engines = f.engines[:1]
		f.store.fail(errRefused)
		f.offer(25, time.Second, with())
		f.offer(5, 0, decision.Request{Peek: true})
		testenv.Equal(f, "status", f.engine().Status().StoreError, "refused")
		f.store.fail(nil)
		time.Sleep(2 * time.Second)
		seen := map[string]int{}
		for len(f.events) > 0 {
			if e := <-f.events; e.Kind == event.StoreFailing {
				seen[string(e.Kind)]++
			} else {
				seen[fmt.Sprint(e.Kind, e.Details[:2], e.Details[4])]++
			}
		}
		testenv.Equal(f, "entries", seen["store_failing"], 4)
		testenv.Equal(f, fmt.Sprint("the exit, among ", seen), seen["store_recovered[admitted=10 denied=15] counters_charged_back=1"], 1)
	})
}

func TestARestartInAnOutageKeepsDebtsAndWhatWasLastSeen(t *testing.T) {
	const limits = "{name: a, match: {k: budget}, rate: 4000/day}, {name: b, match: {k: short}, rate: 40/h}"
	dir := t.TempDir()
	inFleet(t, limits, 0, func(f fleet) {
		restart := func() *Engine {
			e, err := Open(Options{Store: f.store, Policy: parse(f, limits), DataDir: dir, OnSaveError: func(err error) { f.Error(err) }})
			testenv.Equal(f, "error", err, nil)
			f.engines = []*Engine{e}
			return e
		}
		first := restart()
		f.offer(37, 0, with("k", "short"))
		f.store.fail(errRefused)
		testenv.Equal(f, "of the budget", f.offer(6, 0, with("k", "budget")), 6)
		first.Close()

		defer restart().Close()
		testenv.Equal(f, "of the budget after the restart", f.offer(20, 0, with("k", "budget")), 4)
		testenv.Equal(f, "of the short limit after the restart", f.offer(20, 0, with("k", "short")), 3)
		f.store.fail(nil)
		time.Sleep(time.Second)
		testenv.Equal(f, "left of the budget", f.left(with("k", "budget")), "3990")
	})
}
