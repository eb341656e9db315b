package jobs

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// State is a job's.
type State string

// The states. A job that waits for a retry is Queued.
const (
	Queued  State = "queued"
	Running State = "running"
	Done    State = "done"
	Dead    State = "dead"
)

// Why a job is dead.
const (
	Failed  = "failed"
	Expired = "expired"
)

// Status is a job's.
type Status struct {
	State State
	// Attempts includes one that is running, and starts again at a redrive.
	Attempts int
	// Reason is Failed or Expired for a dead job, and Fault the last attempt's error.
	Reason, Fault string
	Ended         time.Time
	// Answer is the last attempt's, once the job has ended.
	Answer []byte
}

func (n note) status() Status {
	return Status{
		State:    n.state,
		Attempts: int(n.attempts),
		Reason:   n.reason,
		Fault:    n.fault,
		Ended:    n.time,
		Answer:   n.data,
	}
}

// Status gives ErrNotFound for an id that the queue never gave, and for a job whose result is no longer kept.
func (q *Queue) Status(ctx context.Context, id string) (s Status, err error) {
	err = q.withBroker(ctx, func(ctx context.Context, v *snapshot) error {
		job, ok := unseal(v.secret, id)
		if !ok {
			return ErrNotFound
		}
		s, err = q.statusOf(ctx, job, 0)
		return err
	})
	return s, err
}

// statusOf reads in the order opposite to that of the writes, so that a job on the move is never missed.
func (q *Queue) statusOf(ctx context.Context, job ref, round int64) (Status, error) {
	name := job.token.String()
	isHeld, err := q.fifo.Holds(ctx, job.at)
	if err != nil {
		return Status{}, err
	}
	final, err := q.getNote(ctx, broker.Results, finalKey+name)
	if err != nil || final.state == Done {
		return final.status(), err
	}
	hasEnded := final.state != "" && final.round >= round
	if isHeld && !hasEnded {
		return q.progressOf(ctx, job.token, round)
	}
	dead, err := q.getNote(ctx, broker.Dead, name)
	if err != nil {
		return Status{}, err
	}
	moved, err := q.getNote(ctx, broker.Keys, movedKey+name)
	switch {
	case err != nil:
		return Status{}, err
	case moved.round > round:
		return q.statusOf(ctx, ref{job.token, moved.at}, moved.round)
	case hasEnded:
		return final.status(), nil
	case dead.state != "":
		dead.data = nil
		return dead.status(), nil
	}
	return Status{}, ErrNotFound
}

func (q *Queue) progressOf(ctx context.Context, t token, round int64) (Status, error) {
	if attempt, ok := q.running.Load(t); ok {
		return Status{State: Running, Attempts: attempt.(int)}, nil
	}
	failed, err := q.getNote(ctx, broker.Keys, failedKey+t.String())
	if err != nil {
		return Status{}, err
	}
	if failed.round != round {
		failed = note{}
	}
	running, err := q.getNote(ctx, broker.Results, runningKey+t.String())
	if running.round == round && running.attempts > failed.attempts && time.Now().Before(running.time) {
		return Status{State: Running, Attempts: int(running.attempts)}, err
	}
	return Status{State: Queued, Attempts: int(failed.attempts), Fault: failed.fault}, err
}
