package queuetest

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/weirhq/weir/queue"
)

// refuse is a handler that fails each job whose body is "refused", with a RetryAfter of an hour. It
// completes other jobs.
func refuse(_ context.Context, job queue.Job) queue.Result {
	if string(job.Body) == "refused" {
		return queue.Result{Err: ErrBackend, RetryAfter: time.Hour}
	}
	return queue.Result{}
}

func aRetryAfterDelaysOnlyItsJob(r *Rig) {
	refused := r.Add("refused")
	r.StartWorker(r.Queue, queue.WorkOptions{Backoff: time.Millisecond}, refuse)
	r.eventually("the refusal", func() bool { return r.StatusOf(refused).Error != "" })
	r.Fill(20)
	r.AwaitDepth(1)
	s := r.StatusOf(refused)
	r.expect("the refused one", fmt.Sprint(s.State, " ", s.Attempts), "queued 1")
}

func oneCallersRefusalsDelayNoOther(r *Rig) {
	const count = 150
	for i := range count {
		r.addOnce("alice", fmt.Sprint(i), []byte("refused"))
	}
	bob := r.addOnce("bob", "k", nil)
	r.StartWorker(r.Queue, queue.WorkOptions{Concurrency: 1}, refuse)
	r.Await(bob, queue.Done)
	if made := len(r.Attempts()); made > count/2 {
		r.Errorf("%d of the refused caller's jobs were tried", made)
	}
}

func broadRefusalsHoldTheQueue(r *Rig) {
	for range 31 {
		r.Add("refused")
	}
	var times []time.Time
	handle := func(ctx context.Context, job queue.Job) queue.Result {
		times = append(times, time.Now())
		return refuse(ctx, job)
	}
	stop := r.StartWorker(r.Queue, queue.WorkOptions{Concurrency: 1}, handle)
	r.eventually("a third ten to begin", func() bool { return len(r.Attempts()) > 20 })
	stop()
	first := times[10].Sub(times[9])
	second := times[20].Sub(times[19])
	if first < time.Second || second < 2*time.Second {
		r.Errorf("the queue waited for %v, and then for %v", first, second)
	}
}

func concurrentRepeatsTakeNoRoom(r *Rig) {
	sendTenKeys := func(queues ...*queue.Queue) {
		var sending sync.WaitGroup
		for i := range 10 * 15 {
			sending.Go(func() {
				key := fmt.Sprint(len(queues), " ", i/15)
				_, err := queues[i%len(queues)].EnqueueOnce(r.Context(), "alice", key, nil)
				r.expect("a repeat", err, nil)
			})
		}
		sending.Wait()
	}
	sendTenKeys(r.Queue)
	r.expect("the depth after one process", r.CurrentStats().Depth, 10)
	sendTenKeys(r.Queue, r.OpenAnother(), r.OpenAnother())
	r.expect("and after three", r.CurrentStats().Depth, 20)
	r.Add("there is room")
}
