package jobs

import (
	"context"
	"fmt"
	"math/rand/v2"
	"runtime/debug"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/queue/broker"
)

const (
	// markAfter is how long a job runs before the worker records in the broker that it is running,
	// for other processes to see. Quick jobs thus need no such write.
	markAfter = 100 * time.Millisecond
	// maxRetryAfter caps an Outcome's RetryAfter.
	maxRetryAfter = time.Hour
	// maxFault is the most bytes of an error's text that are stored.
	maxFault = 500
	// untriedPause is how long a worker starts no job after an attempt that could not be made.
	untriedPause = 100 * time.Millisecond
)

// attempt runs a batch of jobs, or returns them to the broker if the worker must start no job now.
// A job's last retry gets a call of its own, so that it does not die because of another job's
// failure.
func (w *worker) attempt(batch []*takenJob) {
	var together []*takenJob
	var calls [][]*takenJob
	for _, t := range batch {
		if t.failed.attempts > 0 && int(t.failed.attempts)+1 >= w.Attempts {
			calls = append(calls, []*takenJob{t})
		} else {
			together = append(together, t)
		}
	}
	for _, some := range append(calls, together) {
		if w.isHeld() {
			returnToBroker(some)
			continue
		}
		some = slices.DeleteFunc(some, func(t *takenJob) bool { return !w.shouldRun(t) })
		if len(some) > 0 {
			w.call(some)
		}
	}
}

// call calls the handler once with the batch, and starts storing each job's outcome.
func (w *worker) call(batch []*takenJob) {
	list := make([]Job, len(batch))
	until := time.Now().Add(w.Timeout)
	for i, t := range batch {
		// The handler's key is the same if one request was stored twice, but differs for a later
		// request that reuses the idempotency key with other content.
		key := digestOf(t.key[:], t.content[:])
		if !t.isKeyed() {
			key = digestOf(t.token[:])
		}
		list[i] = Job{Key: key.String(), Body: t.body, Attempt: int(t.failed.attempts) + 1, Accepted: t.accepted}
		w.running.Store(t.token, list[i].Attempt)
	}
	ctx, cancel := context.WithDeadline(w.grace, until)
	defer cancel()
	marking := time.AfterFunc(markAfter, func() { w.markRunning(ctx, batch, until) })
	defer marking.Stop()
	outcomes := w.handle(ctx, list)
	for i := range outcomes {
		outcome := &outcomes[i]
		outcome.RetryAfter = min(outcome.RetryAfter, maxRetryAfter)
		if outcome.Err != nil && w.grace.Err() != nil {
			outcome.IsUntried = true // The worker's shutdown is not the job's fault.
		}
		if outcome.IsUntried && outcome.RetryAfter <= 0 {
			w.restUntil.Store(time.Now().Add(untriedPause).UnixMilli())
		}
	}
	if wait := w.refusals.record(batch, outcomes, w.snapshot.Load().pauseRevision, time.Now()); wait > 0 {
		w.hold(w.grace, wait)
	}
	for i, outcome := range outcomes {
		w.settle(batch[i], func() { w.storeOutcome(batch[i], outcome) })
	}
}

// markRunning records in the broker that each job is running. The records are valid up to the time
// until.
func (w *worker) markRunning(ctx context.Context, batch []*takenJob, until time.Time) {
	for _, t := range batch {
		if ctx.Err() == nil && w.settings.Load().Keep > 0 {
			running := note{state: Running, round: t.round, attempts: t.failed.attempts + 1, time: until}
			// If this write fails, the only harm is that other processes report the job as queued.
			_ = w.putNote(ctx, broker.Results, runningKey+t.token.String(), running)
		}
	}
}

// handle calls the handler, and turns a panic into a failure of every job in the list.
func (w *worker) handle(ctx context.Context, list []Job) (outcomes []Outcome) {
	defer func() {
		if cause := recover(); cause != nil {
			w.report(fmt.Errorf("a job's handler panicked: %v\n%s", cause, debug.Stack()))
			outcomes = make([]Outcome, len(list))
			for i := range outcomes {
				outcomes[i].Err = fmt.Errorf("panic: %v", cause)
			}
		}
	}()
	return w.Handle(ctx, list)
}

