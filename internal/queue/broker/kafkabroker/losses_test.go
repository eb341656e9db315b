package kafkabroker

import (
	"errors"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"

	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/testenv"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func startQueue(t *testing.T, otherHosts string) (*kfake.Cluster, *queue) {
	t.Parallel()
	cluster, err := kfake.NewCluster(kfake.NumBrokers(1))
	check(t, err)
	t.Cleanup(cluster.Close)
	b, err := Open("kafka://"+cluster.ListenAddrs()[0]+otherHosts+"?partitions=1", "test")
	check(t, err)
	q := b.Queue("q").(*queue)
	t.Cleanup(q.Close)
	return cluster, q
}

// Each commit is from before a power cut that left three records, and names later ones as settled.
func TestNewRecordsAtLostOffsetsAreDelivered(t *testing.T) {
	for name, commit := range map[string]kadm.Offset{"a floor past the end": {At: 6, Metadata: "2 1 2"}, "a run past the end": {At: 2, Metadata: "4 1 4"}} {
		t.Run(name, func(t *testing.T) {
			cluster, q := startQueue(t, "")
			check(t, q.Prepare(t.Context(), broker.Lives{}))
			fill := func(count int, data string) {
				for range count {
					_, err := q.Append(t.Context(), []byte(data))
					check(t, err)
				}
			}
			fill(3, "old")
			if _, err := q.Read(t.Context(), broker.Position{Offset: 3}); !errors.Is(err, broker.ErrPastEnd) {
				t.Errorf("a read past the end gave %v", err)
			}
			commit.Topic = q.line()
			check(t, q.link.Load().admin.CommitAllOffsets(t.Context(), q.group(), kadm.Offsets{q.line(): {0: commit}}))
			cluster.ShufflePartitionLeaders()
			fill(10, "new")
			r, err := q.NewReceiver()
			check(t, err)
			defer r.Close()
			got := ""
			testenv.Eventually(t, "every new record", func() bool {
				_ = r.Receive(t.Context(), 100, func(d broker.Delivery) { got += string(d.Data()) })
				return strings.Count(got, "new") == 10
			})
		})
	}
}

func TestAnIndexOfLostRecordsGivesNoOtherKeysValue(t *testing.T) {
	_, q := startQueue(t, "")
	check(t, q.Prepare(t.Context(), broker.Lives{}))
	check(t, q.Table(broker.Results).Put(t.Context(), "bob", []byte("his answer")))
	x := q.link.Load().indexes[q.topic(broker.Results)]
	x.mu.Lock()
	x.marks[digestOf([]byte("alice"))] = mark{revision: 1}
	x.mu.Unlock()
	_, err := q.Table(broker.Results).Get(t.Context(), "alice")
	if _, later := q.Backlog(t.Context()); !errors.Is(err, errLostTail) || later == nil {
		t.Fatalf("got %v, and then %v", err, later)
	}
	check(t, q.Prepare(t.Context(), broker.Lives{}))
	if entry, err := q.Table(broker.Results).Get(t.Context(), "alice"); entry.Value != nil || err != nil {
		t.Errorf("after reading anew: %q, %v", entry.Value, err)
	}
}

func TestTopicsWaitForTheBrokersInTheURL(t *testing.T) {
	_, q := startQueue(t, ","+testenv.FreeAddress(t)+","+testenv.FreeAddress(t))
	testenv.Eventually(t, "a refusal", func() bool {
		err := q.Prepare(t.Context(), broker.Lives{})
		if err == nil {
			t.Fatal("topics were made with one copy")
		}
		return strings.Contains(err.Error(), "replicas=3")
	})
}
