package queuetest

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"sync"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
)

// ErrBackend is the error with which the tests' handlers fail a job.
var ErrBackend = errors.New("the backend is down")

// Succeed is a handler that completes every job, with "did " and the job's body as the answer.
func Succeed(_ context.Context, job queue.Job) queue.Result {
	return queue.Result{Answer: append([]byte("did "), job.Body...)}
}

// failIf returns a failure with ErrBackend if fails is set, and otherwise a success.
func failIf(fails bool) queue.Result {
	if fails {
		return queue.Result{Err: ErrBackend}
	}
	return queue.Result{}
}

// Fail is a handler that fails every attempt with ErrBackend.
func Fail(context.Context, queue.Job) queue.Result { return queue.Result{Err: ErrBackend} }

// Rig is a queue that belongs to one test, with a record of the attempts that its workers have
// made. Its methods fail the test instead of returning an error. Attempts may be called from a
// handler.
type Rig struct {
	*testing.T
	*queue.Queue
	// Engine and Options are what OpenAnother opens the queue with.
	Engine  Opener
	Options queue.Options

	mu   sync.Mutex
	seen []queue.Job
}

// NewRig opens a queue that is named after the test, and blocks until its engine is ready.
func NewRig(t *testing.T, engine Opener, options queue.Options) *Rig {
	name := regexp.MustCompile(`\W`).ReplaceAllString(t.Name(), "")
	options.Name = name[max(len(name)-40, 0):]
	r := &Rig{T: t, Engine: engine, Options: options}
	r.Queue = r.OpenAnother()
	return r
}

// OpenAnother opens the rig's queue once more, as another process would, and blocks until the
// engine is ready. The new queue is closed when the test ends.
func (r *Rig) OpenAnother() *queue.Queue {
	options := r.Options
	options.Engine = r.Engine(r.T)
	q, err := queue.Open(options)
	testenv.NoError(r.T, err)
	r.Cleanup(q.Close)
	r.eventually("the engine", func() bool {
		_, err := q.Stats(r.Context())
		return err == nil
	})
	return q
}

// Add enqueues a job and returns its id.
func (r *Rig) Add(body string) string {
	r.Helper()
	return testenv.Must[string](r.T)(r.Enqueue(r.Context(), []byte(body)))
}

// note records attempts at jobs, so that Attempts can return them.
func (r *Rig) note(jobs ...queue.Job) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.seen = append(r.seen, jobs...)
}

// Attempts returns the jobs that StartWorker's handlers have been given so far, in order.
func (r *Rig) Attempts() []queue.Job {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.seen)
}

// Start runs work in a goroutine, and reports an error if work returns one. The returned function
// cancels work and waits for it, as the end of the test also does.
func (r *Rig) Start(work func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(r.Context())
	var working sync.WaitGroup
	working.Go(func() { r.expect("the worker's error", work(ctx), nil) })
	stop = func() {
		cancel()
		working.Wait()
	}
	r.Cleanup(stop)
	return stop
}

// StartWorker is like Start, for a worker on q whose attempts the rig records.
func (r *Rig) StartWorker(
	q *queue.Queue,
	options queue.WorkOptions,
	handle func(context.Context, queue.Job) queue.Result,
) (stop func()) {
	return r.Start(func(ctx context.Context) error {
		return q.Work(ctx, options, func(ctx context.Context, job queue.Job) queue.Result {
			r.note(job)
			return handle(ctx, job)
		})
	})
}

// StatusOf returns the status of the job with that id.
func (r *Rig) StatusOf(id string) queue.Status {
	r.Helper()
	return testenv.Must[queue.Status](r.T)(r.Status(r.Context(), id))
}

// Await blocks until the job is in the state, and returns its status. It fails the test if the job
// is ever unknown.
func (r *Rig) Await(id string, state queue.State) (s queue.Status) {
	r.Helper()
	r.eventually("a job to be "+string(state), func() bool {
		s = r.StatusOf(id)
		return s.State == state
	})
	return s
}

// CurrentStats returns the queue's statistics.
func (r *Rig) CurrentStats() queue.Stats {
	r.Helper()
	return testenv.Must[queue.Stats](r.T)(r.Stats(r.Context()))
}

// AwaitDepth blocks until the queue holds exactly depth jobs.
func (r *Rig) AwaitDepth(depth int64) {
	r.Helper()
	r.eventually("the depth", func() bool { return r.CurrentStats().Depth == depth })
}

// DeadJobs returns all of the queue's dead jobs.
func (r *Rig) DeadJobs() (all []queue.DeadJob) {
	for job, err := range r.Dead(r.Context()) {
		testenv.NoError(r.T, err)
		all = append(all, job)
	}
	return all
}

// ExpectError reports an error unless got is or wraps want. what says which call was made.
func (r *Rig) ExpectError(what string, got, want error) {
	r.Helper()
	if !errors.Is(got, want) {
		r.Errorf("%s: got %v, want %v", what, got, want)
	}
}

// ErrorOf returns the error of a call that has two results.
func ErrorOf[T any](_ T, err error) error { return err }

// Fill enqueues count jobs, whose bodies are the numbers from 0 up.
func (r *Rig) Fill(count int) {
	for i := range count {
		r.Add(fmt.Sprint(i))
	}
}

// addOnce enqueues a job under an idempotency key and returns its id, or fails the test.
func (r *Rig) addOnce(scope, key string, body []byte) string {
	r.Helper()
	return testenv.Must[string](r.T)(r.EnqueueOnce(r.Context(), scope, key, body))
}

// expect reports an error unless got and want print the same.
func (r *Rig) expect(what string, got, want any) {
	r.Helper()
	testenv.EqualText(r.T, what, got, want)
}

func (r *Rig) eventually(what string, done func() bool) {
	r.Helper()
	testenv.Eventually(r.T, what, done)
}
