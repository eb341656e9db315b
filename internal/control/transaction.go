package control

import (
	"context"
	"database/sql"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/commands"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/exemptions"
	"github.com/weirhq/weir/internal/control/rollout"
	"github.com/weirhq/weir/internal/control/state"
)

// query runs do in a read-only transaction, as Plane.read does, and returns do's result.
func query[T any](ctx context.Context, p *Plane, do func(*state.Tx) (T, error)) (result T, err error) {
	err = p.read(ctx, func(tx *state.Tx) (err error) {
		result, err = do(tx)
		return err
	})
	return result, err
}

// update runs do in a write transaction, as Plane.change does, and returns do's result.
func update[T any](ctx context.Context, p *Plane, actor Actor, do func(*state.Tx) (T, error)) (result T, err error) {
	err = p.change(ctx, actor, func(tx *state.Tx) (err error) {
		result, err = do(tx)
		return err
	})
	return result, err
}

// read runs do in a read-only transaction, which sees the database at one instant. If the time of a
// scheduled version or of an expiry has come, read first records that in a write transaction.
func (p *Plane) read(ctx context.Context, do func(*state.Tx) error) error {
	if err := p.Prepare(ctx); err != nil {
		return err
	}
	tx, err := p.beginRead(ctx)
	if err != nil {
		return err
	}
	if tx.IsDue() {
		tx.Abort()
		// Every change starts by applying what is due, so an empty change is enough.
		if err := p.change(ctx, access.System, func(*state.Tx) error { return nil }); err != nil {
			return err
		}
		tx, err = p.beginRead(ctx)
		if err != nil {
			return err
		}
	}
	defer tx.Abort()
	return tx.ErrOr(do(tx))
}

// beginRead starts a read-only transaction, and loads the state.Head. The caller must abort the
// transaction.
func (p *Plane) beginRead(ctx context.Context) (*state.Tx, error) {
	begun, err := p.db.Begin(ctx, &sql.TxOptions{ReadOnly: true, Isolation: sql.LevelRepeatableRead})
	if err != nil {
		return nil, err
	}
	tx := &state.Tx{Tx: begun, Now: p.now()}
	tx.LoadHead()
	return tx, nil
}

// change runs do in a write transaction by actor, after waiting for other changes to end. It
// commits all of do's writes, or none if do fails.
func (p *Plane) change(ctx context.Context, actor Actor, do func(*state.Tx) error) error {
	if err := p.Prepare(ctx); err != nil {
		return err
	}
	unlock, err := p.lockChanges(ctx)
	if err != nil {
		return err
	}
	defer unlock()
	return p.transact(ctx, actor, do)
}

// lockChanges blocks until no other change runs in this process, or until ctx ends.
func (p *Plane) lockChanges(ctx context.Context) (unlock func(), err error) {
	select {
	case p.changeLock <- struct{}{}:
		return func() { <-p.changeLock }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// transact runs do in a write transaction. The caller must hold changeLock, and the database must
// have been migrated.
func (p *Plane) transact(ctx context.Context, actor Actor, do func(*state.Tx) error) error {
	// At this level of isolation, a transaction that has waited for the lock on the state.Head's
	// row sees what the lock's last holder wrote.
	begun, err := p.db.Begin(ctx, &sql.TxOptions{Isolation: sql.LevelReadCommitted})
	if err != nil {
		return err
	}
	defer begun.Abort()
	tx := &state.Tx{Tx: begun, Actor: access.System}
	if p.db.IsSQLite() {
		tx.LoadHead() // SQLite locked the whole database when the transaction began.
	} else {
		lockHeadInPostgres(tx)
	}
	before := db.ToJSON(tx.Head)
	tx.Now = p.now()
	tx.NextRevision = tx.Revision + 1
	applyDue(tx)

	tx.Actor = actor
	if err := tx.ErrOr(do(tx)); err != nil {
		return err
	}
	if tx.Released == tx.NextRevision {
		tx.Due = nextDue(tx)
	}
	if db.ToJSON(tx.Head) != before {
		tx.SaveHead()
	}
	if err := tx.Commit(); err != nil {
		return err
	}
	p.watchers.Publish(&tx.Head)
	return nil
}

// lockHeadInPostgres loads the head, and locks its row until the transaction ends. It first sets
// timeouts, so that a control plane which hangs with the lock cannot hold up the others. It also
// makes the commit wait for the disk, so that an acknowledged change is never lost.
func lockHeadInPostgres(tx *state.Tx) {
	const settings = `SELECT set_config('lock_timeout', '%d', true),
		set_config('idle_in_transaction_session_timeout', '%d', true),
		set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)`
	timeout := db.LockTimeout.Milliseconds()
	tx.Exec(fmt.Sprintf(settings, timeout, timeout/4))
	tx.Get(`SELECT head FROM plane FOR UPDATE`, nil, db.JSON(&tx.Head))
}

// applyDue records what nodes have already done by their own clocks: a scheduled version has taken
// effect, or an exemption or a force has expired.
func applyDue(tx *state.Tx) {
	if !tx.IsDue() {
		return
	}
	rollout.EnforceScheduled(tx)
	exemptions.Expire(tx)
	commands.ExpireForces(tx)
	tx.Release()
}

// nextDue returns the next time at which a scheduled version starts, or an exemption or a force
// expires. It returns zero if there is none.
func nextDue(tx *state.Tx) time.Time {
	due := exemptions.NextExpiry(tx)
	consider := func(at time.Time) {
		if !at.IsZero() && (due.IsZero() || at.Before(due)) {
			due = at
		}
	}
	for _, f := range tx.Forces {
		consider(f.Expires)
	}
	consider(rollout.ScheduledAt(tx))
	return due
}
