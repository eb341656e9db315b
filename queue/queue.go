// Package queue accepts a flood of jobs durably, and has workers run them at a steady pace.
//
// A job runs at least once, in about the order of arrival. An [Engine] stores the jobs. Open one
// with package embedded, jetstream or kafka; only the package that a program imports is linked into
// it.
package queue

import (
	"context"
	"errors"
	"fmt"
	"iter"
	"regexp"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/jobs"
)

var (
	// ErrFull reports that the queue has reached [Options.MaxDepth], or that its storage is nearly
	// full. The job was not stored.
	ErrFull = jobs.ErrFull
	// ErrUnavailable reports that the engine did not respond within 5 seconds, or is known to be
	// down. A job whose Enqueue returned it may still have been stored, and may run.
	ErrUnavailable = jobs.ErrUnavailable
	// ErrTooLarge reports that a job's body is larger than 900 KiB.
	ErrTooLarge = jobs.ErrTooLarge
	// ErrKeyReused reports that the caller has already used the idempotency key for a job with a
	// different body.
	ErrKeyReused = jobs.ErrKeyReused
	// ErrNotFound reports that the queue never issued an id, or no longer keeps its job.
	ErrNotFound = jobs.ErrNotFound
)

var namePattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

// Engine stores any number of queues. The packages embedded, jetstream and kafka implement it.
type Engine interface {
	// Broker returns the underlying storage. It is for this package's own use.
	Broker() broker.Broker
}

// Options configure a [Queue], and should be the same in every process. Engine and Name are required.
type Options struct {
	Engine Engine
	// Name identifies the queue on its engine. It must be 1 to 64 letters, digits, hyphens or
	// underscores.
	Name string
	// MaxDepth is how many jobs may be queued or running, a million by default.
	MaxDepth int64
	// Deadline is how long after a job is enqueued an attempt may still begin. A job that is not
	// done by then is dead. The default is 24 hours.
	Deadline time.Duration
	// Keep is how long [Queue.Status] reports the result of a job that has ended. The default is
	// one hour. A negative value keeps no results, which saves a write and some memory for each
	// job.
	Keep time.Duration
	// DeadFor is how long a dead job stays in the dead-letter list. The default is 14 days.
	DeadFor time.Duration
	// OnHealth, if not nil, is called with the cause when the engine starts to fail, and with nil
	// when it recovers.
	OnHealth func(error)
}

// A Queue is a handle on a durable job queue. Handles with the same Name on the same engine share
// their jobs. A Queue is safe for concurrent use. Create one with [Open].
type Queue struct{ core *jobs.Queue }

// Open returns a handle on the queue, and creates the queue in the background if it is missing. It
// does not block, and succeeds even while the engine is down. It returns an error if the options
// are invalid. Close the queue before its engine.
func Open(o Options) (*Queue, error) {
	isTooShort := func(d time.Duration) bool { return d != 0 && d < time.Second }
	switch {
	case o.Engine == nil || !namePattern.MatchString(o.Name):
		return nil, errors.New(
			"queue: it needs an Engine, and a Name of 1 to 64 letters, digits, hyphens or underscores",
		)
	case o.MaxDepth < 0 || o.Deadline < 0:
		return nil, errors.New("queue: MaxDepth and Deadline cannot be negative")
	case isTooShort(max(o.Keep, 0)) || isTooShort(o.DeadFor):
		return nil, errors.New("queue: Keep and DeadFor must be at least a second")
	}
	const longest = 100 * 365 * 24 * time.Hour
	settings := jobs.Settings{
		MaxDepth: o.MaxDepth,
		Deadline: min(o.Deadline, longest),
		Keep:     min(o.Keep, longest),
		DeadFor:  min(o.DeadFor, longest),
	}
	return &Queue{jobs.Open(o.Engine.Broker(), o.Name, settings, o.OnHealth)}, nil
}

// Close stops the workers that run on this handle, and blocks until they have returned. The jobs
// stay stored, and the engine stays open.
func (q *Queue) Close() { q.core.Close() }

// wrap prefixes an error with the package's name. It returns nil and the context's own error
// unchanged, since callers compare them.
func wrap(ctx context.Context, err error) error {
	if err == nil || errors.Is(err, ctx.Err()) {
		return err
	}
	return fmt.Errorf("queue: %w", err)
}

// Enqueue adds a job to the queue and returns its id, which cannot be guessed. It blocks until the
// job is stored and, by default on the embedded engine, synced to disk. It may fail with
// [ErrTooLarge], [ErrFull], [ErrUnavailable] or the context's error.
func (q *Queue) Enqueue(ctx context.Context, body []byte) (id string, err error) {
	id, _, err = q.core.Enqueue(ctx, jobs.Submission{Body: body})
	return id, wrap(ctx, err)
}

