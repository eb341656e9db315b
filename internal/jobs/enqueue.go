package jobs

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/broker"
)

// Once makes a repeat give the job that the first call made.
type Once struct {
	Caller, Key string
	// Content must be the same in a repeat.
	Content []byte
}

// Enqueue returns when the job is stored. After ErrUnavailable or the context's error it may have been, and may run.
func (q *Queue) Enqueue(ctx context.Context, body []byte, once *Once) (id string, isRepeat bool, err error) {
	if len(body) > MaxBody {
		return "", false, fmt.Errorf("%w: it has %d bytes, and the most is %d", ErrTooLarge, len(body), MaxBody)
	}
	j := record{body: body}
	_, _ = rand.Read(j.token[:]) // it never fails
	if once != nil {
		j.key, j.content = digestOf([]byte(q.name), []byte(once.Caller), []byte(once.Key)), digestOf(once.Content)
	}
	err = q.use(ctx, func(ctx context.Context, v *view) error {
		owner, err := q.store(ctx, v, &j)
		if err == nil && owner.content != j.content {
			return ErrKeyReused
		} else if err == nil {
			id, isRepeat = owner.seal(v.secret), owner.token != j.token
		}
		return err
	})
	return id, isRepeat, err
}

// store appends before it claims the key, so that no claim names a job that is not there.
// Of two that race, both are appended, and a worker drops the one that lost.
func (q *Queue) store(ctx context.Context, v *view, j *record) (owner claim, err error) {
	if j.isKeyed() {
		owner, revision, err := q.ownerOf(ctx, j)
		if err != nil {
			return owner, err
		} else if revision != 0 {
			if isLost, err := q.isLost(ctx, v, owner); !isLost || err != nil {
				return owner, err
			} else if err := q.line.Table(broker.Keys).Delete(ctx, claimKey+j.key.String(), revision); err != nil {
				return owner, err
			}
		}
	}
	// It comes after the lookup, so that a job is a whole life apart from one whose key had expired.
	j.accepted = time.Now()
	j.deadline = j.accepted.Add(q.settings.Load().Deadline)
	if j.at, err = q.append(ctx, j); err != nil || !j.isKeyed() {
		return claim{ref: j.ref}, err
	}
	return q.claim(ctx, j)
}

// isLost finds a claim that a power cut has kept without its job.
func (q *Queue) isLost(ctx context.Context, v *view, owner claim) (bool, error) {
	if owner.accepted.After(v.since) {
		return false, nil
	}
	data, err := q.line.Read(ctx, owner.at)
	switch j, unread := decodeRecord(data); {
	case errors.Is(err, broker.ErrPastEnd):
	case err != nil || data != nil && (unread != nil || j.token == owner.token):
		return false, err
	case data == nil && time.Since(owner.accepted) > min(owner.keep, q.settings.Load().Keep):
		return false, nil // it may have ended, and its result expired
	}
	final, err := q.note(ctx, broker.Results, finalKey+owner.token.String())
	return final.state == "", err
}

func (q *Queue) append(ctx context.Context, j *record) (broker.Position, error) {
	most := q.settings.Load().MaxDepth
	isAdmitted := q.gauge.admit(most)
	if !isAdmitted && q.gauge.wantsRecount() && q.refresh(ctx) == nil {
		isAdmitted = q.gauge.admit(most)
	}
	if !isAdmitted {
		return broker.Position{}, fmt.Errorf("%w: it has %d jobs", ErrFull, most)
	}
	at, err := q.line.Append(ctx, j.encode())
	q.gauge.end(err == nil)
	return at, err
}

// ownerOf gives revision 0 if the key is free.
func (q *Queue) ownerOf(ctx context.Context, j *record) (owner claim, revision int64, err error) {
	entry, err := q.line.Table(broker.Keys).Get(ctx, claimKey+j.key.String())
	if err != nil || entry.Value == nil {
		return owner, 0, err
	}
	owner, err = decodeClaim(entry.Value)
	return owner, entry.Revision, err
}

func (q *Queue) claim(ctx context.Context, j *record) (owner claim, err error) {
	value, err := q.line.Table(broker.Keys).Claim(ctx, claimKey+j.key.String(), claim{j.ref, j.content, j.accepted, q.settings.Load().Keep}.encode())
	if err != nil {
		return owner, err
	}
	return decodeClaim(value)
}
