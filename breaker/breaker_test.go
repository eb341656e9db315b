package breaker

import (
	"context"
	"errors"
	"math"
	"reflect"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

type rig struct {
	*testing.T
	*Breaker
}

func run(t *testing.T, test func(rig)) {
	runWith(t, Options{ErrorRatio: 0.5, MinCalls: 10, Window: 10 * time.Second, OpenFor: 5 * time.Second, Probes: 2, ProbeTimeout: time.Second}, test)
}

func runWith(t *testing.T, options Options, test func(rig)) {
	synctest.Test(t, func(t *testing.T) {
		b, err := New(options)
		if err != nil {
			t.Fatal(err)
		}
		test(rig{t, b})
	})
}

func (r rig) pass() Pass {
	r.Helper()
	pass, ok := r.Allow()
	if !ok {
		r.Fatal("a call was refused")
	}
	return pass
}

func (r rig) calls(n int, result Result) {
	r.Helper()
	for range n {
		r.pass().Report(result)
	}
}

func (r rig) want(state State) {
	r.Helper()
	if r.State() != state {
		r.Fatalf("the state is %v, want %v", r.State(), state)
	}
}

func (r rig) wantRefusal() {
	r.Helper()
	if _, ok := r.Allow(); ok {
		r.Fatal("a call passed")
	}
}

func TestCancellationsAreNeutral(t *testing.T) {
	run(t, func(r rig) {
		r.calls(100, Neutral)
		r.calls(9, Failure)
		r.want(Closed)
		r.calls(1, Failure)
		r.want(Open)
	})
}

func TestOldCallsLeaveTheWindow(t *testing.T) {
	run(t, func(r rig) {
		r.calls(100, Success)
		time.Sleep(9 * time.Second)
		r.calls(20, Failure)
		r.want(Closed)
		time.Sleep(time.Second)
		r.calls(1, Failure)
		r.want(Open)
	})
}

func TestProbesCloseOrReopen(t *testing.T) {
	run(t, func(r rig) {
		r.Trip()
		time.Sleep(5*time.Second - 1)
		r.wantRefusal()
		time.Sleep(time.Nanosecond)
		r.calls(1, Success)
		r.calls(1, Failure)
		r.wantRefusal()
		time.Sleep(5 * time.Second)
		r.calls(3, Neutral)
		r.calls(1, Success)
		r.want(HalfOpen)
		r.calls(1, Success)
		r.want(Closed)
	})
}

func TestLostProbesAreReplacedAndLateResultsIgnored(t *testing.T) {
	run(t, func(r rig) {
		early := r.pass()
		r.Trip()
		time.Sleep(5 * time.Second)
		lost, _ := r.pass(), r.pass()
		r.wantRefusal()
		time.Sleep(time.Second)
		r.calls(1, Success)
		early.Report(Failure)
		lost.Report(Failure)
		r.want(HalfOpen)
		r.calls(1, Success)
		r.want(Closed)
	})
}

func TestARuleIsMetExactlyAndByAnyCall(t *testing.T) {
	runWith(t, Options{ErrorRatio: 0.07, MinCalls: 100}, func(r rig) {
		r.calls(7, Failure)
		r.calls(92, Success)
		r.want(Closed)
		r.calls(1, Success)
		r.want(Open)
	})
}

func TestErrorCount(t *testing.T) {
	runWith(t, Options{ErrorCount: 3}, func(r rig) {
		r.calls(2, Failure)
		time.Sleep(11 * time.Second)
		r.calls(2, Failure)
		r.want(Closed)
		r.calls(1, Failure)
		r.want(Open)
	})
	runWith(t, Options{ErrorCount: 3, MinCalls: 5}, func(r rig) {
		r.calls(4, Failure)
		r.want(Closed)
		r.calls(1, Success)
		r.want(Open)
	})
}

func TestSlowCallsAndSlowProbes(t *testing.T) {
	runWith(t, Options{SlowRatio: 0.5, SlowAfter: time.Second, MinCalls: 4, Probes: 1}, func(r rig) {
		slow := func() {
			pass := r.pass()
			time.Sleep(time.Second)
			pass.Report(Success)
		}
		r.calls(2, Failure)
		slow()
		r.want(Closed)
		slow()
		r.want(Open)
		time.Sleep(5 * time.Second)
		slow()
		r.want(Open)
		time.Sleep(5 * time.Second)
		pass := r.pass()
		time.Sleep(2 * time.Second)
		pass.ReportTook(Success, time.Millisecond)
		r.want(Closed)
	})
}

func TestDoJudgesCalls(t *testing.T) {
	runWith(t, Options{ErrorCount: 2}, func(r rig) {
		cancelled, cancel := context.WithCancel(r.Context())
		cancel()
		for range 100 {
			_ = r.Do(cancelled, func(ctx context.Context) error { return ctx.Err() })
		}
		late, cancel := context.WithTimeout(r.Context(), 0)
		defer cancel()
		_ = r.Do(late, func(ctx context.Context) error { return ctx.Err() })
		r.want(Closed)
		func() {
			defer func() { _ = recover() }()
			_ = r.Do(r.Context(), func(context.Context) error { panic("in the call") })
		}()
		if err := r.Do(r.Context(), nil); !errors.Is(err, ErrOpen) || r.RetryAfter() != 5*time.Second {
			r.Fatal(err, r.RetryAfter())
		}
	})
}

func TestAForceHoldsForItsTime(t *testing.T) {
	var changes []State
	runWith(t, Options{ErrorCount: 1, Probes: 1, OnChange: func(s State) { changes = append(changes, s) }}, func(r rig) {
		early := r.pass()
		r.Force(Closed, time.Minute)
		early.Report(Failure)
		r.calls(20, Failure)
		r.Trip()
		r.want(Closed)
		time.Sleep(time.Minute)
		r.calls(1, Failure)
		r.want(Open)
		r.Force(Closed, 0)
		r.wantRefusal()

		r.Force(Open, time.Hour)
		time.Sleep(time.Minute)
		r.wantRefusal()
		r.Force(Open, 0)
		r.calls(1, Success)
		if !reflect.DeepEqual(changes, []State{Open, HalfOpen, Closed}) {
			r.Fatal(changes)
		}
	})
}

func TestOnlyProbesPassUnderContention(t *testing.T) {
	run(t, func(r rig) {
		r.Trip()
		time.Sleep(5 * time.Second)
		var passed atomic.Int64
		var callers sync.WaitGroup
		for range 100 {
			callers.Go(func() {
				if _, ok := r.Allow(); ok {
					passed.Add(1)
				}
			})
		}
		callers.Wait()
		if passed.Load() != 2 {
			r.Fatal(passed.Load())
		}
	})
}

func TestFaultyOptions(t *testing.T) {
	for _, o := range []Options{{ErrorRatio: 50}, {ErrorRatio: math.NaN()}, {SlowRatio: 0.5}, {SlowAfter: time.Second}, {Probes: -1}, {Window: -1}} {
		if _, err := New(o); err == nil {
			t.Errorf("%+v is accepted", o)
		}
	}
}

func TestACallAllocatesNothing(t *testing.T) {
	b, _ := New(Options{SlowRatio: 0.5, SlowAfter: time.Hour})
	if n := testing.AllocsPerRun(100, func() { _ = b.Do(t.Context(), func(context.Context) error { return nil }) }); n > 0 {
		t.Fatal(n)
	}
}
