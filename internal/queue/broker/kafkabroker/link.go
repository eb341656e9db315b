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

// link is a client that writes to a queue's topics, and follows its tables.
type link struct {
	// A fetch by client would wait behind its long poll, so reader makes those.
	client, reader *kgo.Client
	admin          *kadm.Client
	// identity changes if a topic is made anew, whose offsets then mean something else.
	identity string
	indexes  map[string]*index
	// isOutdated says that a topic has lost records which its index has.
	isOutdated atomic.Bool

	// asking is a lock, for ends and askedAt.
	asking  chan struct{}
	ends    kadm.ListedOffsets
	askedAt time.Time

	stop      context.CancelFunc
	following sync.WaitGroup
}

func (q *queue) newLink(identity string, lives broker.Lives) (l *link, err error) {
	l = &link{identity: identity, indexes: map[string]*index{}, asking: make(chan struct{}, 1)}
	from := map[string]map[int32]kgo.Offset{}
	for name := range broker.Tables {
		l.indexes[q.topic(name)], from[q.topic(name)] = newIndex(
			lives[name],
		), map[int32]kgo.Offset{
			0: kgo.NewOffset().AtStart(),
		}
	}
	l.client, err = q.newClient(
		kgo.ConsumePartitions(
			from,
		),
		kgo.ProducerLinger(0),
		kgo.RecordDeliveryTimeout(5*time.Second),
		kgo.MaxBufferedBytes(256<<20),
		kgo.RecordPartitioner(kgo.BasicConsistentPartitioner(func(topic string) func(*kgo.Record, int) int {
			if topic == q.line() {
				return func(_ *kgo.Record, partitions int) int { return rand.IntN(partitions) }
			}
			return func(*kgo.Record, int) int { return 0 }
		})),
	)
	if err != nil {
		return nil, err
	}
	l.reader, err = q.newClient()
	if err != nil {
		l.client.Close()
		return nil, err
	}
	l.admin = kadm.NewClient(l.client)
	var ctx context.Context
	ctx, l.stop = context.WithCancel(context.Background())
	l.following.Go(func() {
		// The client tries again by itself, and a reader that waits in vain reports that.
		for ctx.Err() == nil {
			l.client.PollFetches(ctx).EachPartition(func(p kgo.FetchTopicPartition) {
				if errors.As(p.Err, new(*kgo.ErrDataLoss)) || len(p.Records) > 0 && !l.indexes[p.Topic].add(p.Records) {
					l.isOutdated.Store(true)
				}
			})
		}
	})
	return l, nil
}

func (l *link) close() {
	l.stop()
	l.following.Wait()
	l.reader.Close()
	l.client.Close()
}

// produce waits for all replicas in sync. The client would wait past the context for a record that it has sent.
func (l *link) produce(ctx context.Context, record *kgo.Record) error {
	done := make(chan error, 1)
	l.client.TryProduce(context.WithoutCancel(ctx), record, func(_ *kgo.Record, err error) { done <- err })
	select {
	case err := <-done:
		return l.note(err)
	case <-ctx.Done():
		return ctx.Err()
	}
}

// note has the topics looked at again if the error says that one has been made anew.
func (l *link) note(err error) error {
	if errors.Is(err, kerr.UnknownTopicID) {
		l.isOutdated.Store(true)
	}
	return err
}

// catchUp waits until the index has all that was written before the call. Callers share a question that was asked after they came.
func (l *link) catchUp(ctx context.Context, topic string) error {
	came := time.Now()
	select {
	case l.asking <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	var err error
	if !l.askedAt.After(came) {
		err = l.askEnds(ctx)
	}
	end := l.ends[topic][0].Offset
	<-l.asking
	if err != nil {
		return err
	}
	return l.reach(ctx, topic, end)
}

func (l *link) askEnds(ctx context.Context) error {
	var topics []string
	for topic := range l.indexes {
		topics = append(topics, topic)
	}
	began := time.Now()
	ends, err := l.admin.ListEndOffsets(ctx, topics...)
	err = cmp.Or(err, ends.Error())
	if err == nil {
		l.ends = ends
		l.askedAt = began
	}
	return err
}

func (l *link) reach(ctx context.Context, topic string, end int64) error {
	for x := l.indexes[topic]; ; {
		next, moved := x.progress()
		if next >= end {
			return nil
		}
		select {
		case <-moved:
		case <-ctx.Done():
			return fmt.Errorf("%s is read up to %d of %d: %w", topic, next, end, ctx.Err())
		case <-time.After(100 * time.Millisecond):
			// What has expired will never come.
			if starts, err := l.admin.ListStartOffsets(ctx, topic); err == nil && starts[topic][0].Offset >= end {
				x.skipTo(end)
			}
		}
	}
}

// read gives the records from an offset on: at least one, and about that many bytes.
func (l *link) read(
	ctx context.Context,
	topic string,
	partition int32,
	offset int64,
	bytes int32,
) ([]*kgo.Record, error) {
	topics, err := l.admin.ListTopics(ctx, topic)
	err = cmp.Or(err, topics.Error())
	if err != nil {
		return nil, err
	}
	wanted := kmsg.NewFetchRequestTopicPartition()
	wanted.Partition = partition
	wanted.FetchOffset = offset
	wanted.PartitionMaxBytes = bytes
	request := kmsg.NewPtrFetchRequest()
	request.MaxBytes, request.Topics = bytes, []kmsg.FetchRequestTopic{
		{Topic: topic, TopicID: topics[topic].ID, Partitions: []kmsg.FetchRequestTopicPartition{wanted}},
	}
	response, err := request.RequestWith(ctx, l.reader.Broker(int(topics[topic].Partitions[partition].Leader)))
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
