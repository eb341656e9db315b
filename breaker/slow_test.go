package breaker_test

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/breaker"
)

func TestACallCountsAsSlowBeforeItEnds(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		b, _ := breaker.New(breaker.Options{SlowRatio: 1, SlowAfter: time.Second, MinCalls: 2})
		for range 2 {
			go func() {
				_ = b.Do(t.Context(), func(ctx context.Context) error { <-ctx.Done(); return ctx.Err() })
			}()
		}
		for _, want := range []breaker.State{breaker.Closed, breaker.Open} {
			time.Sleep(600 * time.Millisecond)
			if b.State() != want {
				t.Errorf("the breaker is %v, not %v", b.State(), want)
			}
		}
	})
}

func TestASlowCallThatThenFailsIsOneCall(t *testing.T) {
	b, _ := breaker.New(breaker.Options{ErrorRatio: 1, SlowRatio: 1, SlowAfter: time.Hour, MinCalls: 2})
	pass, _ := b.Allow()
	pass.MarkSlow().MarkSlow().ReportTook(breaker.Failure, time.Hour)
	if b.State() != breaker.Closed {
		t.Fatal("one call was counted as two")
	}
	pass, _ = b.Allow()
	pass.Report(breaker.Failure)
	if b.State() != breaker.Open {
		t.Error("the slow call's failure was not counted")
	}
}
