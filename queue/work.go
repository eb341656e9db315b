package queue

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/limit/pace"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/queue/jobs"
)

// Shared lets the workers of many processes share one rate limit and one concurrency limit. Package
// redispace provides the implementation.
type Shared interface {
	// Counters returns the underlying store of counters. It is for this package's own use.
	Counters() store.Store
}

// WorkOptions configure a worker. The zero value is usable.
type WorkOptions struct {
	// Rate limits how fast jobs start, as in "2000/s". If it is empty, there is no limit.
	Rate string
	// Concurrency is the most calls of the handler at once: 64 by default, and at most 5,000.
	Concurrency int
	// Shared makes Rate and Concurrency apply to all of the queue's workers together. If it is nil,
	// they apply to this worker alone.
	Shared Shared

	// Attempts is how often a job is tried before it is dead: 10 by default, and at most 1,000.
	Attempts int
	// The wait before a retry starts at Backoff (a second by default) and doubles up to MaxBackoff
	// (5 minutes by default), less a random part of up to half.
	Backoff, MaxBackoff time.Duration
	// Timeout ends the handler's context, after 30 seconds by default.
	Timeout time.Duration

	// Breaker, if not nil, is told the result of each call of the handler. No job starts while it
	// is open, and only its probes start while it is half-open. A Permanent failure counts as a
	// success, since it is no fault of the dependency.
	Breaker *breaker.Breaker
	// OnError, if not nil, is called with the worker's own errors, such as a failure of the engine
	// or a panic in the handler. The worker keeps running after any of them.
	OnError func(error)
}

// Job is what the handler is given for one attempt at a job.
type Job struct {
	// Key identifies the job, and is the same in every attempt and after a redrive. Store it
	// together with the job's effect, so that the handler can recognize a repeat and skip it.
	Key  string
	Body []byte
	// Attempt is the number of this attempt, starting at 1. An attempt that a crash has cut short
	// is not counted.
	Attempt  int
	Accepted time.Time
}

// Result is the outcome of one attempt at a job. The zero value is a success.
type Result struct {
	// Answer is stored for [Queue.Status] to return, if the job ends with this attempt. An Answer
	// larger than 900 KiB is not kept.
	Answer []byte
	// Err, if not nil, fails the attempt. The job is then retried while it has attempts left,
	// unless Permanent is true, in which case it is dead at once.
	Err       error
	Permanent bool
	// RetryAfter, with Err, is the least wait before this job's next attempt, up to an hour. Other
	// jobs wait only after ten such failures in a row, and for at most a minute at a time.
	// Without Err, it holds back all the queue's workers for that long.
	RetryAfter time.Duration
}

// Work calls handle for each job, from several goroutines at once, and blocks until ctx ends or the
// queue is closed. Calls in progress then get 10 seconds before their own contexts end. Work
// returns an error only if an option is invalid.
func (q *Queue) Work(ctx context.Context, options WorkOptions, handle func(context.Context, Job) Result) error {
	return q.WorkBatches(ctx, options, Batching{Size: 1}, func(ctx context.Context, batch []Job) []Result {
		return []Result{handle(ctx, batch[0])}
	})
}

// Batching configures the batches of [Queue.WorkBatches]. A batch is handled once it has Size jobs
// (100 by default, and at most 5,000), or its first job has waited for Wait (100 ms by default).
type Batching struct {
	Size int
	Wait time.Duration
}

// WorkBatches is like [Queue.Work], but passes a batch of jobs to each call of handle. The handler
// returns one result for each job, or a single result for all, or none if all have succeeded. A
// job's last retry gets a call of its own, so that it does not die because of another job's
// failure.
func (q *Queue) WorkBatches(
	ctx context.Context,
	o WorkOptions,
	batching Batching,
	handle func(context.Context, []Job) []Result,
) error {
	switch {
	case o.Concurrency < 0 || o.Concurrency > jobs.MaxConcurrency || batching.Size < 0 || batching.Size > jobs.MaxBatch:
		return errors.New("queue: Concurrency and Size must be from 0 to 5,000")
	case o.Attempts < 0 || o.Attempts > jobs.MaxAttempts:
		return errors.New("queue: Attempts must be from 0 to 1,000")
	case min(o.Backoff, o.MaxBackoff, o.Timeout, batching.Wait) < 0 || o.MaxBackoff != 0 && o.MaxBackoff < o.Backoff:
		return errors.New("queue: no time can be negative, nor MaxBackoff shorter than Backoff")
	}
	var counters store.Store
	if o.Shared != nil {
		counters = o.Shared.Counters()
	}
	options := jobs.WorkOptions{
		Concurrency: o.Concurrency,
		NewPacer: func(queue string, concurrency int) (jobs.Pacer, error) {
			return pace.New(pace.Options{Queue: queue, Rate: o.Rate, Concurrency: concurrency, Store: counters})
		},
		Attempts:   o.Attempts,
		Backoff:    o.Backoff,
		MaxBackoff: o.MaxBackoff,
		Timeout:    o.Timeout,
		BatchSize:  cmp.Or(batching.Size, 100),
		BatchWait:  cmp.Or(batching.Wait, 100*time.Millisecond),
		OnError:    o.OnError,
		Handle:     func(ctx context.Context, batch []jobs.Job) []jobs.Outcome { return call(ctx, o.Breaker, batch, handle) },
	}
	if o.Breaker != nil {
		options.IsBlocked = func() bool { return o.Breaker.RetryAfter() > 0 }
	}
	if err := q.core.Work(ctx, options); err != nil {
		return fmt.Errorf("queue: Rate: %w", err)
	}
	return nil
}

// call runs handle on a batch and converts its results. If b is not nil, it first asks that breaker
// for permission, and afterwards reports the result to it.
func call(
	ctx context.Context,
	b *breaker.Breaker,
	batch []jobs.Job,
	handle func(context.Context, []Job) []Result,
) []jobs.Outcome {
	pass := breaker.Pass{}
	isAllowed := true
	verdict := breaker.Failure
	if b != nil {
		pass, isAllowed = b.Allow()
	}
	if !isAllowed {
		return slices.Repeat([]jobs.Outcome{{Err: breaker.ErrOpen, IsUntried: true}}, len(batch))
	}
	defer func() { pass.Report(verdict) }()
	list := make([]Job, len(batch))
	outcomes := make([]jobs.Outcome, len(batch))
	for i, job := range batch {
		list[i] = Job(job)
	}
	results := handle(ctx, list)
	if len(results) == 0 {
		results = []Result{{}}
	} else if len(results) != 1 && len(results) != len(batch) {
		panic(fmt.Sprintf("the handler gave %d results for %d jobs", len(results), len(batch)))
	}
	for i := range outcomes {
		r := results[min(i, len(results)-1)]
		outcomes[i] = jobs.Outcome{Answer: r.Answer, Err: r.Err, IsPermanent: r.Permanent, RetryAfter: r.RetryAfter}
		if r.Err == nil || r.Permanent {
			verdict = breaker.Success
		}
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		verdict = breaker.Neutral
	}
	return outcomes
}
