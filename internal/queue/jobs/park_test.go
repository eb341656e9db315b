package jobs

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/embeddedbroker"
	"github.com/weirhq/weir/internal/testenv"
)

// Each wait here ends long before the broker can deliver all the held jobs again, and a broker
// delivers those before any newer job.
func TestAHeldCallersBacklogStopsNoOther(t *testing.T) {
	testenv.SkipWithRaceDetector(t, "the broker is too slow for a backlog of this size")
	const backlog = broker.MaxInFlight + 1000
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	q := openEmbedded(t)
	ids := enqueueMany(t, q, "alice", backlog)
	keyed := Submission{Caller: "alice", Body: []byte("keyed"), Idempotency: &IdempotencyKey{Caller: "alice", Key: "k"}}
	keyedID, _, err := q.Enqueue(t.Context(), keyed)
	check(err)

	var isAccepting atomic.Bool
	var done sync.Map
	handle := func(_ context.Context, batch []Job) []Outcome {
		if string(batch[0].Body) != "bob" && !isAccepting.Load() {
			return []Outcome{{Err: errors.New("refused"), RetryAfter: 200 * time.Millisecond, IsOutage: true}}
		}
		if _, isRepeat := done.LoadOrStore(batch[0].Key, true); isRepeat {
			t.Errorf("job %s was done twice", batch[0].Body)
		}
		return []Outcome{{}}
	}
	go func() { _ = q.Work(t.Context(), WorkOptions{Attempts: MaxAttempts, Handle: handle}) }()
	// The second comes when the held jobs have been moved once, and fill the line again.
	for range 2 {
		bob := enqueueMany(t, q, "bob", 1)[0]
		testenv.Eventually(t, "the other caller's job", func() bool { return stateOf(t, q, bob) == Done })
	}
	for _, id := range ids[backlog-100:] {
		if state := stateOf(t, q, id); state != Queued && state != Running {
			t.Fatalf("a held job is %s", state)
		}
	}
	// New settings make the queue look for keys whose jobs are gone, as it does after a restart.
	q.Configure(Settings{MaxDepth: 2 * backlog})
	check(q.refresh(t.Context()))
	if id, _, err := q.Enqueue(t.Context(), keyed); err != nil || id != keyedID {
		t.Errorf("a repeat of a moved job got %q, %v", id, err)
	}

	isAccepting.Store(true)
	testenv.Eventually(t, "the queue to drain", func() bool {
		depth, _ := q.gauge.read()
		return depth == 0
	})
	count := 0
	for range done.Range {
		count++
	}
	if count != backlog+3 || stateOf(t, q, keyedID) != Done {
		t.Errorf("%d jobs were done, and the keyed one is %s", count, stateOf(t, q, keyedID))
	}
}

func TestWaitsGrowOnlyWhileJobsComeBackLate(t *testing.T) {
	// Jobs are parked in turn, one every 100 ms, each for a second.
	for _, c := range []struct {
		name           string
		jobs           int
		deadline, want time.Duration
	}{
		{"on time", 10, time.Hour, time.Second},
		{"late", 1000, time.Hour, 11 * time.Second},
		{"late, near the deadline", 1000, 15 * time.Second, 3 * time.Second},
	} {
		synctest.Test(t, func(t *testing.T) {
			var p parking
			var wait time.Duration
			start := time.Now()
			for n := range 101 {
				var job record
				job.token, job.accepted, job.deadline = token{byte(n % c.jobs)}, start, start.Add(c.deadline)
				wait = p.add(&job, time.Second)
				time.Sleep(100 * time.Millisecond)
			}
			testenv.Equal(t, c.name, wait, c.want)
			time.Sleep(time.Minute)
			testenv.Equal(t, "jobs that are still counted", p.count(), 0)
		})
	}
}

func openEmbedded(t *testing.T) *Queue {
	b, err := embeddedbroker.Open(embeddedbroker.Options{Dir: t.TempDir(), NoSync: true})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(b.Close)
	q := Open(b, "orders", Settings{}, nil)
	t.Cleanup(q.Close)
	testenv.Eventually(t, "the queue", func() bool { return q.Ready(t.Context()) == nil })
	return q
}

// enqueueMany adds jobs whose body is the caller's name, and returns their ids.
func enqueueMany(t *testing.T, q *Queue, caller string, count int) []string {
	ids := make([]string, count)
	var sending errgroup.Group
	sending.SetLimit(64)
	for i := range ids {
		sending.Go(func() (err error) {
			ids[i], _, err = q.Enqueue(t.Context(), Submission{Caller: caller, Body: []byte(caller)})
			return err
		})
	}
	if err := sending.Wait(); err != nil {
		t.Fatal(err)
	}
	return ids
}

func stateOf(t *testing.T, q *Queue, id string) State {
	status, err := q.Status(t.Context(), id)
	if err != nil {
		t.Fatal(err)
	}
	return status.State
}
