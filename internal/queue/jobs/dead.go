package jobs

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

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
