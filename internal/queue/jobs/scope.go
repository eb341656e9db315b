package jobs

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/queue/broker"
)

// A queue's name may pass from one kind of job to another while the idempotency keys of the first
// kind are still valid. This file records the queue's previous scope, so that FindFormer can find
// those keys.

// scopes holds a queue's current Settings.Scope, the scope before that, and the time of the change.
type scopes struct {
	current, former string
	changed         time.Time
}

// storeScope stores the queue's scope if it has changed, and returns the scopes that are then
// stored.
func (q *Queue) storeScope(ctx context.Context, settings *Settings) (scopes, error) {
	if settings.Scope == "" || settings.IsRetired {
		return scopes{}, nil
	}
	stored, err := q.getNote(ctx, broker.Marks, scopeKey)
	if err == nil && string(stored.data) != settings.Scope {
		stored = note{state: Queued, time: time.Now(), reason: string(stored.data), data: []byte(settings.Scope)}
		err = q.putNote(ctx, broker.Marks, scopeKey, stored)
	}
	return scopes{current: settings.Scope, former: stored.reason, changed: stored.time}, err
}

// FindFormer is like Find, but looks only among the keys that were stored while the queue had the
// given scope, which must be the one before its current scope. If there can be no such key, it
// returns ErrNotFound without asking the broker.
func (q *Queue) FindFormer(ctx context.Context, scope string, once *IdempotencyKey) (id string, err error) {
	if q.snapshot.Load() == nil {
		if err := q.Ready(ctx); err != nil {
			return "", err
		}
	}
	settings := q.settings.Load()
	known := q.snapshot.Load().scopes
	if known.current != settings.Scope {
		// The scope has just changed, and no poll has stored the change yet.
		known = scopes{former: known.current, changed: time.Now()}
	}
	if known.former != scope || time.Since(known.changed) > settings.lifetimes()[broker.Keys] {
		return "", ErrNotFound
	}
	return q.findBefore(ctx, once, known.changed)
}
