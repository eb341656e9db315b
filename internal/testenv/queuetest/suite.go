package queuetest

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
)

// slowCases each wait for several seconds, so -short leaves them out.
var slowCases = []string{"expiry", "retries", "all refused", "slow", "handover", "expired key", "longest hold"}

// RunSuite runs every case as a subtest with a queue of its own, and blocks until all have ended.
func RunSuite(t *testing.T, engine Opener) {
	var running sync.WaitGroup
	// The cases mostly wait, so run more of them at once than t.Parallel would allow.
	places := make(chan struct{}, 6)
	for name, c := range map[string]struct {
		run     func(*Rig)
		options queue.Options
	}{
		"life":           {run: aJobIsQueuedThenRunsThenHasItsAnswer},
		"ids":            {run: anIDCannotBeAltered},
		"expiry":         {aResultIsKeptForItsTime, queue.Options{Keep: 3 * time.Second}},
		"no results":     {nothingIsKeptIfSoAsked, queue.Options{Keep: -1}},
		"keys":           {run: aKeyMakesOneJobInAnyProcess},
		"full":           {aFullQueueRefusesAllButARepeat, queue.Options{MaxDepth: 5}},
		"sizes":          {run: theLargestJobSurvivesItsDeath},
		"retries":        {run: attemptsAreCountedAcrossWorkers},
		"redrive":        {run: theDeadAreListedAndRedriven},
		"deadline":       {aLateJobIsDeadUnrun, queue.Options{Deadline: 50 * time.Millisecond}},
		"pause":          {run: aPauseReachesEveryProcess},
		"hold":           {run: aSuccessWithRetryAfterHoldsEveryWorker},
		"one refusal":    {run: aRetryAfterDelaysOnlyItsJob},
		"one caller":     {run: oneCallersRefusalsDelayNoOther},
		"all refused":    {run: broadRefusalsHoldTheQueue},
		"repeats":        {concurrentRepeatsTakeNoRoom, queue.Options{MaxDepth: 60}},
		"slow":           {run: aSlowJobIsNotGivenToAnother},
		"handover":       {run: workersComeAndGoAndNothingIsLost},
		"behind a retry": {whatHasEndedBehindARetryStaysEnded, queue.Options{Keep: -1}},
		"blocked":        {run: aBlockedWorkerKeepsNoJobs},
		"expired key":    {aJobOutlastsItsKey, queue.Options{Deadline: time.Hour}},
		"longest hold":   {theLongestRetryAfterStands, queue.Options{Deadline: 3 * time.Second, Keep: time.Second}},
		"batches":        {run: aPoisonedBatchKillsOnlyThePoison},
	} {
		places <- struct{}{}
		running.Go(func() {
			defer func() { <-places }()
			t.Run(name, func(t *testing.T) {
				if slices.Contains(slowCases, name) {
					testenv.SkipIfShort(t)
				}
				c.run(NewRig(t, engine, c.options))
			})
		})
	}
	running.Wait()
}

func aJobIsQueuedThenRunsThenHasItsAnswer(r *Rig) {
	before := time.Now()
	id := r.Add("a")
	release := make(chan struct{})
	time.Sleep(20 * time.Millisecond)
	stats := r.CurrentStats()
	r.expect("before any worker", fmt.Sprint(r.StatusOf(id).State, " ", stats.Depth), "queued 1")
	if stats.Oldest < 20*time.Millisecond || stats.Oldest > time.Since(before)+time.Millisecond {
		r.Errorf("the oldest is %v old", stats.Oldest)
	}
	handle := func(ctx context.Context, job queue.Job) queue.Result {
		<-release
		return Succeed(ctx, job)
	}
	r.StartWorker(r.OpenAnother(), queue.WorkOptions{Timeout: time.Hour}, handle)
	r.expect("while it runs", r.Await(id, queue.Running).Attempts, 1)
	close(release)
	done := r.Await(id, queue.Done)
	got := fmt.Sprint(string(done.Answer), " ", done.Attempts, " ", done.Ended.After(before))
	r.expect("at its end", got, "did a 1 true")
	r.AwaitDepth(0)
	r.expect("the oldest of none", r.CurrentStats().Oldest, time.Duration(0))
	r.expect("the key gives the id away", strings.Contains(id, r.Attempts()[0].Key[:20]), false)
}

