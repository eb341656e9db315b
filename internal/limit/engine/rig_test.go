package engine

import (
	"crypto/rand"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/limit/store/redis"
	"github.com/weirhq/weir/internal/testenv"
)

// rig is several engines on one set of counters, on a clock that the test moves.
type rig struct {
	*testing.T
	engines []*Engine
	now     atomic.Int64
	turn    atomic.Int64
}

func parse(t testing.TB, limits string) *policy.Policy {
	t.Helper()
	p, err := policy.Parse([]byte("{baseline: none, units: {usd: {decimals: 6}}, limits: [" + limits + "]}"))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func closing[S store.Store](t *testing.T) func(S, error) store.Store {
	return func(s S, err error) store.Store {
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = s.Close() })
		return s
	}
}

func start(t *testing.T, options Options) *Engine {
	e := New(options)
	t.Cleanup(e.Close)
	return e
}

// newRig puts three engines on the Redis, or with none, on one memory store.
func newRig(t *testing.T, server *testenv.Redis) *rig {
	r := &rig{T: t}
	r.at(time.Date(2031, 3, 3, 0, 0, 0, 0, time.UTC))
	var counters store.Store
	namespace := rand.Text()
	for range 3 {
		if server != nil {
			counters = closing[*redis.Store](t)(redis.Open(redis.Options{URL: server.URL(), Namespace: namespace, Timeout: time.Minute, Clock: r.now.Load}))
		} else if counters == nil {
			counters = closing[*memory.Store](t)(memory.Open(memory.Options{Clock: r.now.Load}))
		}
		r.engines = append(r.engines, start(t, Options{Store: counters, Policy: parse(t, ""), Clock: r.now.Load}))
	}
	return r
}

func onBothStores(t *testing.T, test func(*rig)) {
	t.Parallel()
	t.Run("memory", func(t *testing.T) { test(newRig(t, nil)) })
	t.Run("redis", func(t *testing.T) { test(newRig(t, testenv.StartRedis(t))) })
}

func (r *rig) publish(limits string) {
	p := parse(r, limits)
	for _, e := range r.engines {
		e.SetPolicy(p)
	}
}

func (r *rig) at(t time.Time) { r.now.Store(t.UnixMicro()) }

func (r *rig) pass(d time.Duration) { r.now.Add(d.Microseconds()) }

// engine gives each in turn.
func (r *rig) engine() *Engine { return r.engines[r.turn.Add(1)%int64(len(r.engines))] }

func (r *rig) decide(request decision.Request) decision.Decision {
	call := &Call{Request: request}
	if err := r.engine().Decide(r.Context(), call); err != nil || call.Decision.Degraded {
		r.Errorf("got %+v, %v", call.Decision, err)
	}
	return call.Decision
}

func (r *rig) decideEach(requests []decision.Request) (calls []*Call) {
	for _, request := range requests {
		calls = append(calls, &Call{Request: request})
	}
	if _, err := r.engine().DecideEach(r.Context(), calls); err != nil {
		r.Fatal(err)
	}
	return calls
}

// admitted sends the request n times, and counts those that pass.
func (r *rig) admitted(n int, request decision.Request) (admitted int) {
	for _, call := range r.decideEach(slices.Repeat([]decision.Request{request}, n)) {
		if call.Decision.Allowed {
			admitted++
		}
	}
	return admitted
}

func (r *rig) left(request decision.Request) string {
	request.Peek = true
	return r.decide(request).Deciding.Remaining.String()
}

func (r *rig) finish(d decision.Decision, usage decision.Usage) (repeated bool) {
	r.Helper()
	repeated, err := r.engine().Finish(r.Context(), d.Ticket, usage)
	if err != nil {
		r.Fatal(err)
	}
	return repeated
}

func with(attributes ...string) decision.Request { return decision.Request{Attributes: attributes} }

func cost(unit string, n int64) []amount.Cost {
	return []amount.Cost{{Unit: unit, Amount: amount.Decimal{Digits: n}}}
}

func tokens(n int64) decision.Request { return decision.Request{Costs: cost("tokens", n)} }

func used(n int64) decision.Usage { return decision.Usage{Used: cost("tokens", n)} }

func rateAlgorithms() []string {
	return []string{"token_bucket", "fixed_window", "sliding_log", "sliding_window"}
}
