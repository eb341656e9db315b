package natsbroker

import (
	"context"
	"errors"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/queue/broker"
)

const (
	// subjectBusy is the error code with which a cluster reports that another write to the subject
	// is in progress.
	subjectBusy = 10164
	scanTime    = time.Second
)

// table implements broker.Table as a stream that keeps one message for each subject.
type table struct{ stream }

// entryOf converts the result of reading a message to an Entry. A missing message gives the zero
// Entry.
func entryOf(message *jetstream.RawStreamMsg, err error) (broker.Entry, error) {
	if errors.Is(err, jetstream.ErrMsgNotFound) {
		return broker.Entry{}, nil
	}
	if err != nil {
		return broker.Entry{}, err
	}
	return broker.Entry{Value: message.Data, Revision: int64(message.Sequence)}, nil
}

func (t *table) Get(ctx context.Context, key string) (broker.Entry, error) {
	return entryOf(t.get().GetLastMsgForSubject(ctx, t.subject+key))
}

func (t *table) Put(ctx context.Context, key string, value []byte) error {
	_, err := t.js.Publish(ctx, t.subject+key, value)
	return err
}

func (t *table) Claim(ctx context.Context, key string, value []byte) ([]byte, error) {
	for {
		_, err := t.js.Publish(ctx, t.subject+key, value, jetstream.WithExpectLastSequencePerSubject(0))
		refusal, ok := errors.AsType[*jetstream.APIError](err)
		if !ok || refusal.ErrorCode != jetstream.JSErrCodeStreamWrongLastSequence && refusal.ErrorCode != subjectBusy {
			return value, err
		}
		// The key is taken. If the other value is not committed yet, or has just expired, try
		// again.
		if other, err := t.Get(ctx, key); err != nil || other.Revision != 0 {
			return other.Value, err
		}
		if err := sleep.For(ctx, 2*time.Millisecond); err != nil {
			return nil, err
		}
	}
}

func (t *table) Delete(ctx context.Context, key string, revision int64) error {
	return t.get().Purge(
		ctx,
		jetstream.WithPurgeSubject(t.subject+key),
		jetstream.WithPurgeSequence(uint64(revision)+1),
	)
}

// Scan implements broker.Table. It returns a partial page after scanTime, since each entry takes a
// round trip and a whole page could outlast the caller's deadline.
func (t *table) Scan(ctx context.Context, after int64, most int) (entries []broker.Entry, err error) {
	began := time.Now()
	for len(entries) < most && (entries == nil || time.Since(began) < scanTime) {
		next, err := entryOf(t.get().GetMsg(ctx, uint64(after)+1, jetstream.WithGetMsgSubject(t.subject+"*")))
		if err != nil || next.Revision == 0 {
			return entries, err
		}
		entries = append(entries, next)
		after = next.Revision
	}
	return entries, nil
}

func (t *table) Len(ctx context.Context) (int64, error) {
	state, err := t.state(ctx)
	return int64(state.Msgs), err
}
