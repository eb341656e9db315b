package jobs

import (
	"cmp"
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/queue/broker"
)

// These are the largest values of Concurrency, BatchSize and Attempts in WorkOptions.
const (
	MaxConcurrency = 5000
	MaxBatch       = 5000
	MaxAttempts    = 1000
)

const (
	// tick is the longest that a waiting worker goes without checking whether it must stop starting
	// jobs.
	tick = 20 * time.Millisecond
	// stopGrace is how long the jobs in progress get to end when a worker stops.
	stopGrace = 10 * time.Second
)

// WorkOptions configure a worker. Handle is required, and any other zero field takes its default.
type WorkOptions struct {
	// Concurrency is the most calls of Handle at once. It is 64 by default.
	Concurrency int
	// NewPacer returns the Pacer that this worker shares with others, given the queue's name and
	// Concurrency with its default applied. The worker closes the Pacer when it stops. If NewPacer
	// is nil, the worker has no rate, and Concurrency applies to it alone.
	NewPacer func(queue string, concurrency int) (Pacer, error)

	// Attempts is how often a job is tried before it is dead. It is 10 by default.
	Attempts int
	// The wait before a retry starts at Backoff (a second by default), and doubles up to MaxBackoff
	// (5 minutes).
	Backoff, MaxBackoff time.Duration
	// Timeout ends the context of one call of Handle. It is 30 seconds by default.
	Timeout time.Duration
	// A batch is dispatched when it has BatchSize jobs (1 by default), or when its first job has
	// waited for BatchWait.
	BatchSize int
	BatchWait time.Duration

	// IsBlocked reports whether this worker must start no job now, as when its circuit breaker is
	// open. It may be nil.
	IsBlocked func() bool
	// OnError is called with the worker's own errors, such as a failure of the broker or a panic in
	// Handle. It may be nil.
	OnError func(error)
	// OnDead is called for each job that this worker adds to the dead-letter list. It may be nil.
	OnDead func(Status)
	// Handle runs a batch of jobs, and returns one outcome for each, in the same order. It is
	// called from several goroutines at once.
	Handle func(context.Context, []Job) []Outcome
}

// WithDefaults returns a copy of o in which each zero field has its default.
func (o WorkOptions) WithDefaults() WorkOptions {
	o.Concurrency = cmp.Or(o.Concurrency, 64)
	o.Attempts = cmp.Or(o.Attempts, 10)
	o.BatchSize = cmp.Or(o.BatchSize, 1)
	o.MaxBackoff = cmp.Or(o.MaxBackoff, max(5*time.Minute, o.Backoff))
	o.Backoff = cmp.Or(o.Backoff, min(time.Second, o.MaxBackoff))
	o.Timeout = cmp.Or(o.Timeout, 30*time.Second)
	return o
}

// Job is what the handler is given for one attempt at a job.
type Job struct {
	// Key is the same in every attempt at the job, and does not reveal the job's id.
	Key  string
	Body []byte
	// Attempt is the number of this attempt, starting at 1.
	Attempt int
	// Accepted is when the job was enqueued.
	Accepted time.Time
}

// Outcome is the result of one attempt at a job. The attempt has succeeded if Err is nil.
type Outcome struct {
	// Answer is kept for Status if the job ends with this attempt, unless it exceeds MaxBody.
	Answer []byte
	Err    error
	// IsPermanent is true if no retry would help, so that the job is dead at once. IsUntried is
	// true if the attempt was not made, so that it does not count.
	IsPermanent, IsUntried bool
	// RetryAfter is the least wait before a job that failed, or was not tried, runs again. Many
	// such failures in a row hold back other jobs too. After a success, it holds back every worker
	// for that long.
	RetryAfter time.Duration
	// IsOutage makes the other jobs that are held back wait for the whole RetryAfter, up to a
	// minute, instead of a backoff that starts short.
	IsOutage bool
}

// worker is the state of one call of Work. One goroutine receives jobs from the broker, one
// dispatches them, and each call of the handler has a goroutine of its own.
type worker struct {
	WorkOptions
	*Queue
	pacer   Pacer
	permits *permitPool
	// stopping ends when no more jobs may start. grace ends stopGrace later, and cancels the jobs
	// that are still running.
	stopping, grace context.Context

	// ready holds the prefetched jobs, and has room for two fetches.
	ready chan *takenJob
	// drained signals that ready has room for another fetch.
	drained chan struct{}
	// prefetch is the most jobs in one fetch from the broker.
	prefetch int
	// settling is a semaphore that bounds the jobs whose outcome is being stored.
	settling chan struct{}
	// restUntil is the time, in Unix milliseconds, until which the worker starts no job because an
	// attempt could not be made.
	restUntil atomic.Int64
	// busy counts the goroutines that check jobs for duplicates, run them or store their outcomes.
	busy sync.WaitGroup
	// calls counts the calls of the handler that are waiting for their turn or running.
	calls atomic.Int32
}

