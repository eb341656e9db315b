package engine

import (
	"context"
	"fmt"
	"math/rand/v2"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/testenv"
)

// Redis merges the same steps of one batch, which must change no answer.
func TestRedisAnswersBatchesAsMemoryDoes(t *testing.T) {
	t.Parallel()
	rigs := [2]*rig{newRig(t, nil), newRig(t, testenv.StartRedis(t))}
	random := rand.New(rand.NewPCG(7, 8))
	for _, limit := range []string{
		"rate: 170/30s", "rate: 7/3s, burst: 500", "rate: 90.5/s", "rate: 0/s", "rate: 33/s, algorithm: leaky_bucket",
		"rate: 90/s, algorithm: fixed_window", "rate: 90/s, algorithm: sliding_log", "rate: 90/s, algorithm: sliding_window",
	} {
		for round := range 40 {
			var requests []decision.Request
			for range 6 {
				request := decision.Request{Attributes: []string{"k", fmt.Sprint(random.IntN(2))}, Costs: cost("requests", random.Int64N(4)), Peek: random.IntN(6) == 0}
				for range 1 + random.IntN(30) {
					requests = append(requests, request)
				}
			}
			pause := time.Duration(random.IntN(3e6)) * time.Microsecond
			var answers [2]string
			for i, r := range rigs {
				r.publish("{name: a, per: k, " + limit + "}")
				r.pass(pause)
				for _, call := range r.decideEach(requests) {
					d := call.Decision
					answers[i] += fmt.Sprintln(d.Reason, d.RetryAfter, d.Delay, d.Deciding.Remaining, d.Deciding.ResetAfter)
				}
			}
			if answers[0] != answers[1] {
				t.Fatalf("%s, round %d: memory gives\n%s\nand Redis\n%s", limit, round, answers[0], answers[1])
			}
		}
	}
}

func TestABatchIsDecidedBeforeTheDeadline(t *testing.T) {
	inFleet(t, "{name: a, rate: 40/h}", 0, func(f fleet) {
		f.store.silent.Store(true)
		// The second deadline is later than one step's timeout, but earlier than three.
		for timeout, want := range map[time.Duration]string{20 * time.Millisecond: "15ms", 200 * time.Millisecond: "175ms"} {
			ctx, cancel := context.WithTimeout(f.Context(), timeout)
			calls := []*Call{{}, {}, {}}
			start := time.Now()
			_, err := f.engine().DecideEach(ctx, calls)
			cancel()
			testenv.Equal(f, "error", err, nil)
			testenv.Equal(f, "time taken", time.Since(start).String(), want)
			for _, call := range calls {
				testenv.Equal(f, "allowed and degraded", call.Decision.Allowed && call.Decision.Degraded, true)
			}
		}
	})
}

func TestAnEndedContextDiscardsNoDecisionThatWasCharged(t *testing.T) {
	r := newRig(t, nil)
	r.publish("{name: a, rate: 5/h}")
	ctx, cancel := context.WithCancel(t.Context())
	cancel()
	alone, inBatch := &Call{}, &Call{}
	testenv.Equal(t, "the error alone", r.engine().Decide(ctx, alone), nil)
	_, err := r.engine().DecideEach(ctx, []*Call{inBatch})
	testenv.Equal(t, "the error in a batch", err, nil)
	testenv.Equal(t, "both are allowed", alone.Decision.Allowed && inBatch.Decision.Allowed, true)
	testenv.Equal(t, "left", r.left(with()), "3")
}

func TestAWaitingCallIsDecidedBeforeTheDeadline(t *testing.T) {
	inFleet(t, "{name: a, rate: 1/s, burst: 1, on_store_failure: open}", 0, func(f fleet) {
		testenv.Equal(f, "the first call's error", f.engine().Decide(f.Context(), &Call{}), nil)
		time.AfterFunc(500*time.Millisecond, func() { f.store.silent.Store(true) })
		defer f.store.silent.Store(false)
		ctx, cancel := context.WithTimeout(f.Context(), 1040*time.Millisecond)
		defer cancel()
		call := &Call{Request: decision.Request{Wait: 2 * time.Second}}
		testenv.Equal(f, "error", f.engine().Decide(ctx, call), nil)
		testenv.Equal(f, "allowed and degraded", call.Decision.Allowed && call.Decision.Degraded, true)
	})
}
