package redis

import (
	"context"
	"errors"
	"runtime"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// A step can time out because Redis is silent, or because the node has more work than it can do.
// Only a silent Redis may trigger a limit's failure mode. Otherwise a flood of requests would open
// every limit that fails open. This file tells the two causes apart.

// latencyHistory is what a queue remembers in order to tell a silent Redis from an overloaded node.
type latencyHistory struct {
	// slowEnded and slowTook describe the last call that took more than half the timeout.
	slowEnded time.Time
	slowTook  time.Duration
	// overloaded is when a batch last timed out because the node was overloaded.
	overloaded time.Time
}

// noteLatency records the latency of a call that has ended, if the call was slow.
func (q *queue) noteLatency(b *batch) {
	if took := time.Since(b.sent); took > q.timeout/2 {
		q.history.slowEnded = b.sent.Add(took)
		q.history.slowTook = took
	}
}

// silence returns how long Redis has kept a call waiting: the longer of the oldest call in flight,
// and the last slow call if that ended after since.
func (q *queue) silence(since time.Time) (longest time.Duration) {
	if q.history.slowEnded.After(since) {
		longest = q.history.slowTook
	}
	if len(q.inFlight) > 0 {
		longest = max(longest, time.Since(q.inFlight[0].sent))
	}
	return longest
}

// lagSince measures how far the node is behind. It returns how late a timer that was due at the
// given time ran, plus how long a goroutine then waits for a processor.
func lagSince(due time.Time) time.Duration {
	runtime.Gosched()
	return time.Since(due)
}

// isSilent reports whether Redis has been silent for more than half the timeout, beyond what the
// node's lag explains. A reply passes through three goroutines, each of which may lag.
func isSilent(silence, lag, timeout time.Duration) bool { return silence > timeout/2+3*lag }

// expire fails a batch whose timeout has passed, with errTimeout if Redis is silent and with
// store.ErrOverloaded otherwise.
func (q *queue) expire(b *batch) {
	q.mu.Lock()
	due := b.created.Add(q.timeout)
	q.mu.Unlock()
	lag := lagSince(due)

	q.mu.Lock()
	defer q.mu.Unlock()
	silent := isSilent(q.silence(b.created), lag, q.timeout)
	err := store.ErrOverloaded
	if silent {
		err = errTimeout
	}
	if b.sent.IsZero() {
		err = store.NotApplied(err)
	}
	switch {
	case !b.complete(err):
		// The batch already has its result.
	case silent:
		q.onSilence(b)
	default:
		q.history.overloaded = time.Now()
	}
}

// shed returns an error if a new batch should be refused, because the queue is full or the batch
// would only wait for its timeout.
func (q *queue) shed() error {
	if len(q.waiting) == 0 {
		return nil
	}
	oldest := q.waiting[0]
	full := len(q.waiting) >= q.maxWaiting
	if !full && time.Since(oldest.created) <= q.timeout/2 {
		return nil
	}
	switch {
	case !isSilent(q.silence(oldest.created), 0, q.timeout) || time.Since(q.history.overloaded) < q.timeout:
		return store.ErrOverloaded
	case full:
		return errTimeout
	}
	return nil
}

// contextError returns the error for a caller whose context ended before its batch had a result.
func (q *queue) contextError(ctx context.Context, b *batch) error {
	deadline, _ := ctx.Deadline()
	if errors.Is(ctx.Err(), context.Canceled) {
		return ctx.Err()
	}
	lag := lagSince(deadline)
	q.mu.Lock()
	defer q.mu.Unlock()
	if isSilent(q.silence(b.created), lag, deadline.Sub(b.created)) {
		return errTimeout
	}
	return store.ErrOverloaded
}
