package engine

import (
	"context"
	"errors"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/testenv"
)

// flaky is a shared store that fails on demand, for tests in fake time. e2e/faults has real ones.
type flaky struct {
	store.Store
	health atomic.Pointer[store.Health]
	calls  atomic.Int64
	// silent makes a step wait for its context, or the timeout.
	silent atomic.Bool
	// losesReplies makes a step that changes something time out after it was applied.
	losesReplies atomic.Bool
}

var (
	errRefused = store.NotApplied(errors.New("refused"))
	errLate    = errors.New("timed out")
)

func (f *flaky) Health() *store.Health            { return f.health.Load() }
func (f *flaky) Returned(*store.Charge) time.Time { return f.Health().Returned }
func (f *flaky) RouteOf(*store.Step) store.Route  { return 0 }
func (f *flaky) Timeout() time.Duration           { return 100 * time.Millisecond }

func (f *flaky) Apply(ctx context.Context, step *store.Step) error {
	f.calls.Add(1)
	if f.silent.Load() {
		ctx, cancel := context.WithTimeout(ctx, f.Timeout())
		defer cancel()
		<-ctx.Done()
		return errLate
	}
	if err := f.Health().Down; err != nil {
		return err
	}
	err := f.Store.Apply(ctx, step)
	if f.losesReplies.Load() && step.Charges[0].Mode != store.Peek {
		return errLate
	}
	return err
}

func (f *flaky) ApplyEach(ctx context.Context, steps []*store.Step) {
	for _, step := range steps {
		step.Err = f.Apply(ctx, step)
	}
}

// fail with nil ends the outage.
func (f *flaky) fail(err error) {
	next := *f.Health()
	next.Down = err
	if err == nil {
		next.Returned = time.Now()
	}
	f.health.Store(&next)
}

// fleet is four engines on a flaky store. Fake time starts at a midnight.
type fleet struct {
	*rig
	store  *flaky
	events chan event.Event
}

func inFleet(t *testing.T, limits string, ramp time.Duration, test func(fleet)) {
	synctest.Test(t, func(t *testing.T) {
		f := fleet{&rig{T: t}, &flaky{Store: closing[*memory.Store](t)(memory.Open(memory.Options{}))}, make(chan event.Event, 1000)}
		f.store.health.Store(&store.Health{Nodes: 4, Known: true})
		events := event.NewSink(func(e event.Event) { f.events <- e })
		t.Cleanup(events.Close)
		for range 4 {
			f.engines = append(f.engines, start(t, Options{Store: f.store, Policy: parse(t, limits), Fleet: Fleet{Ramp: ramp}, Events: events, HotKeys: true}))
		}
		test(f)
	})
}

// ask is decide for an answer that may be degraded.
func (f fleet) ask(e *Engine, request decision.Request) decision.Decision {
	call := &Call{Request: request}
	testenv.Equal(f, "error", e.Decide(f.Context(), call), nil)
	return call.Decision
}

// offer spreads n requests over the engines and the span, and counts those that pass.
func (f fleet) offer(n int, span time.Duration, request decision.Request) (admitted int) {
	for range n {
		if f.ask(f.engine(), request).Allowed {
			admitted++
		}
		time.Sleep(span / time.Duration(n))
	}
	return admitted
}

func within(t testing.TB, what string, got, least, most int) {
	t.Helper()
	if got < least || got > most {
		t.Errorf("%s: got %d, want %d to %d", what, got, least, most)
	}
}
