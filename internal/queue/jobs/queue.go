// Package jobs is a durable job queue on top of any broker. It adds idempotency keys, a status for
// each job, paced workers, retries and a dead-letter list.
//
// A broker provides a FIFO queue and four key-value tables. The FIFO queue holds the jobs, and the
// tables hold small values about them, called notes. format.go defines both.
//
// queue.go opens a Queue, and poll.go keeps its snapshot of the broker fresh. Producers use
// enqueue.go, idempotency.go and status.go. Operators use admin.go and dead.go.
//
// In a worker (worker.go), a job passes through screen.go, which drops duplicates, dispatch.go,
// which waits for the Pacer of pace.go, and attempt.go, which runs the handler. refusals.go,
// hold.go and park.go slow the workers down when an upstream refuses jobs.
package jobs

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/queue/broker"
)

const (
	// MaxBody is the largest size in bytes of a job's body or of its answer. It leaves room in a
	// broker's value for the fields that are stored with them.
	MaxBody = 900 << 10
	// callTimeout bounds each operation on the broker.
	callTimeout = 5 * time.Second
	// pollEvery is how often a Queue reads its depth, and whether its workers must wait, from the
	// broker.
	pollEvery = 250 * time.Millisecond
)

// These are the errors that a Queue's methods return, possibly wrapped. Test for them with
// errors.Is. Any method that needs the broker may return ErrUnavailable.
var (
	ErrFull        = broker.ErrFull
	ErrUnavailable = errors.New("the queue's broker is unavailable")
	ErrTooLarge    = errors.New("the job is too large")
	ErrKeyReused   = errors.New("the idempotency key was used for another job")
	ErrNotFound    = errors.New("there is no such job, or it is no longer kept")
)

// Settings configure a queue, and should be the same in every process that uses it. A zero field
// takes its default.
type Settings struct {
	// MaxDepth is the most jobs that may be queued or running. It is 1,000,000 by default.
	MaxDepth int64
	// Deadline is how long a job may wait before it expires (24 hours by default). Keep is how long
	// its result is kept (an hour, or not at all if negative). DeadFor is how long it stays in the
	// dead-letter list (14 days).
	Deadline, Keep, DeadFor time.Duration
	// Label is stored with the queue, for a process that finds the queue later; see Survey.
	Label string
	// Scope names the kind of job that the queue takes, and may be empty; see FindFormer.
	Scope string
	// IsRetired says that the queue is only being drained. This process then neither creates the
	// queue, nor changes its label or its retention times.
	IsRetired bool
}

// WithDefaults returns a copy of s in which each zero field has its default.
func (s Settings) WithDefaults() Settings {
	s.MaxDepth = cmp.Or(s.MaxDepth, 1_000_000)
	s.Deadline = cmp.Or(s.Deadline, 24*time.Hour)
	s.Keep = cmp.Or(s.Keep, time.Hour)
	s.DeadFor = cmp.Or(s.DeadFor, 14*24*time.Hour)
	return s
}

// lifetimes returns how long the broker keeps the entries of each table.
func (s Settings) lifetimes() broker.Retentions {
	results := max(s.Keep, time.Second)
	return broker.Retentions{
		broker.Results: results,
		broker.Keys:    s.Deadline + results,
		broker.Dead:    max(s.DeadFor, time.Second),
	}
}

// Queue is one process's handle on a named queue in a broker. It is safe for concurrent use.
type Queue struct {
	name   string
	broker broker.Broker
	// fifo is the broker's FIFO queue of jobs, and gives access to the queue's tables.
	fifo broker.Queue
	// id tells this handle from those of other processes.
	id       string
	settings atomic.Pointer[Settings]
	onHealth func(error)

	// snapshot is nil until the first poll has ended, which closes firstPoll.
	snapshot  atomic.Pointer[snapshot]
	firstPoll chan struct{}
	gauge     gauge
	holds     holds
	refusals  refusals
	parking   parking
	// writes merges concurrent writes of jobs with the same idempotency key.
	writes singleflight.Group
	// running maps the token of each job that runs in this process to the number of its attempt.
	running sync.Map

	// pollMu is held during a poll, and guards prepared and secret.
	pollMu sync.Mutex
	// prepared points to the settings for which the broker was last prepared, or is nil.
	prepared *Settings
	secret   []byte

	// Close cancels the context working first, which stops the workers. It cancels lifetime only
	// when they have stored their last jobs' outcomes.
	lifetime, working context.Context
	stop, stopWorkers context.CancelFunc
	polling, workers  sync.WaitGroup
	// closeMu keeps a worker from starting once Close has begun.
	closeMu sync.Mutex
}

