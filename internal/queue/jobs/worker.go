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

// Bounds of WorkOptions.
const (
	MaxConcurrency = 5000
	MaxBatch       = 5000
	MaxAttempts    = 1000
)

const (
	// tick is how soon a worker that waits sees a pause.
	tick = 20 * time.Millisecond
	// stopGrace is how long the jobs in progress get to end when a worker stops.
	stopGrace = 10 * time.Second
)

// WorkOptions configure a worker. Zero is the default.
type WorkOptions struct {
	// Concurrency is the most calls of Handle at once. It is 64 by default.
	Concurrency int
	// NewPacer returns the Pacer that this worker shares with others, given the queue's name and
	// Concurrency with its default applied. The worker closes the Pacer when it stops. If NewPacer
	// is nil, the worker has no rate, and Concurrency applies to it alone.
	NewPacer func(queue string, concurrency int) (Pacer, error)

	// Rate, PaceOf, Store and Nodes have moved to pace.Options; see moved.go.
	Rate, PaceOf string
	Store        movedStore
	Nodes        int

	Attempts            int
	Backoff, MaxBackoff time.Duration
	// Timeout bounds one call of Handle.
	Timeout time.Duration
	// A batch goes when it has BatchSize jobs, or its first has waited BatchWait.
	BatchSize int
	BatchWait time.Duration

	// IsBlocked says that this worker must start nothing. It and OnError may be nil.
	IsBlocked func() bool
	OnError   func(error)
	// OnDead hears of each job that this worker has put among the dead.
	OnDead func(Status)
	// Handle gives an outcome for each job.
	Handle func(context.Context, []Job) []Outcome
}

// WithDefaults fills them in.
func (o WorkOptions) WithDefaults() WorkOptions {
	o.Concurrency = cmp.Or(o.Concurrency, 64)
	o.Attempts = cmp.Or(o.Attempts, 10)
	o.BatchSize = cmp.Or(o.BatchSize, 1)
	o.MaxBackoff = cmp.Or(o.MaxBackoff, max(5*time.Minute, o.Backoff))
	o.Backoff = cmp.Or(o.Backoff, min(time.Second, o.MaxBackoff))
	o.Timeout = cmp.Or(o.Timeout, 30*time.Second)
	return o
}

// Job is one attempt.
type Job struct {
	// Key is the same in every attempt, and does not give the id away.
	Key      string
	Body     []byte
	Attempt  int
	Accepted time.Time
}

// Outcome is an attempt's. It has succeeded if it has no Err.
type Outcome struct {
	Answer []byte
	Err    error
	// IsPermanent says that no retry would help, and IsUntried that the attempt was not made and does not count.
	IsPermanent, IsUntried bool
	// RetryAfter is the least wait before a job that has failed, or was not tried, runs again. Many
	// such failures in a row hold back other jobs too. After a success it holds back every worker.
	RetryAfter time.Duration
	// IsOutage says that those who are held back wait for the whole RetryAfter, up to a minute,
	// and not for a time that starts short.
	IsOutage bool
}

// worker has three stages. One goroutine receives, one dispatches, and each call has its own.
type worker struct {
	WorkOptions
	*Queue
	pacer   Pacer
	permits *permitPool
	// stopping ends when no more jobs may start, and grace when the grace is over.
	stopping, grace context.Context

	// ready has room for two receipts of prefetch, and drained says that one has left it.
	ready    chan *takenJob
	drained  chan struct{}
	prefetch int
	// settling bounds the jobs whose outcome is being stored.
	settling chan struct{}
	// restUntil is in Unix milliseconds.
	restUntil atomic.Int64
	busy      sync.WaitGroup
	// calls counts those that wait for their turn or run.
	calls atomic.Int32
}

// Work runs jobs until the context ends or the queue is closed. It fails only for its options.
func (q *Queue) Work(ctx context.Context, options WorkOptions) (err error) {
	if !q.addWorker() {
		return nil
	}
	defer q.workers.Done()
	options = options.withMovedPace()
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

func (q *Queue) addWorker() (isOpen bool) {
	q.closeMu.Lock()
	defer q.closeMu.Unlock()
	isOpen = q.working.Err() == nil
	if isOpen {
		q.workers.Add(1)
	}
	return isOpen
}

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

// isHeld is true while the broker is away too, since the queue may have been paused.
func (w *worker) isHeld() bool {
	v := w.snapshot.Load()
	now := time.Now()
	return w.stopping.Err() != nil || v == nil || v.err != nil || v.pause != nil || now.Before(w.heldUntil(v)) ||
		now.UnixMilli() < w.restUntil.Load() || w.IsBlocked != nil && w.IsBlocked()
}

// isIdle reports whether the worker has no job that is waiting, running or being settled.
func (w *worker) isIdle() bool { return len(w.ready)+len(w.settling)+int(w.calls.Load()) == 0 }

func (w *worker) report(err error) {
	if w.OnError != nil && w.stopping.Err() == nil {
		w.OnError(err)
	}
}

func (w *worker) receiveLoop() (receiver broker.Receiver) {
	away := newAbsence(time.Now())
	for w.stopping.Err() == nil {
		now := time.Now()
		isDue := away.isDue(now, w.IsBlocked != nil && w.IsBlocked())
		var err error
		switch {
		case isDue && receiver != nil && receiver.HoldsAShare() && w.isIdle():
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