func anIDCannotBeAltered(r *Rig) {
	id := r.Add("a")
	wrong := []string{
		"",
		id[1:],
		id + "a",
		strings.ToUpper(id),
		id[:63] + "\n",
		strings.Repeat("=", 64),
		"../" + id[3:],
	}
	for i := range id {
		other := "a"
		if id[i] == 'a' {
			other = "b"
		}
		wrong = append(wrong, id[:i]+other+id[i+1:])
	}
	for _, id := range wrong {
		r.ExpectError(id, ErrorOf(r.Status(r.Context(), id)), queue.ErrNotFound)
		r.ExpectError(id, r.Redrive(r.Context(), id), queue.ErrNotFound)
	}
	r.Options.Name += "2"
	r.ExpectError("in another queue", ErrorOf(r.OpenAnother().Status(r.Context(), id)), queue.ErrNotFound)
}

func (r *Rig) awaitUnknown(id string) {
	r.eventually("the job to be forgotten", func() bool {
		return errors.Is(ErrorOf(r.Status(r.Context(), id)), queue.ErrNotFound)
	})
}

func aResultIsKeptForItsTime(r *Rig) {
	id := r.addOnce("alice", "k", []byte("a"))
	r.StartWorker(r.Queue, queue.WorkOptions{}, Succeed)
	ended := r.Await(id, queue.Done).Ended
	r.awaitUnknown(id)
	r.expect("it was kept long enough", time.Since(ended) > 2990*time.Millisecond, true)
	r.expect("its key outlasts it", r.addOnce("alice", "k", []byte("a")), id)
}

func nothingIsKeptIfSoAsked(r *Rig) {
	good, bad := r.Add("good"), r.Add("bad")
	r.StartWorker(r.Queue, queue.WorkOptions{Attempts: 1}, func(_ context.Context, job queue.Job) queue.Result {
		return failIf(string(job.Body) == "bad")
	})
	r.awaitUnknown(good)
	r.expect("a dead one", r.Await(bad, queue.Dead).Error, ErrBackend)
	r.expect("attempts", len(r.Attempts()), 2)
}

func aKeyMakesOneJobInAnyProcess(r *Rig) {
	queues := []*queue.Queue{r.Queue, r.OpenAnother()}
	r.StartWorker(queues[1], queue.WorkOptions{}, Succeed)
	var ids sync.Map
	var sending sync.WaitGroup
	var refusals atomic.Int64
	// For each of ten idempotency keys, four calls with one body race four calls with a different
	// body.
	for i := range 80 {
		sending.Go(func() {
			id, err := queues[i%2].EnqueueOnce(r.Context(), "alice", fmt.Sprint(i/8), fmt.Append(nil, i/4))
			if errors.Is(err, queue.ErrKeyReused) {
				refusals.Add(1)
			} else if first, _ := ids.LoadOrStore(i/8, id); err != nil || first != id {
				r.Errorf("got %s, %v after %s", id, err, first)
			}
		})
	}
	sending.Wait()
	r.expect("refusals", refusals.Load(), 40)
	for _, id := range ids.Range {
		r.Await(id.(string), queue.Done)
	}
	for _, pair := range [][2]string{{"bob", "0"}, {"alic", "e0"}} {
		r.Await(r.addOnce(pair[0], pair[1], []byte("0")), queue.Done)
	}
	r.AwaitDepth(0)
	keys := map[string]bool{}
	for _, job := range r.Attempts() {
		keys[job.Key] = true
	}
	r.expect("attempts and their keys", fmt.Sprint(len(r.Attempts()), len(keys)), "12 12")
}

func aFullQueueRefusesAllButARepeat(r *Rig) {
	first := r.addOnce("", "k", nil)
	var sending sync.WaitGroup
	for range 20 {
		sending.Go(func() {
			if _, err := r.Enqueue(r.Context(), nil); err != nil {
				r.ExpectError("in a flood", err, queue.ErrFull)
			}
		})
	}
	sending.Wait()
	r.eventually("it to fill", func() bool {
		_, _ = r.Enqueue(r.Context(), nil)
		return r.CurrentStats().Depth >= 5
	})
	r.expect("the depth", r.CurrentStats().Depth, 5)
	r.ExpectError("in another process", ErrorOf(r.OpenAnother().Enqueue(r.Context(), nil)), queue.ErrFull)
	r.expect("a repeat", r.addOnce("", "k", nil), first)

	r.Options.MaxDepth = 1
	r.StartWorker(r.OpenAnother(), queue.WorkOptions{}, Succeed)
	r.AwaitDepth(0)
	r.expect("jobs that outlast a lower limit", len(r.Attempts()), 5)
	r.Add("there is room again")
}

