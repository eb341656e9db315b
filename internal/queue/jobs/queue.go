// Package jobs is a durable queue over any broker: idempotency keys, the state
// of each job, paced workers, retries, and the list of the dead.
package jobs

import (
	"cmp"
	"context"
	"crypto/aes"
	"crypto/cipher"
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
	lookEvery   = 250 * time.Millisecond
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

func (s Settings) lives() broker.Lives {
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
	line   broker.Queue
	// id tells this handle from those of other processes.
	id       string
	settings atomic.Pointer[Settings]
	onHealth func(error)

	// view is nil until the first look has ended, which closes firstLook.
	view      atomic.Pointer[view]
	firstLook chan struct{}
	gauge     gauge
	holds     holds
	refusals  refusals
	parking   parking
	// writes has the keyed jobs that are being stored.
	writes singleflight.Group
	// running has the attempt of each job that runs in this process, by its token.
	running sync.Map

	// looking guards the two below.
	looking  sync.Mutex
	prepared *Settings
	secret   []byte

	// working ends before life, so that the last jobs can be settled. closing keeps a worker from starting after that.
	life, working     context.Context
	stop, stopWorkers context.CancelFunc
	watching, workers sync.WaitGroup
	closing           sync.Mutex
}

// view is what a look at the broker showed. It never changes.
type view struct {
	// err says why the look failed. The rest is then the last one's.
	err    error
	secret cipher.AEAD
	// since is when the broker last came back, or was first reached.
	since         time.Time
	pause         *Pause
	pauseRevision int64
	heldUntil     time.Time
	scopes        scopes
}

// Open does not wait for the broker. onHealth, if any, hears why that fails, and nil when it no longer does.
func Open(b broker.Broker, name string, settings Settings, onHealth func(error)) *Queue {
	q := &Queue{
		name:      name,
		broker:    b,
		id:        rand.Text(),
		line:      b.Queue(name),
		onHealth:  onHealth,
		firstLook: make(chan struct{}),
	}
	q.Configure(settings)
	q.parking.noteArrival()
	q.life, q.stop = context.WithCancel(context.Background())
	q.working, q.stopWorkers = context.WithCancel(q.life)
	q.watching.Go(func() {
		q.look()
		close(q.firstLook)
		for sleep.For(q.life, lookEvery) == nil {
			q.look()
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
	q.closing.Lock()
	q.stopWorkers()
	q.closing.Unlock()
	q.workers.Wait()
	q.stop()
	q.watching.Wait()
	q.looking.Lock()
	defer q.looking.Unlock()
	q.line.Close()
}

func (q *Queue) look() {
	q.looking.Lock()
	defer q.looking.Unlock()
	old := cmp.Or(q.view.Load(), &view{})
	next := *old
	next.err = q.life.Err()
	if next.err == nil {
		next.err = q.prepare(&next)
	}
	if next.err == nil {
		next.err = q.readMarks(&next)
	}
	if next.err != nil {
		q.prepared = nil // Prepare again, since part of the queue may have been deleted.
	}
	q.view.Store(&next)
	if q.onHealth != nil && q.life.Err() == nil && (old.err == nil) != (next.err == nil) {
		q.onHealth(next.err)
	}
}

func (q *Queue) prepare(v *view) error {
	settings := q.settings.Load()
	if q.prepared == settings {
		return nil
	}
	ctx, cancel := context.WithTimeout(q.life, 2*callTimeout)
	defer cancel()
	if err := q.prepareLine(ctx, settings); err != nil {
		return err
	}
	known, err := q.storeScope(ctx, settings)
	if err != nil {
		return err
	}
	v.scopes = known
	marks := q.line.Table(broker.Marks)
	stored, err := marks.Get(ctx, secretKey)
	if err == nil && stored.Value == nil {
		if q.secret == nil {
			q.secret = make([]byte, 32)
			_, _ = rand.Read(q.secret) // Read never fails.
		}
		stored.Value, err = marks.Claim(ctx, secretKey, q.secret)
	}
	if err != nil {
		return err
	}
	// The secret must be durable before any id is issued, since no id can be read without it.
	if err := q.line.Sync(ctx, broker.Marks); err != nil {
		return err
	}
	block, err := aes.NewCipher(stored.Value)
	if err != nil {
		return errFormat
	}
	q.prepared = settings
	q.secret = stored.Value
	v.since = time.Now()
	v.secret, err = cipher.NewGCMWithNonceSize(block, len(token{}))
	return err
}

func (q *Queue) readMarks(v *view) error {
	ctx, cancel := context.WithTimeout(q.life, callTimeout)
	defer cancel()
	pause, err := q.line.Table(broker.Marks).Get(ctx, pauseKey)
	if err != nil {
		return err
	}
	v.pause, err = decodePause(pause.Value)
	if err != nil {
		return err
	}
	if v.pauseRevision != pause.Revision {
		v.pauseRevision = pause.Revision
		v.heldUntil = time.Time{}
	}
	if err := q.readHold(ctx, v); err != nil {
		return err
	}
	return q.gauge.measure(v.pause != nil, func() (broker.Backlog, error) { return q.line.Backlog(ctx) })
}

// use gives an operation the latest view and its time, and fails at once while the broker is known to be away.
func (q *Queue) use(ctx context.Context, operation func(context.Context, *view) error) error {
	within, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	var err error
	select {
	case <-q.firstLook:
		v := q.view.Load()
		err = cmp.Or(q.life.Err(), v.err)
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
	case q.life.Err() != nil:
		return fmt.Errorf("%w: the queue is closed", ErrUnavailable)
	}
	return fmt.Errorf("%w: %v", ErrUnavailable, err) //nolint:errorlint // a timeout here is not the caller's
}

func (q *Queue) note(ctx context.Context, table broker.TableName, key string) (note, error) {
	entry, err := q.line.Table(table).Get(ctx, key)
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
	return q.line.Sync(ctx, table)
}

func (q *Queue) putNote(ctx context.Context, table broker.TableName, key string, n note) error {
	return q.line.Table(table).Put(ctx, key, n.encode())
}
