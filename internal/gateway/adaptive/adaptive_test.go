package adaptive

import (
	"context"
	"errors"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

const (
	ms      = time.Millisecond
	timeout = time.Second
)

// upstream takes a call that costs that many times the mean, at that time.
type upstream func(ctx context.Context, cost float64, at time.Duration)

func pause(ctx context.Context, cost float64, mean time.Duration) {
	select {
	case <-time.After(time.Duration(cost * float64(mean))):
	case <-ctx.Done():
	}
}

func workers(n int, mean func(at time.Duration) time.Duration) upstream {
	busy := make(chan struct{}, n)
	return func(ctx context.Context, cost float64, at time.Duration) {
		select {
		case busy <- struct{}{}:
			pause(ctx, cost, mean(at))
			<-busy
		case <-ctx.Done():
		}
	}
}

func always(mean time.Duration) func(time.Duration) time.Duration {
	return func(time.Duration) time.Duration { return mean }
}

func from(when, before, after time.Duration) func(time.Duration) time.Duration {
	return func(at time.Duration) time.Duration {
		if at < when {
			return before
		}
		return after
	}
}

// tally is by priority, for the calls that came in the time that counts.
type tally struct {
	offered, served, shed [2]atomic.Int64
	latency               atomic.Int64
}

type trial struct {
	// rate is of calls a second, of which one in twenty has a high priority.
	rate          func(at time.Duration) float64
	varied        bool
	count, finish time.Duration
}

func (r trial) run(l *Limiter, serve upstream) *tally {
	var calls sync.WaitGroup
	t, random, start := &tally{}, rand.New(rand.NewPCG(1, 2)), time.Now()
	for at := time.Duration(0); at < r.finish; at = time.Since(start) {
		cost, high, into := 1.0, random.IntN(20)/19, t
		if r.varied {
			cost = random.ExpFloat64()
		}
		if at < r.count {
			into = &tally{}
		}
		calls.Go(func() {
			into.offered[high].Add(1)
			permit, err := l.Acquire(context.Background(), 5*high, time.Now().Add(2*l.maxWait))
			if err != nil {
				into.shed[high].Add(1)
				return
			}
			ctx, cancel := context.WithTimeout(context.Background(), timeout)
			defer cancel()
			sent := time.Now()
			serve(ctx, cost, at)
			if ctx.Err() != nil {
				permit.End(TimedOut, timeout)
				return
			}
			permit.End(Completed, time.Since(sent))
			into.served[high].Add(1)
			into.latency.Add(int64(time.Since(start) - at))
		})
		time.Sleep(time.Duration(random.ExpFloat64() / r.rate(at) * float64(time.Second)))
	}
	calls.Wait()
	return t
}

func steady(rate float64) func(time.Duration) float64 {
	return func(time.Duration) float64 { return rate }
}

func TestOverloadKeepsGoodputAndPriority(t *testing.T) {
	const s = time.Second
	for name, c := range map[string]struct {
		trial
		upstream func() upstream
		capacity float64
		least    float64
	}{
		"tenfold":      {trial{steady(2000), false, 5 * s, 25 * s}, func() upstream { return workers(10, always(50*ms)) }, 200, 0.95},
		"varied calls": {trial{steady(2000), true, 5 * s, 25 * s}, func() upstream { return workers(10, always(50*ms)) }, 200, 0.85},
		"many workers": {trial{steady(4000), false, 8 * s, 20 * s}, func() upstream { return workers(100, always(100*ms)) }, 1000, 0.9},
		"one worker":   {trial{steady(500), true, 20 * s, 50 * s}, func() upstream { return workers(1, always(20*ms)) }, 50, 0.85},
		"a slow rise":  {trial{func(at time.Duration) float64 { return 100 + 10*at.Seconds() }, true, 20 * s, 40 * s}, func() upstream { return workers(10, always(50*ms)) }, 200, 0.85},
		"slower later": {trial{steady(1000), false, 15 * s, 30 * s}, func() upstream { return workers(10, from(8*s, 50*ms, 100*ms)) }, 100, 0.9},
		"faster later": {trial{steady(2000), false, 15 * s, 30 * s}, func() upstream { return workers(10, from(8*s, 100*ms, 50*ms)) }, 200, 0.9},
		"thrashing": {trial{steady(2000), false, 8 * s, 25 * s}, func() upstream {
			var busy atomic.Int64
			return func(ctx context.Context, _ float64, _ time.Duration) {
				over := max(float64(busy.Add(1))/10, 1)
				defer busy.Add(-1)
				pause(ctx, over*over, 50*ms)
			}
		}, 200, 0.7},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				got := c.run(New(timeout/2), c.upstream())
				served := got.served[0].Load() + got.served[1].Load()
				share, latency := float64(served)/(c.finish-c.count).Seconds()/c.capacity, time.Duration(got.latency.Load()/max(served, 1))
				high := float64(got.served[1].Load()) / float64(got.offered[1].Load())
				t.Logf("goodput %.2f, latency %v, high priority %.2f", share, latency, high)
				if share < c.least || latency > 300*ms || high < 0.85 {
					t.Fail()
				}
			})
		})
	}
}

