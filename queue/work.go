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

// Shared lets the workers of many processes keep one pace. Package redispace opens one.
type Shared interface {
	// Counters is for this package's own use.
	Counters() store.Store
}

// WorkOptions configure a worker. The zero value is usable.
type WorkOptions struct {
	// Rate is the most jobs that start, as in "2000/s", or empty for no limit.
	Rate string
	// Concurrency is the most calls of the handler at once: 64 by default, and at most 5,000.
	Concurrency int
	// Shared makes those two hold for all the queue's workers together. Without it they are this worker's.
	Shared Shared

	// Attempts is 10 by default, and at most 1,000.
	Attempts int
	// The wait before a retry starts at Backoff (a second) and doubles up to MaxBackoff (5 minutes), less a random part of up to half.
	Backoff, MaxBackoff time.Duration
	// Timeout ends the handler's context, after 30 seconds by default.
	Timeout time.Duration

	// Breaker hears how each call went, and only its probes start while it is open. A permanent failure is no fault of the dependency.
	Breaker *breaker.Breaker
	// OnError hears of the worker's own troubles, and of panics. It goes on after all of them.
	OnError func(error)
}

// Job is one attempt.
type Job struct {
	// Key is the same in every attempt and after a redrive. Record it with the job's effect, so that a repeat has none.
	Key  string
	Body []byte
	// Attempt starts at 1. One that a crash has cut short is not counted.
	Attempt  int
	Accepted time.Time
}

// Result is an attempt's. The zero value is a success.
type Result struct {
	// Answer is for [Queue.Status]. One above 900 KiB is not kept.
	Answer []byte
	// Err has the job tried again, unless it is Permanent, and then it is dead at once.
	Err       error
	Permanent bool
	// RetryAfter, with Err, is the least wait before this job's next attempt, up to an hour. Other
	// jobs wait only after ten such failures in a row, and for at most a minute at a time.
	// Without Err, it holds back all the queue's workers for that long.
	RetryAfter time.Duration
}

// Work runs jobs until the context ends or the queue is closed. Calls in progress then
// get 10 seconds before their own contexts end. Its error is nil unless an option is wrong.
func (q *Queue) Work(ctx context.Context, options WorkOptions, handle func(context.Context, Job) Result) error {
	return q.WorkBatches(ctx, options, Batching{Size: 1}, func(ctx context.Context, batch []Job) []Result {
		return []Result{handle(ctx, batch[0])}
	})
}

// Batching says when a batch goes: when it has Size jobs (100, and at most 5,000), or its first has waited for Wait (100 ms).
type Batching struct {
	Size int
	Wait time.Duration
}

// WorkBatches is [Queue.Work] for many jobs in a call. The handler gives a result for each job, or one for
// all, or none for a success. A job's last retry is made alone, so that it does not die of another's fault.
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
		BatchSize: cmp.Or(
			batching.Size,
			100,
		),
		BatchWait: cmp.Or(batching.Wait, 100*time.Millisecond),
		OnError:   o.OnError,
		Handle:    func(ctx context.Context, batch []jobs.Job) []jobs.Outcome { return call(ctx, o.Breaker, batch, handle) },
	}
	if o.Breaker != nil {
		options.IsBlocked = func() bool { return o.Breaker.RetryAfter() > 0 }
	}
	if err := q.core.Work(ctx, options); err != nil {
		return fmt.Errorf("queue: Rate: %w", err)
	}
	return nil
}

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
		outcomes[i] = (jobs.Outcome{Answer: r.Answer, Err: r.Err, IsPermanent: r.Permanent, RetryAfter: r.RetryAfter})
		if r.Err == nil || r.Permanent {
			verdict = breaker.Success
		}
	}
	if errors.Is(ctx.Err(), context.Canceled) {
		verdict = breaker.Neutral
	}
	return outcomes
}
