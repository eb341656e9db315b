package queue_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
	"github.com/weirhq/weir/queue/embedded"
)

func whatHasEndedBehindARetryStaysEnded(r *rig) {
	var last string
	for i := range 100 {
		last = r.enqueue(fmt.Sprint(i%5 == 0))
	}
	options, handle := queue.WorkOptions{Backoff: time.Hour}, func(_ context.Context, job queue.Job) queue.Result {
		return queue.Result{Err: map[string]error{"true": errBackend}[string(job.Body)]}
	}
	for round := range 3 {
		stop := r.work(r.another(), options, handle)
		r.awaitDepth(20)
		r.awaitUnknown(last)
		// These come after all that would be delivered again.
		for range 20 {
			last = r.enqueue("false")
		}
		testenv.Eventually(r, "the new ones", func() bool { return len(r.attempts()) >= 120+20*round })
		r.awaitDepth(20)
		stop()
	}
	testenv.EqualText(r.T, "attempts", len(r.attempts()), 160)
}

func aBlockedWorkerKeepsNoJobs(r *rig) {
	b, _ := breaker.New(breaker.Options{})
	r.work(r.Queue, queue.WorkOptions{Breaker: b}, succeed)
	r.await(r.enqueue("a"), queue.Done)
	b.Force(breaker.Open, time.Hour)
	r.work(r.another(), queue.WorkOptions{}, succeed)
	r.fill(40)
	r.awaitDepth(0)
}

func aJobOutlastsItsKey(r *rig) {
	first := must[string](r.T)(r.EnqueueOnce(r.Context(), "", "k", []byte("first")))
	r.Close()
	r.options.Deadline, r.options.Keep = 2*time.Second, time.Second
	r.Queue = r.another()
	testenv.Eventually(r, "the key to be free", func() bool { return errorOf(r.EnqueueOnce(r.Context(), "", "k", []byte("second"))) == nil })
	r.work(r.Queue, queue.WorkOptions{}, succeed)
	r.awaitDepth(0)
	keys := map[string]string{}
	for _, job := range r.attempts() {
		keys[string(job.Body)] = job.Key
	}
	if keys["first"] == "" || keys["first"] == keys["second"] {
		r.Errorf("%s and the next ran as %v", first, keys)
	}
}

// The short one comes last, and the table that has them keeps nothing for more than 4 s.
func theLongestRetryAfterStands(r *rig) {
	var waits atomic.Int64
	var both sync.WaitGroup
	both.Add(2)
	for range 2 {
		r.work(r.another(), queue.WorkOptions{Concurrency: 1, Attempts: 1}, func(context.Context, queue.Job) queue.Result {
			n := waits.Add(1)
			if n > 2 {
				return queue.Result{}
			}
			both.Done()
			both.Wait()
			time.Sleep(time.Duration(n) * 30 * time.Millisecond)
			return queue.Result{RetryAfter: map[int64]time.Duration{1: time.Hour, 2: 3 * time.Second}[n]}
		})
	}
	testenv.Eventually(r, "both to have a job", func() bool { r.enqueue("a"); time.Sleep(50 * time.Millisecond); return waits.Load() >= 2 })
	for range 12 {
		r.enqueue("a")
		time.Sleep(500 * time.Millisecond)
	}
	testenv.EqualText(r.T, "attempts", len(r.attempts()), 2)
}

func TestAKeyWhoseJobAPowerCutTookIsFree(t *testing.T) {
	t.Parallel()
	afterAPowerCut(t, time.Hour)
	afterAPowerCut(t, -1)
}

func afterAPowerCut(t *testing.T, keep time.Duration) {
	dir, synced := t.TempDir(), t.TempDir()
	run := func(use func(*rig)) {
		e := must[*embedded.Engine](t)(embedded.Open(embedded.Options{Dir: dir}))
		defer e.Close()
		r := newRig(t, func(*testing.T) queue.Engine { return e }, queue.Options{Keep: keep})
		defer r.Close()
		use(r)
	}
	ids := map[string]string{}
	send := func(r *rig, key string) (isRepeat bool) {
		id := must[string](t)(r.EnqueueOnce(t.Context(), "", key, nil))
		isRepeat, ids[key] = ids[key] == id, id
		return isRepeat
	}
	run(func(r *rig) {
		send(r, "done")
		stop := r.work(r.Queue, queue.WorkOptions{}, succeed)
		r.awaitDepth(0)
		stop()
		send(r, "waiting")
	})
	line := must[[]string](t)(filepath.Glob(filepath.Join(dir, "jetstream", "*", "streams", "*-jobs")))[0]
	check(t, os.CopyFS(synced, os.DirFS(line)))
	run(func(r *rig) { send(r, "lost"); send(r, "lost too") })
	check(t, os.RemoveAll(line))
	check(t, os.CopyFS(line, os.DirFS(synced)))
	run(func(r *rig) {
		testenv.EqualText(t, "which are repeats", fmt.Sprint(send(r, "done"), send(r, "waiting"), send(r, "lost too"), send(r, "lost"), send(r, "lost")), "true true false false true")
		r.work(r.Queue, queue.WorkOptions{}, succeed)
		r.awaitDepth(0)
		testenv.EqualText(t, "attempts", len(r.attempts()), 3)
	})
}

func TestABatchsLastAttemptsObeyRetryAfter(t *testing.T) {
	r := newEmbeddedRig(t)
	r.fill(30)
	r.start(func(ctx context.Context) error {
		options := queue.WorkOptions{Concurrency: 1, Attempts: 2, Backoff: time.Millisecond}
		return r.WorkBatches(ctx, options, queue.Batching{Size: 30, Wait: time.Minute}, func(_ context.Context, batch []queue.Job) []queue.Result {
			return []queue.Result{{Err: errBackend, RetryAfter: time.Duration(batch[0].Attempt-1) * time.Hour}}
		})
	})
	// Ten that are refused in a row hold back the rest.
	r.awaitDepth(20)
	time.Sleep(300 * time.Millisecond)
	testenv.EqualText(t, "the dead", len(r.dead()), 10)
}

func TestABatchDoesNotWaitPastADeadline(t *testing.T) {
	r := newEmbeddedRig(t)
	r.options.Deadline = 6 * time.Second
	r.Queue = r.another()
	id := r.enqueue("a")
	r.start(func(ctx context.Context) error {
		return r.WorkBatches(ctx, queue.WorkOptions{}, queue.Batching{Wait: time.Hour}, func(context.Context, []queue.Job) []queue.Result { return nil })
	})
	r.await(id, queue.Done)
}
