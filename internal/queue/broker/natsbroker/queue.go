package natsbroker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"github.com/nats-io/nats.go/jetstream"

	"github.com/weirhq/weir/internal/queue/broker"
)

// These are codes of JetStream's API errors.
const (
	storeFailed  = 10077
	accountFull  = 10002
	serverFull   = 10023
	notClustered = 10074
)

// codeOf returns the code of a JetStream API error, or 0 for any other error.
func codeOf(err error) jetstream.ErrorCode {
	if refusal, ok := errors.AsType[*jetstream.APIError](err); ok {
		return refusal.ErrorCode
	}
	return 0
}

// queue implements broker.Queue.
type queue struct {
	*Broker
	prefix   string
	jobs     stream
	tables   [broker.Tables]*table
	consumer atomic.Pointer[jetstream.Consumer]
	// delivered is the highest sequence number that had been delivered at the last call of Backlog.
	delivered atomic.Int64
}

// stream is a JetStream stream. Its handle is set by prepare.
type stream struct {
	js            jetstream.JetStream
	name, subject string
	handle        atomic.Pointer[jetstream.Stream]
}

func (s *stream) get() jetstream.Stream { return *s.handle.Load() }

// prepare creates the stream if it is missing. For an existing stream it updates only the retention
// and direct reads, so that an operator's other settings are kept.
func (s *stream) prepare(ctx context.Context, want jetstream.StreamConfig) error {
	want.Name = s.name
	want.Storage = jetstream.FileStorage
	// Direct reads are allowed only without replication, since a replica could be behind the
	// leader.
	want.AllowDirect = want.Replicas == 1
	handle, err := s.js.Stream(ctx, s.name)
	if errors.Is(err, jetstream.ErrStreamNotFound) {
		handle, err = s.js.CreateStream(ctx, want)
	} else if err == nil {
		has := handle.CachedInfo().Config
		direct := has.Replicas == 1
		if has.MaxAge != want.MaxAge || has.AllowDirect != direct {
			has.MaxAge = want.MaxAge
			has.Duplicates = want.Duplicates
			has.AllowDirect = direct
			handle, err = s.js.UpdateStream(ctx, has)
		}
	}
	if err != nil {
		return fmt.Errorf("prepare the stream %s: %w", s.name, err)
	}
	s.handle.Store(&handle)
	return nil
}

// state asks the server for the stream's state. It fails if a replicated stream has no leader.
func (s *stream) state(ctx context.Context) (jetstream.StreamState, error) {
	info, err := s.get().Info(ctx)
	if err != nil {
		return jetstream.StreamState{}, err
	}
	// A server that is cut off from the others answers with what it last knew.
	if info.Config.Replicas > 1 && (info.Cluster == nil || info.Cluster.Leader == "") {
		return info.State, fmt.Errorf("the stream %s has no leader", s.name)
	}
	return info.State, nil
}

func (q *queue) Prepare(ctx context.Context, retentions broker.Retentions) error {
	if err := q.checkConnection(); err != nil {
		return err
	}
	// Three replicas are tried first, because only the server's refusal shows that it is not
	// clustered: a lone leaf node has a cluster name too.
	err := q.prepareWith(ctx, retentions, cmp.Or(q.replicas, 3))
	if q.replicas == 0 && codeOf(err) == notClustered {
		return q.prepareWith(ctx, retentions, 1)
	}
	return err
}

// prepareWith prepares the queue's streams with the given number of replicas, and its consumer.
func (q *queue) prepareWith(ctx context.Context, retentions broker.Retentions, replicas int) error {
	for name, t := range q.tables {
		config := jetstream.StreamConfig{
			Subjects:          []string{t.subject + "*"},
			Replicas:          replicas,
			MaxMsgsPerSubject: 1,
			MaxAge:            retentions[name],
		}
		if err := t.prepare(ctx, config); err != nil {
			return err
		}
	}
	jobs := jetstream.StreamConfig{
		Subjects:  []string{q.jobs.subject},
		Replicas:  replicas,
		Retention: jetstream.WorkQueuePolicy,
		Discard:   jetstream.DiscardNew,
	}
	if err := q.jobs.prepare(ctx, jobs); err != nil {
		return err
	}
	consumer, err := q.jobs.get().Consumer(ctx, "workers")
	if errors.Is(err, jetstream.ErrConsumerNotFound) {
		consumer, err = q.jobs.get().CreateConsumer(ctx, jetstream.ConsumerConfig{
			Durable:       "workers",
			AckPolicy:     jetstream.AckExplicitPolicy,
			AckWait:       ackWait,
			MaxAckPending: broker.MaxInFlight,
			MaxWaiting:    10_000,
		})
	}
	if err != nil {
		return fmt.Errorf("prepare the consumer of %s: %w", q.jobs.name, err)
	}
	q.consumer.Store(&consumer)
	return nil
}

func (q *queue) Backlog(ctx context.Context) (broker.Backlog, error) {
	if err := q.checkConnection(); err != nil {
		return broker.Backlog{}, err
	}
	info, err := (*q.consumer.Load()).Info(ctx)
	if err != nil {
		return broker.Backlog{}, err
	}
	q.delivered.Store(int64(info.Delivered.Stream))
	state, err := q.jobs.state(ctx)
	return broker.Backlog{Depth: int64(state.Msgs), Appended: int64(state.LastSeq)}, err
}

func (q *queue) Oldest(ctx context.Context) (time.Time, error) {
	state, err := q.jobs.state(ctx)
	if err != nil || state.Msgs == 0 {
		return time.Time{}, err
	}
	return state.FirstTime, nil
}

func (q *queue) Append(ctx context.Context, data []byte) (broker.Position, error) {
	ack, err := q.js.Publish(ctx, q.jobs.subject, data)
	// The stream may be full because an operator has given it a limit.
	code := codeOf(err)
	isAtStreamLimit := code == storeFailed && strings.Contains(err.Error(), "maximum")
	if code == accountFull || code == serverFull || isAtStreamLimit {
		return broker.Position{}, fmt.Errorf("%w: %w", broker.ErrFull, err)
	}
	if err != nil {
		return broker.Position{}, err
	}
	return broker.Position{Offset: int64(ack.Sequence)}, nil
}

// Holds implements broker.Queue. It does not read entries that have not been delivered yet, since
// that would make the server load the whole backlog into memory.
func (q *queue) Holds(ctx context.Context, at broker.Position) (bool, error) {
	if at.Offset > q.delivered.Load() {
		return true, nil
	}
	entry, err := entryOf(q.jobs.get().GetMsg(ctx, uint64(at.Offset)))
	return entry.Value != nil, err
}

func (q *queue) Read(ctx context.Context, at broker.Position) ([]byte, error) {
	entry, err := entryOf(q.jobs.get().GetMsg(ctx, uint64(at.Offset)))
	if err != nil || entry.Value != nil {
		return entry.Value, err
	}
	state, err := q.jobs.state(ctx)
	if err == nil && at.Offset > int64(state.LastSeq) {
		err = broker.ErrPastEnd
	}
	return nil, err
}

func (q *queue) Table(name broker.TableName) broker.Table { return q.tables[name] }

func (q *queue) Sync(context.Context, ...broker.TableName) error { return nil }

func (q *queue) IsShared() bool { return true }

func (q *queue) Close() {}
