package queue_test

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"testing"
	"time"

	"github.com/nats-io/nats-server/v2/server"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/testenv/queuetest"
	"github.com/weirhq/weir/queue"
	"github.com/weirhq/weir/queue/embedded"
	"github.com/weirhq/weir/queue/redispace"
)

func newEmbeddedRig(t *testing.T) *queuetest.Rig {
	t.Parallel()
	e := openEmbedded(t, t.TempDir())
	return queuetest.NewRig(t, func(*testing.T) queue.Engine { return e }, queue.Options{})
}

func share(r *queuetest.Rig, redis *testenv.Redis) queue.Shared {
	store := testenv.Must[*redispace.Store](r.T)(redispace.Open(redispace.Options{URL: redis.URL(), Timeout: 20 * time.Second}))
	r.Cleanup(store.Close)
	return store
}

func TestThreeWorkersKeepOneRate(t *testing.T) {
	r, redis := newEmbeddedRig(t), testenv.StartRedis(t)
	r.Fill(301)
	began := time.Now()
	for range 3 {
		r.StartWorker(r.OpenAnother(), queue.WorkOptions{Rate: "100/s", Shared: share(r, redis)}, func(context.Context, queue.Job) queue.Result {
			if started := len(r.Attempts()); float64(started) > 1+100*time.Since(began).Seconds() {
				t.Errorf("%d have started within %v", started, time.Since(began))
			}
			return queue.Result{}
		})
	}
	testenv.Eventually(t, "a measured rate", func() bool { s := r.CurrentStats(); return s.PerSecond > 0 || s.Depth == 0 })
	r.AwaitDepth(0)
}

func TestThreeWorkersKeepOneConcurrencyAndEachGetsATurn(t *testing.T) {
	r, redis := newEmbeddedRig(t), testenv.StartRedis(t)
	r.Fill(2000)
	var running atomic.Int64
	var turns [3]atomic.Int64
	for i := range turns {
		r.StartWorker(r.OpenAnother(), queue.WorkOptions{Concurrency: 2, Shared: share(r, redis)}, func(context.Context, queue.Job) queue.Result {
			turns[i].Add(1)
			if running.Add(1) > 2 {
				t.Error("three run at once")
			}
			time.Sleep(100 * time.Millisecond)
			running.Add(-1)
			return queue.Result{}
		})
	}
	testenv.Eventually(t, "each to have had a turn", func() bool { return min(turns[0].Load(), turns[1].Load(), turns[2].Load()) > 0 })
}

func TestWorkGoesOnWithoutRedis(t *testing.T) {
	r, redis := newEmbeddedRig(t), testenv.StartRedis(t)
	r.Fill(300)
	r.StartWorker(r.Queue, queue.WorkOptions{Rate: "100/s", Shared: share(r, redis)}, queuetest.Succeed)
	testenv.Eventually(t, "some work", func() bool { return len(r.Attempts()) > 10 })
	redis.Stop(os.Kill)
	began, before := time.Now(), len(r.Attempts())
	r.AwaitDepth(0)
	if made := len(r.Attempts()) - before; float64(made) > 64+100*time.Since(began).Seconds() {
		t.Errorf("%d have started within %v", made, time.Since(began))
	}
}

func TestOneAtATimeIsInOrder(t *testing.T) {
	r := newEmbeddedRig(t)
	for i := range 200 {
		testenv.NoError(t, queuetest.ErrorOf(r.EnqueueOnce(t.Context(), "", fmt.Sprint(i), fmt.Append(nil, i))))
	}
	r.StartWorker(r.Queue, queue.WorkOptions{Concurrency: 1}, queuetest.Succeed)
	r.AwaitDepth(0)
	for i, job := range r.Attempts() {
		testenv.EqualText(t, "a job", string(job.Body), i)
	}
}

func TestOnlyProbesRunWhileTheBreakerIsOpen(t *testing.T) {
	r := newEmbeddedRig(t)
	r.Fill(50)
	b, _ := breaker.New(breaker.Options{ErrorCount: 1, OpenFor: 300 * time.Millisecond, Probes: 1})
	began := time.Now()
	r.StartWorker(r.Queue, queue.WorkOptions{Concurrency: 1, Attempts: 1, Breaker: b}, func(ctx context.Context, job queue.Job) queue.Result {
		if len(r.Attempts()) <= 3 {
			return queuetest.Fail(ctx, job)
		}
		return queuetest.Succeed(ctx, job)
	})
	r.AwaitDepth(0)
	testenv.EqualText(t, "attempts, the dead, and waits", fmt.Sprint(len(r.Attempts()), len(r.DeadJobs()), time.Since(began) > 900*time.Millisecond), "50 3 true")
}