// EnqueueOnce is like [Queue.Enqueue], but is safe to repeat, in any process. For
// [Options.Deadline] plus [Options.Keep], the same caller and key return the first job's id, even
// while the queue is full. Repeats take no room in the queue, even if they are concurrent. A repeat
// with a different body fails with [ErrKeyReused]. The key must not be empty.
func (q *Queue) EnqueueOnce(ctx context.Context, caller, key string, body []byte) (id string, err error) {
	if key == "" {
		return "", errors.New("queue: the key is empty")
	}
	once := &jobs.IdempotencyKey{Caller: caller, Key: key, Content: body}
	id, _, err = q.core.Enqueue(ctx, jobs.Submission{Body: body, Caller: caller, Idempotency: once})
	return id, wrap(ctx, err)
}

// State is the stage that a job has reached: queued, running, done or dead.
type State string

// These are the states of a job. A job that waits for a retry is Queued.
const (
	Queued  State = "queued"
	Running State = "running"
	Done    State = "done"
	Dead    State = "dead"
)

// Status describes a job's progress and, once it has ended, its result.
type Status struct {
	State State
	// Attempts counts the attempts so far, including one that is running.
	Attempts int
	// Answer is the [Result.Answer] of the last attempt. It is set once the job has ended.
	Answer []byte
	// Error is the text of the last attempt's error, cut to 500 bytes, or empty if there was none.
	Error string
	// Expired is true if the job is dead because its deadline passed.
	Expired bool
	Ended   time.Time
}

func statusOf(s jobs.Status) Status {
	return Status{State(s.State), s.Attempts, s.Answer, s.Fault, s.Reason == jobs.Expired, s.Ended}
}

// Status returns the status of the job with the given id, or [ErrNotFound]. It blocks while it asks
// the engine, and works in any process. Processes other than the job's worker see the job as
// Running only after its first 100 ms.
func (q *Queue) Status(ctx context.Context, id string) (Status, error) {
	s, err := q.core.Status(ctx, id)
	return statusOf(s), wrap(ctx, err)
}

// Stats describes a queue as a whole, over all the processes that use it.
type Stats struct {
	// Depth counts the jobs that are queued or running, and Dead the jobs in the dead-letter list.
	Depth, Dead int64
	// Oldest is how long ago the oldest queued or running job was added to the queue.
	Oldest time.Duration
	// PerSecond is how many jobs have ended per second over the last 10 seconds, or zero until that
	// is known.
	PerSecond float64
	Paused    bool
}

// Stats returns the queue's current statistics. It blocks while it asks the engine.
func (q *Queue) Stats(ctx context.Context) (Stats, error) {
	s, err := q.core.Stats(ctx)
	return Stats{s.Depth, s.Dead, s.Oldest, s.PerSecond, s.Pause != nil}, wrap(ctx, err)
}

// Pause stops the workers of every process from starting jobs, within about a quarter of a second.
// It blocks until the pause is stored, which then outlasts restarts.
func (q *Queue) Pause(ctx context.Context) error {
	return wrap(ctx, q.core.SetPause(ctx, &jobs.Pause{Since: time.Now()}))
}

// Resume ends a pause, and any wait that a [Result.RetryAfter] has imposed on other jobs. The job
// whose attempt returned the RetryAfter still waits for its retry. Resume blocks until the change
// is stored.
func (q *Queue) Resume(ctx context.Context) error { return wrap(ctx, q.core.SetPause(ctx, nil)) }

// DeadJob is a job that has used up its attempts, failed permanently, or passed its deadline.
type DeadJob struct {
	ID   string
	Body []byte
	// Status tells how the job ended. Its Answer is always empty.
	Status Status
}

// Dead iterates over the dead jobs in the order in which they died, and blocks while it reads them
// from the engine. An error ends the sequence. It yields no more jobs than were dead at its start,
// so a loop that redrives each one ends.
func (q *Queue) Dead(ctx context.Context) iter.Seq2[DeadJob, error] {
	return func(yield func(DeadJob, error) bool) {
		stats, err := q.core.Stats(ctx)
		for left, after := stats.Dead, int64(0); err == nil && left > 0; {
			var page []jobs.DeadJob
			page, err = q.core.ListDead(ctx, after, int(min(left, 100)))
			if err != nil || len(page) == 0 {
				break
			}
			for _, job := range page {
				left--
				after = job.Cursor
				if !yield(DeadJob{job.ID, job.Body, statusOf(job.Status)}, nil) {
					return
				}
			}
		}
		if err != nil {
			yield(DeadJob{}, wrap(ctx, err))
		}
	}
}

// Redrive moves a dead job to the end of the queue. The job keeps its id and key, and gets a new
// deadline and a new set of attempts. Redrive blocks on the engine. It returns [ErrNotFound] if the
// job is not in the dead-letter list, and [ErrFull] if there is no room.
func (q *Queue) Redrive(ctx context.Context, id string) error {
	return wrap(ctx, q.core.Redrive(ctx, id))
}

// Discard deletes a dead job, and blocks on the engine. It returns [ErrNotFound] if the job is not
// in the dead-letter list.
func (q *Queue) Discard(ctx context.Context, id string) error {
	return wrap(ctx, q.core.Discard(ctx, id))
}
