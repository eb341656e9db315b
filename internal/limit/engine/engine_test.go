package engine

import (
	"errors"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/testenv"
)

func TestTheLimitWithLeastLeftDecidesAnAdmission(t *testing.T) {
	r := newRig(t, nil)
	r.publish("{name: wide, rate: 100/s}, {name: narrow, rate: 3/s}, {name: trial, rate: 1/s, shadow: true}")
	d := r.decide(with())
	testenv.Equal(t, "limit", d.Deciding.Limit.Name, "narrow")
	testenv.Equal(t, "version", d.PolicyVersion, 2)
}

func TestMissingAttributeChargesNothing(t *testing.T) {
	r := newRig(t, nil)
	r.publish("{name: all, rate: 5/h}, {name: keyed, per: key, if_missing: deny, rate: 9/h}")
	d := r.decide(with("key", ""))
	testenv.Equal(t, "reason", d.Reason, decision.MissingAttribute)
	testenv.Equal(t, "limit", d.Deciding.Limit.Name, "keyed")
	testenv.Equal(t, "left", r.left(with("key", "k")), "5")
}

func TestExemptionLiftsOnlyItsLimits(t *testing.T) {
	r := newRig(t, nil)
	p, err := policy.Parse([]byte("{limits: [{name: a, rate: 1/h}, {name: b, rate: 3/h}], exemptions: [{name: x, match: {user: vip}, limits: a}]}"))
	testenv.Equal(t, "parsing", err, nil)
	r.engines = r.engines[:1]
	r.engine().SetPolicy(p)
	testenv.Equal(t, "reason", r.decide(with("user", "vip")).Reason, decision.Exempt)
	testenv.Equal(t, "admitted", r.admitted(5, with("user", "vip")), 2)
}

func TestInvalidRequestChargesNoneOfItsBatch(t *testing.T) {
	r := newRig(t, nil)
	r.publish("{name: a, rate: 5/h}")
	for want, request := range map[string]decision.Request{
		"more than 64 attributes": with(make([]string, 130)...),
		"longer than 4 KiB":       with("k", strings.Repeat("x", 4097)),
		"has no value":            with("k"),
		"cannot be a unit":        {Costs: cost("", 1)},
		"is negative":             tokens(-1),
		"is too large":            tokens(1 << 62),
		"is given twice":          {Costs: append(cost("a", 1), cost("a", 1)...)},
		"finer than its unit":     {Costs: []amount.Cost{{Unit: "requests", Amount: amount.Decimal{Digits: 5, Decimals: 1}}}},
	} {
		index, err := r.engine().DecideEach(t.Context(), []*Call{{}, {Request: request}})
		if index != 1 || !errors.As(err, new(decision.InvalidError)) || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v at %d, want %q", err, index, want)
		}
	}
	testenv.Equal(t, "left", r.left(with()), "5")
}

func TestFullStoreServesNewKeysAndKeepsOldOnes(t *testing.T) {
	counters := closing[*memory.Store](t)(memory.Open(memory.Options{MaxKeys: 1}))
	e := New(Options{Store: counters, Policy: parse(t, "{name: a, per: k, rate: 2/h}")})
	for _, step := range []struct {
		key  string
		want decision.Reason
	}{{"old", decision.OK}, {"new", decision.OK}, {"old", decision.OK}, {"old", decision.LimitExceeded}} {
		call := &Call{Request: with("k", step.key)}
		testenv.Equal(t, "error", e.Decide(t.Context(), call), nil)
		testenv.Equal(t, step.key, call.Decision.Reason, step.want)
	}
}

func TestOnlyEnforcedOpenTicketsFillTheStore(t *testing.T) {
	for limit, finishes := range map[string]bool{
		"{name: b, concurrency: 999, shadow: true}":                     false,
		"{name: b, rate: 999/h, count_if: {status: 401}, shadow: true}": false,
		"{name: b, unit: other, rate: 1/h}":                             false,
		"{name: b, concurrency: 1}":                                     true,
	} {
		counters := closing[*memory.Store](t)(memory.Open(memory.Options{MaxKeys: 5}))
		r := &rig{T: t, engines: []*Engine{New(Options{Store: counters, Policy: parse(t, "{name: a, rate: 999/h}, "+limit)})}}
		for range 50 {
			d := r.decide(tokens(1))
			testenv.Equal(t, limit, d.Reason, decision.OK)
			if finishes {
				r.finish(d, decision.Usage{})
			}
		}
		testenv.Equal(t, limit, counters.(*memory.Store).Evictions(), store.Evictions{})
	}
}
