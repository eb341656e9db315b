package e2e

import (
	"context"
	"errors"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
	"github.com/weirhq/weir/queue/embedded"
)

// longLived outlasts any release that will read a fixture.
const longLived = 90 * 365 * 24 * time.Hour

// jobs is the embedded engine's. The other engines keep the same values.
type jobs struct {
	*testing.T
	*queue.Queue
}

func openJobs(t *testing.T, dir string) jobs {
	engine := must(embedded.Open(embedded.Options{Dir: filepath.Join(dir, "queue")}))(t)
	t.Cleanup(engine.Close)
	q := must(queue.Open(queue.Options{Engine: engine, Name: "orders", Deadline: longLived, Keep: longLived, DeadFor: longLived}))(t)
	t.Cleanup(q.Close)
	testenv.Eventually(t, "the engine", func() bool { _, err := q.Stats(t.Context()); return err == nil })
	return jobs{t, q}
}

// drain answers each job with its body and key, and fails those that ask for it.
func (j jobs) drain() {
	ctx, stop := context.WithCancel(j.Context())
	stopped := make(chan error)
	go func() {
		stopped <- j.Work(ctx, queue.WorkOptions{}, func(_ context.Context, job queue.Job) queue.Result {
			return queue.Result{Answer: []byte(string(job.Body) + " " + job.Key), Err: map[string]error{"fails": errors.New("as it asked")}[string(job.Body)], Permanent: true}
		})
	}()
	testenv.Eventually(j, "the queue to drain", func() bool { return must(j.Stats(j.Context()))(j.T).Depth == 0 })
	stop()
	testenv.Equal(j.T, "the worker", <-stopped, nil)
}

func (j jobs) once() string {
	return must(j.EnqueueOnce(j.Context(), "caller", "key", []byte("keyed")))(j.T)
}

func (j jobs) statuses(ids []string) (all []any) {
	for _, id := range ids {
		s := must(j.Status(j.Context(), id))(j.T)
		all = append(all, []any{s.State, s.Attempts, string(s.Answer), s.Error})
	}
	return all
}

func storedQueue() storedKind {
	return storedKind{
		write: func(t *testing.T, dir string) {
			j := openJobs(t, dir)
			enqueue := func(body string) string { return must(j.Enqueue(t.Context(), []byte(body)))(t) }
			ids := []string{enqueue("done"), enqueue("fails")}
			j.drain()
			testenv.Equal(t, "pausing", j.Pause(t.Context()), nil)
			writeBytes(t, filepath.Join(dir, "ids"), []byte(strings.Join(append(ids, enqueue("waits"), j.once()), "\n")))
		},
		reads: map[string]func(*testing.T, string) any{"jobs": func(t *testing.T, dir string) any {
			j, ids := openJobs(t, dir), strings.Fields(readText(t, filepath.Join(dir, "ids")))
			stats := must(j.Stats(t.Context()))(t)
			found := map[string]any{"depth": stats.Depth, "paused": stats.Paused, "before": j.statuses(ids), "a repeated key gives its job": j.once() == ids[3]}
			for dead, err := range j.Dead(t.Context()) {
				found["dead"] = []any{dead.ID == ids[1], string(dead.Body), err}
			}
			testenv.Equal(t, "resuming", j.Resume(t.Context()), nil)
			j.drain()
			found["drained"] = j.statuses(ids)
			return found
		}},
	}
}
