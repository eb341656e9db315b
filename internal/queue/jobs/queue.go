// Package jobs is a durable queue over any broker: idempotency keys, the state
// of each job, paced workers, retries, and the list of the dead.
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
	// MaxBody leaves room in a broker's value for what is stored with it.
	MaxBody = 900 << 10
	// callTimeout bounds each operation on the broker.
	callTimeout = 5 * time.Second
	pollEvery   = 250 * time.Millisecond
)

// The errors that callers tell apart.
var (
	ErrFull        = broker.ErrFull
	ErrUnavailable = errors.New("the queue's broker is unavailable")
	ErrTooLarge    = errors.New("the job is too large")
	ErrKeyReused   = errors.New("the idempotency key was used for another job")
	ErrNotFound    = errors.New("there is no such job, or it is no longer kept")
)

// Settings should be the same in every process. Zero is the default.
type Settings struct {
	MaxDepth int64
	// Deadline is how long a job may wait, Keep how long its result is kept (negative for not at all), and DeadFor how long it stays among the dead.
	Deadline, Keep, DeadFor time.Duration
	// Label is stored with the queue for a process that finds it later; see Survey.
	Label string
	// Scope says which jobs the queue takes, and may be empty; see FindFormer.
	Scope string
	// IsRetired says that the queue is only being drained. This process then neither creates it,
	// nor changes its label or how long it keeps things.
	IsRetired bool
}

// WithDefaults fills them in.
func (s Settings) WithDefaults() Settings {
	s.MaxDepth = cmp.Or(s.MaxDepth, 1_000_000)
	s.Deadline = cmp.Or(s.Deadline, 24*time.Hour)
	s.Keep = cmp.Or(s.Keep, time.Hour)
	s.DeadFor = cmp.Or(s.DeadFor, 14*24*time.Hour)
	return s
}

func (s Settings) lifetimes() broker.Lives {
	results := max(s.Keep, time.Second)
	return broker.Lives{
		broker.Results: results,
		broker.Keys:    s.Deadline + results,
		broker.Dead:    max(s.DeadFor, time.Second),
	}
}

// Queue is safe for concurrent use.
type Queue struct {
	name   string
	broker broker.Broker
	fifo   broker.Queue
	// id tells this handle from those of other processes.
	id       string
	settings atomic.Pointer[Settings]
	onHealth func(error)

	// snapshot is nil until the first look has ended, which closes firstLook.
	snapshot  atomic.Pointer[snapshot]
	firstPoll chan struct{}
	gauge     gauge
	holds     holds
	refusals  refusals
	parking   parking
	// writes has the keyed jobs that are being stored.
	writes singleflight.Group
	// running has the attempt of each job that runs in this process, by its token.
	running sync.Map

	// pollMu guards the two below.
	pollMu   sync.Mutex
	prepared *Settings
	secret   []byte

	// working ends before lifetime, so that the last jobs can be settled. closing keeps a worker from starting after that.
	lifetime, working context.Context
	stop, stopWorkers context.CancelFunc
	polling, workers  sync.WaitGroup
	closeMu           sync.Mutex
}

// Open does not wait for the broker. onHealth, if any, hears why that fails, and nil when it no longer does.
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

// Configure replaces the settings.
func (q *Queue) Configure(settings Settings) {
	settings = settings.WithDefaults()
	if old := q.settings.Load(); old == nil || *old != settings {
		q.settings.Store(&settings)
	}
}

// Close stops its workers, and waits for them.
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

// withBroker gives an operation the latest view and its time, and fails at once while the broker is known to be away.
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
		err = errors.New("it has yet to answer")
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

func (q *Queue) getNote(ctx context.Context, table broker.TableName, key string) (note, error) {
	entry, err := q.fifo.Table(table).Get(ctx, key)
	if err != nil {
		return note{}, err
	}
	return decodeNote(entry.Value)
}

// putSynced is putNote for what must survive a power cut.
func (q *Queue) putSynced(ctx context.Context, table broker.TableName, key string, n note) error {
	if err := q.putNote(ctx, table, key, n); err != nil {
		return err
	}
	return q.fifo.Sync(ctx, table)
}

func (q *Queue) putNote(ctx context.Context, table broker.TableName, key string, n note) error {
	return q.fifo.Table(table).Put(ctx, key, n.encode())
}
