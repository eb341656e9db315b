package linearizability

import (
	"crypto/rand"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/limit/store/redis"
	"github.com/weirhq/weir/internal/testenv"
)

// rig is three engines on one set of counters, which take calls in turn.
type rig struct {
	*testing.T
	engines []*engine.Engine
	turn    atomic.Int64
}

func stoppedClock() int64 { return time.Date(2031, 3, 3, 0, 0, 0, 0, time.UTC).UnixMicro() }

// newRig gives each engine its own connection to the server. If that is nil, they share a memory store.
func newRig(t *testing.T, server *testenv.Redis) *rig {
	r := &rig{T: t}
	closeAtEnd := func(s store.Store, err error) store.Store {
		testenv.NoError(t, err)
		t.Cleanup(func() { _ = s.Close() })
		return s
	}
	var counters store.Store
	namespace := rand.Text()
	for range 3 {
		if server != nil {
			counters = closeAtEnd(redis.Open(redis.Options{URL: server.URL(), Namespace: namespace, Timeout: time.Minute, Clock: stoppedClock}))
		} else if counters == nil {
			counters = closeAtEnd(memory.Open(memory.Options{Clock: stoppedClock}))
		}
		e := engine.New(engine.Options{Store: counters, Policy: policy.Empty(), Clock: stoppedClock})
		t.Cleanup(e.Close)
		r.engines = append(r.engines, e)
	}
	return r
}

func (r *rig) publish(limits string) {
	p, err := policy.Parse([]byte("{baseline: none, limits: [" + limits + "]}"))
	testenv.NoError(r, err)
	for _, e := range r.engines {
		e.SetPolicy(p)
	}
}

func (r *rig) nextEngine() *engine.Engine { return r.engines[r.turn.Add(1)%int64(len(r.engines))] }

func (r *rig) decide(request decision.Request) decision.Decision {
	call := &engine.Call{Request: request}
	if err := r.nextEngine().Decide(r.Context(), call); err != nil || call.Decision.Degraded {
		r.Errorf("got %+v, %v", call.Decision, err)
	}
	return call.Decision
}

func (r *rig) finish(ticket string, used int64) (repeated bool) {
	repeated, err := r.nextEngine().Finish(r.Context(), ticket, decision.Usage{Used: tokens(used)})
	testenv.Equal(r, "finishing", err, nil)
	return repeated
}

func tokens(n int64) []amount.Cost {
	return []amount.Cost{{Unit: "tokens", Amount: amount.Decimal{Digits: n}}}
}
