package jobs

import (
	"context"
	"errors"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/embeddedbroker"
	"github.com/weirhq/weir/internal/testenv"
)

// openShared returns a queue that has a second handle, as if in another process.
func openShared(t *testing.T) *Queue {
	t.Parallel()
	b, err := embeddedbroker.Open(embeddedbroker.Options{Dir: t.TempDir()})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(b.Close)
	t.Cleanup(b.Queue("orders").Close)
	q := Open(b, "orders", Settings{}, nil)
	t.Cleanup(q.Close)
	testenv.Eventually(t, "the queue", func() bool { return q.Ready(t.Context()) == nil })
	return q
}

func TestAKeyOfABroaderCallerHoldsOnlyIfAnEarlierReleaseStoredIt(t *testing.T) {
	q := openShared(t)
	enqueue := func(once IdempotencyKey) string {
		id, _, err := q.Enqueue(t.Context(), Submission{Idempotency: &once})
		if err != nil {
			t.Fatal(err)
		}
		return id
	}
	broad := IdempotencyKey{Caller: "address", Key: "k"}
	first := enqueue(broad)
	if enqueue(IdempotencyKey{Caller: "alice", BroaderCaller: "address", Key: "k"}) == first {
		t.Error("a caller got another's job")
	}

	key := q.digestsOf(&broad).key
	earlier, _, err := q.ownerOf(t.Context(), key)
	if err != nil {
		t.Fatal(err)
	}
	earlier.isExact = false
	if err := q.fifo.Table(broker.Keys).Put(t.Context(), claimKey+key.String(), earlier.encode()); err != nil {
		t.Fatal(err)
	}
	if enqueue(IdempotencyKey{Caller: "bob", BroaderCaller: "address", Key: "k"}) != first {
		t.Error("a retry across an upgrade made a second job")
	}
}

func TestADeadProcessesReservationEnds(t *testing.T) {
	q, once := openShared(t), &IdempotencyKey{Key: "k"}
	until := time.Now().Add(300 * time.Millisecond).Truncate(time.Millisecond)
	if err := q.putNote(t.Context(), broker.Results, reservedKey+q.digestsOf(once).key.String(), note{state: Queued, time: until}); err != nil {
		t.Fatal(err)
	}
	// The first caller gives up while it waits, and its job is still stored only once.
	impatient, cancel := context.WithTimeout(t.Context(), 10*time.Millisecond)
	defer cancel()
	_, _, _ = q.Enqueue(impatient, Submission{Idempotency: once})
	if _, _, err := q.Enqueue(t.Context(), Submission{Idempotency: once}); err != nil || time.Now().Before(until) {
		t.Errorf("got %v, %v before the reservation's end", err, time.Until(until))
	}
	if stats, err := q.Stats(t.Context()); err != nil || stats.Depth != 1 {
		t.Errorf("got %+v, %v", stats, err)
	}
}

func TestARetiredQueueIsNotCreatedAgain(t *testing.T) {
	b := openShared(t).broker
	q := Open(b, "deleted", Settings{IsRetired: true}, nil)
	defer q.Close()
	if err := q.Ready(t.Context()); !errors.Is(err, ErrUnavailable) {
		t.Errorf("got %v", err)
	}
	if stored, err := List(t.Context(), b, "deleted"); err != nil || len(stored) > 0 {
		t.Errorf("got %v, %v", stored, err)
	}
}
