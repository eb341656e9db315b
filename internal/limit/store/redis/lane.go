package redis

import (
	"context"
	"errors"
	"strconv"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/base/redisconn"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// senders keeps Redis busy with one batch while the node handles another.
	senders = 2
	// probePause is the time between probes of a lane that is down.
	probePause = 100 * time.Millisecond
)

// lane carries the steps that can share a script call: all of them, or on a
// Cluster those of one tag. It fails and recovers by itself.
type lane struct {
	store   *Store
	number  int
	queue   queue
	breaker *breaker.Breaker
	keeper  *keeper
	// cause is the last failure, marked as not applied.
	cause atomic.Pointer[error]
	// calls is ended when the lane goes down, so that no sender stays on a dead connection.
	calls   atomic.Pointer[lifetime]
	suspect chan struct{}
	// returned is when it last came back, or nil.
	returned atomic.Pointer[time.Time]
}

type lifetime struct {
	context.Context
	end context.CancelFunc
}

func newLifetime() *lifetime {
	ctx, end := context.WithCancel(context.Background())
	return &lifetime{ctx, end}
}

func newLane(s *Store, number, lanes int) *lane {
	l := &lane{store: s, number: number, suspect: make(chan struct{}, 1)}
	l.queue.timeout = s.timeout
	l.queue.most = max(maxQueued/lanes, 64)
	l.queue.arrived.L = &l.queue.mu
	l.queue.onSilence = func(b *batch) { l.fail(b.pass, errTimeout) }
	l.queue.admit = l.admit
	l.queue.onHurry = l.sendHurried
	l.breaker, _ = breaker.New(breaker.Options{ // these are valid
		ErrorRatio:   0.5,
		MinCalls:     20,
		Window:       time.Second,
		OpenFor:      probePause,
		Probes:       2,
		ProbeTimeout: redisconn.StuckAfter,
		OnChange:     l.changed,
	})
	l.calls.Store(newLifetime())
	l.setCause(errTimeout)
	return l
}

func (l *lane) setCause(err error) { l.cause.Store(new(store.NotApplied(err))) }

// refusal is nil unless the lane is known to be down.
func (l *lane) refusal() error {
	if l.breaker.State() == breaker.Closed {
		return nil
	}
	return *l.cause.Load()
}

func (l *lane) submit(ctx context.Context, steps ...*store.Step) error {
	if err := l.refusal(); err != nil {
		return err
	}
	if hasBudget(steps) && !l.keeper.isReady() {
		return l.submitWhenReady(ctx, steps, time.Now())
	}
	err := l.queue.submit(ctx, steps...)
	if refused, ok := err.(refusedBatch); ok { //nolint:errorlint // the queue passes it on as it is
		return l.submitWhenReady(ctx, steps, refused.created)
	}
	return err
}

// refusedBatch is the error of a batch that the script would not run, because of the budgets in it.
type refusedBatch struct {
	error
	created time.Time
}

func hasBudget(steps []*store.Step) bool {
	for _, step := range steps {
		for i := range step.Charges {
			if isBudget(&step.Charges[i]) {
				return true
			}
		}
	}
	return false
}

// submitWhenReady lets steps that have budgets wait a little for the keeper. Others were
// refused only for the company that they had, and go again at once.
func (l *lane) submitWhenReady(ctx context.Context, steps []*store.Step, began time.Time) error {
	ctx, cancel := context.WithDeadline(ctx, began.Add(l.store.timeout))
	defer cancel()
	for {
		if hasBudget(steps) {
			if err := l.keeper.await(ctx, l.store.timeout/2); err != nil {
				return store.NotApplied(err)
			}
		}
		err := l.queue.submit(ctx, steps...)
		if !errors.As(err, new(refusedBatch)) {
			return err
		}
	}
}

func (l *lane) changed(state breaker.State) {
	switch state {
	case breaker.Open:
		l.calls.Swap(newLifetime()).end()
		l.store.laneChanged(l, *l.cause.Load())
	case breaker.Closed:
		l.store.laneChanged(l, nil)
		l.keeper.wake()
	}
}

