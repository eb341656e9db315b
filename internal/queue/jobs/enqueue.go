package jobs

import (
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// Submission is a job to store.
type Submission struct {
	Body []byte
	// Caller says whose job it is, so that one caller's refusals do not delay another. It may be empty.
	Caller string
	// Once is nil without an idempotency key.
	Once *Once
}

// Enqueue returns when the job and its key are stored and synced. After ErrUnavailable or the
// context's error the job may have been stored, and may run.
func (q *Queue) Enqueue(ctx context.Context, s Submission) (id string, isRepeat bool, err error) {
	if len(s.Body) > MaxBody {
		return "", false, fmt.Errorf("%w: it has %d bytes, and the most is %d", ErrTooLarge, len(s.Body), MaxBody)
	}
	j := &record{body: s.Body, caller: tagOf(s.Caller)}
	_, _ = rand.Read(j.token[:]) // Read never fails.
	if s.Once != nil {
		return q.enqueueOnce(ctx, j, s.Once)
	}
	err = q.withBroker(ctx, func(ctx context.Context, v *snapshot) error {
		if err := q.appendNew(ctx, j); err != nil {
			return err
		}
		if err := q.fifo.Sync(ctx); err != nil {
			return err
		}
		id = j.seal(v.secret)
		return nil
	})
	return id, false, err
}

// appendNew gives the job its times and its position.
func (q *Queue) appendNew(ctx context.Context, j *record) (err error) {
	j.accepted = time.Now()
	j.deadline = j.accepted.Add(q.settings.Load().Deadline)
	j.at, err = q.append(ctx, j)
	return err
}

func (q *Queue) append(ctx context.Context, j *record) (broker.Position, error) {
	if err := q.checkRoom(ctx, q.gauge.admit); err != nil {
		return broker.Position{}, err
	}
	at, err := q.fifo.Append(ctx, j.encode())
	q.gauge.end(err == nil)
	q.parking.noteArrival()
	return at, err
}

// checkRoom returns ErrFull if hasRoom refuses, even after the depth has been counted anew.
func (q *Queue) checkRoom(ctx context.Context, hasRoom func(maxDepth int64) bool) error {
	most := q.settings.Load().MaxDepth
	if hasRoom(most) {
		return nil
	}
	if q.gauge.wantsRecount() && q.refresh(ctx) == nil && hasRoom(most) {
		return nil
	}
	return fmt.Errorf("%w: it has %d jobs", ErrFull, most)
}
