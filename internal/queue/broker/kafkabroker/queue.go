package kafkabroker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"github.com/twmb/franz-go/pkg/kadm"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/weirhq/weir/internal/queue/broker"
)

// queue implements broker.Queue.
type queue struct {
	*Broker
	prefix string
	conn   atomic.Pointer[connection]
	// spans holds each partition's unacknowledged offsets at the last call of Backlog.
	spans atomic.Pointer[map[int32]span]
}

// span is the part of a partition from its oldest unacknowledged record to its end, with the
// acknowledged ranges in between.
type span struct {
	floor, end int64
	acked      []offsetRange
}

// jobsTopic returns the name of the topic that holds the FIFO queue.
func (q *queue) jobsTopic() string { return q.prefix + "-jobs" }

// group returns the name of the receivers' consumer group.
func (q *queue) group() string { return q.prefix + "-workers" }

// topic returns the name of a table's topic.
func (q *queue) topic(name broker.TableName) string { return q.prefix + "-" + name.String() }

func (q *queue) Prepare(ctx context.Context, retentions broker.Retentions) error {
	// A new client is used because an old one may have outdated metadata on which topics exist.
	client, err := q.newClient()
	if err != nil {
		return err
	}
	defer client.Close()
	admin := kadm.NewClient(client)
	topics := []string{q.jobsTopic()}
	// The jobs' topic has no retention time, so that no job is dropped for its age. Receivers
	// delete the records that they have acknowledged.
	if err := q.prepareTopic(ctx, admin, q.jobsTopic(), q.partitions, 0); err != nil {
		return fmt.Errorf("prepare the topic %s: %w", q.jobsTopic(), err)
	}
	for name := range broker.Tables {
		topics = append(topics, q.topic(name))
		if err := q.prepareTopic(ctx, admin, q.topic(name), 1, retentions[name]); err != nil {
			return fmt.Errorf("prepare the topic %s: %w", q.topic(name), err)
		}
	}
	details, err := admin.ListTopics(ctx, topics...)
	err = cmp.Or(err, details.Error())
	if err != nil {
		return err
	}
	identity := ""
	for _, topic := range topics {
		identity += details[topic].ID.String()
	}
	return q.connect(identity, retentions)
}

// connect keeps the current connection if it is still valid for the topics with this identity, and
// otherwise replaces it.
func (q *queue) connect(identity string, retentions broker.Retentions) error {
	if old := q.conn.Load(); old != nil && old.identity == identity && !old.isOutdated.Load() {
		for name := range broker.Tables {
			old.indexes[q.topic(name)].setTTL(retentions[name])
		}
		return nil
	}
	conn, err := q.newConnection(identity, retentions)
	if err != nil {
		return err
	}
	if old := q.conn.Swap(conn); old != nil {
		old.close()
	}
	return nil
}

// Backlog implements broker.Queue. It asks for the end offsets last, so that no partition's end is
// below its oldest unacknowledged offset.
func (q *queue) Backlog(ctx context.Context) (backlog broker.Backlog, err error) {
	if q.conn.Load().isOutdated.Load() {
		return backlog, errLostTail
	}
	admin := q.conn.Load().admin
	commits, err := admin.FetchOffsets(ctx, q.group())
	err = cmp.Or(err, commits.Error())
	if err != nil && !errors.Is(err, kerr.GroupIDNotFound) {
		return backlog, err
	}
	starts, err := admin.ListStartOffsets(ctx, q.jobsTopic())
	err = cmp.Or(err, starts.Error())
	if err != nil {
		return backlog, err
	}
	ends, err := admin.ListEndOffsets(ctx, q.jobsTopic())
	err = cmp.Or(err, ends.Error())
	if err != nil {
		return backlog, err
	}
	spans := map[int32]span{}
	for partition, end := range ends[q.jobsTopic()] {
		commit := commits[q.jobsTopic()][partition]
		ackedAbove, acked := progress{commit.At, commit.Metadata}.decode()
		s := span{max(commit.At, starts[q.jobsTopic()][partition].Offset), end.Offset, acked}
		spans[partition] = s
		backlog.Depth += max(s.end-s.floor-ackedAbove, 0)
		backlog.Appended += s.end
	}
	q.spans.Store(&spans)
	return backlog, nil
}

func (q *queue) Oldest(ctx context.Context) (oldest time.Time, err error) {
	for partition, s := range *q.spans.Load() {
		if s.floor >= s.end {
			continue
		}
		records, err := q.conn.Load().read(ctx, q.jobsTopic(), partition, s.floor, 1)
		if err == nil && (oldest.IsZero() || records[0].Timestamp.Before(oldest)) {
			oldest = records[0].Timestamp
		} else if err != nil && !errors.Is(err, kerr.OffsetOutOfRange) {
			return oldest, err
		}
	}
	return oldest, nil
}

func (q *queue) Append(ctx context.Context, data []byte) (broker.Position, error) {
	record := &kgo.Record{Topic: q.jobsTopic(), Value: data}
	if err := q.conn.Load().produce(ctx, record); err != nil {
		return broker.Position{}, err
	}
	return broker.Position{Partition: record.Partition, Offset: record.Offset}, nil
}

// Holds implements broker.Queue from what Backlog last saw, without I/O.
func (q *queue) Holds(_ context.Context, at broker.Position) (bool, error) {
	s := (*q.spans.Load())[at.Partition]
	return at.Offset >= s.floor && !isIn(s.acked, at.Offset), nil
}

func (q *queue) Read(ctx context.Context, at broker.Position) ([]byte, error) {
	records, err := q.conn.Load().read(ctx, q.jobsTopic(), at.Partition, at.Offset, 1)
	if err == nil {
		return records[0].Value, nil
	}
	if !errors.Is(err, kerr.OffsetOutOfRange) && !errors.Is(err, errNoRecord) {
		return nil, err
	}
	// A new leader may briefly return no record that does exist. It then also refuses to list its
	// end offsets, so such a moment is not mistaken for a lost record.
	ends, failed := q.conn.Load().admin.ListEndOffsets(ctx, q.jobsTopic())
	failed = cmp.Or(failed, ends.Error())
	switch {
	case failed != nil:
		return nil, failed
	case at.Offset >= ends[q.jobsTopic()][at.Partition].Offset:
		return nil, broker.ErrPastEnd
	case errors.Is(err, errNoRecord):
		return nil, err
	}
	return nil, nil
}

func (q *queue) Table(name broker.TableName) broker.Table { return table{q.conn.Load(), q.topic(name)} }

func (q *queue) Sync(context.Context, ...broker.TableName) error { return nil }

func (q *queue) IsShared() bool { return true }

func (q *queue) Close() {
	if conn := q.conn.Load(); conn != nil {
		conn.close()
	}
}
