package engine

import (
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/testenv"
)

func TestDeniedCallsDrainNoSharedQuota(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.publish("{name: org, per: org, rate: 10/min}, {name: user, per: [org, user], rate: 5/min}")
		testenv.Equal(r, "A", r.admitted(8, with("org", "1", "user", "A")), 5)
		testenv.Equal(r, "B", r.admitted(5, with("org", "1", "user", "B")), 5)

		var passed [2]atomic.Int64
		var callers sync.WaitGroup
		for i := range 13 {
			callers.Go(func() {
				if r.decide(with("org", "2", "user", fmt.Sprint(i/8))).Allowed {
					passed[i/8].Add(1)
				}
			})
		}
		callers.Wait()
		testenv.Equal(r, "A and B at once", [2]int64{passed[0].Load(), passed[1].Load()}, [2]int64{5, 5})

		r.publish("{name: rate, rate: 10/min}, {name: slots, match: {slow: yes}, concurrency: 1}")
		testenv.Equal(r, "slow calls", r.admitted(5, with("slow", "yes")), 1)
		testenv.Equal(r, "left of the rate", r.left(with()), "9")
	})
}

func TestFrequentCallsLoseNoRefill(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.publish("{name: a, per: k, rate: 10/30s}")
		for _, step := range []time.Duration{time.Second, 100 * time.Millisecond} {
			request, passed := with("k", step.String()), 0
			testenv.Equal(r, "burst", r.admitted(11, request), 10)
			for range 30 * time.Second / step {
				r.pass(step)
				passed += r.admitted(1, request)
			}
			testenv.Equal(r, "polled each "+step.String(), passed, 10)
		}
	})
}

func TestRatesAreNotRoundedToMilliseconds(t *testing.T) {
	onBothStores(t, func(r *rig) {
		// A cost of several stands for as many calls, to keep the fastest rate quick.
		for _, c := range []struct {
			rate       string
			step       time.Duration
			calls      int
			cost, want int64
		}{
			{"0.2/s", 2500 * time.Millisecond, 1, 1, 2},
			{"1500/s", 10 * time.Millisecond, 30, 1, 15_000},
			{"5000/s", 12500 * time.Microsecond, 25, 5, 50_000},
			{"100000/s", 12500 * time.Microsecond, 25, 100, 1_000_000},
		} {
			r.publish(fmt.Sprintf("{name: %q, rate: %[1]s}", c.rate))
			request := decision.Request{Costs: cost("requests", c.cost)}
			r.admitted(1500, request)
			var passed int64
			for range 10 * time.Second / c.step {
				r.pass(c.step)
				passed += c.cost * int64(r.admitted(c.calls, request))
			}
			testenv.Equal(r, c.rate, passed, c.want)
		}
	})
}

func TestBurstsAreAsValidateSays(t *testing.T) {
	onBothStores(t, func(r *rig) {
		for name, want := range map[string]int{"sliding_log": 17, "token_bucket": 33} {
			r.publish("{name: a, rate: 17/30s, algorithm: " + name + "}")
			var passed []int
			most, inWindow := 0, 0
			for second := range 120 {
				passed = append(passed, r.admitted(2, with()))
				inWindow += passed[second]
				if second >= 30 {
					inWindow -= passed[second-30]
				}
				most = max(most, inWindow)
				r.pass(time.Second)
			}
			testenv.Equal(r, name, most, want)
		}
	})
}

func TestRetryAtTheStatedTimePasses(t *testing.T) {
	onBothStores(t, func(r *rig) {
		for _, name := range append(rateAlgorithms(), "leaky_bucket") {
			r.publish("{name: quick, rate: 3/700ms, algorithm: " + name + "}, {name: slow, rate: 3/7s, algorithm: " + name + "}")
			for range 10 {
				r.admitted(5, with())
				d := r.decide(with())
				testenv.Equal(r, name+" wait", d.RetryAfter, max(d.Limits[0].RetryAfter, d.Limits[1].RetryAfter))
				testenv.Equal(r, name+" deciding wait", d.Deciding.RetryAfter, d.RetryAfter)
				r.pass(d.RetryAfter - time.Microsecond)
				testenv.Equal(r, name+" just before", r.admitted(1, with()), 0)
				r.pass(time.Microsecond)
				testenv.Equal(r, name+" on time", r.admitted(1, with()), 1)
			}
		}
	})
}