func TestClosingLetsAJobEndAndAFolderKeepsAll(t *testing.T) {
	t.Parallel()
	dir, began := t.TempDir(), make(chan struct{})
	first := testenv.Must[*embedded.Engine](t)(embedded.Open(embedded.Options{Dir: dir}))
	r := queuetest.NewRig(t, func(*testing.T) queue.Engine { return first }, queue.Options{})
	testenv.EqualText(t, "a second owner is refused", queuetest.ErrorOf(embedded.Open(embedded.Options{Dir: dir})) != nil, true)
	running, waiting := r.Add("a"), testenv.Must[string](t)(r.EnqueueOnce(t.Context(), "", "k", nil))
	r.StartWorker(r.Queue, queue.WorkOptions{Rate: "1/h"}, func(ctx context.Context, _ queue.Job) queue.Result {
		close(began)
		time.Sleep(300 * time.Millisecond)
		return queue.Result{Err: ctx.Err()}
	})
	<-began
	r.Close()
	r.ExpectError("after Close", queuetest.ErrorOf(r.Enqueue(t.Context(), nil)), queue.ErrUnavailable)
	first.Close()

	r = queuetest.NewRig(t, func(t *testing.T) queue.Engine { return openEmbedded(t, dir) }, queue.Options{})
	testenv.EqualText(t, "the states", fmt.Sprint(r.StatusOf(running).State, " ", r.StatusOf(waiting).State), "done queued")
	testenv.EqualText(t, "the key", testenv.Must[string](t)(r.EnqueueOnce(t.Context(), "", "k", nil)), waiting)
}

func TestAQueueOutlastsItsServer(t *testing.T) {
	t.Parallel()
	address, _ := net.ResolveTCPAddr("tcp", testenv.FreeAddress(t))
	health, options := make(chan error, 100), server.Options{Port: address.Port, StoreDir: t.TempDir()}
	engine := queuetest.At("nats://"+address.String(), "")(t)
	q := testenv.Must[*queue.Queue](t)(queue.Open(queue.Options{Engine: engine, Name: "a", OnHealth: func(err error) { health <- err }}))
	defer q.Close()
	r := &queuetest.Rig{T: t, Queue: q}
	r.StartWorker(q, queue.WorkOptions{}, queuetest.Succeed)
	// The last server has lost its disk.
	for _, dir := range []string{options.StoreDir, options.StoreDir, t.TempDir()} {
		testenv.EqualText(t, "the failure is told", <-health != nil, true)
		r.ExpectError("meanwhile", queuetest.ErrorOf(q.Enqueue(t.Context(), nil)), queue.ErrUnavailable)
		options.StoreDir = dir
		s := startNATS(t, options)
		testenv.EqualText(t, "the recovery", <-health, nil)
		r.Await(r.Add("a"), queue.Done)
		s.Shutdown()
		s.WaitForShutdown()
	}
}

func TestWrongOptionsAreRefused(t *testing.T) {
	r := newEmbeddedRig(t)
	engine := r.Engine(t)
	for _, o := range []queue.Options{{Name: "a"}, {Engine: engine}, {Engine: engine, Name: "route.a"}, {Engine: engine, Name: "a", MaxDepth: -1}, {Engine: engine, Name: "a", Keep: 30}} {
		testenv.EqualText(t, fmt.Sprint(o, " is refused"), queuetest.ErrorOf(queue.Open(o)) != nil, true)
	}
	for _, o := range []queue.WorkOptions{{Rate: "2000"}, {Rate: "0/s"}, {Rate: "1/s, burst: 9"}, {Concurrency: 5001}, {Attempts: -1}, {Backoff: time.Hour, MaxBackoff: time.Second}} {
		testenv.EqualText(t, fmt.Sprint(o, " is refused"), r.Work(t.Context(), o, queuetest.Succeed) != nil, true)
	}
	ended, cancel := context.WithCancel(t.Context())
	cancel()
	testenv.EqualText(t, "a caller that has left", errors.Is(queuetest.ErrorOf(r.Enqueue(ended, nil)), context.Canceled), true)
}
