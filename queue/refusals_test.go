package queue_test

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
)

// refuse tells each job whose body is "refused" to wait for an hour.
func refuse(_ context.Context, job queue.Job) queue.Result {
	if string(job.Body) == "refused" {
		return queue.Result{Err: errBackend, RetryAfter: time.Hour}
	}
	return queue.Result{}
}

func aRetryAfterDelaysOnlyItsJob(r *rig) {
	refused := r.enqueue("refused")
	r.work(r.Queue, queue.WorkOptions{Backoff: time.Millisecond}, refuse)
	testenv.Eventually(r, "the refusal", func() bool { return r.status(refused).Error != "" })
	r.fill(20)
	r.awaitDepth(1)
	s := r.status(refused)
	testenv.EqualText(r.T, "the refused one", fmt.Sprint(s.State, " ", s.Attempts), "queued 1")
}

func oneCallersRefusalsDelayNoOther(r *rig) {
	const count = 150
	for i := range count {
		must[string](r.T)(r.EnqueueOnce(r.Context(), "alice", fmt.Sprint(i), []byte("refused")))
	}
	bob := must[string](r.T)(r.EnqueueOnce(r.Context(), "bob", "k", nil))
	r.work(r.Queue, queue.WorkOptions{Concurrency: 1}, refuse)
	r.await(bob, queue.Done)
	if made := len(r.attempts()); made > count/2 {
		r.Errorf("%d of the refused caller's jobs were tried", made)
	}
}

func broadRefusalsHoldTheQueue(r *rig) {
	for range 31 {
		r.enqueue("refused")
	}
	var times []time.Time
	stop := r.work(r.Queue, queue.WorkOptions{Concurrency: 1}, func(ctx context.Context, job queue.Job) queue.Result {
		times = append(times, time.Now())
		return refuse(ctx, job)
	})
	testenv.Eventually(r, "a third ten to begin", func() bool { return len(r.attempts()) > 20 })
	stop()
	if first, second := times[10].Sub(times[9]), times[20].Sub(times[19]); first < time.Second || second < 2*time.Second {
		r.Errorf("the queue waited for %v, and then for %v", first, second)
	}
}

func concurrentRepeatsTakeNoRoom(r *rig) {
	sendTenKeys := func(queues ...*queue.Queue) {
		var sending sync.WaitGroup
		for i := range 10 * 15 {
			sending.Go(func() {
				_, err := queues[i%len(queues)].EnqueueOnce(r.Context(), "alice", fmt.Sprint(len(queues), " ", i/15), nil)
				testenv.EqualText(r.T, "a repeat", err, nil)
			})
		}
		sending.Wait()
	}
	sendTenKeys(r.Queue)
	testenv.EqualText(r.T, "the depth after one process", r.stats().Depth, 10)
	sendTenKeys(r.Queue, r.another(), r.another())
	testenv.EqualText(r.T, "and after three", r.stats().Depth, 20)
	r.enqueue("there is room")
}
