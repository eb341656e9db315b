package jobs

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// A hold stops all workers for a time. It belongs to one revision of the pause, so that a resume ends it.
type hold struct {
	until    time.Time
	revision int64
}

// holds has this process's own.
type holds struct {
	own atomic.Pointer[hold]
	mu  sync.Mutex
	// written is the last that it stored.
	written hold
}

// heldUntil is the later of the stored hold and this process's.
func (q *Queue) heldUntil(v *snapshot) time.Time {
	if own := q.holds.own.Load(); own != nil && own.revision == v.pauseRevision && own.until.After(v.heldUntil) {
		return own.until
	}
	return v.heldUntil
}

// hold takes effect here at once, and in other processes at their next look.
func (q *Queue) hold(ctx context.Context, d time.Duration) {
	until := time.Now().Add(d).Truncate(time.Millisecond).Add(time.Millisecond)
	q.holds.mu.Lock()
	v := q.snapshot.Load()
	next := hold{until, v.pauseRevision}
	isLonger := until.After(q.heldUntil(v))
	// A burst of holds makes only one write now. The next poll writes the longest of them.
	isUrgent := isLonger && (next.revision != q.holds.written.revision || until.Sub(q.holds.written.until) > pollEvery)
	if isLonger {
		q.holds.own.Store(&next)
	}
	if isUrgent {
		q.holds.written = next
	}
	q.holds.mu.Unlock()
	if isUrgent {
		// If this write fails, the next poll stores the hold.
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

// readHold writes the longest that it knows of again, if a shorter one has replaced that, or it has expired from its table.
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