// Work runs jobs, and blocks until the context ends or the queue is closed. Jobs in progress then
// get 10 seconds to finish. It returns an error only if options.NewPacer fails.
func (q *Queue) Work(ctx context.Context, options WorkOptions) (err error) {
	if !q.addWorker() {
		return nil
	}
	defer q.workers.Done()
	w := &worker{WorkOptions: options.WithDefaults(), Queue: q, pacer: unpaced{}, drained: make(chan struct{}, 1)}
	if w.NewPacer != nil {
		w.pacer, err = w.NewPacer(q.name, w.Concurrency)
		if err != nil {
			return err
		}
	}
	defer w.pacer.Close()
	w.permits = newPermitPool(w.pacer, w.Concurrency)
	defer w.permits.close()

	// Prefetch little, since no other worker can start the jobs that this one has fetched.
	w.prefetch = min(w.Concurrency, 256)
	if interval := w.pacer.Interval(); interval > 0 {
		w.prefetch = min(w.prefetch, int(100*time.Millisecond/interval))
	}
	w.prefetch = max(w.prefetch, w.BatchSize)
	w.ready = make(chan *takenJob, 2*w.prefetch)
	w.settling = make(chan struct{}, max(4*w.prefetch, 16))

	var stop, giveUp context.CancelFunc
	w.stopping, stop = context.WithCancel(ctx)
	w.grace, giveUp = context.WithCancel(context.WithoutCancel(ctx))
	defer stop()
	defer giveUp()
	unregister := context.AfterFunc(q.working, stop)
	defer unregister()
	w.run(giveUp)
	return nil
}

// addWorker registers a worker for Close to wait for. It reports false if the queue is closing.
func (q *Queue) addWorker() (isOpen bool) {
	q.closeMu.Lock()
	defer q.closeMu.Unlock()
	isOpen = q.working.Err() == nil
	if isOpen {
		q.workers.Add(1)
	}
	return isOpen
}

// run receives and dispatches jobs until the worker stops, and then waits for the jobs in progress.
// It calls giveUp if they take longer than stopGrace.
func (w *worker) run(giveUp func()) {
	var receiver broker.Receiver
	var receiving sync.WaitGroup
	receiving.Go(func() { receiver = w.receiveLoop() })
	w.dispatch()
	grace := time.AfterFunc(stopGrace, giveUp)
	defer grace.Stop()
	receiving.Wait()
	w.returnPrefetched(nil)
	w.busy.Wait()
	if receiver != nil {
		receiver.Close()
	}
}

// isHeld reports whether the worker must start no job now, because it is stopping, blocked or
// backing off, or the queue is paused. It is also true while the broker is down, since the queue
// may have been paused meanwhile.
func (w *worker) isHeld() bool {
	v := w.snapshot.Load()
	now := time.Now()
	return w.stopping.Err() != nil || v == nil || v.err != nil || v.pause != nil || now.Before(w.heldUntil(v)) ||
		now.UnixMilli() < w.restUntil.Load() || w.IsBlocked != nil && w.IsBlocked()
}

// isIdle reports whether the worker has no job that is waiting, running or having its outcome
// stored.
func (w *worker) isIdle() bool { return len(w.ready)+len(w.settling)+int(w.calls.Load()) == 0 }

// report passes an error to OnError, unless the worker is stopping.
func (w *worker) report(err error) {
	if w.OnError != nil && w.stopping.Err() == nil {
		w.OnError(err)
	}
}

// receiveLoop prefetches jobs until the worker stops. It returns its receiver, which may be nil,
// for the caller to close once every job has been settled.
func (w *worker) receiveLoop() (receiver broker.Receiver) {
	away := newAbsence(time.Now())
	for w.stopping.Err() == nil {
		now := time.Now()
		isDue := away.isDue(now, w.IsBlocked != nil && w.IsBlocked())
		var err error
		switch {
		case isDue && receiver != nil && receiver.OwnsPartitions() && w.isIdle():
			receiver.Close()
			receiver = nil
			away.begin(now)
		case w.isHeld() || now.Before(away.until) || len(w.ready) > w.prefetch:
			select {
			case <-w.drained:
			case <-time.After(tick):
			}
		case receiver == nil:
			receiver, err = w.fifo.NewReceiver()
		default:
			err = receiver.Receive(w.stopping, w.prefetch, w.take)
			if errors.Is(err, broker.ErrStaleReceiver) {
				receiver.Close()
				receiver = nil
			}
		}
		if err != nil {
			w.report(err)
			_ = sleep.For(w.stopping, pollEvery) // The loop's condition handles a cancellation.
		}
	}
	return receiver
}
