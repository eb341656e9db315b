package jobs

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// DeadJob is a job in the dead-letter list.
type DeadJob struct {
	ID string
	Status
	Accepted time.Time
	Body     []byte
	// Cursor can be passed to ListDead to continue after this job.
	Cursor int64
}

// ListDead returns up to most dead jobs that follow the cursor after, in the order in which they
// died. A cursor of 0 starts at the beginning, and the list is empty only at the end. It blocks
// while it asks the broker.
func (q *Queue) ListDead(ctx context.Context, after int64, most int) (list []DeadJob, err error) {
	err = q.withBroker(ctx, func(ctx context.Context, v *snapshot) error {
		entries, err := q.fifo.Table(broker.Dead).Scan(ctx, after, most)
		if err != nil {
			return err
		}
		for _, entry := range entries {
			death, j, err := decodeDead(entry.Value)
			if err != nil {
				return err
			}
			list = append(list, DeadJob{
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

// decodeDead decodes an entry of the dead-letter list into the job's final state and its record.
func decodeDead(value []byte) (death note, j record, err error) {
	death, err = decodeNote(value)
	if err == nil {
		j, err = decodeRecord(death.data)
	}
	death.data = nil
	return death, j, err
}

// Redrive moves a dead job to the tail of the queue. The job keeps its id and idempotency key, and
// gets a new deadline and a new set of attempts. Redrive blocks until that is synced. It returns
// ErrNotFound if the job is not in the dead-letter list, and ErrFull if there is no room.
func (q *Queue) Redrive(ctx context.Context, id string) error {
	return q.takeDead(ctx, id, func(ctx context.Context, j *record) error {
		j.round++
		j.deadline = time.Now().Add(q.settings.Load().Deadline)
		at, err := q.append(ctx, j)
		if err != nil {
			return err
		}
		return q.putSynced(ctx, broker.Keys, movedKey+j.token.String(), note{state: Queued, round: j.round, at: at})
	})
}

// Discard deletes a job from the dead-letter list, and blocks until that is synced. It returns
// ErrNotFound if the job is not there.
func (q *Queue) Discard(ctx context.Context, id string) error {
	return q.takeDead(ctx, id, func(context.Context, *record) error { return nil })
}

// takeDead calls first with a dead job, and if that succeeds deletes the job from the dead-letter
// list. It deletes only the revision that it read, since a redriven job can be dead again by then.
func (q *Queue) takeDead(ctx context.Context, id string, first func(context.Context, *record) error) error {
	return q.withBroker(ctx, func(ctx context.Context, v *snapshot) error {
		job, ok := unseal(v.secret, id)
		if !ok {
			return ErrNotFound
		}
		table := q.fifo.Table(broker.Dead)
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
		return q.fifo.Sync(ctx, broker.Dead)
	})
}
