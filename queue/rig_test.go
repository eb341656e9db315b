package queue_test

import (
	"context"
	"errors"
	"regexp"
	"slices"
	"sync"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
)

var errBackend = errors.New("the backend is down")

func succeed(_ context.Context, job queue.Job) queue.Result {
	return queue.Result{Answer: append([]byte("did "), job.Body...)}
}

func fail(context.Context, queue.Job) queue.Result { return queue.Result{Err: errBackend} }

// rig is a queue of a test's own, and the attempts that its workers have made.
type rig struct {
	*testing.T
	*queue.Queue
	engine  func(*testing.T) queue.Engine
	options queue.Options

	mu   sync.Mutex
	seen []queue.Job
}

func newRig(t *testing.T, engine func(*testing.T) queue.Engine, options queue.Options) *rig {
	name := regexp.MustCompile(`\W`).ReplaceAllString(t.Name(), "")
	options.Name = name[max(len(name)-40, 0):]
	r := &rig{T: t, engine: engine, options: options}
	r.Queue = r.another()
	return r
}

// another opens the queue as another process would, and waits until the engine is ready.
func (r *rig) another() *queue.Queue {
	options := r.options
	options.Engine = r.engine(r.T)
	q, err := queue.Open(options)
	check(r.T, err)
	r.Cleanup(q.Close)
	testenv.Eventually(r, "the engine", func() bool { _, err := q.Stats(r.Context()); return err == nil })
	return q
}

func (r *rig) enqueue(body string) string {
	r.Helper()
	return must[string](r.T)(r.Enqueue(r.Context(), []byte(body)))
}

func (r *rig) note(jobs ...queue.Job) {
	r.mu.Lock()
	defer r.mu.Unlock()
	r.seen = append(r.seen, jobs...)
}

func (r *rig) attempts() []queue.Job {
	r.mu.Lock()
	defer r.mu.Unlock()
	return slices.Clone(r.seen)
}

func (r *rig) start(work func(context.Context) error) (stop func()) {
	ctx, cancel := context.WithCancel(r.Context())
	var working sync.WaitGroup
	working.Go(func() { testenv.EqualText(r.T, "the worker's error", work(ctx), nil) })
	stop = func() { cancel(); working.Wait() }
	r.Cleanup(stop)
	return stop
}

func (r *rig) work(q *queue.Queue, options queue.WorkOptions, handle func(context.Context, queue.Job) queue.Result) (stop func()) {
	return r.start(func(ctx context.Context) error {
		return q.Work(ctx, options, func(ctx context.Context, job queue.Job) queue.Result {
			r.note(job)
			return handle(ctx, job)
		})
	})
}

func (r *rig) status(id string) queue.Status {
	r.Helper()
	return must[queue.Status](r.T)(r.Status(r.Context(), id))
}

// await fails if the job is ever unknown.
func (r *rig) await(id string, state queue.State) (s queue.Status) {
	r.Helper()
	testenv.Eventually(r, "a job to be "+string(state), func() bool { s = r.status(id); return s.State == state })
	return s
}

func (r *rig) stats() queue.Stats {
	r.Helper()
	return must[queue.Stats](r.T)(r.Stats(r.Context()))
}

func (r *rig) awaitDepth(depth int64) {
	r.Helper()
	testenv.Eventually(r, "the depth", func() bool { return r.stats().Depth == depth })
}

func (r *rig) dead() (all []queue.DeadJob) {
	for job, err := range r.Dead(r.Context()) {
		check(r.T, err)
		all = append(all, job)
	}
	return all
}

func (r *rig) expectError(what string, got, want error) {
	r.Helper()
	if !errors.Is(got, want) {
		r.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func errorOf[T any](_ T, err error) error { return err }
