package jobs

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// hold stops all the queue's workers until a given time. It is tied to one revision of the stored
// pause, so resuming the queue ends it.
type hold struct {
	until    time.Time
	revision int64
}

// holds tracks the waits that this process has imposed on all of the queue's workers.
type holds struct {
	// own is the latest wait that this process has imposed, which may not be stored in the broker
	// yet.
	own atomic.Pointer[hold]
	mu  sync.Mutex
	// written is the last wait that this process tried to write to the broker immediately, instead
	// of leaving it to the next poll. mu guards it.
	written hold
}

// heldUntil returns the time until which all workers must wait: the time stored in the broker or
// the one that this process has set, whichever is later.
func (q *Queue) heldUntil(v *snapshot) time.Time {
	if own := q.holds.own.Load(); own != nil && own.revision == v.pauseRevision && own.until.After(v.heldUntil) {
		return own.until
	}
	return v.heldUntil
}

// hold stops all workers for d, unless they must already wait for longer. It takes effect in this
// process at once, and in others at their next poll. It may block for a write to the broker.
func (q *Queue) hold(ctx context.Context, d time.Duration) {
	until := time.Now().Add(d).Truncate(time.Millisecond).Add(time.Millisecond)
	q.holds.mu.Lock()
	v := q.snapshot.Load()
	next := hold{until, v.pauseRevision}
	isLonger := until.After(q.heldUntil(v))
	// A burst of calls makes only one write now. The next poll writes the longest wait.
	isUrgent := isLonger && (next.revision != q.holds.written.revision || until.Sub(q.holds.written.until) > pollEvery)
	if isLonger {
		q.holds.own.Store(&next)
	}
	if isUrgent {
		q.holds.written = next
	}
	q.holds.mu.Unlock()
	if isUrgent {
		// If this write fails, the next poll stores the wait.
		_ = q.withBroker(ctx, func(ctx context.Context, _ *snapshot) error {
			stored, err := q.getNote(ctx, broker.Keys, holdKey)
			if err != nil || stored.round == next.revision && stored.time.After(until) {
				return err
			}
			return q.putHold(ctx, next)
		})
	}
}

func (q *Queue) putHold(ctx context.Context, h hold) error {
	return q.putNote(ctx, broker.Keys, holdKey, note{state: Queued, round: h.revision, time: h.until})
}

// readHold sets v.heldUntil to the time until which the broker says that all workers must wait. If
// this process knows of a later time, which an earlier one has overwritten or which has expired
// from its table, readHold stores it again.
func (q *Queue) readHold(ctx context.Context, v *snapshot) error {
	stored, err := q.getNote(ctx, broker.Keys, holdKey)
	if err != nil {
		return err
	}
	if stored.round != v.pauseRevision {
		stored = note{}
	}
	v.heldUntil = q.heldUntil(v)
	if !v.heldUntil.After(stored.time) {
		v.heldUntil = stored.time
	} else if time.Until(v.heldUntil) > 0 {
		return q.putHold(ctx, hold{v.heldUntil, v.pauseRevision})
	}
	return nil
}
