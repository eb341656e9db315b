// Package queue accepts a flood of jobs durably, and has workers run them at a steady pace.
//
// A job runs at least once, in about the order of arrival. Packages embedded, jetstream and
// kafka each open an [Engine], and only the one that is imported is linked.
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
	// ErrFull says that the queue is at its MaxDepth, or its disk nearly full. Nothing was stored.
	ErrFull = jobs.ErrFull
	// ErrUnavailable says that the engine gave no answer within 5 seconds, or is known to be down.
	// A job that met it may have been stored, and may run.
	ErrUnavailable = jobs.ErrUnavailable
	// ErrTooLarge is for a body above 900 KiB.
	ErrTooLarge = jobs.ErrTooLarge
	// ErrKeyReused says that the caller's key belongs to a job with another body.
	ErrKeyReused = jobs.ErrKeyReused
	// ErrNotFound is for an id that the queue never gave, or whose job is no longer kept.
	ErrNotFound = jobs.ErrNotFound
)

var namePattern = regexp.MustCompile(`^[A-Za-z0-9_-]{1,64}$`)

// Engine stores any number of queues.
type Engine interface {
	// Broker is for this package's own use.
	Broker() broker.Broker
}

// Options configure a [Queue], and should be the same in every process. Engine and Name are required.
type Options struct {
	Engine Engine
	// Name has 1 to 64 letters, digits, hyphens or underscores.
	Name string
	// MaxDepth is how many jobs may be queued or running, a million by default.
	MaxDepth int64
	// Deadline is how soon a job's last attempt must begin, 24 hours by default.
	Deadline time.Duration
	// Keep is how long [Queue.Status] knows a job that has ended, an hour by default.
	// A negative one keeps nothing, which saves a write and some memory for each job.
	Keep time.Duration
	// DeadFor is how long a job stays in the list of the dead, 14 days by default.
	DeadFor time.Duration
	// OnHealth hears why the engine fails, and nil when it no longer does.
	OnHealth func(error)
}

// Queue is safe for concurrent use. Those of one Name on one engine are one queue.
type Queue struct{ core *jobs.Queue }

// Open succeeds while the engine is down too. Close the queue before its engine.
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

// Close stops its workers, and waits for them.
func (q *Queue) Close() { q.core.Close() }

// wrap leaves a context's error as it is, since callers compare it.
func wrap(ctx context.Context, err error) error {
	if err == nil || errors.Is(err, ctx.Err()) {
		return err
	}
	return fmt.Errorf("queue: %w", err)
}

// Enqueue returns when the job is stored, and on the embedded engine synced to the disk. Its id cannot be guessed.
func (q *Queue) Enqueue(ctx context.Context, body []byte) (id string, err error) {
	id, _, err = q.core.Enqueue(ctx, jobs.Submission{Body: body})
	return id, wrap(ctx, err)
}

// EnqueueOnce is [Queue.Enqueue] that is safe to repeat, in any process. For Deadline and Keep
// together, the same caller and key give the same job, even while the queue is full.
// Repeats take no room in the queue, even if they are concurrent.
func (q *Queue) EnqueueOnce(ctx context.Context, caller, key string, body []byte) (id string, err error) {
	if key == "" {
		return "", errors.New("queue: the key is empty")
	}
	once := &jobs.IdempotencyKey{Caller: caller, Key: key, Content: body}
	id, _, err = q.core.Enqueue(ctx, jobs.Submission{Body: body, Caller: caller, Idempotency: once})
	return id, wrap(ctx, err)
}

// State is a job's.
type State string

// The states. A job that waits for a retry is Queued.
const (
	Queued  State = "queued"
	Running State = "running"
	Done    State = "done"
	Dead    State = "dead"
)

// Status is what is known of a job.
type Status struct {
	State State
	// Attempts includes one that is running.
	Attempts int
	// Answer is the last attempt's, once the job has ended.
	Answer []byte
	// Error is the start of the last attempt's, if that failed.
	Error string
	// Expired says that the job is dead for having passed its deadline.
	Expired bool
	Ended   time.Time
}

func statusOf(s jobs.Status) Status {
	return Status{State(s.State), s.Attempts, s.Answer, s.Fault, s.Reason == jobs.Expired, s.Ended}
}

// Status may be asked in any process. In any but its worker's, a job is Running only after its first 100 ms.
func (q *Queue) Status(ctx context.Context, id string) (Status, error) {
	s, err := q.core.Status(ctx, id)
	return statusOf(s), wrap(ctx, err)
}

// Stats are those of all processes together.
type Stats struct {
	// Depth counts the jobs that are queued or running.
	Depth, Dead int64
	// Oldest is how long the first of them has waited.
	Oldest time.Duration
	// PerSecond is how fast jobs have ended in the last 10 seconds, and zero until that is known.
	PerSecond float64
	Paused    bool
}

// Stats asks the engine.
func (q *Queue) Stats(ctx context.Context) (Stats, error) {
	s, err := q.core.Stats(ctx)
	return Stats{s.Depth, s.Dead, s.Oldest, s.PerSecond, s.Pause != nil}, wrap(ctx, err)
}

// Pause stops the workers of every process from starting jobs, within about a quarter of a second. It outlasts restarts.
func (q *Queue) Pause(ctx context.Context) error {
	return wrap(ctx, q.core.SetPause(ctx, &jobs.Pause{Since: time.Now()}))
}

// Resume ends a pause, and the workers' wait after a [Result.RetryAfter]. A job that was itself refused still waits.
func (q *Queue) Resume(ctx context.Context) error { return wrap(ctx, q.core.SetPause(ctx, nil)) }

// DeadJob is one that has used up its attempts, failed for good, or passed its deadline.
type DeadJob struct {
	ID   string
	Body []byte
	// Status has no Answer.
	Status Status
}

// Dead lists them, oldest first. It gives no more than there were at its start, so a loop that redrives each one ends.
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

// Redrive puts a dead job at the end of the queue, with its id and key, and new attempts and a new deadline.
func (q *Queue) Redrive(ctx context.Context, id string) error {
	return wrap(ctx, q.core.Redrive(ctx, id))
}

// Discard deletes a dead job.
func (q *Queue) Discard(ctx context.Context, id string) error {
	return wrap(ctx, q.core.Discard(ctx, id))
}
