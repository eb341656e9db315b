package queues

import (
	"errors"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kfake"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/broker/kafkabroker"
	"github.com/weirhq/weir/internal/testenv"
)

// prefix begins the names of the topics and the consumer group of startQueue's queue.
var prefix = broker.Prefix("test", "q")

// startQueue starts one Kafka server, and opens a queue whose URL lists it and then otherHosts.
func startQueue(t *testing.T, otherHosts string) (*kfake.Cluster, broker.Queue) {
	t.Parallel()
	cluster, host := startKafka(t, kfake.NumBrokers(1))
	b, err := kafkabroker.Open("kafka://"+host+otherHosts+"?partitions=1", "test")
	testenv.NoError(t, err)
	q := b.Queue("q")
	t.Cleanup(q.Close)
	return cluster, q
}

func openAdmin(t *testing.T, cluster *kfake.Cluster) *kadm.Client {
	admin, err := kadm.NewOptClient(kgo.SeedBrokers(cluster.ListenAddrs()...))
	testenv.NoError(t, err)
	t.Cleanup(admin.Close)
	return admin
}

// Each commit is from before a power cut that left three records, and names later ones as settled.
func TestNewRecordsAtLostOffsetsAreDelivered(t *testing.T) {
	for name, commit := range map[string]kadm.Offset{"a floor past the end": {At: 6, Metadata: "2 1 2"}, "a run past the end": {At: 2, Metadata: "4 1 4"}} {
		t.Run(name, func(t *testing.T) {
			cluster, q := startQueue(t, "")
			testenv.NoError(t, q.Prepare(t.Context(), broker.Retentions{}))
			fill := func(count int, data string) {
				for range count {
					_, err := q.Append(t.Context(), []byte(data))
					testenv.NoError(t, err)
				}
			}
			fill(3, "old")
			if _, err := q.Read(t.Context(), broker.Position{Offset: 3}); !errors.Is(err, broker.ErrPastEnd) {
				t.Errorf("a read past the end gave %v", err)
			}
			commit.Topic = prefix + "-jobs"
			testenv.NoError(t, openAdmin(t, cluster).CommitAllOffsets(t.Context(), prefix+"-workers", kadm.Offsets{commit.Topic: {0: commit}}))
			cluster.ShufflePartitionLeaders()
			fill(10, "new")
			r, err := q.NewReceiver()
			testenv.NoError(t, err)
			defer r.Close()
			got := ""
			testenv.Eventually(t, "every new record", func() bool {
				_ = r.Receive(t.Context(), 100, func(d broker.Delivery) { got += string(d.Data()) })
				return strings.Count(got, "new") == 10
			})
		})
	}
}

// After a power cut, a new record can take the offset of a lost one. Here the queue has indexed
// alice's record at offset 0. The server then loses that record, and serves bob's in its place.
func TestAnIndexOfLostRecordsGivesNoOtherKeysValue(t *testing.T) {
	cluster, q := startQueue(t, "")
	testenv.NoError(t, q.Prepare(t.Context(), broker.Retentions{}))
	get := func(key string) (broker.Entry, error) { return q.Table(broker.Results).Get(t.Context(), key) }
	for _, key := range []string{"alice", "bob"} {
		testenv.NoError(t, q.Table(broker.Results).Put(t.Context(), key, []byte(key+"'s answer")))
		testenv.Equal(t, "before the loss", string(testenv.Must[broker.Entry](t)(get(key)).Value), key+"'s answer")
	}
	var lost kadm.Offsets
	lost.AddOffset(prefix+"-results", 0, 1, -1)
	testenv.NoError(t, testenv.Must[kadm.DeleteRecordsResponses](t)(openAdmin(t, cluster).DeleteRecords(t.Context(), lost)).Error())
	cluster.ControlKey(kmsg.Fetch.Int16(), func(request kmsg.Request) (kmsg.Response, error, bool) {
		// Get asks for the smallest response, which tells its fetch from those that feed the index.
		if fetch := request.(*kmsg.FetchRequest); fetch.MaxBytes == 1 && len(fetch.Topics) == 1 {
			fetch.Topics[0].Partitions[0].FetchOffset = 1
		}
		return nil, nil, false
	})

	entry, err := get("alice")
	_, later := q.Backlog(t.Context())
	if entry.Value != nil || err == nil || !strings.Contains(err.Error(), "lost its last records") || later == nil {
		t.Fatalf("got %q, %v, and then %v", entry.Value, err, later)
	}
	testenv.NoError(t, q.Prepare(t.Context(), broker.Retentions{}))
	if entry, err := get("alice"); entry.Value != nil || err != nil {
		t.Errorf("after reading anew: %q, %v", entry.Value, err)
	}
}

func TestTopicsWaitForTheBrokersInTheURL(t *testing.T) {
	_, q := startQueue(t, ","+testenv.FreeAddress(t)+","+testenv.FreeAddress(t))
	testenv.Eventually(t, "a refusal", func() bool {
		err := q.Prepare(t.Context(), broker.Retentions{})
		if err == nil {
			t.Fatal("topics were made with one copy")
		}
		return strings.Contains(err.Error(), "replicas=3")
	})
}
