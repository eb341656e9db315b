package queuetest

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/queue"
)

func whatHasEndedBehindARetryStaysEnded(r *Rig) {
	var last string
	for i := range 100 {
		last = r.Add(fmt.Sprint(i%5 == 0))
	}
	options := queue.WorkOptions{Backoff: time.Hour}
	handle := func(_ context.Context, job queue.Job) queue.Result {
		return failIf(string(job.Body) == "true")
	}
	for round := range 3 {
		stop := r.StartWorker(r.OpenAnother(), options, handle)
		r.AwaitDepth(20)
		r.awaitUnknown(last)
		// These jobs come after any job that would wrongly be delivered again.
		for range 20 {
			last = r.Add("false")
		}
		r.eventually("the new ones", func() bool { return len(r.Attempts()) >= 120+20*round })
		r.AwaitDepth(20)
		stop()
	}
	r.expect("attempts", len(r.Attempts()), 160)
}

func aBlockedWorkerKeepsNoJobs(r *Rig) {
	b, _ := breaker.New(breaker.Options{})
	r.StartWorker(r.Queue, queue.WorkOptions{Breaker: b}, Succeed)
	r.Await(r.Add("a"), queue.Done)
	b.Force(breaker.Open, time.Hour)
	r.StartWorker(r.OpenAnother(), queue.WorkOptions{}, Succeed)
	r.Fill(40)
	r.AwaitDepth(0)
}

func aJobOutlastsItsKey(r *Rig) {
	first := r.addOnce("", "k", []byte("first"))
	r.Close()
	r.Options.Deadline = 2 * time.Second
	r.Options.Keep = time.Second
	r.Queue = r.OpenAnother()
	r.eventually("the key to be free", func() bool {
		return ErrorOf(r.EnqueueOnce(r.Context(), "", "k", []byte("second"))) == nil
	})
	r.StartWorker(r.Queue, queue.WorkOptions{}, Succeed)
	r.AwaitDepth(0)
	keys := map[string]string{}
	for _, job := range r.Attempts() {
		keys[string(job.Body)] = job.Key
	}
	if keys["first"] == "" || keys["first"] == keys["second"] {
		r.Errorf("%s and the next ran as %v", first, keys)
	}
}

// theLongestRetryAfterStands has two workers pause the queue's delivery with RetryAfter, first for
// an hour and then for 3 seconds. The long pause must outlast the short one, and also the 4 seconds
// for which the broker keeps the stored record of a pause.
func theLongestRetryAfterStands(r *Rig) {
	var waits atomic.Int64
	var both sync.WaitGroup
	both.Add(2)
	for range 2 {
		handle := func(context.Context, queue.Job) queue.Result {
			n := waits.Add(1)
			if n > 2 {
				return queue.Result{}
			}
			both.Done()
			both.Wait()
			time.Sleep(time.Duration(n) * 30 * time.Millisecond)
			if n == 1 {
				return queue.Result{RetryAfter: time.Hour}
			}
			return queue.Result{RetryAfter: 3 * time.Second}
		}
		r.StartWorker(r.OpenAnother(), queue.WorkOptions{Concurrency: 1, Attempts: 1}, handle)
	}
	r.eventually("both to have a job", func() bool {
		r.Add("a")
		time.Sleep(50 * time.Millisecond)
		return waits.Load() >= 2
	})
	for range 12 {
		r.Add("a")
		time.Sleep(500 * time.Millisecond)
	}
	r.expect("attempts", len(r.Attempts()), 2)
}
