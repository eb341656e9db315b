package jobs

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// Stats describes a queue as a whole, over all the processes that use it.
type Stats struct {
	// Depth counts the jobs that are queued or running, and Dead those in the dead-letter list.
	Depth, Dead int64
	// Oldest is how long the oldest queued or running job has waited.
	Oldest time.Duration
	// PerSecond is how many jobs have ended per second lately, or zero if that is not known.
	PerSecond float64
	// Pause is nil unless the queue is paused.
	Pause *Pause
	// HeldFor is how much longer all workers back off at an upstream's request.
	HeldFor time.Duration
}

// Stats polls the broker and returns the queue's current statistics. It blocks for that I/O.
func (q *Queue) Stats(ctx context.Context) (s Stats, err error) {
	err = q.refresh(ctx)
	if err != nil {
		return s, err
	}
	err = q.withBroker(ctx, func(ctx context.Context, v *snapshot) error {
		s.Pause = v.pause
		s.HeldFor = max(time.Until(q.heldUntil(v)), 0)
		s.Depth, s.PerSecond = q.gauge.read()
		oldest, err := q.fifo.Oldest(ctx)
		if err != nil {
			return err
		}
		if !oldest.IsZero() {
			s.Oldest = max(time.Since(oldest), 0)
		}
		s.Dead, err = q.fifo.Table(broker.Dead).Len(ctx)
		return err
	})
	return s, err
}

// SetPause stops the workers of every process from starting jobs. A nil p resumes the queue, and
// also ends any backoff of the whole queue. SetPause blocks until the change is synced and this
// process has seen it. Other processes see it at their next poll.
func (q *Queue) SetPause(ctx context.Context, p *Pause) error {
	err := q.withBroker(ctx, func(ctx context.Context, _ *snapshot) error {
		if err := q.fifo.Table(broker.Marks).Put(ctx, pauseKey, p.encode()); err != nil {
			return err
		}
		return q.fifo.Sync(ctx, broker.Marks)
	})
	if err != nil {
		return err
	}
	return q.refresh(ctx)
}
