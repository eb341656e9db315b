// Package faults breaks real Redis servers under limiters that are in use. Its
// tests run one at a time, since they count the process's goroutines and memory.
package faults

import (
	"fmt"
	"log/slog"
	"runtime"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

const (
	nodes   = 3
	callers = 24
	// keys are enough to reach every shard.
	keys = 16
	// Nothing refills in a test's time, so allowance is all that a key ever gets.
	allowance = 60
	timeout   = 250 * time.Millisecond
)

var modes = []string{"open", "closed", "local"}

func policyOfModes() (limits string) {
	for _, mode := range modes {
		limits += fmt.Sprintf("{name: %s, match: {mode: %[1]s}, per: key, rate: %d/365day, algorithm: token_bucket, on_store_failure: %[1]s},", mode, allowance)
	}
	return limits
}

func newLimiter(t *testing.T, limits string, config weir.Config) *weir.Limiter {
	t.Helper()
	var err error
	config.Policy, err = weir.ParsePolicy([]byte("{baseline: none, limits: [" + limits + "]}"))
	if err != nil {
		t.Fatal(err)
	}
	if config.Logger == nil {
		config.Logger = slog.New(slog.DiscardHandler)
	}
	limiter, err := weir.New(config)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = limiter.Close() })
	return limiter
}

func ask(t *testing.T, limiter *weir.Limiter, request weir.Request) weir.Decision {
	d, err := limiter.Allow(t.Context(), request)
	if err != nil {
		t.Error(err)
	}
	return d
}

// inBackground repeats the work on each caller until the result is called.
func inBackground(t *testing.T, callers int, work func(caller int)) (stop func()) {
	var stopped atomic.Bool
	var running sync.WaitGroup
	for caller := range callers {
		running.Go(func() {
			for !stopped.Load() {
				work(caller)
			}
		})
	}
	stop = func() { stopped.Store(true); running.Wait() }
	t.Cleanup(stop)
	return stop
}

// fleet is limiters under load, with a limit of each failure mode.
type fleet struct {
	*testing.T
	limiters        []*weir.Limiter
	stop            func()
	calls, degraded atomic.Int64
	slowest         atomic.Int64
	// Admissions by mode and key.
	exact, emergency [3][keys]atomic.Int64
}

func startFleet(t *testing.T, url string) *fleet {
	f := &fleet{T: t}
	for range nodes {
		f.limiters = append(f.limiters, newLimiter(t, policyOfModes(), weir.Config{Store: url, StoreTimeout: timeout, Nodes: nodes, RecoveryRamp: -1}))
	}
	f.awaitExactness()
	f.stop = inBackground(t, callers, f.call)
	f.serve(allowance / 4)
	return f
}

func request(mode int, key any) weir.Request {
	return weir.Request{Attrs: weir.Attrs{"mode", modes[mode], "key", fmt.Sprint(key)}}
}

func (f *fleet) call(caller int) {
	n := int(f.calls.Add(1))
	mode, key, start := n%3, n/3%keys, time.Now()
	d := ask(f.T, f.limiters[caller%nodes], request(mode, key))
	if took := int64(time.Since(start)); took > f.slowest.Load() {
		f.slowest.Store(took)
	}
	answer := string(d.Reason)
	switch {
	case d.Allowed && d.Degraded:
		f.emergency[mode][key].Add(1)
	case d.Allowed:
		f.exact[mode][key].Add(1)
	}
	if d.Degraded && answer != "overloaded" { // which a starved machine truly is
		f.degraded.Add(1)
		answer = modes[mode] + " " + answer
	}
	switch answer {
	case "ok", "limit_exceeded", "overloaded", "open ok", "closed store_unavailable", "local ok", "local limit_exceeded":
	default:
		f.Errorf("an answer is %s", answer)
	}
	time.Sleep(2 * time.Millisecond)
}

// serve waits until each key has been asked for that many more times.
func (f *fleet) serve(each int64) {
	f.Helper()
	until := f.calls.Load() + each*3*keys
	testenv.Eventually(f, "calls", func() bool { return f.calls.Load() >= until })
}

func (f *fleet) awaitOutage() {
	f.Helper()
	until := f.degraded.Load() + 3*keys*allowance/3
	testenv.Eventually(f, "degraded answers", func() bool { return f.degraded.Load() >= until })
}

func (f *fleet) awaitExactness() {
	f.Helper()
	testenv.Eventually(f, "every node to reach every shard", func() bool {
		for n := range nodes * 200 {
			peek := request(1, n/nodes)
			peek.Peek = true
			if ask(f.T, f.limiters[n%nodes], peek).Degraded {
				return false
			}
		}
		return true
	})
}

// audit takes how many charges of a key the store may have lost.
func (f *fleet) audit(lost int64) {
	f.Helper()
	f.awaitExactness()
	f.serve(allowance)
	f.stop()
	for mode, name := range modes {
		var emergencies int64
		for key := range keys {
			exact, emergency := f.exact[mode][key].Load(), f.emergency[mode][key].Load()
			emergencies += emergency
			if exact > allowance+lost || name == "local" && emergency > allowance {
				f.Errorf("key %d of %s: %d admitted by the store and %d without it, of %d", key, name, exact, emergency, allowance)
			}
		}
		if name != "closed" && emergencies == 0 && f.degraded.Load() > 0 {
			f.Errorf("%s admitted nothing in the outage", name)
		}
	}
	// This only shows that nothing hangs. The benchmarks time it.
	if slowest := time.Duration(f.slowest.Load()); slowest > 10*timeout {
		f.Errorf("a call took %v", slowest)
	}
	testenv.Eventually(f, "a new key to get exactly its allowance", func() bool {
		key, admitted := time.Now(), 0
		for n := range 2 * allowance {
			d := ask(f.T, f.limiters[n%nodes], request(0, key))
			if d.Degraded {
				return false
			}
			if d.Allowed {
				admitted++
			}
		}
		if admitted != allowance {
			f.Errorf("a new key got %d", admitted)
		}
		return true
	})
}

type footprint struct{ goroutines, bytes int }

func measure() footprint {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC()
	runtime.ReadMemStats(&stats)
	return footprint{runtime.NumGoroutine(), int(stats.HeapAlloc)}
}

// wantFlat allows for connections and probes, which do not grow with the calls.
func (before footprint) wantFlat(t *testing.T, when string, goroutines, megabytes int) {
	t.Helper()
	now := measure()
	t.Logf("%s: %+v, from %+v", when, now, before)
	if now.goroutines > before.goroutines+goroutines || now.bytes > before.bytes+megabytes<<20 {
		t.Errorf("%s: %+v has grown from %+v", when, now, before)
	}
}