// Open returns a handle on the named queue, which the caller must close. It does not block: the
// queue is created and polled in the background. onHealth, unless it is nil, is called with the
// error when polls start to fail, and with nil when they succeed again.
func Open(b broker.Broker, name string, settings Settings, onHealth func(error)) *Queue {
	q := &Queue{
		name:      name,
		broker:    b,
		id:        rand.Text(),
		fifo:      b.Queue(name),
		onHealth:  onHealth,
		firstPoll: make(chan struct{}),
	}
	q.Configure(settings)
	q.parking.noteArrival()
	q.lifetime, q.stop = context.WithCancel(context.Background())
	q.working, q.stopWorkers = context.WithCancel(q.lifetime)
	q.polling.Go(func() {
		q.poll()
		close(q.firstPoll)
		for sleep.For(q.lifetime, pollEvery) == nil {
			q.poll()
		}
	})
	return q
}

// Configure replaces the queue's settings. It does no I/O: the next poll applies them to the
// broker.
func (q *Queue) Configure(settings Settings) {
	settings = settings.WithDefaults()
	if old := q.settings.Load(); old == nil || *old != settings {
		q.settings.Store(&settings)
	}
}

// Close stops the queue's workers, waits for them to settle their jobs, and releases the handle. It
// leaves the broker open.
func (q *Queue) Close() {
	q.closeMu.Lock()
	q.stopWorkers()
	q.closeMu.Unlock()
	q.workers.Wait()
	q.stop()
	q.polling.Wait()
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	q.fifo.Close()
}

// withBroker runs an operation on the broker, with the latest snapshot and a timeout of
// callTimeout. It waits for the first poll, and fails at once while the broker is known to be down.
// It reports any failure of the broker as ErrUnavailable.
func (q *Queue) withBroker(ctx context.Context, operation func(context.Context, *snapshot) error) error {
	within, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var err error
	select {
	case <-q.firstPoll:
		v := q.snapshot.Load()
		err = cmp.Or(q.lifetime.Err(), v.err)
		if err == nil {
			err = operation(within, v)
		}
	case <-within.Done():
		err = errors.New("it has not responded yet")
	}
	switch {
	case err == nil || errors.Is(err, ErrFull) || errors.Is(err, ErrKeyReused) || errors.Is(err, ErrNotFound):
		return err
	case ctx.Err() != nil:
		return ctx.Err()
	case q.lifetime.Err() != nil:
		return fmt.Errorf("%w: the queue is closed", ErrUnavailable)
	}
	return fmt.Errorf("%w: %v", ErrUnavailable, err) //nolint:errorlint // a timeout here is not the caller's
}

// getNote reads and decodes a value from one of the broker's tables, and returns the zero note if
// there is none.
func (q *Queue) getNote(ctx context.Context, table broker.TableName, key string) (note, error) {
	entry, err := q.fifo.Table(table).Get(ctx, key)
	if err != nil {
		return note{}, err
	}
	return decodeNote(entry.Value)
}

// putSynced writes n to one of the broker's tables and syncs that table, so that n survives a power
// cut.
func (q *Queue) putSynced(ctx context.Context, table broker.TableName, key string, n note) error {
	if err := q.putNote(ctx, table, key, n); err != nil {
		return err
	}
	return q.fifo.Sync(ctx, table)
}

// putNote writes n to one of the broker's tables, without syncing.
func (q *Queue) putNote(ctx context.Context, table broker.TableName, key string, n note) error {
	return q.fifo.Table(table).Put(ctx, key, n.encode())
}
