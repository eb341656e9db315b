package breaker

import (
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
