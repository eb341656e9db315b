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
	// Table is the name of the SQL table, optionally with a schema. The table is created if it is
	// missing, and several caches may share it. The default is cache_outbox.
	Table string
	// OnError, if not nil, is called with the error of each background sweep that fails. The next
	// sweep retries the same deletes.
	OnError func(error)
}

// An Outbox makes a cache delete as durable as the database write that requires it. It records the
// key in a table, within the write's own transaction. Each process sweeps the table every second
// and deletes the recorded keys from the cache, so neither a crash after the commit nor an outage
// of Redis loses a delete. An Outbox is safe for concurrent use.
//
// Its SQL uses no placeholders, because their syntax differs between databases. Keys and names are
// written in hexadecimal instead.
type Outbox struct {
	db    *sql.DB
	table string
	// name is the cache's name in hexadecimal, as the table stores it.
	name string
	// delete removes keys from the cache. It makes one attempt, since the table is what retries.
	delete func(context.Context, []string) error

	stop    context.CancelFunc
	running sync.WaitGroup
}

// NewOutbox returns an outbox for c, and starts to sweep its table in the background. It blocks to
// check for the table and to create it if necessary; ctx applies only to that step. It returns an
// error if c has no [Options.Name], the table's name is invalid, or the table cannot be read. Close
// the outbox before the cache.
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
	if err := o.ensureTable(ctx); err != nil {
		return nil, err
	}
	ctx, o.stop = context.WithCancel(context.Background())
	o.running.Go(func() { o.sweepLoop(ctx, options.OnError) })
	return o, nil
}

// ensureTable creates the outbox's table unless it can already be read.
func (o *Outbox) ensureTable(ctx context.Context) error {
	if _, _, err := o.pending(ctx); err == nil {
		return nil
	}
	const columns = `(id VARCHAR(32) PRIMARY KEY, cache_name VARCHAR(128) NOT NULL, cache_key TEXT NOT NULL)`
	// Creating may fail because another process has just done it, so a second read decides.
	_, createErr := o.db.ExecContext(ctx, `CREATE TABLE `+o.table+` `+columns)
	if _, _, err := o.pending(ctx); err != nil {
		return fmt.Errorf("cache: prepare the table %s: %w", o.table, cmp.Or(createErr, err))
	}
	return nil
}

// sweepLoop flushes the table at regular intervals until ctx ends. onError may be nil.
func (o *Outbox) sweepLoop(ctx context.Context, onError func(error)) {
	for ; ctx.Err() == nil; _ = sleep.For(ctx, sweepEvery) {
		sweep, cancel := context.WithTimeout(ctx, sweepTimeout)
		if err := o.Flush(sweep); err != nil && ctx.Err() == nil && onError != nil {
			onError(err)
		}
		cancel()
	}
}

// Commit records keys in tx, commits tx, and then deletes the keys from the cache. If the keys
// cannot be recorded, it rolls tx back. An error means that recording or committing failed. A
// failure of the delete is not reported, since a later sweep retries it.
func (o *Outbox) Commit(ctx context.Context, tx *sql.Tx, keys ...string) error {
	ids, err := o.record(ctx, tx, keys)
	if err != nil {
		_ = tx.Rollback() // the first error explains the failure
		return err
	}
	if err := tx.Commit(); err != nil {
		return err
	}
	_ = o.deliver(ctx, ids, keys) // a later sweep retries a failed delete
	return nil
}

// Record records keys in tx without committing it, for a transaction that other code commits. After
// the commit, the keys are deleted from the cache by the next sweep or by [Outbox.Flush]. Record
// returns an error if a key is longer than 4 KiB or the insert fails.
func (o *Outbox) Record(ctx context.Context, tx *sql.Tx, keys ...string) error {
	_, err := o.record(ctx, tx, keys)
	return err
}

// record inserts one row for each key, and returns the rows' ids.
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

// Flush deletes every key that has been recorded and committed from the cache, and removes its row.
// It blocks until none is left, or returns the first error.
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

// pending reads up to sweepBatch of this cache's rows, and returns their ids and keys.
func (o *Outbox) pending(ctx context.Context) (ids, keys []string, err error) {
	query := fmt.Sprintf(`SELECT id, cache_key FROM %s WHERE cache_name = '%s' LIMIT %d`, o.table, o.name, sweepBatch)
	rows, err := o.db.QueryContext(ctx, query)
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

// deliver deletes the keys from the cache, and then removes the rows with the given ids.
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

// Close stops the background sweeps, and waits for any in progress to end. Undelivered deletes stay
// in the table for another outbox to deliver. Close does not close the database.
func (o *Outbox) Close() {
	o.stop()
	o.running.Wait()
}
