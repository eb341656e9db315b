package kafkabroker

import (
	"context"
	"errors"
	"slices"
	"strconv"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/weirhq/weir/internal/queue/broker"
)

// table implements broker.Table on a topic of one partition.
type table struct {
	*connection
	topic string
}

func (t table) Get(ctx context.Context, key string) (broker.Entry, error) {
	if err := t.catchUp(ctx, t.topic); err != nil {
		return broker.Entry{}, err
	}
	return t.fetch(ctx, key, t.indexes[t.topic].find(key))
}

// fetch reads the record that holds the key's value at a revision. If that record has another key,
// the topic has lost records, and fetch marks the connection as outdated.
func (t table) fetch(ctx context.Context, key string, revision int64) (broker.Entry, error) {
	if revision == 0 {
		return broker.Entry{}, nil
	}
	records, err := t.read(ctx, t.topic, 0, revision-1, 1)
	switch {
	case errors.Is(err, kerr.OffsetOutOfRange):
		return broker.Entry{}, nil // the record has just expired
	case err != nil:
		return broker.Entry{}, err
	case string(records[0].Key) != key:
		t.isOutdated.Store(true)
		return broker.Entry{}, errLostTail
	}
	return broker.Entry{Value: records[0].Value, Revision: revision}, nil
}

func (t table) Put(ctx context.Context, key string, value []byte) error {
	return t.produce(ctx, &kgo.Record{Topic: t.topic, Key: []byte(key), Value: value})
}

func (t table) Claim(ctx context.Context, key string, value []byte) ([]byte, error) {
	for {
		claim := &kgo.Record{
			Topic:   t.topic,
			Key:     []byte(key),
			Value:   value,
			Headers: []kgo.RecordHeader{{Key: claimHeader}},
		}
		if err := t.produce(ctx, claim); err != nil {
			return nil, err
		}
		if err := t.waitForOffset(ctx, t.topic, claim.Offset+1); err != nil {
			return nil, err
		}
		winner := t.indexes[t.topic].find(key)
		if winner == claim.Offset+1 {
			return value, nil
		}
		// Another claim has won. If its value has just expired, the loop claims the key again.
		if other, err := t.fetch(ctx, key, winner); err != nil || other.Revision != 0 {
			return other.Value, err
		}
	}
}

func (t table) Delete(ctx context.Context, key string, revision int64) error {
	header := kgo.RecordHeader{Key: deleteHeader, Value: strconv.AppendInt(nil, revision, 10)}
	return t.produce(ctx, &kgo.Record{Topic: t.topic, Key: []byte(key), Headers: []kgo.RecordHeader{header}})
}

func (t table) Scan(ctx context.Context, after int64, most int) (entries []broker.Entry, err error) {
	if err := t.catchUp(ctx, t.topic); err != nil {
		return nil, err
	}
	wanted := t.indexes[t.topic].after(after, most)
	for len(wanted) > 0 {
		records, err := t.read(ctx, t.topic, 0, wanted[0]-1, 256<<10)
		if err != nil {
			return nil, err
		}
		for _, r := range records {
			if _, isWanted := slices.BinarySearch(wanted, r.Offset+1); isWanted {
				entries = append(entries, broker.Entry{Value: r.Value, Revision: r.Offset + 1})
			}
		}
		passed, _ := slices.BinarySearch(wanted, records[len(records)-1].Offset+2)
		wanted = wanted[passed:]
	}
	return entries, nil
}

func (t table) Len(ctx context.Context) (int64, error) {
	err := t.catchUp(ctx, t.topic)
	return int64(t.indexes[t.topic].len()), err
}
