package jobs

import (
	"cmp"
	"context"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// snapshot is the queue's state as one poll of the broker showed it. It is immutable.
type snapshot struct {
	// err says why the poll failed. Fields that the poll could not read keep their earlier values.
	err error
	// secret encrypts and authenticates job ids.
	secret cipher.AEAD
	// since is when the queue was last prepared: at first contact with the broker, after an outage,
	// or after a change of settings.
	since time.Time
	pause *Pause
	// pauseRevision changes whenever the queue is paused or resumed.
	pauseRevision int64
	heldUntil     time.Time
	scopes        scopes
}

// poll reads the queue's state from the broker, replaces the snapshot, and reports any change of
// health to onHealth.
func (q *Queue) poll() {
	q.pollMu.Lock()
	defer q.pollMu.Unlock()
	old := cmp.Or(q.snapshot.Load(), &snapshot{})
	next := *old
	next.err = q.lifetime.Err()
	if next.err == nil {
		next.err = q.prepare(&next)
	}
	if next.err == nil {
		next.err = q.readMarks(&next)
	}
	if next.err != nil {
		q.prepared = nil // Prepare again, since part of the queue may have been deleted.
	}
	q.snapshot.Store(&next)
	if q.onHealth != nil && q.lifetime.Err() == nil && (old.err == nil) != (next.err == nil) {
		q.onHealth(next.err)
	}
}

// prepare creates the queue in the broker, stores its label and scope, and loads or creates the
// secret for job ids. It does nothing if the current settings are already applied.
func (q *Queue) prepare(v *snapshot) error {
	settings := q.settings.Load()
	if q.prepared == settings {
		return nil
	}
	ctx, cancel := context.WithTimeout(q.lifetime, 2*callTimeout)
	defer cancel()
	if err := q.prepareStorage(ctx, settings); err != nil {
		return err
	}
	known, err := q.storeScope(ctx, settings)
	if err != nil {
		return err
	}
	v.scopes = known
	marks := q.fifo.Table(broker.Marks)
	stored, err := marks.Get(ctx, secretKey)
	if err == nil && stored.Value == nil {
		if q.secret == nil {
			q.secret = make([]byte, 32)
			_, _ = rand.Read(q.secret) // Read never fails.
		}
		stored.Value, err = marks.Claim(ctx, secretKey, q.secret)
	}
	if err != nil {
		return err
	}
	// The secret must be durable before any id is issued, since no id can be read without it.
	if err := q.fifo.Sync(ctx, broker.Marks); err != nil {
		return err
	}
	block, err := aes.NewCipher(stored.Value)
	if err != nil {
		return errFormat
	}
	q.prepared = settings
	q.secret = stored.Value
	v.since = time.Now()
	v.secret, err = cipher.NewGCMWithNonceSize(block, len(token{}))
	return err
}

// readMarks reads into v whether the queue is paused and until when its workers must wait, and the
// backlog into the gauge.
func (q *Queue) readMarks(v *snapshot) error {
	ctx, cancel := context.WithTimeout(q.lifetime, callTimeout)
	defer cancel()
	pause, err := q.fifo.Table(broker.Marks).Get(ctx, pauseKey)
	if err != nil {
		return err
	}
	v.pause, err = decodePause(pause.Value)
	if err != nil {
		return err
	}
	if v.pauseRevision != pause.Revision {
		v.pauseRevision = pause.Revision
		v.heldUntil = time.Time{}
	}
	if err := q.readHold(ctx, v); err != nil {
		return err
	}
	return q.gauge.measure(v.pause != nil, func() (broker.Backlog, error) { return q.fifo.Backlog(ctx) })
}

// refresh polls the broker now, and waits until the snapshot has been replaced.
func (q *Queue) refresh(ctx context.Context) error {
	return q.withBroker(ctx, func(ctx context.Context, _ *snapshot) error {
		looked := make(chan struct{})
		go func() {
			defer close(looked)
			q.poll()
		}()
		select {
		case <-looked:
			return nil
		case <-ctx.Done():
			return ctx.Err()
		}
	})
}
