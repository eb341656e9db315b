package jobs

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// Stats are the whole fleet's.
type Stats struct {
	// Depth counts the jobs that are queued or running.
	Depth, Dead int64
	// Oldest is how long the first of them has waited.
	Oldest time.Duration
	// PerSecond is how fast jobs have ended lately, or zero if that is not known.
	PerSecond float64
	// Pause is nil unless the queue is paused, and HeldFor how much longer all workers back off.
	Pause   *Pause
	HeldFor time.Duration
}

// Stats takes a new look at the broker.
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

// SetPause stops the workers of every process from starting jobs. A nil one resumes, and ends any hold too.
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