func theLargestJobSurvivesItsDeath(r *Rig) {
	body := make([]byte, 900<<10)
	_, _ = rand.Read(body)
	r.ExpectError("a byte more", ErrorOf(r.Enqueue(r.Context(), append(body, 0))), queue.ErrTooLarge)
	id := r.Add(string(body))
	r.StartWorker(r.Queue, queue.WorkOptions{}, func(_ context.Context, job queue.Job) queue.Result {
		return queue.Result{Answer: job.Body, Err: errors.New(strings.Repeat("é", 1<<20)), Permanent: true}
	})
	s := r.Await(id, queue.Dead)
	got := fmt.Sprint(bytes.Equal(s.Answer, body), bytes.Equal(r.DeadJobs()[0].Body, body), len(s.Error), s.Attempts)
	r.expect("its answer, body and error", got, "true true 500 1")
}

func attemptsAreCountedAcrossWorkers(r *Rig) {
	id := r.Add("a")
	options := queue.WorkOptions{Attempts: 3, Backoff: 2 * time.Second, MaxBackoff: 2 * time.Second}
	stop := r.StartWorker(r.Queue, options, Fail)
	r.eventually("a failure", func() bool {
		s := r.StatusOf(id)
		return s.State == queue.Queued && s.Error == ErrBackend.Error()
	})
	stop()
	began := time.Now()
	made := len(r.Attempts())
	r.StartWorker(r.OpenAnother(), options, func(context.Context, queue.Job) queue.Result { panic("a bug") })
	s := r.Await(id, queue.Dead)
	r.expect("its end", fmt.Sprint(s.Attempts, " ", s.Error, " ", s.Expired), "3 panic: a bug false")
	r.expect("it has backed off", time.Since(began) >= time.Duration(2-made)*time.Second, true)
	for i, job := range r.Attempts() {
		r.expect("an attempt", fmt.Sprint(job.Attempt, job.Key), fmt.Sprint(i+1, r.Attempts()[0].Key))
	}
}

func theDeadAreListedAndRedriven(r *Rig) {
	const count = 120
	ids := map[string]string{}
	for i := range count {
		ids[fmt.Sprint(i)] = r.addOnce("", fmt.Sprint(i), fmt.Append(nil, i))
	}
	var mended atomic.Bool
	handle := func(ctx context.Context, job queue.Job) queue.Result {
		if mended.Load() {
			return Succeed(ctx, job)
		}
		return Fail(ctx, job)
	}
	r.StartWorker(r.OpenAnother(), queue.WorkOptions{Attempts: 1}, handle)
	// In the first two rounds, the redriven jobs die again while the listing is being read.
	for round := range 3 {
		r.eventually("all to die", func() bool {
			s := r.CurrentStats()
			return s.Depth == 0 && s.Dead == count
		})
		r.Await(ids["0"], queue.Dead)
		mended.Store(round == 2)
		if round == 2 {
			testenv.NoError(r.T, r.Discard(r.Context(), ids["0"]))
		}
		for job, err := range r.Dead(r.Context()) {
			testenv.NoError(r.T, err)
			r.expect("a dead job's id", job.ID, ids[string(job.Body)])
			testenv.NoError(r.T, r.Redrive(r.Context(), job.ID))
			r.StatusOf(job.ID)
		}
	}
	for body, id := range ids {
		if body != "0" {
			r.expect("an answer at the first id", string(r.Await(id, queue.Done).Answer), "did "+body)
		}
	}
	r.ExpectError("one that is done", r.Redrive(r.Context(), ids["1"]), queue.ErrNotFound)
	keys := map[string]bool{}
	for _, job := range r.Attempts() {
		keys[job.Key] = true
	}
	got := fmt.Sprint(len(r.DeadJobs()), len(r.Attempts()), len(keys))
	r.expect("the dead, attempts and keys", got, fmt.Sprint(0, 4*count-1, count))
}

