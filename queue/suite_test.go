package queue_test

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/queue"
)

func runSuite(t *testing.T, engine func(*testing.T) queue.Engine) {
	var running sync.WaitGroup
	// The cases mostly wait, so more run at once than t.Parallel would let.
	places := make(chan struct{}, 6)
	for name, c := range map[string]struct {
		run     func(*rig)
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
			t.Run(name, func(t *testing.T) { c.run(newRig(t, engine, c.options)) })
		})
	}
	running.Wait()
}

func aJobIsQueuedThenRunsThenHasItsAnswer(r *rig) {
	before := time.Now()
	id, release := r.enqueue("a"), make(chan struct{})
	time.Sleep(20 * time.Millisecond)
	stats := r.stats()
	testenv.EqualText(r.T, "before any worker", fmt.Sprint(r.status(id).State, " ", stats.Depth), "queued 1")
	if stats.Oldest < 20*time.Millisecond || stats.Oldest > time.Since(before)+time.Millisecond {
		r.Errorf("the oldest is %v old", stats.Oldest)
	}
	r.work(r.another(), queue.WorkOptions{Timeout: time.Hour}, func(ctx context.Context, job queue.Job) queue.Result { <-release; return succeed(ctx, job) })
	testenv.EqualText(r.T, "while it runs", r.await(id, queue.Running).Attempts, 1)
	close(release)
	done := r.await(id, queue.Done)
	testenv.EqualText(r.T, "at its end", fmt.Sprint(string(done.Answer), " ", done.Attempts, " ", done.Ended.After(before)), "did a 1 true")
	r.awaitDepth(0)
	testenv.EqualText(r.T, "the oldest of none", r.stats().Oldest, time.Duration(0))
	testenv.EqualText(r.T, "the key gives the id away", strings.Contains(id, r.attempts()[0].Key[:20]), false)
}

func anIDCannotBeAltered(r *rig) {
	id := r.enqueue("a")
	wrong := []string{"", id[1:], id + "a", strings.ToUpper(id), id[:63] + "\n", strings.Repeat("=", 64), "../" + id[3:]}
	for i := range id {
		wrong = append(wrong, id[:i]+map[bool]string{true: "b", false: "a"}[id[i] == 'a']+id[i+1:])
	}
	for _, id := range wrong {
		r.expectError(id, errorOf(r.Status(r.Context(), id)), queue.ErrNotFound)
		r.expectError(id, r.Redrive(r.Context(), id), queue.ErrNotFound)
	}
	r.options.Name += "2"
	r.expectError("in another queue", errorOf(r.another().Status(r.Context(), id)), queue.ErrNotFound)
}

func (r *rig) awaitUnknown(id string) {
	testenv.Eventually(r, "the job to be forgotten", func() bool { return errors.Is(errorOf(r.Status(r.Context(), id)), queue.ErrNotFound) })
}

func aResultIsKeptForItsTime(r *rig) {
	id := must[string](r.T)(r.EnqueueOnce(r.Context(), "alice", "k", []byte("a")))
	r.work(r.Queue, queue.WorkOptions{}, succeed)
	ended := r.await(id, queue.Done).Ended
	r.awaitUnknown(id)
	testenv.EqualText(r.T, "it was kept long enough", time.Since(ended) > 2990*time.Millisecond, true)
	testenv.EqualText(r.T, "its key outlasts it", must[string](r.T)(r.EnqueueOnce(r.Context(), "alice", "k", []byte("a"))), id)
}

func nothingIsKeptIfSoAsked(r *rig) {
	good, bad := r.enqueue("good"), r.enqueue("bad")
	r.work(r.Queue, queue.WorkOptions{Attempts: 1}, func(_ context.Context, job queue.Job) queue.Result {
		return queue.Result{Err: map[string]error{"bad": errBackend}[string(job.Body)]}
	})
	r.awaitUnknown(good)
	testenv.EqualText(r.T, "a dead one", r.await(bad, queue.Dead).Error, errBackend)
	testenv.EqualText(r.T, "attempts", len(r.attempts()), 2)
}

func aKeyMakesOneJobInAnyProcess(r *rig) {
	queues := []*queue.Queue{r.Queue, r.another()}
	r.work(queues[1], queue.WorkOptions{}, succeed)
	var ids sync.Map
	var sending sync.WaitGroup
	var refusals atomic.Int64
	// For each of ten keys, four calls with one body race four with another.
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
	testenv.EqualText(r.T, "refusals", refusals.Load(), 40)
	for _, id := range ids.Range {
		r.await(id.(string), queue.Done)
	}
	for _, pair := range [][2]string{{"bob", "0"}, {"alic", "e0"}} {
		r.await(must[string](r.T)(r.EnqueueOnce(r.Context(), pair[0], pair[1], []byte("0"))), queue.Done)
	}
	r.awaitDepth(0)
	keys := map[string]bool{}
	for _, job := range r.attempts() {
		keys[job.Key] = true
	}
	testenv.EqualText(r.T, "attempts and their keys", fmt.Sprint(len(r.attempts()), len(keys)), "12 12")
}

