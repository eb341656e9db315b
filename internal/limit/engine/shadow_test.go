package engine

import (
	"crypto/rand"
	"fmt"
	mathrand "math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/testenv"
)

func (r *rig) shadow(limits string) { r.shadowPolicy(parse(r, limits)) }

func (r *rig) shadowPolicy(candidate *policy.Policy) {
	plan := Plan{Candidate: Version{candidate, 99}, Run: rand.Text(), Since: time.UnixMicro(r.now.Load())}
	for _, e := range r.engines {
		plan.Enforced = e.Plan().Enforced
		e.SetPlan(plan)
	}
}

// compared waits until that many requests are, so that the clock can move on.
func (r *rig) compared(requests int) (sum decision.Comparison) {
	r.Helper()
	for deadline := time.Now().Add(time.Minute); sum.Compared < int64(requests); time.Sleep(100 * time.Microsecond) {
		sum = decision.Comparison{}
		for _, e := range r.engines {
			sum.Add(*e.Comparison())
		}
		if sum.Skipped > 0 || time.Now().After(deadline) {
			r.Fatalf("got %+v", sum)
		}
	}
	return sum
}

// A shadow must say of each request what a fleet that had switched to the candidate would.
func TestShadowForetellsTheCandidate(t *testing.T) {
	for i, c := range [][2]string{
		{"rate: 40/month", "rate: 25/month"},
		{"rate: 25/month", "rate: 60/month"},
		{"rate: 40/day", "rate: 25/month"},
		{"rate: 25/week", "rate: 40/week, algorithm: sliding_log"},
		{"rate: 6/min, burst: 20", "rate: 6/min, burst: 5"},
		{"rate: 2/min, burst: 8", "rate: 600/min, burst: 8"},
		{"rate: 30/h, algorithm: sliding_log", "rate: 20/h, algorithm: sliding_log"},
		{"rate: 20/h, algorithm: sliding_window", "rate: 30/h, algorithm: sliding_window"},
		{"rate: 30/h, algorithm: fixed_window", "rate: 12/min, algorithm: leaky_bucket"},
		{"rate: 25/day, shadow: true", "rate: 25/day"},
		{"rate: 40/day, match: {plan: a}", "rate: 40/day"},
		{"rate: 40/day", "rate: 40/day, overrides: [{match: {plan: a}, rate: 20/day}]"},
		{"rate: 40/day, algorithm: token_bucket, guarantee: {per: plan, rates: {a: 10/day}}", "rate: 30/day, algorithm: token_bucket, guarantee: {per: plan, rates: {a: 10/day}}"},
	} {
		t.Run(c[0]+" to "+c[1], func(t *testing.T) {
			onBothStores(t, func(r *rig) {
				old, next := "{name: a, per: user, "+c[0]+"}", "{name: a, per: user, "+c[1]+"}"
				alone := func() *Engine {
					return start(r.T, Options{Store: closing[*memory.Store](r.T)(memory.Open(memory.Options{Clock: r.now.Load})), Policy: parse(r, old), Clock: r.now.Load})
				}
				stays, switches, random := alone(), alone(), mathrand.New(mathrand.NewPCG(uint64(i), 5))
				r.publish(old)
				var want decision.Comparison
				for n := -24; n < 100; n++ {
					if n == 0 {
						r.shadow(next)
						switches.SetPolicy(parse(r, next))
					} else if n > 6 {
						r.pass(time.Duration(random.IntN(2000)) * time.Millisecond)
					}
					// The first requests in shadow meet each live counter.
					request := with("user", fmt.Sprint(n&1), "plan", "aab"[(n+24)/2%3:][:1])
					live, without, after := r.decide(request), &Call{Request: request}, &Call{Request: request}
					_, _ = stays.Decide(r.Context(), without), switches.Decide(r.Context(), after)
					testenv.Equal(r, "the answer", fmt.Sprint(live.Allowed, live.RetryAfter, len(live.Limits), live.Ticket), fmt.Sprint(without.Decision.Allowed, without.Decision.RetryAfter, len(without.Decision.Limits), ""))
					if n < 0 {
						continue
					}
					if live.Allowed && !after.Decision.Allowed {
						want.NewlyDenied++
					} else if !live.Allowed && after.Decision.Allowed {
						want.NewlyAdmitted++
					}
					if got := r.compared(n + 1); got.NewlyDenied != want.NewlyDenied || got.NewlyAdmitted != want.NewlyAdmitted {
						r.Fatalf("at request %d: got %+v, want %+v", n, got, want)
					}
				}
				testenv.Equal(r, "the versions differ", want.NewlyDenied+want.NewlyAdmitted > 0, true)
			})
		})
	}
}

