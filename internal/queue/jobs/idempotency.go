package jobs

import (
	"bytes"
	"context"
	"errors"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/queue/broker"
)

// IdempotencyKey makes a repeated Enqueue return the job that the first call stored.
type IdempotencyKey struct {
	// Caller and Key together identify the job. Different callers may use the same Key.
	Caller, Key string
	// Content describes the request. A repeat with other Content fails with ErrKeyReused.
	Content []byte
	// BroaderCaller is the caller under which an earlier release may have stored the key. It is
	// empty if that is the same as Caller.
	BroaderCaller string
}

// keyDigests holds the digests of an IdempotencyKey. broaderKey is zero without a BroaderCaller.
type keyDigests struct{ key, broaderKey, content token }

func (q *Queue) digestsOf(once *IdempotencyKey) keyDigests {
	keyOf := func(caller string) token { return digestOf([]byte(q.name), []byte(caller), []byte(once.Key)) }
	l := keyDigests{key: keyOf(once.Caller), content: digestOf(once.Content)}
	if once.BroaderCaller != "" {
		l.broaderKey = keyOf(once.BroaderCaller)
	}
	return l
}

// enqueueOnce is Enqueue for a job with an idempotency key. Concurrent calls with the same key
// share one write, so that repeats take no room in the queue.
func (q *Queue) enqueueOnce(
	ctx context.Context,
	j *record,
	once *IdempotencyKey,
) (id string, isRepeat bool, err error) {
	if err := ctx.Err(); err != nil {
		return "", false, err
	}
	l := q.digestsOf(once)
	own := j.token
	// The write goes on if the caller gives up, since stopping halfway could leave a job without
	// its key. So the job needs its own copy of the body.
	j.key = l.key
	j.content = l.content
	j.body = bytes.Clone(j.body)
	written := q.writes.DoChan(string(l.key[:]), func() (any, error) {
		var owner claim
		err := q.withBroker(context.WithoutCancel(ctx), func(ctx context.Context, v *snapshot) (err error) {
			owner, err = q.storeOnce(ctx, v, j, l)
			if err != nil {
				return err
			}
			// A repeat syncs too, since it may have read a claim on the key that is not yet on the
			// disk.
			return q.fifo.Sync(ctx, broker.Keys)
		})
		return owner, err
	})
	select {
	case <-ctx.Done():
		return "", false, ctx.Err()
	case result := <-written:
		owner := result.Val.(claim)
		if result.Err != nil {
			return "", false, result.Err
		}
		if owner.content != l.content {
			return "", false, ErrKeyReused
		}
		return owner.seal(q.snapshot.Load().secret), owner.token != own, nil
	}
}

// Find returns the id of the job that has the idempotency key, and blocks while it asks the broker.
// It returns ErrNotFound if no job has the key, and ErrKeyReused if that job has other content.
func (q *Queue) Find(ctx context.Context, once *IdempotencyKey) (id string, err error) {
	return q.findBefore(ctx, once, time.Time{})
}

// findBefore is like Find, but ignores a job that was accepted after end, unless end is zero.
func (q *Queue) findBefore(ctx context.Context, once *IdempotencyKey, end time.Time) (id string, err error) {
	l := q.digestsOf(once)
	err = q.withBroker(ctx, func(ctx context.Context, v *snapshot) error {
		owner, isFound, err := q.findOwner(ctx, v, l)
		if err != nil {
			return err
		}
		if !isFound || !end.IsZero() && owner.accepted.After(end) {
			return ErrNotFound
		}
		if owner.content != l.content {
			return ErrKeyReused
		}
		id = owner.seal(v.secret)
		return q.fifo.Sync(ctx, broker.Keys)
	})
	return id, err
}

// storeOnce returns the record of which job owns j's idempotency key, and first stores the job if
// the key is free. It appends the job before it claims the key, so that no claim names a job that
// is not stored. If two jobs are appended for one key after all, a worker drops the one whose claim
// lost.
func (q *Queue) storeOnce(ctx context.Context, v *snapshot, j *record, l keyDigests) (claim, error) {
	for {
		owner, isFound, err := q.findOwner(ctx, v, l)
		if err != nil || isFound {
			return owner, err
		}
		isReserved, err := q.reserve(ctx, j)
		if err != nil {
			return claim{}, err
		}
		if isReserved {
			break
		}
		if err := sleep.For(ctx, reservationPoll); err != nil {
			return claim{}, err
		}
	}
	// The job's accepted time is taken after the lookup. If an earlier job's claim on the key has
	// expired, the two jobs are then a claim's whole lifetime apart, which hasLostTo relies on.
	if err := q.appendNew(ctx, j); err != nil {
		return claim{}, err
	}
	return q.claim(ctx, j)
}

