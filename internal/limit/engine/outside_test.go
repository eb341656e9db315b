package engine

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

func TestACountWhoseCallerGaveUpCanBeReused(t *testing.T) {
	inFleet(t, "", 0, func(f fleet) {
		e := f.engines[0]
		rule := &algorithm.Rule{Kind: algorithm.FixedWindow, Limit: 10, Period: (24 * time.Hour).Microseconds()}
		c := &Count{Step: store.Step{Charges: []store.Charge{{Table: store.NewTable(store.Own, "daily", ""), Rule: rule, Mode: store.Force}}}}
		charge := &c.Step.Charges[0]
		count := func(timeout time.Duration, key string, cost int64) error {
			ctx, cancel := context.WithTimeout(f.Context(), timeout)
			defer cancel()
			charge.Key.Set([]byte(key))
			charge.Cost = cost
			e.BeginCount(c)
			e.SendOne(ctx, &c.Step)
			_, err := e.EndCount(c, policy.FailOpen)
			return err
		}
		f.store.fail(errRefused)
		testenv.Equal(f, "the store is down", errors.Is(count(time.Second, "a", 7), decision.ErrStoreUnavailable), true)
		// This step leaves room for the 7 that the store has not been told of.
		f.store.silent.Store(true)
		testenv.Equal(f, "a caller that gives up", count(time.Millisecond, "a", 1), context.DeadlineExceeded)
		f.store.silent.Store(false)
		f.store.fail(nil)
		testenv.NoError(f, count(time.Second, "b", 10))
		testenv.Equal(f, "the wait of another key's whole budget", charge.Outcome.Wait, 0)
	})
}