func aFullQueueRefusesAllButARepeat(r *rig) {
	first := must[string](r.T)(r.EnqueueOnce(r.Context(), "", "k", nil))
	var sending sync.WaitGroup
	for range 20 {
		sending.Go(func() {
			if _, err := r.Enqueue(r.Context(), nil); err != nil {
				r.expectError("in a flood", err, queue.ErrFull)
			}
		})
	}
	sending.Wait()
	testenv.Eventually(r, "it to fill", func() bool { _, _ = r.Enqueue(r.Context(), nil); return r.stats().Depth >= 5 })
	testenv.EqualText(r.T, "the depth", r.stats().Depth, 5)
	r.expectError("in another process", errorOf(r.another().Enqueue(r.Context(), nil)), queue.ErrFull)
	testenv.EqualText(r.T, "a repeat", must[string](r.T)(r.EnqueueOnce(r.Context(), "", "k", nil)), first)

	r.options.MaxDepth = 1
	r.work(r.another(), queue.WorkOptions{}, succeed)
	r.awaitDepth(0)
	testenv.EqualText(r.T, "jobs that outlast a lower limit", len(r.attempts()), 5)
	r.enqueue("there is room again")
}

func theLargestJobSurvivesItsDeath(r *rig) {
	body := make([]byte, 900<<10)
	_, _ = rand.Read(body)
	r.expectError("a byte more", errorOf(r.Enqueue(r.Context(), append(body, 0))), queue.ErrTooLarge)
	id := r.enqueue(string(body))
	r.work(r.Queue, queue.WorkOptions{}, func(_ context.Context, job queue.Job) queue.Result {
		return queue.Result{Answer: job.Body, Err: errors.New(strings.Repeat("é", 1<<20)), Permanent: true}
	})
	s := r.await(id, queue.Dead)
	testenv.EqualText(r.T, "its answer, body and error", fmt.Sprint(bytes.Equal(s.Answer, body), bytes.Equal(r.dead()[0].Body, body), len(s.Error), s.Attempts), "true true 500 1")
}

func attemptsAreCountedAcrossWorkers(r *rig) {
	id, options := r.enqueue("a"), queue.WorkOptions{Attempts: 3, Backoff: 2 * time.Second, MaxBackoff: 2 * time.Second}
	stop := r.work(r.Queue, options, fail)
	testenv.Eventually(r, "a failure", func() bool { s := r.status(id); return s.State == queue.Queued && s.Error == errBackend.Error() })
	stop()
	began, made := time.Now(), len(r.attempts())
	r.work(r.another(), options, func(context.Context, queue.Job) queue.Result { panic("a bug") })
	s := r.await(id, queue.Dead)
	testenv.EqualText(r.T, "its end", fmt.Sprint(s.Attempts, " ", s.Error, " ", s.Expired), "3 panic: a bug false")
	testenv.EqualText(r.T, "it has backed off", time.Since(began) >= time.Duration(2-made)*time.Second, true)
	for i, job := range r.attempts() {
		testenv.EqualText(r.T, "an attempt", fmt.Sprint(job.Attempt, job.Key), fmt.Sprint(i+1, r.attempts()[0].Key))
	}
}

func theDeadAreListedAndRedriven(r *rig) {
	const count = 120
	ids := map[string]string{}
	for i := range count {
		ids[fmt.Sprint(i)] = must[string](r.T)(r.EnqueueOnce(r.Context(), "", fmt.Sprint(i), fmt.Append(nil, i)))
	}
	var mended atomic.Bool
	r.work(r.another(), queue.WorkOptions{Attempts: 1}, func(ctx context.Context, job queue.Job) queue.Result {
		if mended.Load() {
			return succeed(ctx, job)
		}
		return fail(ctx, job)
	})
	// They die again while the loop runs.
	for round := range 3 {
		testenv.Eventually(r, "all to die", func() bool { s := r.stats(); return s.Depth == 0 && s.Dead == count })
		r.await(ids["0"], queue.Dead)
		mended.Store(round == 2)
		if round == 2 {
			check(r.T, r.Discard(r.Context(), ids["0"]))
		}
		for job, err := range r.Dead(r.Context()) {
			check(r.T, err)
			testenv.EqualText(r.T, "a dead job's id", job.ID, ids[string(job.Body)])
			check(r.T, r.Redrive(r.Context(), job.ID))
			r.status(job.ID)
		}
	}
	for body, id := range ids {
		if body != "0" {
			testenv.EqualText(r.T, "an answer at the first id", string(r.await(id, queue.Done).Answer), "did "+body)
		}
	}
	r.expectError("one that is done", r.Redrive(r.Context(), ids["1"]), queue.ErrNotFound)
	keys := map[string]bool{}
	for _, job := range r.attempts() {
		keys[job.Key] = true
	}
	testenv.EqualText(r.T, "the dead, attempts and keys", fmt.Sprint(len(r.dead()), len(r.attempts()), len(keys)), fmt.Sprint(0, 4*count-1, count))
}