const (
	// reservationTime is how long other processes wait for the process that is storing a key's job.
	reservationTime = 3 * time.Second
	// reservationPoll is how often a process checks whether another has finished storing an
	// idempotency key's job.
	reservationPoll = 10 * time.Millisecond
)

// reserve takes a short lock in the broker on the job's idempotency key, and reports whether this
// process may append the job now. The lock only keeps duplicates out of the FIFO queue: the claim
// on the key decides which job runs.
func (q *Queue) reserve(ctx context.Context, j *record) (bool, error) {
	if !q.fifo.IsShared() {
		return true, nil
	}
	table := q.fifo.Table(broker.Results)
	key := reservedKey + j.key.String()
	// A full queue writes nothing for the requests that it refuses. But it does not refuse a job
	// that another process is already storing.
	if full := q.checkRoom(ctx, q.gauge.hasRoom); full != nil {
		other, err := q.getNote(ctx, broker.Results, key)
		if err != nil || isCurrent(other) {
			return false, err
		}
		return false, full
	}
	own := note{state: Queued, time: time.Now().Add(reservationTime), data: j.token[:]}.encode()
	value, err := table.Claim(ctx, key, own)
	if err != nil || bytes.Equal(value, own) {
		return err == nil, err
	}
	other, err := decodeNote(value)
	if err != nil || isCurrent(other) {
		return false, err
	}
	// The process that made the reservation has failed, so free the key for the next try.
	entry, err := table.Get(ctx, key)
	if err != nil || !bytes.Equal(entry.Value, value) {
		return false, err
	}
	return false, table.Delete(ctx, key, entry.Revision)
}

// isCurrent reports whether a process's lock on an idempotency key is in force. It is false for a
// lock that has ended, and for one that ends so late that the clock of its process must be far
// ahead.
func isCurrent(reservation note) bool {
	left := time.Until(reservation.time)
	return left > 0 && left < callTimeout
}

// findOwner returns the claim on an idempotency key, if there is one. It deletes a claim whose job
// was lost in a power cut, and reports that key as not found.
func (q *Queue) findOwner(ctx context.Context, v *snapshot, l keyDigests) (owner claim, isFound bool, err error) {
	key := l.key
	owner, revision, err := q.ownerOf(ctx, key)
	if err == nil && revision == 0 && l.broaderKey != (token{}) {
		key = l.broaderKey
		owner, revision, err = q.ownerOf(ctx, key)
		if owner.isExact || owner.content != l.content {
			revision = 0 // The claim belongs to another caller.
		}
	}
	if err != nil || revision == 0 {
		return claim{}, false, err
	}
	isLost, err := q.isLost(ctx, v, owner)
	if err != nil || !isLost {
		return owner, err == nil, err
	}
	return claim{}, false, q.fifo.Table(broker.Keys).Delete(ctx, claimKey+key.String(), revision)
}

// isLost reports whether a power cut has kept the claim on an idempotency key but lost its job. It
// asks the broker only about a claim from before this process last prepared the queue, as it does
// after an outage.
func (q *Queue) isLost(ctx context.Context, v *snapshot, owner claim) (bool, error) {
	if owner.accepted.After(v.since) {
		return false, nil
	}
	data, err := q.fifo.Read(ctx, owner.at)
	j, decodeErr := decodeRecord(data)
	switch {
	case errors.Is(err, broker.ErrPastEnd):
	// The FIFO queue is shorter than the claim says.
	case err != nil || data != nil && (decodeErr != nil || j.token == owner.token):
		return false, err
	case data == nil && time.Since(owner.accepted) > min(owner.keep, q.settings.Load().Keep):
		return false, nil // The job may have ended, and its result expired.
	}
	final, err := q.getNote(ctx, broker.Results, finalKey+owner.token.String())
	if err != nil || final.state != "" {
		return false, err
	}
	moved, err := q.getNote(ctx, broker.Keys, movedKey+owner.token.String())
	return moved.state == "", err
}

// ownerOf returns the stored claim on a key, and its revision. The revision is 0 if the key is
// free.
func (q *Queue) ownerOf(ctx context.Context, key token) (owner claim, revision int64, err error) {
	entry, err := q.fifo.Table(broker.Keys).Get(ctx, claimKey+key.String())
	if err != nil || entry.Value == nil {
		return owner, 0, err
	}
	owner, err = decodeClaim(entry.Value)
	return owner, entry.Revision, err
}

// claim claims the job's key unless another job has it, and returns the claim that is then stored.
func (q *Queue) claim(ctx context.Context, j *record) (owner claim, err error) {
	own := claim{ref: j.ref, content: j.content, accepted: j.accepted, keep: q.settings.Load().Keep, isExact: true}
	value, err := q.fifo.Table(broker.Keys).Claim(ctx, claimKey+j.key.String(), own.encode())
	if err != nil {
		return owner, err
	}
	return decodeClaim(value)
}