func TestOneLargeCostBurnsNothing(t *testing.T) {
	onBothStores(t, func(r *rig) {
		for _, name := range rateAlgorithms() {
			r.publish("{name: a, unit: tokens, rate: 10/min, algorithm: " + name + "}")
			for _, step := range []struct {
				cost int64
				want decision.Reason
			}{{11, decision.CostTooLarge}, {7, decision.OK}, {4, decision.LimitExceeded}, {1, decision.OK}} {
				d := r.decide(tokens(step.cost))
				testenv.Equal(r, fmt.Sprint(name, " cost ", step.cost), d.Reason, step.want)
				testenv.Equal(r, "has a retry time", d.RetryAfter > 0, step.want == decision.LimitExceeded)
			}
			testenv.Equal(r, name, r.left(tokens(0)), "2")
		}
	})
}

func TestQuotasFollowTheCalendar(t *testing.T) {
	onBothStores(t, func(r *rig) {
		for _, c := range []struct {
			limit, now string
			want       time.Duration
		}{
			{"rate: 1/day, timezone: America/New_York", "2031-03-09T00:00:00-05:00", 23 * time.Hour},
			{"rate: 1/week", "2031-03-16T23:00:00Z", time.Hour},
			{"rate: 1/month, timezone: Asia/Shanghai", "2033-02-28T10:00:00+08:00", 14 * time.Hour},
		} {
			now, _ := time.Parse(time.RFC3339, c.now)
			r.at(now)
			r.publish("{name: a, " + c.limit + "}")
			testenv.Equal(r, c.limit, r.admitted(2, with()), 1)
			testenv.Equal(r, c.limit, r.decide(with()).RetryAfter, c.want)
			r.pass(c.want)
			testenv.Equal(r, c.limit, r.admitted(2, with()), 1)
		}
	})
}

func TestUsageOutlivesEdits(t *testing.T) {
	onBothStores(t, func(r *rig) {
		for _, name := range rateAlgorithms() {
			publish := func(rate string) { r.publish("{name: a, rate: " + rate + ", algorithm: " + name + "}") }
			publish("100/h")
			r.admitted(60, with())
			publish("50/h")
			testenv.Equal(r, name+" at 50", r.admitted(1, with()), 0)
			publish("200/h")
			testenv.Equal(r, name+" at 200", r.left(with()), "140")
			r.publish("{name: a, rate: 100/h, per: user, algorithm: " + name + "}")
			testenv.Equal(r, name+" with another per", r.left(with()), "100")
			publish("100/h")
			testenv.Equal(r, name+" rolled back", r.left(with()), "40")
		}
	})
}

func TestJoinedKeysNeverCollide(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.publish("{name: a, per: [x, y], rate: 1/h}")
		long := fmt.Sprintf("%4000s", "")
		values := []string{"", "a", "c", "a_b", "b_c", "a:b", "b:c", "{a}", "{", "}", "\x00", "a\x00", "\x00a", "\x04a", "\xff", "192.0.2.1", "\xc0\x00\x02\x01", long + "1", long + "2"}
		for _, x := range values {
			for _, y := range values {
				testenv.Equal(r, fmt.Sprintf("%.9q %.9q", x, y), r.admitted(2, with("x", x, "y", y, "ip", "192.0.2.1")), 1)
			}
		}
	})
}

func TestShadowCountsAndChangesNothing(t *testing.T) {
	onBothStores(t, func(r *rig) {
		const trial = "{name: trial, rate: 10/min, shadow: true}"
		r.publish(trial + `, {name: paced, rate: 1/s, algorithm: leaky_bucket, shadow: true}, {name: keyed, per: key, if_missing: deny, rate: 1/s, shadow: true}`)
		reported := 0
		for range 100 {
			d := r.decide(with())
			if !d.Allowed || d.Delay != 0 || d.Deciding != nil {
				r.Fatalf("got %+v", d)
			}
			if !d.Limits[0].Allowed {
				reported++
			}
		}
		testenv.Equal(r, "reported", reported, 90)
		r.publish(trial + ", {name: live, rate: 20/min}")
		testenv.Equal(r, "with an enforced limit", r.admitted(100, with()), 20)
	})
}

func TestIPv6MultipliesNoQuota(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.publish("{name: a, per: ip, rate: 20/s}")
		passed := 0
		for i := range 100 {
			passed += r.admitted(1, with("ip", fmt.Sprintf("2001:db8::%x:1", i)))
		}
		testenv.Equal(r, "one /64", passed, 20)
		testenv.Equal(r, "mapped and plain", r.admitted(15, with("ip", "::ffff:192.0.2.1"))+r.admitted(15, with("ip", "192.0.2.1")), 20)
	})
}
