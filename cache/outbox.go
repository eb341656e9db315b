package cache

import (
	"cmp"
	"context"
	"crypto/rand"
	"database/sql"
	"encoding/hex"
	"errors"
	"fmt"
	"regexp"
	"strings"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/base/sleep"
)

const (
	sweepEvery   = time.Second
	sweepTimeout = 30 * time.Second
	sweepBatch   = 500
)

var (
	tablePattern = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*(\.[A-Za-z_][A-Za-z0-9_]*)?$`)
	rowIDPattern = regexp.MustCompile(`^[A-Z2-7]+$`)
)

// OutboxOptions configure an [Outbox]. The zero value is usable.
type OutboxOptions struct {
	// Table is cache_outbox by default. It is made if it is missing, and caches may share it.
	Table string
	// OnError hears of each failure in the background. All are tried again.
	OnError func(error)
}

// Outbox makes a delete as durable as the write that calls for it, by keeping the
// key in a table, in the same transaction. Each process sweeps that table every
// second, so a crash after the commit, or an outage of Redis, loses none.
//
// Its SQL has no parameters, whose spelling differs between databases: every text in it is hex.
type Outbox struct {
	db          *sql.DB
	table, name string
	delete      func(context.Context, []string) error

	stop    context.CancelFunc
	running sync.WaitGroup
}

// NewOutbox starts to sweep. Close it before the cache.
func NewOutbox[V any](ctx context.Context, db *sql.DB, c *Cache[V], options OutboxOptions) (*Outbox, error) {
	o := &Outbox{
		db:     db,
		table:  cmp.Or(options.Table, "cache_outbox"),
		name:   hex.EncodeToString([]byte(c.options.Name)),
		delete: c.tiers.DeleteOnce,
	}
	if !tablePattern.MatchString(o.table) || !namePattern.MatchString(c.options.Name) {
		return nil, errors.New("cache: an outbox needs a Table that is a plain SQL name, and a cache with a Name")
	}
	if _, _, err := o.pending(ctx); err != nil {
		// Creating may fail because another process has just done it.
		_, failed := db.ExecContext(
			ctx,
			`CREATE TABLE `+o.table+` (id VARCHAR(32) PRIMARY KEY, cache_name VARCHAR(128) NOT NULL, cache_key TEXT NOT NULL)`,
		)
		if _, _, err := o.pending(ctx); err != nil {
			return nil, fmt.Errorf("cache: prepare the table %s: %w", o.table, cmp.Or(failed, err))
		}
	}
	ctx, o.stop = context.WithCancel(context.Background())
	o.running.Go(func() {
		for ; ctx.Err() == nil; _ = sleep.For(ctx, sweepEvery) {
			sweep, cancel := context.WithTimeout(ctx, sweepTimeout)
			if err := o.Flush(sweep); err != nil && ctx.Err() == nil && options.OnError != nil {
				options.OnError(err)
			}
			cancel()
		}
	})
	return o, nil
}

// Commit commits the transaction, and then deletes the keys from the cache. Its
// error is the database's alone, since a delete that fails is swept up later.
func (o *Outbox) Commit(ctx context.Context, tx *sql.Tx, keys ...string) error {
	ids, err := o.record(ctx, tx, keys)
	if err != nil {
		_ = tx.Rollback() // the first error is the one that tells why
		return err
	}
	if err := tx.Commit(); err != nil {
		return err
	}
	_ = o.deliver(ctx, ids, keys)
	return nil
}

// Record is for a transaction that something else commits. The keys are deleted
// by the next sweep after that, or by [Outbox.Flush].
func (o *Outbox) Record(ctx context.Context, tx *sql.Tx, keys ...string) error {
	_, err := o.record(ctx, tx, keys)
	return err
}

func (o *Outbox) record(ctx context.Context, tx *sql.Tx, keys []string) (ids []string, err error) {
	if err := checkKeys(keys...); err != nil || len(keys) == 0 {
		return nil, err
	}
	rows := make([]string, len(keys))
	for i, key := range keys {
		ids = append(ids, rand.Text())
		rows[i] = fmt.Sprintf("('%s', '%s', '%x')", ids[i], o.name, key)
	}
	_, err = tx.ExecContext(ctx, `INSERT INTO `+o.table+` (id, cache_name, cache_key) VALUES `+strings.Join(rows, ", "))
	return ids, wrap(err)
}

// Flush delivers every delete that has been committed.
func (o *Outbox) Flush(ctx context.Context) error {
	for {
		ids, keys, err := o.pending(ctx)
		if err == nil {
			err = o.deliver(ctx, ids, keys)
		}
		if err != nil || len(ids) < sweepBatch {
			return wrap(err)
		}
	}
}

func (o *Outbox) pending(ctx context.Context) (ids, keys []string, err error) {
	rows, err := o.db.QueryContext(
		ctx,
		fmt.Sprintf(`SELECT id, cache_key FROM %s WHERE cache_name = '%s' LIMIT %d`, o.table, o.name, sweepBatch),
	)
	if err != nil {
		return nil, nil, err
	}
	defer rows.Close()
	for rows.Next() {
		var id, digits string
		if err := rows.Scan(&id, &digits); err != nil {
			return nil, nil, err
		}
		key, err := hex.DecodeString(digits)
		if err != nil || !rowIDPattern.MatchString(id) {
			return nil, nil, fmt.Errorf("the row %.40q of %s was not written by an outbox; remove it", id, o.table)
		}
		ids = append(ids, id)
		keys = append(keys, string(key))
	}
	return ids, keys, rows.Err()
}

func (o *Outbox) deliver(ctx context.Context, ids, keys []string) error {
	if len(ids) == 0 {
		return nil
	}
	if err := o.delete(ctx, keys); err != nil {
		return err
	}
	_, err := o.db.ExecContext(ctx, `DELETE FROM `+o.table+` WHERE id IN ('`+strings.Join(ids, "', '")+`')`)
	return err
}

// Close stops sweeping. What is left waits in the table.
func (o *Outbox) Close() {
	o.stop()
	o.running.Wait()
}
