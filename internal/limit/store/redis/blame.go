package redis

import (
	"context"
	"errors"
	"runtime"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// A step can run out of time because Redis is silent, or because the node has
// more work than it can do. Only the first may bring in a limit's failure mode:
// otherwise a flood would open every limit that fails open.

// blame is what a queue remembers to tell the two apart.
type blame struct {
	// The last call that took more than half the timeout.
	slowEnded time.Time
	slowTook  time.Duration
	// overloaded is when a batch last ran out of time through the node's fault.
	overloaded time.Time
}

func (q *queue) noteLanding(b *batch) {
	if took := time.Since(b.sent); took > q.timeout/2 {
		q.blame.slowEnded = b.sent.Add(took)
		q.blame.slowTook = took
	}
}

// silence is the longest that Redis has kept a call waiting since then.
func (q *queue) silence(since time.Time) (longest time.Duration) {
	if q.blame.slowEnded.After(since) {
		longest = q.blame.slowTook
	}
	if len(q.flying) > 0 {
		longest = max(longest, time.Since(q.flying[0].sent))
	}
	return longest
}

// lagSince is how far the node is behind: how late a timer ran, and how long a
// goroutine then waits for a processor.
func lagSince(due time.Time) time.Duration {
	runtime.Gosched()
	return time.Since(due)
}

// isSilent allows for a reply passing through three goroutines, each of which may lag.
func isSilent(silence, lag, timeout time.Duration) bool { return silence > timeout/2+3*lag }

// expire fails a batch at its timeout.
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
	case !b.settle(err):
	case silent:
		q.onSilence(b)
	default:
		q.blame.overloaded = time.Now()
	}
}

// shed refuses a new batch that would only wait for its timeout.
func (q *queue) shed() error {
	if len(q.waiting) == 0 {
		return nil
	}
	oldest := q.waiting[0]
	full := len(q.waiting) >= q.most
	if !full && time.Since(oldest.created) <= q.timeout/2 {
		return nil
	}
	switch {
	case !isSilent(q.silence(oldest.created), 0, q.timeout) || time.Since(q.blame.overloaded) < q.timeout:
		return store.ErrOverloaded
	case full:
		return errTimeout
	}
	return nil
}

// giveUp says why a caller's own deadline, which is nearer than the timeout, came first.
func (q *queue) giveUp(ctx context.Context, b *batch) error {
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