// settle runs conclude, which stores a job's outcome, in the background. It blocks while too many
// outcomes are being stored, so that jobs do not start faster than they can be settled.
func (w *worker) settle(t *takenJob, conclude func()) {
	w.settling <- struct{}{}
	w.busy.Go(func() {
		conclude()
		w.running.CompareAndDelete(t.token, int(t.failed.attempts)+1)
		<-w.settling
	})
}

// storeOutcome acts on the outcome of an attempt: it finishes the job as done or dead, or has the
// broker deliver it again later.
func (w *worker) storeOutcome(t *takenJob, o Outcome) {
	n := note{state: Done, round: t.round, attempts: t.failed.attempts + 1, data: o.Answer}
	if len(o.Answer) > MaxBody {
		w.report(fmt.Errorf("an answer of %d bytes is not kept, since the most is %d", len(o.Answer), MaxBody))
		n.data = nil
	}
	if o.Err != nil {
		n.fault = o.Err.Error()
		n.fault = strings.ToValidUTF8(n.fault[:min(len(n.fault), maxFault)], "")
	}
	switch {
	case o.IsUntried:
		w.running.Delete(t.token)
		t.Retry(max(o.RetryAfter, 0))
	case o.Err == nil:
		w.finish(t, n)
	case o.IsPermanent || int(n.attempts) >= w.Attempts:
		n.state = Dead
		n.reason = Failed
		w.finish(t, n)
	default:
		wait := min(max(w.backoff(n.attempts), o.RetryAfter), time.Until(t.deadline))
		n.state = Queued
		n.time = time.Now().Add(wait)
		n.data = nil
		w.persist(broker.Keys, failedKey+t.token.String(), n)
		t.Retry(max(time.Until(n.time), 0))
	}
}

// backoff returns the wait before the next attempt. The wait doubles with each failure, up to
// MaxBackoff, and up to half of it is then taken off at random.
func (w *worker) backoff(failures int64) time.Duration {
	wait := w.Backoff
	for ; failures > 1 && wait < w.MaxBackoff; failures-- {
		wait += min(wait, w.MaxBackoff-wait)
	}
	return wait - rand.N(wait/2+1)
}

// finish stores the final result of a job that is done or dead, and then acknowledges the job. In
// that order, a crash may repeat a job but never loses one. finish blocks on the broker.
func (w *worker) finish(t *takenJob, n note) {
	n.round = t.round
	n.time = time.Now()
	death := n
	if n.state == Dead {
		death.data = t.encode()
	}
	isStored := true
	if n.state == Dead {
		isStored = w.persist(broker.Dead, t.token.String(), death)
	}
	if isStored && w.settings.Load().Keep >= 0 {
		isStored = w.persist(broker.Results, finalKey+t.token.String(), n)
	}
	if !isStored {
		t.Retry(0)
		return
	}
	w.ack(t)
	if n.state == Dead && w.OnDead != nil {
		w.OnDead(n.status())
	}
}

// ack removes the job from the FIFO queue, and from the depth that this process counts.
func (w *worker) ack(t *takenJob) {
	t.Ack()
	w.gauge.noteSettled()
}

// persist writes n to one of the broker's tables and syncs it, retrying until that succeeds or the
// worker's grace period ends. It reports whether n was stored.
func (w *worker) persist(table broker.TableName, key string, n note) bool {
	put := func(ctx context.Context, _ *snapshot) error { return w.putSynced(ctx, table, key, n) }
	for {
		err := w.withBroker(w.grace, put)
		if err == nil {
			return true
		}
		if w.snapshot.Load().err == nil {
			w.report(err)
		}
		if sleep.For(w.grace, pollEvery) != nil {
			return false
		}
	}
}
