package engine

import (
	"crypto/rand"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/region"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/testenv"
)

func TestDenialsShareACauseOnlyIfAlike(t *testing.T) {
	r := newRig(t, nil)
	r.engines = r.engines[:1]
	r.publish("{name: a, per: user, rate: 0/s}")
	first, again, other := r.decide(with("user", "a", "path", "/1")).ID, r.decide(with("user", "a", "path", "/2")).ID, r.decide(with("user", "b")).ID
	r.publish("{name: a, per: user, rate: 0/s}")
	if later := r.decide(with("user", "a")).ID; first.Cause != again.Cause || first.Cause == other.Cause || first.Cause == later.Cause {
		t.Error(first, again, other, later)
	}
}

func TestExplanationHasTheNumbersAndNoSecret(t *testing.T) {
	p, err := policy.Parse([]byte(`{attributes: {key: {header: K, secret: true}}, limits: [
		{name: roomy, rate: 9/h}, {name: tight, owner: ops, per: [key], rate: 1/h, overrides: [{match: {plan: pro}, rate: 2/min, burst: 3}]},
		{name: spend, unit: tokens, rate: 50/day}]}`))
	if err != nil {
		t.Fatal(err)
	}
	clock := func() int64 { return 1e15 }
	e := start(t, Options{Store: closing[*memory.Store](t)(memory.Open(memory.Options{Clock: clock})), Policy: p, Clock: clock})
	c := e.NewCall()
	c.Attributes = []string{"key", "hush", "plan", "pro", "password", "hush", "path", "/a//b?token=hush", "tenant", "acme"}
	for range 4 {
		testenv.Equal(t, "deciding", e.Decide(t.Context(), c), nil)
	}
	s := c.Snapshot()
	c.Attributes = []string{"key", "another"}
	testenv.Equal(t, "reusing the call", e.Decide(t.Context(), c), nil)
	x, digest := s.Explain("n", ""), p.Normalize("key", "hush")
	testenv.Equal(t, "the verdict", fmt.Sprintln(x.Allowed, x.Reason, x.Limit, x.Key, x.RetryAfter, x.PolicyVersion), "false limit_exceeded tight key="+digest+" 30000 1\n")
	testenv.Equal(t, "the limits", fmt.Sprint(x.Limits), "[{roomy  (all) true false token_bucket 9/h false requests 1 6 0 1200000 } {tight ops key="+digest+" false false token_bucket 2/min, burst 3 true requests 1 0 30000 90000 }]")
	testenv.Equal(t, "the attributes", fmt.Sprint(x.Attributes), "map[key:"+digest+" path:/a/b plan:pro tenant:acme]")

	for _, key := range []string{"hush", digest} {
		now, err := e.Explain(t.Context(), "n", decision.Question{Attributes: map[string]string{"key": key, "plan": "pro"}})
		testenv.Equal(t, "now, with every unit and no charge", fmt.Sprint(now.Limit, len(now.Limits), now.Limits[0].Remaining, err), "tight3 5 <nil>")
	}
	c.Attributes = []string{"key", digest}
	if err := e.Decide(t.Context(), c); err != nil || !c.Decision.Allowed {
		t.Error("a request's digest stood for the secret", err)
	}
}

func TestResetHappensOnceAmongNodes(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.publish("{name: a, per: user, rate: 3/day}, {name: b, per: user, rate: 99/day}, {name: shared, match: {path: /s}, rate: 4/h, guarantee: {per: tenant, rates: {acme: 2/h}}}")
		user, other, guaranteed := with("user", "u"), with("user", "v"), with("path", "/s", "tenant", "acme")
		testenv.Equal(r, "before", r.admitted(9, user)+r.admitted(9, other), 6)
		counter, err := r.engine().CounterOf("a", decision.Question{Attributes: map[string]string{"user": "u"}})
		testenv.Equal(r, "the counter", fmt.Sprint(counter.Key, err), "user=u<nil>")
		for i, want := range []int{3, 0, 0} {
			testenv.Equal(r, "resetting", r.engines[i].Reset(r.Context(), "one order", counter), nil)
			testenv.Equal(r, "after a node's reset", r.admitted(9, user), want)
		}
		testenv.Equal(r, "another key", r.admitted(9, other), 0)
		testenv.Equal(r, "another limit", r.decide(user).Limits[1].Remaining.String(), "93")

		r.publish("{name: shared, match: {path: /s}, rate: 4/h, guarantee: {per: tenant, rates: {acme: 2/h}}}")
		testenv.Equal(r, "a guarantee and the pool", r.admitted(9, guaranteed), 4)
		counter, _ = r.engine().CounterOf("shared", decision.Question{Attributes: map[string]string{"path": "/s", "tenant": "acme"}})
		testenv.Equal(r, "resetting", r.engine().Reset(r.Context(), "the next", counter), nil)
		testenv.Equal(r, "both again", r.admitted(9, guaranteed), 4)
	})
}