func TestAHealthyUpstreamLosesNoCall(t *testing.T) {
	const s = time.Second
	burst := func(at time.Duration) float64 { return map[bool]float64{true: 20000, false: 100}[at%(3*s) > 2950*ms] }
	for name, c := range map[string]struct {
		trial
		mean func(time.Duration) time.Duration
	}{
		"many at once":            {trial{steady(3000), true, 0, 5 * s}, always(50 * ms)},
		"bursts":                  {trial{burst, true, 0, 20 * s}, always(50 * ms)},
		"suddenly slower":         {trial{steady(1000), false, 0, 10 * s}, from(3*s, 10*ms, 500*ms)},
		"a burst of slow calls":   {trial{burst, false, 0, 10 * s}, from(2950*ms, ms, 500*ms)},
		"slower little by little": {trial{steady(500), false, 0, 30 * s}, func(at time.Duration) time.Duration { return 10*ms + at/100 }},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			synctest.Test(t, func(t *testing.T) {
				if got := c.run(New(timeout/2), workers(1e6, c.mean)); got.shed[0].Load()+got.shed[1].Load() > 0 {
					t.Errorf("%d of %d were shed", got.shed[0].Load(), got.offered[0].Load())
				}
			})
		})
	}
}

func TestTheLimitIsLiftedAndLeavingFreesAPlace(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, serve := New(timeout/2), workers(10, always(50*ms))
		trial{steady(2000), false, 0, 3 * time.Second}.run(l, serve)
		limit, _ := l.Status()
		var held []Permit
		for range limit {
			p, _ := l.Acquire(t.Context(), 0, time.Now().Add(timeout))
			held = append(held, p)
		}
		ctx, cancel := context.WithTimeout(t.Context(), ms)
		defer cancel()
		if _, err := l.Acquire(ctx, 9, time.Now().Add(timeout)); limit == 0 || !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("at a limit of %d: %v", limit, err)
		}
		if _, err := l.Acquire(t.Context(), 9, time.Now().Add(timeout)); !errors.Is(err, ErrShed) {
			t.Fatal(err)
		}
		for _, p := range held {
			p.End(Unmeasured, 0)
		}
		trial{steady(30), false, 0, 15 * time.Second}.run(l, serve)
		if limit, inFlight := l.Status(); limit != 0 || inFlight != 0 || l.waiting != 0 {
			t.Errorf("the limit is %d, with %d in flight and %d waiting", limit, inFlight, l.waiting)
		}
	})
}

func TestBurstsThatFitInTheWaitLoseNothingAndLeaveNoLimit(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, serve := New(5*time.Second), workers(1, always(4*ms))
		for range 3 {
			got := trial{steady(100_000), false, 0, 2 * ms}.run(l, serve)
			if limit, _ := l.Status(); limit == 0 || got.shed[0].Load()+got.shed[1].Load() > 0 {
				t.Fatalf("%d were shed, at a limit of %d", got.shed[0].Load(), limit)
			}
		}
		time.Sleep(liftAfter + ms)
		if limit, _ := l.Status(); limit != 0 {
			t.Fatal(limit)
		}
	})
}
