package engine

import (
	"fmt"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/storestack"
	"github.com/weirhq/weir/internal/testenv"
)

func (r *rig) onDollars(decimals int, keys string) *policy.Policy {
	p, err := policy.Parse(fmt.Appendf(nil, "{baseline: none, units: {usd: {decimals: %d}}, limits: [{name: spend, per: tenant, unit: usd, %s}]}", decimals, keys))
	if err != nil {
		r.Fatal(err)
	}
	return p
}

// edit puts one limit on dollars in force. The rig's clock starts on Monday, 3 March 2031.
func (r *rig) edit(decimals int, keys string) {
	p := r.onDollars(decimals, keys)
	for _, e := range r.engines {
		e.SetPolicy(p)
	}
}

func cents(n int64) decision.Request {
	return decision.Request{Attributes: []string{"tenant", "acme"}, Costs: []amount.Cost{{Unit: "usd", Amount: amount.Decimal{Digits: n, Decimals: 2}}}}
}

func dollar() decision.Request { return cents(100) }

func TestUsageCarriesOverAnEdit(t *testing.T) {
	for _, c := range []struct {
		decimals int
		from, to string
		left     int
	}{
		{6, "rate: 100/month", "rate: 100/month", 40},
		{0, "rate: 100/month", "rate: 100/month", 40},
		{2, "rate: 100/month", "rate: 100/month, timezone: Asia/Shanghai", 40},
		{6, "rate: 100/month", "rate: 200/month, timezone: America/New_York", 140},
		{2, "rate: 100/day", "rate: 100/month", 40},
		{2, "rate: 100/day", "rate: 100/day, algorithm: sliding_window", 40},
		{2, "rate: 100/day, algorithm: sliding_log", "rate: 100/day", 40},
		{6, "rate: 100/h", "rate: 100/h", 40},
		{6, "rate: 0/month, overrides: [{match: {tenant: acme}, rate: 100/month}]", "rate: 100/month", 40},
		{2, "rate: 100/month", "rate: 100/day", 100},
	} {
		t.Run(c.from+" to "+c.to, func(t *testing.T) {
			onBothStores(t, func(r *rig) {
				r.edit(2, c.from)
				testenv.Equal(r, "before", r.admitted(60, dollar()), 60)
				r.edit(c.decimals, c.to)
				testenv.Equal(r, "left", r.left(dollar()), fmt.Sprint(c.left))
				testenv.Equal(r, "after", r.admitted(300, dollar()), c.left)
				if d := r.decide(dollar()); d.Reason != decision.LimitExceeded || d.RetryAfter <= 0 {
					r.Errorf("the denial is %+v", d)
				}
			})
		})
	}
}

func TestAShadowStartsFromTheUsageThatWouldCarryOver(t *testing.T) {
	for _, c := range []struct {
		decimals     int
		to           string
		spent        int
		denied, gain int64
	}{
		{6, "rate: 70/month", 60, 10, 0},
		{0, "rate: 70/month, timezone: Asia/Shanghai", 60, 10, 0},
		{6, "rate: 105/month", 100, 0, 5},
	} {
		t.Run(c.to, func(t *testing.T) {
			onBothStores(t, func(r *rig) {
				r.edit(2, "rate: 100/month")
				r.admitted(c.spent, dollar())
				r.shadowPolicy(r.onDollars(c.decimals, c.to))
				var got decision.Comparison
				for n := range 20 {
					r.decide(dollar())
					got = r.compared(n + 1)
				}
				testenv.Equal(r, "newly denied", got.NewlyDenied, c.denied)
				testenv.Equal(r, "newly admitted", got.NewlyAdmitted, c.gain)
			})
		})
	}
}

func TestUsageCarriesThroughARollbackAndAMixedFleet(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.edit(2, "rate: 100/month")
		r.admitted(30, dollar())
		r.edit(6, "rate: 100/month")
		r.admitted(30, dollar())
		all := r.engines
		r.engines = all[:1]
		r.edit(2, "rate: 100/month")
		r.engines = all
		admitted := 0
		for range 100 {
			admitted += r.admitted(1, dollar())
		}
		testenv.Equal(r, "admitted", admitted, 40)
	})
}