func TestShadowSeesWhatAChangeDoesBesideIt(t *testing.T) {
	const tenant = ", {name: tenant, rate: 20/day}"
	type burst struct {
		count      int
		attributes []string
	}
	ann, bob := []string{"user", "ann", "path", "/a"}, []string{"user", "bob", "path", "/b"}
	for _, c := range []struct {
		old, next string
		before    int
		during    []burst
		want      string
	}{
		{"{name: a, rate: 10/month, match: {path: /a}}", "{name: a, rate: 10/month}", 7, []burst{{10, bob}}, "7 0"},
		{"{name: a, rate: 10/h, match: {path: /a}}", "{name: a, rate: 10/h}", 7, []burst{{10, bob}}, "7 0"},
		{"{name: a, per: user, rate: 5/day}" + tenant, "{name: a, per: user, rate: 100/day}" + tenant, 0, []burst{{100, ann}, {3, bob}}, "3 15"},
		{"{name: a, per: user, rate: 100/day}" + tenant, "{name: a, per: user, rate: 5/day}" + tenant, 0, []burst{{30, ann}, {4, bob}}, "15 4"},
	} {
		t.Run(c.next, func(t *testing.T) {
			onBothStores(t, func(r *rig) {
				r.publish(c.old)
				r.admitted(c.before, with(ann...))
				r.shadow(c.next)
				var got decision.Comparison
				for _, b := range c.during {
					r.admitted(b.count, with(b.attributes...))
					got = r.compared(int(got.Compared) + b.count)
				}
				testenv.Equal(r, "newly denied and admitted", fmt.Sprint(got.NewlyDenied, got.NewlyAdmitted), c.want)
			})
		})
	}
}

func TestShadowNamesWhomAndStartsAnewWithEachRun(t *testing.T) {
	onBothStores(t, func(r *rig) {
		const others = ", {name: all, rate: 1000/day}"
		r.publish("{name: a, per: user, rate: 100/month}" + others)
		r.admitted(60, with("user", "heavy"))
		for used := 60; used < 100; used += 20 {
			r.shadow("{name: a, per: user, rate: 70/month}" + others)
			testenv.Equal(r, "admitted", r.admitted(20, with("user", "heavy"))+r.admitted(5, with("user", "light")), 25)
			r.left(with("user", "heavy"))
			got, denied := r.compared(25), min(used-50, 20)
			testenv.Equal(r, "whom", fmt.Sprint(got.Compared, got.Limits, got.Keys), fmt.Sprintf("25 [{a  %d 0}] [{a user=heavy %[1]d 0}]", denied))
		}
		testenv.Equal(r, "the shared limit", r.decide(with("user", "new")).Limits[1].Remaining.String(), "889")
	})
}

