package jobs

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// State is the stage that a job has reached: queued, running, done or dead.
type State string

// These are the states of a job. A job that waits for a retry is Queued.
const (
	Queued  State = "queued"
	Running State = "running"
	Done    State = "done"
	Dead    State = "dead"
)

// These are the values of Status.Reason. A dead job has Failed if it failed permanently or used up
// its attempts, and Expired if its deadline passed.
const (
	Failed  = "failed"
	Expired = "expired"
)

// Status describes a job's progress and, once it has ended, its result.
type Status struct {
	State State
	// Attempts counts the attempts so far, including one that is running. A redrive resets it.
	Attempts int
	// Reason is Failed or Expired for a dead job. Fault is the error of the last attempt.
	Reason, Fault string
	// Ended is when the job became done or dead.
	Ended time.Time
	// Answer is what the last attempt returned. It is set once the job has ended.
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

// Status returns the status of the job with that id, and blocks while it asks the broker. It
// returns ErrNotFound for an id that the queue never issued, and for a job whose result is no
// longer kept.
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

// statusOf finds the status of a job, given its position after round redrives or moves, and follows
// any later ones. It reads the tables in the opposite order to that in which they are written, so
// that it never misses a job that is changing state.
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

// progressOf returns the status, queued or running, of a job that is still in the FIFO queue.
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
