package jobs

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/embeddedbroker"
	"github.com/weirhq/weir/internal/testenv"
)

func TestAHeldCallersBacklogStopsNoOther(t *testing.T) {
	const backlog = broker.MaxInFlight + 1000
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	b, err := embeddedbroker.Open(embeddedbroker.Options{Dir: t.TempDir(), NoSync: true})
	check(err)
	t.Cleanup(b.Close)
	q := Open(b, "orders", Settings{}, nil)
	t.Cleanup(q.Close)
	testenv.Eventually(t, "the queue", func() bool { return q.Ready(t.Context()) == nil })

	ids := make([]string, backlog)
	var sending errgroup.Group
	sending.SetLimit(64)
	for i := range ids {
		sending.Go(func() (err error) {
			ids[i], _, err = q.Enqueue(t.Context(), Submission{Caller: "alice", Body: fmt.Append(nil, i)})
			return err
		})
	}
	check(sending.Wait())
	keyed := Submission{Caller: "alice", Body: []byte("keyed"), Idempotency: &IdempotencyKey{Caller: "alice", Key: "k"}}
	keyedID, _, err := q.Enqueue(t.Context(), keyed)
	check(err)

	var isAccepting atomic.Bool
	var done sync.Map
	handle := func(_ context.Context, batch []Job) []Outcome {
		if string(batch[0].Body) != "bob" && !isAccepting.Load() {
			return []Outcome{{Err: errors.New("refused"), RetryAfter: 10 * time.Second, IsOutage: true}}
		}
		if _, isRepeat := done.LoadOrStore(batch[0].Key, true); isRepeat {
			t.Errorf("job %s was done twice", batch[0].Body)
		}
		return []Outcome{{}}
	}
	go func() { _ = q.Work(t.Context(), WorkOptions{Attempts: MaxAttempts, Handle: handle}) }()
	stateOf := func(id string) State {
		status, err := q.Status(t.Context(), id)
		check(err)
		return status.State
	}
	// The second comes when the held jobs have been moved once, and fill the line again.
	for range 2 {
		bob, _, err := q.Enqueue(t.Context(), Submission{Caller: "bob", Body: []byte("bob")})
		check(err)
		testenv.Eventually(t, "the other caller's job", func() bool { return stateOf(bob) == Done })
	}
	for _, id := range ids[backlog-100:] {
		if state := stateOf(id); state != Queued && state != Running {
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
	if count != backlog+3 || stateOf(keyedID) != Done {
		t.Errorf("%d jobs were done, and the keyed one is %s", count, stateOf(keyedID))
	}
}
