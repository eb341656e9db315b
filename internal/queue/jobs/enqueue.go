package jobs

import (
	"context"
	"crypto/rand"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// Submission is a job to be stored by Enqueue.
type Submission struct {
	// Body is the job's payload, of at most MaxBody bytes.
	Body []byte
	// Caller identifies who sent the job, so that refusals of one caller's jobs do not delay other
	// callers. It may be empty.
	Caller string
	// Idempotency is the job's idempotency key, or nil if it has none.
	Idempotency *IdempotencyKey
}

// Enqueue stores a job and returns its id. It blocks until the job and its idempotency key are
// synced. If an earlier job has the same key, Enqueue stores nothing, and returns that job's id
// with isRepeat set.
//
// It returns ErrTooLarge, ErrFull or ErrKeyReused if it refuses the job. After ErrUnavailable or
// the context's error, the job may have been stored, and may run.
func (q *Queue) Enqueue(ctx context.Context, s Submission) (id string, isRepeat bool, err error) {
	if len(s.Body) > MaxBody {
		return "", false, fmt.Errorf("%w: it has %d bytes, and the most is %d", ErrTooLarge, len(s.Body), MaxBody)
	}
	j := &record{body: s.Body, caller: tagOf(s.Caller)}
	_, _ = rand.Read(j.token[:]) // Read never fails.
	if s.Idempotency != nil {
		return q.enqueueOnce(ctx, j, s.Idempotency)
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

// appendNew appends a new job to the FIFO queue, and sets its accepted time, deadline and position.
func (q *Queue) appendNew(ctx context.Context, j *record) (err error) {
	j.accepted = time.Now()
	j.deadline = j.accepted.Add(q.settings.Load().Deadline)
	j.at, err = q.append(ctx, j)
	return err
}

// append adds the job to the FIFO queue without syncing, or returns ErrFull.
func (q *Queue) append(ctx context.Context, j *record) (broker.Position, error) {
	if err := q.checkRoom(ctx, q.gauge.admit); err != nil {
		return broker.Position{}, err
	}
	at, err := q.fifo.Append(ctx, j.encode())
	q.gauge.end(err == nil)
	q.parking.noteArrival()
	return at, err
}

// checkRoom returns ErrFull if hasRoom reports false for MaxDepth. If the depth may be out of date,
// it first polls the broker and asks hasRoom again.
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
