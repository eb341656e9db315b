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
	// senders is the number of goroutines that send a lane's batches. Two keep Redis busy with one
	// batch while the node handles another.
	senders = 2
	// probePause is the time between probes of a lane that is down.
	probePause = 100 * time.Millisecond
)

// lane carries the steps that can share a script call: all steps on a single server, or the steps
// of one tag on a Cluster. Each lane has its own circuit breaker, so it fails and recovers
// independently.
type lane struct {
	store   *Store
	number  int
	queue   queue
	breaker *breaker.Breaker
	keeper  *keeper
	// cause is the last failure, marked as not applied.
	cause atomic.Pointer[error]
	// calls is the context of the lane's script calls. It is cancelled and replaced when the lane
	// goes down, so that no sender stays on a dead connection.
	calls atomic.Pointer[lifetime]
	// probeRequested asks watch to probe the lane.
	probeRequested chan struct{}
	// returned is when the lane last recovered from an outage, or nil.
	returned atomic.Pointer[time.Time]
}

// lifetime is a context together with the function that cancels it.
type lifetime struct {
	context.Context
	end context.CancelFunc
}

func newLifetime() *lifetime {
	ctx, end := context.WithCancel(context.Background())
	return &lifetime{ctx, end}
}

func newLane(s *Store, number, lanes int) *lane {
	l := &lane{store: s, number: number, probeRequested: make(chan struct{}, 1)}
	l.queue.timeout = s.timeout
	l.queue.maxWaiting = max(maxQueued/lanes, 64)
	l.queue.arrived.L = &l.queue.mu
	l.queue.onSilence = func(b *batch) { l.fail(b.pass, errTimeout) }
	l.queue.admit = l.admit
	l.queue.onOverdue = l.sendOverdue
	l.breaker, _ = breaker.New(breaker.Options{ // New cannot fail with these options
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

// downError returns the cause if the lane is known to be down, and otherwise nil.
func (l *lane) downError() error {
	if l.breaker.State() == breaker.Closed {
		return nil
	}
	return *l.cause.Load()
}

// submit applies the steps in one batch, and blocks until they have results or have failed.
func (l *lane) submit(ctx context.Context, steps ...*store.Step) error {
	if err := l.downError(); err != nil {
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

// submitWhenReady submits the steps until the script accepts them or the timeout from began has
// passed. Steps with budgets first wait, for up to half the timeout, until budgets can be charged
// again. Other steps were refused only because they shared a batch with budgets, and are retried at
// once.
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

// changed is called when the lane's circuit breaker changes state.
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

// fail reports a failed call to the circuit breaker, and asks for a probe.
func (l *lane) fail(pass breaker.Pass, err error) {
	l.setCause(err)
	pass.Report(breaker.Failure)
	l.requestProbe()
}

// requestProbe asks watch to probe the lane. It does not block.
func (l *lane) requestProbe() {
	select {
	case l.probeRequested <- struct{}{}:
	default:
	}
}

// admit refuses a batch while the lane is down, so that only probes wait on a Redis that has
// failed. Otherwise it sets b.pass, through which the batch's result is reported to the circuit
// breaker.
func (l *lane) admit(b *batch) error {
	err := l.downError()
	if err == nil {
		b.pass, _ = l.breaker.Allow()
	}
	return err
}

// sendBatches is a sender's loop. It returns when the queue is closed.
func (l *lane) sendBatches() {
	e := newEncoder(l.store.namespace)
	for b := l.queue.next(nil); b != nil; b = l.queue.next(b) {
		l.send(e, b)
	}
}

// sendOverdue sends a batch that could not wait for a sender, in a goroutine of its own.
func (l *lane) sendOverdue(b *batch) {
	l.store.running.Go(func() {
		l.send(newEncoder(l.store.namespace), b)
		l.queue.finishOverdue(b)
	})
}

// send runs one batch, completes it, and reports the result to the circuit breaker.
func (l *lane) send(e *encoder, b *batch) {
	err := l.store.send(l.calls.Load(), l.keeper, e, b)
	why, isRefused := errors.AsType[refusal](err)
	switch {
	case errors.Is(err, context.Canceled):
		b.complete(errTimeout)
	case isRefused:
		l.keeper.refused(why, e.epoch)
		if b.complete(refusedBatch{err, b.created}) {
			b.pass.Report(breaker.Success)
		}
	case !b.complete(err):
		// The batch has already timed out.
	case err == nil:
		b.pass.Report(breaker.Success)
	default:
		l.fail(b.pass, err)
	}
}

// watch probes the lane after a failure, and marks the lane down only if the probe fails too, so
// that one slow call is no outage. It then keeps probing until the lane recovers.
func (l *lane) watch(stop context.Context) {
	e := newEncoder(l.store.namespace)
	for {
		var again <-chan time.Time
		if l.downError() != nil {
			again = time.After(probePause / 2)
		}
		select {
		case <-stop.Done():
			return
		case <-l.probeRequested:
		case <-again:
		}
		pass, ok := l.breaker.Allow()
		if !ok {
			continue
		}
		err := l.probe(stop, e, l.store.timeout, l.markDown)
		if err != nil && stop.Err() == nil {
			l.markDown(err)
		} else {
			pass.Report(breaker.Success)
		}
	}
}

// markDown opens the lane's circuit breaker with that cause.
func (l *lane) markDown(cause error) {
	l.setCause(cause)
	l.breaker.Trip()
}

// probe tests the lane with a write, since a Redis that is full or read-only still serves reads. A
// dial ignores its context, so probe calls onSilence as soon as it times out, which may be before
// it returns.
func (l *lane) probe(ctx context.Context, e *encoder, patience time.Duration, onSilence func(error)) error {
	ctx, cancel := context.WithCancelCause(ctx)
	watched := make(chan struct{})
	defer func() {
		cancel(nil)
		<-watched
	}()
	go func() {
		defer close(watched)
		for start := time.Now(); ; {
			due := time.Now().Add(patience)
			if sleep.For(ctx, patience) != nil {
				return
			}
			lag := lagSince(due)
			if isSilent(time.Since(start), lag, patience) && ctx.Err() == nil {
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

// probeStep returns the step that a probe applies. The step spans two Cluster hash tags if the lane
// has several, so that it fails on a Cluster that was configured as a single server.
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
