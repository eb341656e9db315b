package jobs

import (
	"context"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// takenJob is a job that the broker has delivered to this worker.
type takenJob struct {
	broker.Delivery
	record
	// screened is closed once the check for a duplicate or a redelivery has set isSettled and
	// failed. It is nil for a job that needs no such check.
	screened chan struct{}
	// isSettled is true if the check for a duplicate or a redelivery has acknowledged the job or
	// returned it to the broker, so that it must not run.
	isSettled bool
	// failed is the job's last failed attempt since it was last appended to the queue, or the zero
	// value.
	failed note
}

// take decodes a delivery and adds it to the prefetched jobs. The check for a duplicate or a
// redelivery needs the broker, so it runs in the background for many jobs at once, while the jobs
// keep their FIFO order.
func (w *worker) take(d broker.Delivery) {
	j, err := decodeRecord(d.Data())
	if err != nil {
		w.report(fmt.Errorf("a job is left for a later release: %w", err))
		d.Retry(time.Minute)
		return
	}
	t := &takenJob{Delivery: d, record: j}
	if t.round == 0 {
		t.at = d.Position()
	}
	if t.isKeyed() || d.MayBeRepeat() {
		t.screened = make(chan struct{})
		w.busy.Go(func() {
			defer close(t.screened)
			err := w.withBroker(w.stopping, func(ctx context.Context, _ *snapshot) error { return w.screen(ctx, t) })
			if err != nil {
				t.isSettled = true
				d.Retry(time.Second)
			}
		})
	}
	w.ready <- t
}

// screen checks a job that may be a duplicate or a redelivery. It acknowledges an obsolete job,
// loads the job's last failure, and returns the job to the broker if its backoff is not over.
func (w *worker) screen(ctx context.Context, t *takenJob) error {
	isSpent, err := w.isObsolete(ctx, t)
	if err != nil {
		return err
	}
	t.isSettled = isSpent
	if isSpent {
		w.ack(t)
		return nil
	}
	if !t.MayBeRepeat() {
		return nil
	}
	failed, err := w.getNote(ctx, broker.Keys, failedKey+t.token.String())
	if err != nil || failed.round != t.round {
		return err
	}
	t.failed = failed
	// A job comes back before its backoff is over if its worker died meanwhile.
	if time.Until(failed.time) > time.Second {
		t.isSettled = true
		t.Retry(time.Until(failed.time))
	}
	return nil
}

// isObsolete reports whether this copy of the job must not run: the job has already ended or been
// moved, or another job owns its idempotency key. It claims the key if no job has it.
func (w *worker) isObsolete(ctx context.Context, t *takenJob) (bool, error) {
	if t.isKeyed() && t.round == 0 {
		owner, revision, err := w.ownerOf(ctx, t.key)
		if err == nil && revision == 0 {
			owner, err = w.claim(ctx, &t.record)
		}
		if err != nil || w.hasLostTo(owner, t) {
			return true, err
		}
	}
	if !t.MayBeRepeat() {
		return false, nil
	}
	final, err := w.getNote(ctx, broker.Results, finalKey+t.token.String())
	if err != nil || final.state == Done || final.state == Dead && final.round >= t.round {
		return true, err
	}
	// Only a job with a caller can have been moved while this copy was still in the FIFO queue.
	if t.caller == 0 {
		return false, nil
	}
	moved, err := w.getNote(ctx, broker.Keys, movedKey+t.token.String())
	return moved.round > t.round, err
}

// hasLostTo reports whether t duplicates owner, a different job that holds t's idempotency key.
// That is so if they were accepted within a minute of each other, or have the same content. It is
// false if they were accepted more than a key's lifetime apart, since the key may then have been
// reused.
func (w *worker) hasLostTo(owner claim, t *takenJob) bool {
	apart := owner.accepted.Sub(t.accepted).Abs()
	return owner.token != t.token && apart < w.settings.Load().lifetimes()[broker.Keys] &&
		(apart < time.Minute || owner.content == t.content)
}

// shouldRun waits until the job has been checked for being a duplicate, and reports whether the job
// should run now. It finishes a job whose deadline has passed as dead, and postpones a job whose
// caller must wait, so that neither uses up the rate.
func (w *worker) shouldRun(t *takenJob) bool {
	if t.screened != nil {
		<-t.screened
	}
	if t.isSettled || t.IsLost() {
		return false
	}
	if now := time.Now(); now.Before(t.deadline) {
		wait := w.refusals.waitOf(t.caller, w.snapshot.Load().pauseRevision, now)
		if wait > 0 {
			w.postpone(t, wait)
		}
		return wait <= 0
	}
	w.settle(t, func() {
		w.finish(t, note{state: Dead, attempts: t.failed.attempts, reason: Expired, fault: t.failed.fault})
	})
	return false
}
