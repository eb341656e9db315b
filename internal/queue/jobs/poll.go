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

// snapshot is what a look at the broker showed. It never changes.
type snapshot struct {
	// err says why the look failed. The rest is then the last one's.
	err    error
	secret cipher.AEAD
	// since is when the broker last came back, or was first reached.
	since         time.Time
	pause         *Pause
	pauseRevision int64
	heldUntil     time.Time
	scopes        scopes
}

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

// refresh waits for a look that began after the call.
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
