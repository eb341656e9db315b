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
	err = q.use(ctx, func(ctx context.Context, v *view) error {
		s.Pause = v.pause
		s.HeldFor = max(time.Until(q.heldUntil(v)), 0)
		s.Depth, s.PerSecond = q.gauge.read()
		oldest, err := q.line.Oldest(ctx)
		if err != nil {
			return err
		}
		if !oldest.IsZero() {
			s.Oldest = max(time.Since(oldest), 0)
		}
		s.Dead, err = q.line.Table(broker.Dead).Len(ctx)
		return err
	})
	return s, err
}

// refresh waits for a look that began after the call.
func (q *Queue) refresh(ctx context.Context) error {
	return q.use(ctx, func(ctx context.Context, _ *view) error {
		looked := make(chan struct{})
		go func() {
			defer close(looked)
			q.look()
		}()
		select {
		case <-looked:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}

// SetPause stops the workers of every process from starting jobs. A nil one resumes, and ends any hold too.
func (q *Queue) SetPause(ctx context.Context, p *Pause) error {
	err := q.use(ctx, func(ctx context.Context, _ *view) error {
		if err := q.line.Table(broker.Marks).Put(ctx, pauseKey, p.encode()); err != nil {
			return err
		}
		return q.line.Sync(ctx, broker.Marks)
	})
	if err != nil {
		return err
	}
	return q.refresh(ctx)
}

// Corpse is a job in the list of the dead.
type Corpse struct {
	ID string
	Status
	Accepted time.Time
	Body     []byte
	// Cursor is where the list goes on.
	Cursor int64
}

// ListDead gives up to that many after a cursor, in the order of their deaths, and none only at the end.
func (q *Queue) ListDead(ctx context.Context, after int64, most int) (list []Corpse, err error) {
	err = q.use(ctx, func(ctx context.Context, v *view) error {
		entries, err := q.line.Table(broker.Dead).Scan(ctx, after, most)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			death, j, err := decodeDead(entry.Value)
			if err != nil {
				return err
			}
			list = append(list, Corpse{
				ID:       j.seal(v.secret),
				Status:   death.status(),
				Accepted: j.accepted,
				Body:     j.body,
				Cursor:   entry.Revision,
			})
		}
		return nil
	})
	return list, err
}

func decodeDead(value []byte) (death note, j record, err error) {
	death, err = decodeNote(value)
	if err == nil {
		j, err = decodeRecord(death.data)
	}
	death.data = nil
	return death, j, err
}

// Redrive puts a dead job at the end of the line, with its id and key, and new attempts and a new deadline.
func (q *Queue) Redrive(ctx context.Context, id string) error {
	return q.takeDead(ctx, id, func(ctx context.Context, j *record) error {
		j.round = j.round + 1
		j.deadline = time.Now().Add(q.settings.Load().Deadline)
		at, err := q.append(ctx, j)
		if err != nil {
			return err
		}
		return q.putSynced(ctx, broker.Keys, movedKey+j.token.String(), note{state: Queued, round: j.round, at: at})
	})
}

// Discard deletes a dead job.
func (q *Queue) Discard(ctx context.Context, id string) error {
	return q.takeDead(ctx, id, func(context.Context, *record) error { return nil })
}

// takeDead deletes last, and only the entry that it read, since a job can be dead again by then.
func (q *Queue) takeDead(ctx context.Context, id string, first func(context.Context, *record) error) error {
	return q.use(ctx, func(ctx context.Context, v *view) error {
		job, ok := unseal(v.secret, id)
		if !ok {
			return ErrNotFound
		}
		table := q.line.Table(broker.Dead)
		entry, err := table.Get(ctx, job.token.String())
		if err != nil {
			return err
		}
		if entry.Value == nil {
			return ErrNotFound
		}
		_, j, err := decodeDead(entry.Value)
		if err == nil {
			err = first(ctx, &j)
		}
		if err != nil {
			return err
		}
		if err := table.Delete(ctx, job.token.String(), entry.Revision); err != nil {
			return err
		}
		return q.line.Sync(ctx, broker.Dead)
	})
}