func TestShadowHearsOfFinishes(t *testing.T) {
	onBothStores(t, func(r *rig) {
		asked := 0
		ask := func(request decision.Request, newlyDenied int64) decision.Decision {
			r.Helper()
			d := r.decide(request)
			asked++
			testenv.Equal(r, "newly denied", r.compared(asked).NewlyDenied, newlyDenied)
			return d
		}
		// A finish goes through the same queue as the next request of that engine.
		finish := func(d decision.Decision, usage decision.Usage) {
			r.finish(d, usage)
			r.turn.Add(-1)
		}
		r.publish("{name: t, unit: tokens, rate: 1000/day}")
		r.shadow("{name: t, unit: tokens, rate: 100/day}, {name: p, match: {path: /p}, concurrency: 1}")
		finish(ask(tokens(90), 0), used(10))
		ask(tokens(90), 0)
		ask(tokens(1), 1)
		testenv.Equal(r, "live tokens", r.left(tokens(0)), "899")

		held := ask(with("path", "/p"), 1)
		ask(with("path", "/p"), 2)
		if _, err := r.engine().Renew(r.Context(), held.Ticket); err != nil || !held.HoldsPermits {
			r.Errorf("got %+v, %v", held, err)
		}
		finish(held, decision.Usage{})
		ask(with("path", "/p"), 2)
		for _, mangled := range []string{".", held.Ticket[:len(held.Ticket)-2], ""} {
			if _, err := r.engine().Finish(r.Context(), mangled, decision.Usage{}); !strings.Contains(fmt.Sprint(err), "not one that Weir issued") {
				r.Errorf("%q: %v", mangled, err)
			}
		}
	})
}

func TestShadowCannotCrowdOutEnforcedCounters(t *testing.T) {
	counters := closing[*memory.Store](t)(memory.Open(memory.Options{MaxKeys: 20}))
	r := &rig{T: t, engines: []*Engine{start(t, Options{Store: counters, Policy: parse(t, "{name: a, per: tenant, rate: 900/day}")})}}
	r.shadow("{name: a, per: user, rate: 900/day}")
	for n := range 200 {
		testenv.Equal(t, "admitted", r.decide(with("tenant", fmt.Sprint(n/10), "user", fmt.Sprint(n))).Allowed, true)
	}
	got := r.engine().Comparison()
	testenv.Equal(t, "compared, and those that found no room", fmt.Sprint(got.Compared, got.Skipped), "10 190")
}

func TestCanaryIsStableAndOnlyGrows(t *testing.T) {
	r := newRig(t, testenv.StartRedis(t))
	r.publish("{name: a, per: [tenant, ip], rate: 100/day}")
	r.admitted(60, with("tenant", "named"))
	plan := Plan{Enforced: r.engine().Plan().Enforced, Candidate: Version{parse(t, "{name: a, per: [tenant, ip], rate: 70/day}"), 7}}
	canary := func(by string, percent int64, include ...string) {
		plan.Canary = plan.Candidate.NewCanary(by, percent*10_000, include, 7)
		for _, e := range r.engines {
			e.SetPlan(plan)
		}
	}
	picked := func(attributes ...string) bool {
		call := &Call{Request: with(attributes...)}
		testenv.Equal(t, "preparing", r.engine().prepare(call), nil)
		return call.Decision.PolicyVersion == 7
	}
	before := map[int]bool{}
	for _, percent := range []int64{1, 10, 10, 50, 100} {
		canary("tenant", percent, "named")
		count := int64(0)
		for n := range 4000 {
			if now := picked("tenant", fmt.Sprint("t", n)); now {
				count, before[n] = count+1, true
			} else if before[n] {
				t.Fatalf("t%d left the canary at %d%%", n, percent)
			}
		}
		if off := count - 40*percent; off*off > 9*40*percent {
			t.Errorf("%d%% picked %d of 4000", percent, count)
		}
		testenv.Equal(t, "without the attribute", picked("ip", "192.0.2.1"), false)
		testenv.Equal(t, "the named tenant keeps its counter", r.left(with("tenant", "named")), "10")
	}
	canary("ip", 0, "2001:db8::1")
	testenv.Equal(t, "a network's other address", fmt.Sprint(picked("ip", "2001:DB8::2"), picked("ip", "2001:db9::1")), "true false")
}