// guarded starts a canary for those tenants.
func (r *rig) guarded(next *policy.Policy, tenants ...string) {
	plan := Plan{Enforced: r.engine().Plan().Enforced, Candidate: Version{next, 7}, Run: rand.Text(), Since: time.UnixMicro(r.now.Load())}
	plan.Canary = next.NewCanary("tenant", 0, tenants, 7)
	for _, e := range r.engines {
		e.SetPlan(plan)
	}
}

// extra waits until that many of the canary's requests are compared.
func (r *rig) extra(requests int64) int64 {
	var sum decision.Burn
	testenv.Eventually(r, "the comparison", func() bool {
		sum = decision.Burn{}
		for _, e := range r.engines {
			sum.Requests, sum.Extra = sum.Requests+e.Burn().Requests, sum.Extra+e.Burn().Extra
		}
		return sum.Requests >= requests
	})
	testenv.Equal(r, "compared", sum.Requests, requests)
	return sum.Extra
}

func TestGuardCountsOnlyWhatTheCanaryAdds(t *testing.T) {
	onBothStores(t, func(r *rig) {
		r.publish("{name: a, per: tenant, rate: 50/day, overrides: [{match: {tenant: lucky}, rate: 10/day}]}")
		r.admitted(30, with("tenant", "hurt"))
		r.admitted(99, with("tenant", "noisy"))
		r.guarded(parse(r, "{name: a, per: tenant, rate: 40/day, overrides: [{match: {tenant: lucky}, rate: 99/day}]}"), "hurt", "noisy", "lucky")
		for _, step := range []struct {
			tenant         string
			admitted       int
			requests, more int64
		}{{"noisy", 0, 60, 0}, {"outside", 50, 60, 0}, {"lucky", 60, 120, 0}, {"hurt", 10, 180, 10}} {
			testenv.Equal(r, step.tenant, r.admitted(60, with("tenant", step.tenant)), step.admitted)
			testenv.Equal(r, "after "+step.tenant, r.extra(step.requests), step.more)
		}
		testenv.Equal(r, "a shadow's counts", r.engine().Comparison(), nil)
	})
}

// Each case's count is what a run under each version alone gives.
func TestGuardBlamesTheCanaryForNothingElse(t *testing.T) {
	const own = "{name: own, per: tenant, rate: 100/h}"
	onBothStores(t, func(r *rig) {
		r.engines = r.engines[:1] // two may each count the other's first requests twice
		for name, c := range map[string]struct {
			old, next string
			want      int64
		}{
			"a quota that others use up":    {own + ", {name: all, rate: 60/day}", "{name: own, per: tenant, rate: 90/h}, {name: all, rate: 60/day}", 0},
			"a limit beside an old one":     {own, own + ", {name: more, per: tenant, rate: 90/h}", 10},
			"another algorithm and per":     {own, "{name: own, per: [tenant, user], rate: 70/h, algorithm: sliding_log}", 30},
			"a shared limit that is added":  {own, own + ", {name: all, rate: 20/h}", 80},
			"a looser limit, and a new one": {own, "{name: own, per: tenant, rate: 200/h}, {name: more, per: tenant, rate: 150/h}", 0},
		} {
			r.pass(24 * time.Hour)
			r.publish(c.old)
			r.guarded(parse(r, c.next), "in")
			r.admitted(60, with("tenant", "out"))
			r.admitted(300, with("tenant", "in"))
			testenv.Equal(r, name, r.extra(300), c.want)
		}
	})
}

func TestGuardCountsFewerPermitsInProportion(t *testing.T) {
	for _, c := range []struct{ permits, demand, want int64 }{{9, 100, 20}, {2, 5, 60}, {0, 5, 100}} {
		r := newRig(t, nil)
		r.engines = r.engines[:1]
		r.publish("{name: a, per: tenant, concurrency: 10}")
		r.guarded(parse(r, fmt.Sprintf("{name: a, per: tenant, concurrency: %d}", c.permits)), "in")
		for range 20 {
			for _, call := range r.decideEach(slices.Repeat([]decision.Request{with("tenant", "in")}, int(c.demand))) {
				if call.Decision.Allowed {
					r.finish(call.Decision, decision.Usage{})
				}
			}
		}
		if got := r.extra(20 * c.demand); got < c.want-1 || got > c.want+1 {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}

func TestAnOperatorCanNameAnotherRegionsCounter(t *testing.T) {
	e := start(t, Options{Store: closing[*memory.Store](t)(memory.Open(memory.Options{})), Policy: parse(t, "{name: a, per: region, rate: 1/s}"), Fleet: Fleet{Region: region.Options{Name: "eu"}}})
	for given, want := range map[string]string{"": "region=eu", "us": "region=us"} {
		counter, _ := e.CounterOf("a", decision.Question{Attributes: map[string]string{"region": given}})
		testenv.Equal(t, "the key", counter.Key, want)
	}
}