func TestACallOnItsWayDuringAnEditStillCountsCarriedUsage(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.edit(2, "rate: 100/month")
		r.admitted(100, dollar())
		r.edit(6, "rate: 100/month")
		e, call := r.engine(), &Call{Request: dollar()}
		testenv.Equal(r, "error", e.prepare(call), nil)
		r.edit(6, "rate: 100/month, timezone: Asia/Tokyo")
		testenv.Equal(r, "error", e.stores.Apply(r.Context(), &call.transaction.Step), nil)
		testenv.Equal(r, "admitted", call.transaction.Step.Admitted(), false)
	})
}

func TestANodeThatNeverRanTheOldVersionCarriesItsUsage(t *testing.T) {
	onBothStores(t, func(r *rig) {
		all := r.engines
		r.engines = all[:1]
		r.edit(2, "rate: 100/month")
		r.decide(cents(6001))
		r.engines = all[1:]
		r.edit(0, "rate: 100/month")
		testenv.Equal(r, "whole dollars left", r.admitted(100, dollar()), 39)
	})
}

func TestRefundsAndResetsReachCarriedUsage(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.edit(2, "rate: 100/month")
		d := r.decide(cents(8000))
		r.edit(6, "rate: 100/month")
		r.finish(d, decision.Usage{Used: cents(5000).Costs})
		testenv.Equal(r, "after the refund", r.left(dollar()), "50")
		counter, err := r.engine().CounterOf("spend", decision.Question{Attributes: map[string]string{"tenant": "acme"}})
		testenv.Equal(r, "error", err, nil)
		testenv.Equal(r, "error", r.engine().Reset(r.Context(), "order", counter), nil)
		testenv.Equal(r, "after the reset", r.left(dollar()), "100")
	})
}

func TestANewTimezoneGivesOneAllowanceAMonth(t *testing.T) {
	for _, zone := range []string{"America/New_York", "Asia/Shanghai"} {
		t.Run(zone, func(t *testing.T) {
			onBothStores(t, func(r *rig) {
				r.edit(2, "rate: 100/month")
				r.admitted(100, dollar())
				r.edit(2, "rate: 100/month, timezone: "+zone)
				r.at(time.Date(2031, 3, 31, 0, 0, 0, 0, time.UTC))
				admitted := 0
				for range 48 {
					admitted += r.admitted(101, dollar())
					r.pass(time.Hour)
				}
				testenv.Equal(r, "around the turn of the month", admitted, 100)
				location, _ := time.LoadLocation(zone)
				next := time.Date(2031, 5, 1, 0, 0, 0, 0, location).Sub(time.UnixMicro(r.now.Load()))
				testenv.Equal(r, "the next turn", r.decide(dollar()).RetryAfter, next)
			})
		})
	}
}

func TestANodeOnTheOldVersionCountsWhatTheNewOneAdmits(t *testing.T) {
	t.Parallel()
	r := newRig(t, testenv.StartRedis(t))
	r.edit(2, "rate: 50/month")
	all := r.engines
	r.engines = all[2:]
	r.edit(6, "rate: 50/month")
	testenv.Equal(t, "under the new version", r.admitted(60, dollar()), 50)
	r.engines = all[:1]
	edited := time.Now()
	testenv.Eventually(t, "the old version to hear of the new", func() bool { return r.left(dollar()) == "0" })
	if waited := time.Since(edited); waited > storestack.SyncTablesEvery/2 {
		t.Errorf("the old version heard of the new after %v", waited)
	}
}

func TestALimitThatWasRemovedKeepsItsEarlierTablesThroughALoss(t *testing.T) {
	t.Parallel()
	server := testenv.StartRedis(t)
	r := newRig(t, server)
	r.engines = r.engines[:1]
	r.edit(2, "rate: 50/month")
	r.admitted(30, dollar())
	r.edit(6, "rate: 50/month")
	r.publish("")
	server.Do(t, "FLUSHALL")
	testenv.Eventually(t, "the loss to be found", func() bool { return !r.engines[0].stores.Durable.LostAt().IsZero() })
	r.edit(6, "rate: 50/month")
	testenv.Equal(t, "left", r.left(dollar()), "20")
}

func TestATicketTakesUsageInDecimalsThatItsUnitHasGained(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.edit(2, "rate: 50/month")
		ticket := r.decide(dollar()).Ticket
		r.edit(6, "rate: 50/month")
		used := []amount.Cost{{Unit: "usd", Amount: amount.Decimal{Digits: 30_123456, Decimals: 6}}}
		if _, err := r.engine().Finish(r.Context(), ticket, decision.Usage{Used: used}); err != nil {
			r.Fatal(err)
		}
		testenv.Equal(r, "left", r.left(dollar()), "19.87")
	})
}
