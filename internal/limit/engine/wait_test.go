package engine

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/testenv"
)

// inFakeTime runs a test on an engine whose clock and timers move together.
func inFakeTime(t *testing.T, limits string, test func(*rig, func() time.Duration)) {
	synctest.Test(t, func(t *testing.T) {
		e := New(Options{Store: closing[*memory.Store](t)(memory.Open(memory.Options{})), Policy: parse(t, limits)})
		start := time.Now()
		test(&rig{T: t, engines: []*Engine{e}}, func() time.Duration { return time.Since(start) })
	})
}

func TestWaitersPassInOrder(t *testing.T) {
	for _, limit := range []string{"", ", algorithm: sliding_log", ", algorithm: leaky_bucket, max_wait: 2s"} {
		inFakeTime(t, "{name: a, rate: 1/s"+limit+"}", func(r *rig, elapsed func() time.Duration) {
			var callers sync.WaitGroup
			for i := range 8 {
				callers.Go(func() {
					d := r.decide(decision.Request{Wait: time.Minute})
					testenv.Equal(r, fmt.Sprint("caller ", i, limit), fmt.Sprint(d.Allowed, d.Delay, elapsed()), fmt.Sprint(true, time.Duration(0), time.Duration(i)*time.Second))
				})
				synctest.Wait()
			}
			callers.Wait()
		})
	}
}

func TestHopelessWaitEndsAtOnce(t *testing.T) {
	inFakeTime(t, "{name: a, rate: 1/min}", func(r *rig, elapsed func() time.Duration) {
		r.decide(with())
		testenv.Equal(r, "retry", r.decide(decision.Request{Wait: 59 * time.Second}).RetryAfter, time.Minute)
		testenv.Equal(r, "reason", r.decide(decision.Request{Wait: time.Hour, Costs: cost("requests", 2)}).Reason, decision.CostTooLarge)
		testenv.Equal(r, "elapsed", elapsed(), 0)
	})
}

func TestWaiterThatLeavesIsNotCharged(t *testing.T) {
	inFakeTime(t, "{name: a, rate: 1/min}", func(r *rig, _ func() time.Duration) {
		r.decide(with())
		ctx, cancel := context.WithTimeout(r.Context(), time.Second)
		defer cancel()
		testenv.Equal(r, "error", r.engine().Decide(ctx, &Call{Request: decision.Request{Wait: time.Hour}}), context.DeadlineExceeded)
		time.Sleep(59 * time.Second)
		testenv.Equal(r, "the next caller", r.admitted(1, with()), 1)
		testenv.Equal(r, "queues", r.engine().waiters.Len(), 0)
	})
}

func TestLeavingDuringADelayRefundsTheEstimate(t *testing.T) {
	inFakeTime(t, "{name: a, rate: 1/5s, algorithm: leaky_bucket, max_wait: 9s}, {name: b, unit: tokens, rate: 100/365day, algorithm: sliding_window}", func(r *rig, _ func() time.Duration) {
		r.decide(tokens(10))
		ctx, cancel := context.WithTimeout(r.Context(), time.Second)
		defer cancel()
		testenv.Equal(r, "error", r.engine().Decide(ctx, &Call{Request: decision.Request{Wait: time.Hour, Costs: cost("tokens", 50)}}), context.DeadlineExceeded)
		testenv.Equal(r, "tokens left", r.decide(tokens(0)).Limits[1].Remaining.String(), "90")
	})
}

func TestWaiterGetsAFreedPermit(t *testing.T) {
	inFakeTime(t, "{name: a, concurrency: 1}", func(r *rig, elapsed func() time.Duration) {
		held := r.decide(with())
		time.AfterFunc(time.Second+time.Millisecond, func() { r.finish(held, decision.Usage{}) })
		testenv.Equal(r, "allowed", r.decide(decision.Request{Wait: 5 * time.Second}).Allowed, true)
		testenv.Equal(r, "elapsed", elapsed(), time.Second+permitPoll)
	})
}

func TestEndWaitsAnswersEveryWaiter(t *testing.T) {
	inFakeTime(t, "{name: a, rate: 1/min}", func(r *rig, elapsed func() time.Duration) {
		r.decide(with())
		var callers sync.WaitGroup
		for range 3 {
			callers.Go(func() {
				testenv.Equal(r, "reason", r.decide(decision.Request{Wait: time.Hour}).Reason, decision.LimitExceeded)
			})
		}
		synctest.Wait()
		r.engine().EndWaits()
		callers.Wait()
		testenv.Equal(r, "elapsed", elapsed(), 0)
	})
}

func TestHoldStartsWithTheTurn(t *testing.T) {
	inFakeTime(t, "{name: a, rate: 1/5s, algorithm: leaky_bucket, max_wait: 9s}, {name: b, concurrency: 5, hold: 1s}", func(r *rig, _ func() time.Duration) {
		r.decide(with())
		d := r.decide(decision.Request{Wait: time.Minute})
		time.Sleep(d.Hold - time.Millisecond)
		testenv.Equal(r, "repeated", r.finish(d, decision.Usage{}), false)
	})
}
