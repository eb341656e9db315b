package jobs

import (
	"context"
	"errors"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// This file lets a process find and drain a queue that it was not configured with.

const (
	// AnnounceEvery is how often a process that serves a queue should call Announce.
	AnnounceEvery = 2 * time.Second
	// announceLasts is how long other processes believe one announcement.
	announceLasts = 3 * AnnounceEvery
)

var errDeleted = errors.New("the queue has been deleted from the broker")

// List returns the broker's queues whose names begin with start. Each comes with Settings that open
// it only to drain it, which changes nothing in the broker. List blocks while it asks the broker.
func List(ctx context.Context, b broker.Broker, start string) (map[string]Settings, error) {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	stored, err := b.List(ctx, start)
	queues := map[string]Settings{}
	for name, lives := range stored {
		deadline := max(lives[broker.Keys]-lives[broker.Results], 0)
		queues[name] = Settings{
			Deadline:  deadline,
			Keep:      lives[broker.Results],
			DeadFor:   lives[broker.Dead],
			IsRetired: true,
		}
	}
	return queues, err
}

// prepareStorage creates the missing parts of the queue in the broker, and stores the label. For a
// queue that is only being drained, it keeps the stored retention times and label, and fails if the
// queue has been deleted.
func (q *Queue) prepareStorage(ctx context.Context, settings *Settings) error {
	if settings.IsRetired {
		stored, err := q.broker.List(ctx, q.name)
		if err != nil {
			return err
		}
		lives, exists := stored[q.name]
		if !exists {
			return errDeleted
		}
		return q.fifo.Prepare(ctx, lives)
	}
	if err := q.fifo.Prepare(ctx, settings.lifetimes()); err != nil || settings.Label == "" {
		return err
	}
	label, err := q.getNote(ctx, broker.Marks, labelKey)
	if err != nil || string(label.data) == settings.Label {
		return err
	}
	return q.putNote(ctx, broker.Marks, labelKey, note{state: Queued, data: []byte(settings.Label)})
}

// Ready returns nil if the last poll of the broker succeeded, and otherwise ErrUnavailable. It
// blocks only until the first poll has ended.
func (q *Queue) Ready(ctx context.Context) error {
	return q.withBroker(ctx, func(context.Context, *snapshot) error { return nil })
}

// IsShared reports whether other processes may be using the queue.
func (q *Queue) IsShared() bool { return q.fifo.IsShared() }

// Announce tells other processes, for a few seconds, that this process serves the queue. It blocks
// for a write to the broker, unless the queue is not shared.
func (q *Queue) Announce(ctx context.Context) error {
	if !q.IsShared() {
		return nil
	}
	return q.withBroker(ctx, func(ctx context.Context, _ *snapshot) error {
		served := note{state: Running, time: time.Now().Add(announceLasts), data: []byte(q.id)}
		return q.putNote(ctx, broker.Keys, servedKey, served)
	})
}

// Survey is what a process needs to know about a queue that it found with List.
type Survey struct {
	// Label is the Settings.Label of the last process to configure the queue. It may be empty.
	Label string
	// IsServed is true if another process has announced lately that it serves the queue.
	IsServed bool
	// HasKeys is false if the queue certainly has no idempotency key for Find to find.
	HasKeys bool
}

// Survey reads the queue's label, whether another process serves it, and whether it may have
// idempotency keys. It blocks while it asks the broker.
func (q *Queue) Survey(ctx context.Context) (s Survey, err error) {
	err = q.withBroker(ctx, func(ctx context.Context, _ *snapshot) error {
		label, err := q.getNote(ctx, broker.Marks, labelKey)
		if err != nil {
			return err
		}
		served, err := q.getNote(ctx, broker.Keys, servedKey)
		if err != nil {
			return err
		}
		keys, err := q.fifo.Table(broker.Keys).Len(ctx)
		s = Survey{
			Label:    string(label.data),
			IsServed: string(served.data) != q.id && time.Now().Before(served.time),
			HasKeys:  keys > 0,
		}
		return err
	})
	return s, err
}