func (l *lane) fail(pass breaker.Pass, err error) {
	l.setCause(err)
	pass.Report(breaker.Failure)
	l.doubt()
}

func (l *lane) doubt() {
	select {
	case l.suspect <- struct{}{}:
	default:
	}
}

// admit leaves a lane that is down to its probes, so that no caller waits on it.
func (l *lane) admit(b *batch) error {
	err := l.refusal()
	if err == nil {
		b.pass, _ = l.breaker.Allow()
	}
	return err
}

func (l *lane) sendBatches() {
	e := newEncoder(l.store.namespace)
	for b := l.queue.next(nil); b != nil; b = l.queue.next(b) {
		l.send(e, b)
	}
}

func (l *lane) sendHurried(b *batch) {
	l.store.running.Go(func() {
		l.send(newEncoder(l.store.namespace), b)
		l.queue.landHurried(b)
	})
}

func (l *lane) send(e *encoder, b *batch) {
	err := l.store.send(l.calls.Load(), l.keeper, e, b)
	why, isRefused := errors.AsType[refusal](err)
	switch {
	case errors.Is(err, context.Canceled):
		b.settle(errTimeout)
	case isRefused:
		l.keeper.refused(why, e.epoch)
		if b.settle(refusedBatch{err, b.created}) {
			b.pass.Report(breaker.Success)
		}
	case !b.settle(err):
	case err == nil:
		b.pass.Report(breaker.Success)
	default:
		l.fail(b.pass, err)
	}
}

// watch takes the lane down when a probe confirms a failure, so that one slow
// call does not, and probes on until it is back.
func (l *lane) watch(stop context.Context) {
	e := newEncoder(l.store.namespace)
	for {
		var again <-chan time.Time
		if l.refusal() != nil {
			again = time.After(probePause / 2)
		}
		select {
		case <-stop.Done():
			return
		case <-l.suspect:
		case <-again:
		}
		if pass, ok := l.breaker.Allow(); ok {
			if err := l.probe(stop, e, l.store.timeout, l.down); err != nil && stop.Err() == nil {
				l.down(err)
			} else {
				pass.Report(breaker.Success)
			}
		}
	}
}

func (l *lane) down(cause error) {
	l.setCause(cause)
	l.breaker.Trip()
}

// probe writes, since a Redis that is full or read-only still answers reads. A
// dial ignores its context, so onSilence may hear of a timeout before probe returns.
func (l *lane) probe(ctx context.Context, e *encoder, patience time.Duration, onSilence func(error)) error {
	ctx, cancel := context.WithCancelCause(ctx)
	watched := make(chan struct{})
	defer func() { cancel(nil); <-watched }()
	go func() {
		defer close(watched)
		for start := time.Now(); ; {
			due := time.Now().Add(patience)
			if sleep.For(ctx, patience) != nil {
				return
			}
			if lag := lagSince(due); isSilent(time.Since(start), lag, patience) && ctx.Err() == nil {
				cancel(errTimeout)
				onSilence(errTimeout)
			}
		}
	}()
	b := &batch{created: time.Now()}
	step := l.probeStep()
	b.add([]*store.Step{step}, appendQueued(nil, step))
	err := l.store.send(ctx, l.keeper, e, b)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return err
}

// probeStep spans two tags where it can, which a Cluster taken for one server refuses.
func (l *lane) probeStep() *store.Step {
	c := store.Charge{
		Table: store.NewTable(store.Own, "probes", ""), Cost: 1, Mode: store.Force,
		Rule: &algorithm.Rule{Kind: algorithm.FixedWindow, Limit: 1, Period: time.Second.Microseconds()},
	}
	step := &store.Step{}
	for n := 0; len(step.Charges) < 2; n++ {
		c.Key.Set(strconv.AppendInt(nil, int64(n), 10))
		if l.store.laneOf(&c) == l.number {
			step.Charges = append(step.Charges, c)
		}
	}
	return step
}
