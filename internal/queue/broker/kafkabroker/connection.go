package kafkabroker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"sync"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/weirhq/weir/internal/queue/broker"
)

var (
	errNoRecord = errors.New("a fetch gave no record")
	errLostTail = errors.New("a topic has lost its last records, and is being read anew")
)

// connection holds the Kafka clients of one queue. It writes to the queue's topics, and keeps the
// indexes of its tables up to date.
type connection struct {
	// client produces records, and consumes the tables' topics.
	client *kgo.Client
	// reader fetches single records. On client, such a fetch would wait behind the long poll.
	reader *kgo.Client
	admin  *kadm.Client
	// identity joins the ids of the queue's topics. It changes if a topic is recreated, after which
	// the old offsets are meaningless.
	identity string
	// indexes maps each table's topic to its index.
	indexes map[string]*index
	// isOutdated is true if a topic has been recreated or has lost records that are indexed. The
	// next Prepare then replaces the connection.
	isOutdated atomic.Bool

	// endsLock guards ends and endsListedAt. It is a channel, so that a wait for it can be
	// cancelled.
	endsLock     chan struct{}
	ends         kadm.ListedOffsets
	endsListedAt time.Time

	stop      context.CancelFunc
	following sync.WaitGroup
}

// newConnection creates the queue's clients, and starts to index its tables from their beginning.
func (q *queue) newConnection(identity string, retentions broker.Retentions) (c *connection, err error) {
	c = &connection{identity: identity, indexes: map[string]*index{}, endsLock: make(chan struct{}, 1)}
	from := map[string]map[int32]kgo.Offset{}
	for name := range broker.Tables {
		topic := q.topic(name)
		c.indexes[topic] = newIndex(retentions[name])
		from[topic] = map[int32]kgo.Offset{0: kgo.NewOffset().AtStart()}
	}
	c.client, err = q.newClient(
		kgo.ConsumePartitions(from),
		kgo.ProducerLinger(0),
		kgo.RecordDeliveryTimeout(5*time.Second),
		kgo.MaxBufferedBytes(256<<20),
		kgo.RecordPartitioner(kgo.BasicConsistentPartitioner(func(topic string) func(*kgo.Record, int) int {
			if topic == q.jobsTopic() {
				return func(_ *kgo.Record, partitions int) int { return rand.IntN(partitions) }
			}
			return func(*kgo.Record, int) int { return 0 }
		})),
	)
	if err != nil {
		return nil, err
	}
	c.reader, err = q.newClient()
	if err != nil {
		c.client.Close()
		return nil, err
	}
	c.admin = kadm.NewClient(c.client)
	var ctx context.Context
	ctx, c.stop = context.WithCancel(context.Background())
	c.following.Go(func() { c.followTables(ctx) })
	return c, nil
}

// followTables adds the tables' records to their indexes until ctx ends. It does not report fetch
// errors: the client retries by itself, and a read that waits in vain for an index times out.
func (c *connection) followTables(ctx context.Context) {
	for ctx.Err() == nil {
		c.client.PollFetches(ctx).EachPartition(func(p kgo.FetchTopicPartition) {
			hasLostRecords := errors.As(p.Err, new(*kgo.ErrDataLoss))
			if !hasLostRecords && len(p.Records) > 0 {
				hasLostRecords = !c.indexes[p.Topic].add(p.Records)
			}
			if hasLostRecords {
				c.isOutdated.Store(true)
			}
		})
	}
}

func (c *connection) close() {
	c.stop()
	c.following.Wait()
	c.reader.Close()
	c.client.Close()
}

// produce writes a record, and blocks until all in-sync replicas have it or ctx ends. It watches
// ctx itself, because the client ignores the context once it has sent a record.
func (c *connection) produce(ctx context.Context, record *kgo.Record) error {
	done := make(chan error, 1)
	c.client.TryProduce(context.WithoutCancel(ctx), record, func(_ *kgo.Record, err error) { done <- err })
	select {
	case err := <-done:
		return c.checkError(err)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// checkError marks the connection as outdated if err shows that a topic has been recreated. It
// returns err.
func (c *connection) checkError(err error) error {
	if errors.Is(err, kerr.UnknownTopicID) {
		c.isOutdated.Store(true)
	}
	return err
}

// catchUp blocks until the topic's index has every record that was written before the call.
// Concurrent callers share one request for the end offsets, provided that it was sent after they
// arrived.
func (c *connection) catchUp(ctx context.Context, topic string) error {
	came := time.Now()
	select {
	case c.endsLock <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	var err error
	if !c.endsListedAt.After(came) {
		err = c.listEnds(ctx)
	}
	end := c.ends[topic][0].Offset
	<-c.endsLock
	if err != nil {
		return err
	}
	return c.waitForOffset(ctx, topic, end)
}

// listEnds asks Kafka for the end offsets of the tables' topics. The caller must hold c.endsLock.
func (c *connection) listEnds(ctx context.Context) error {
	var topics []string
	for topic := range c.indexes {
		topics = append(topics, topic)
	}
	began := time.Now()
	ends, err := c.admin.ListEndOffsets(ctx, topics...)
	err = cmp.Or(err, ends.Error())
	if err == nil {
		c.ends = ends
		c.endsListedAt = began
	}
	return err
}

// waitForOffset blocks until the topic's index has all records before end, or until ctx ends.
func (c *connection) waitForOffset(ctx context.Context, topic string, end int64) error {
	x := c.indexes[topic]
	for {
		next, moved := x.progress()
		if next >= end {
			return nil
		}
		select {
		case <-moved:
		case <-ctx.Done():
			return fmt.Errorf("%s is read up to %d of %d: %w", topic, next, end, ctx.Err())
		case <-time.After(100 * time.Millisecond):
			// Records that have expired will never arrive, so stop waiting if all records before
			// end have expired.
			if starts, err := c.admin.ListStartOffsets(ctx, topic); err == nil && starts[topic][0].Offset >= end {
				x.skipTo(end)
			}
		}
	}
}

// read fetches records from an offset on. Unless it fails, it returns at least one record, and
// about the given number of bytes.
func (c *connection) read(
	ctx context.Context,
	topic string,
	partition int32,
	offset int64,
	bytes int32,
) ([]*kgo.Record, error) {
	topics, err := c.admin.ListTopics(ctx, topic)
	err = cmp.Or(err, topics.Error())
	if err != nil {
		return nil, err
	}
	wanted := kmsg.NewFetchRequestTopicPartition()
	wanted.Partition = partition
	wanted.FetchOffset = offset
	wanted.PartitionMaxBytes = bytes
	request := kmsg.NewPtrFetchRequest()
	request.MaxBytes = bytes
	request.Topics = []kmsg.FetchRequestTopic{
		{Topic: topic, TopicID: topics[topic].ID, Partitions: []kmsg.FetchRequestTopicPartition{wanted}},
	}
	response, err := request.RequestWith(ctx, c.reader.Broker(int(topics[topic].Partitions[partition].Leader)))
	if err != nil {
		return nil, err
	}
	if len(response.Topics) != 1 || len(response.Topics[0].Partitions) != 1 {
		return nil, fmt.Errorf("a fetch from %s failed with code %d", topic, response.ErrorCode)
	}
	options := kgo.ProcessFetchPartitionOpts{Offset: offset, Topic: topic, Partition: partition}
	fetched, _ := kgo.ProcessFetchPartition(options, &response.Topics[0].Partitions[0], kgo.DefaultDecompressor(), nil)
	if fetched.Err == nil && len(fetched.Records) == 0 {
		return nil, errNoRecord
	}
	return fetched.Records, fetched.Err
}