func aLateJobIsDeadUnrun(r *rig) {
	var ids []string
	for range 10 {
		ids = append(ids, r.enqueue("a"))
	}
	time.Sleep(60 * time.Millisecond)
	r.work(r.Queue, queue.WorkOptions{Rate: "1/h"}, succeed)
	for _, id := range ids {
		testenv.EqualText(r.T, "it has expired", r.await(id, queue.Dead).Expired, true)
	}
	testenv.EqualText(r.T, "attempts", len(r.attempts()), 0)
}

func aPauseReachesEveryProcess(r *rig) {
	other := r.another()
	r.work(other, queue.WorkOptions{}, succeed)
	r.await(r.enqueue("before"), queue.Done)
	check(r.T, r.Pause(r.Context()))
	testenv.EqualText(r.T, "the other sees it", must[queue.Stats](r.T)(other.Stats(r.Context())).Paused, true)
	r.work(r.another(), queue.WorkOptions{}, succeed)
	id := r.enqueue("during")
	time.Sleep(time.Second)
	testenv.EqualText(r.T, "meanwhile", fmt.Sprint(r.status(id).State, " ", len(r.attempts())), "queued 1")
	check(r.T, r.Resume(r.Context()))
	testenv.EqualText(r.T, "attempts", r.await(id, queue.Done).Attempts, 1)
}

func aSuccessWithRetryAfterHoldsEveryWorker(r *rig) {
	first := r.enqueue("first")
	stop := r.work(r.Queue, queue.WorkOptions{}, func(context.Context, queue.Job) queue.Result {
		return queue.Result{RetryAfter: 10 * time.Minute}
	})
	r.await(first, queue.Done)
	stop()
	second := r.enqueue("second")
	r.work(r.another(), queue.WorkOptions{}, succeed)
	time.Sleep(time.Second)
	testenv.EqualText(r.T, "attempts meanwhile", len(r.attempts()), 1)
	check(r.T, r.Resume(r.Context()))
	r.await(second, queue.Done)
	r.awaitDepth(0)
}

func aSlowJobIsNotGivenToAnother(r *rig) {
	id := r.enqueue("a")
	r.work(r.Queue, queue.WorkOptions{}, func(ctx context.Context, job queue.Job) queue.Result {
		time.Sleep(8 * time.Second)
		return succeed(ctx, job)
	})
	r.await(id, queue.Done)
	testenv.EqualText(r.T, "attempts", len(r.attempts()), 1)
}

func workersComeAndGoAndNothingIsLost(r *rig) {
	const count = 600
	var sending sync.WaitGroup
	for sender := range 10 {
		sending.Go(func() {
			for i := range count / 10 {
				testenv.EqualText(r.T, "enqueue", errorOf(r.Enqueue(r.Context(), fmt.Append(nil, sender, i))), nil)
			}
		})
	}
	sending.Wait()
	options, stop := queue.WorkOptions{Rate: "100/s"}, func() {}
	for turn := range 3 {
		next := r.work(r.another(), options, succeed)
		testenv.Eventually(r, "some work", func() bool { return len(r.attempts()) >= (turn+1)*count/4 })
		stop()
		stop = next
	}
	r.awaitDepth(0)
	bodies := map[string]bool{}
	for _, job := range r.attempts() {
		bodies[string(job.Body)] = true
	}
	if len(bodies) != count || len(r.attempts()) > count*11/10 {
		r.Errorf("%d attempts at %d of %d jobs", len(r.attempts()), len(bodies), count)
	}
}

func aPoisonedBatchKillsOnlyThePoison(r *rig) {
	ids := []string{r.enqueue("poison")}
	for range 24 {
		ids = append(ids, r.enqueue("good"))
	}
	var largest atomic.Int64
	r.start(func(ctx context.Context) error {
		options := queue.WorkOptions{Concurrency: 1, Attempts: 2, Backoff: time.Millisecond}
		return r.WorkBatches(ctx, options, queue.Batching{Size: 10, Wait: time.Second}, func(_ context.Context, batch []queue.Job) []queue.Result {
			largest.Store(max(largest.Load(), int64(len(batch))))
			for _, job := range batch {
				if string(job.Body) == "poison" {
					return []queue.Result{{Err: errBackend}}
				}
			}
			return nil
		})
	})
	r.await(ids[0], queue.Dead)
	for _, id := range ids[1:] {
		r.await(id, queue.Done)
	}
	testenv.EqualText(r.T, "the largest batch", largest.Load(), 10)
}
