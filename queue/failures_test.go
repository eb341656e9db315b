package queue_test

import (
	"context"
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/testenv/queuetest"
	"github.com/weirhq/weir/queue"
	"github.com/weirhq/weir/queue/embedded"
)

func TestAKeyWhoseJobAPowerCutTookIsFree(t *testing.T) {
	t.Parallel()
	afterAPowerCut(t, time.Hour)
	afterAPowerCut(t, -1)
}

func afterAPowerCut(t *testing.T, keep time.Duration) {
	dir, synced := t.TempDir(), t.TempDir()
	run := func(use func(*queuetest.Rig)) {
		e := testenv.Must[*embedded.Engine](t)(embedded.Open(embedded.Options{Dir: dir}))
		defer e.Close()
		r := queuetest.NewRig(t, func(*testing.T) queue.Engine { return e }, queue.Options{Keep: keep})
		defer r.Close()
		use(r)
	}
	ids := map[string]string{}
	send := func(r *queuetest.Rig, key string) (isRepeat bool) {
		id := testenv.Must[string](t)(r.EnqueueOnce(t.Context(), "", key, nil))
		isRepeat, ids[key] = ids[key] == id, id
		return isRepeat
	}
	run(func(r *queuetest.Rig) {
		send(r, "done")
		stop := r.StartWorker(r.Queue, queue.WorkOptions{}, queuetest.Succeed)
		r.AwaitDepth(0)
		stop()
		send(r, "waiting")
	})
	line := testenv.Must[[]string](t)(filepath.Glob(filepath.Join(dir, "jetstream", "*", "streams", "*-jobs")))[0]
	testenv.NoError(t, os.CopyFS(synced, os.DirFS(line)))
	run(func(r *queuetest.Rig) { send(r, "lost"); send(r, "lost too") })
	testenv.NoError(t, os.RemoveAll(line))
	testenv.NoError(t, os.CopyFS(line, os.DirFS(synced)))
	run(func(r *queuetest.Rig) {
		testenv.EqualText(t, "which are repeats", fmt.Sprint(send(r, "done"), send(r, "waiting"), send(r, "lost too"), send(r, "lost"), send(r, "lost")), "true true false false true")
		r.StartWorker(r.Queue, queue.WorkOptions{}, queuetest.Succeed)
		r.AwaitDepth(0)
		testenv.EqualText(t, "attempts", len(r.Attempts()), 3)
	})
}

func TestABatchsLastAttemptsObeyRetryAfter(t *testing.T) {
	r := newEmbeddedRig(t)
	r.Fill(30)
	r.Start(func(ctx context.Context) error {
		options := queue.WorkOptions{Concurrency: 1, Attempts: 2, Backoff: time.Millisecond}
		return r.WorkBatches(ctx, options, queue.Batching{Size: 30, Wait: time.Minute}, func(_ context.Context, batch []queue.Job) []queue.Result {
			return []queue.Result{{Err: queuetest.ErrBackend, RetryAfter: time.Duration(batch[0].Attempt-1) * time.Hour}}
		})
	})
	// Ten that are refused in a row hold back the rest.
	r.AwaitDepth(20)
	time.Sleep(300 * time.Millisecond)
	testenv.EqualText(t, "the dead", len(r.DeadJobs()), 10)
}

func TestABatchDoesNotWaitPastADeadline(t *testing.T) {
	r := newEmbeddedRig(t)
	r.Options.Deadline = 6 * time.Second
	r.Queue = r.OpenAnother()
	id := r.Add("a")
	r.Start(func(ctx context.Context) error {
		return r.WorkBatches(ctx, queue.WorkOptions{}, queue.Batching{Wait: time.Hour}, func(context.Context, []queue.Job) []queue.Result { return nil })
	})
	r.Await(id, queue.Done)
}
