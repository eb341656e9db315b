package engine

import (
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

func TestAGroupThatTakesSeveralRoundTripsWaitsForOneTimeoutInAll(t *testing.T) {
	inFleet(t, `{name: api, per: user, rate: 100/s}`, 0, func(f fleet) {
		e := f.engines[0]
		var calls []*Call
		var steps []*store.Step
		for range 5 {
			call := &Call{Request: decision.Request{Attributes: []string{"user", "a"}}}
			calls = append(calls, call)
			steps = append(steps, testenv.Must[*store.Step](f)(e.Begin(call)))
		}
		f.store.silent.Store(true)
		began := time.Now()
		e.Send(f.Context(), store.MaxRoutes, steps)
		testenv.Equal(f, "the wait", time.Since(began), f.store.Timeout())
		for _, call := range calls {
			testenv.NoError(f, e.End(f.Context(), call))
			testenv.Equal(f, "degraded", call.Decision.Degraded, true)
		}
	})
}
