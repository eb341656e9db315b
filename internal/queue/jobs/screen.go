package jobs

import (
	"context"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// takenJob is a job that a worker has been given.
type takenJob struct {
	broker.Delivery
	record
	// screened is closed when the rest is known, or is nil.
	screened chan struct{}
	// isSettled says that the job is not to be run, and has been dealt with.
	isSettled bool
	// failed is its last failure in this round.
	failed note
}

// take keeps the order of the line, though what must be looked up is looked up at once for many.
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

// isObsolete says that the job has ended or been moved already, or that its key is another's.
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

// hasLostTo is true of a job that raced with the owner, or that its caller has sent again. It is not if the job's own claim may have expired before the owner came.
func (w *worker) hasLostTo(owner claim, t *takenJob) bool {
	apart := owner.accepted.Sub(t.accepted).Abs()
	return owner.token != t.token && apart < w.settings.Load().lifetimes()[broker.Keys] &&
		(apart < time.Minute || owner.content == t.content)
}

// shouldRun waits for the screening, and settles a job whose deadline has passed or whose caller must
// wait, which then takes no turn.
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