func aLateJobIsDeadUnrun(r *Rig) {
	var ids []string
	for range 10 {
		ids = append(ids, r.Add("a"))
	}
	time.Sleep(60 * time.Millisecond)
	r.StartWorker(r.Queue, queue.WorkOptions{Rate: "1/h"}, Succeed)
	for _, id := range ids {
		r.expect("it has expired", r.Await(id, queue.Dead).Expired, true)
	}
	r.expect("attempts", len(r.Attempts()), 0)
}

func aPauseReachesEveryProcess(r *Rig) {
	other := r.OpenAnother()
	r.StartWorker(other, queue.WorkOptions{}, Succeed)
	r.Await(r.Add("before"), queue.Done)
	testenv.NoError(r.T, r.Pause(r.Context()))
	r.expect("the other sees it", testenv.Must[queue.Stats](r.T)(other.Stats(r.Context())).Paused, true)
	r.StartWorker(r.OpenAnother(), queue.WorkOptions{}, Succeed)
	id := r.Add("during")
	time.Sleep(time.Second)
	r.expect("meanwhile", fmt.Sprint(r.StatusOf(id).State, " ", len(r.Attempts())), "queued 1")
	testenv.NoError(r.T, r.Resume(r.Context()))
	r.expect("attempts", r.Await(id, queue.Done).Attempts, 1)
}

func aSuccessWithRetryAfterHoldsEveryWorker(r *Rig) {
	first := r.Add("first")
	stop := r.StartWorker(r.Queue, queue.WorkOptions{}, func(context.Context, queue.Job) queue.Result {
		return queue.Result{RetryAfter: 10 * time.Minute}
	})
	r.Await(first, queue.Done)
	stop()
	second := r.Add("second")
	r.StartWorker(r.OpenAnother(), queue.WorkOptions{}, Succeed)
	time.Sleep(time.Second)
	r.expect("attempts meanwhile", len(r.Attempts()), 1)
	testenv.NoError(r.T, r.Resume(r.Context()))
	r.Await(second, queue.Done)
	r.AwaitDepth(0)
}

func aSlowJobIsNotGivenToAnother(r *Rig) {
	id := r.Add("a")
	r.StartWorker(r.Queue, queue.WorkOptions{}, func(ctx context.Context, job queue.Job) queue.Result {
		time.Sleep(8 * time.Second)
		return Succeed(ctx, job)
	})
	r.Await(id, queue.Done)
	r.expect("attempts", len(r.Attempts()), 1)
}

func workersComeAndGoAndNothingIsLost(r *Rig) {
	const count = 600
	var sending sync.WaitGroup
	for sender := range 10 {
		sending.Go(func() {
			for i := range count / 10 {
				r.expect("enqueue", ErrorOf(r.Enqueue(r.Context(), fmt.Append(nil, sender, i))), nil)
			}
		})
	}
	sending.Wait()
	options := queue.WorkOptions{Rate: "100/s"}
	stop := func() {}
	for turn := range 3 {
		next := r.StartWorker(r.OpenAnother(), options, Succeed)
		r.eventually("some work", func() bool { return len(r.Attempts()) >= (turn+1)*count/4 })
		stop()
		stop = next
	}
	r.AwaitDepth(0)
	bodies := map[string]bool{}
	for _, job := range r.Attempts() {
		bodies[string(job.Body)] = true
	}
	if len(bodies) != count || len(r.Attempts()) > count*11/10 {
		r.Errorf("%d attempts at %d of %d jobs", len(r.Attempts()), len(bodies), count)
	}
}

func aPoisonedBatchKillsOnlyThePoison(r *Rig) {
	ids := []string{r.Add("poison")}
	for range 24 {
		ids = append(ids, r.Add("good"))
	}
	var largest atomic.Int64
	r.Start(func(ctx context.Context) error {
		options := queue.WorkOptions{Concurrency: 1, Attempts: 2, Backoff: time.Millisecond}
		handle := func(_ context.Context, batch []queue.Job) []queue.Result {
			largest.Store(max(largest.Load(), int64(len(batch))))
			for _, job := range batch {
				if string(job.Body) == "poison" {
					return []queue.Result{{Err: ErrBackend}}
				}
			}
			return nil
		}
		return r.WorkBatches(ctx, options, queue.Batching{Size: 10, Wait: time.Second}, handle)
	})
	r.Await(ids[0], queue.Dead)
	for _, id := range ids[1:] {
		r.Await(id, queue.Done)
	}
	r.expect("the largest batch", largest.Load(), 10)
}
