package db

import (
	"context"
	"database/sql"
	"errors"
)

// Tx is one SQL transaction. It remembers its first error: after a query fails, later queries do
// nothing, and Err and Commit return that error. So callers need not check each query.
//
// A Tx is not safe for concurrent use.
type Tx struct {
	ctx context.Context
	tx  *sql.Tx
	err error
}

// Begin starts a transaction whose queries all run under ctx. Nil options mean the database's
// defaults. A read-only transaction also works on a full or read-only disk.
func (d *DB) Begin(ctx context.Context, options *sql.TxOptions) (*Tx, error) {
	begun, err := d.BeginTx(ctx, options)
	if err != nil && options != nil && options.ReadOnly && d.canReadFrozen() {
		begun, err = d.frozen.BeginTx(ctx, options)
	}
	if err != nil {
		return nil, err
	}
	return &Tx{ctx: ctx, tx: begun}, nil
}

// Err returns the transaction's first error, or nil.
func (t *Tx) Err() error { return t.err }

// ErrOr returns the transaction's error if it has one, and otherwise err. The database's error
// comes first, since a refusal may rest on rows that could not be read.
func (t *Tx) ErrOr(err error) error {
	if t.err != nil {
		return t.err
	}
	return err
}

// Fail makes err the transaction's error, unless it already has one. A nil err does nothing.
func (t *Tx) Fail(err error) { t.err = t.ErrOr(err) }

// Commit commits the transaction. If a query has failed, it returns that error instead.
func (t *Tx) Commit() error {
	if t.err != nil {
		return t.err
	}
	return t.tx.Commit()
}

// Abort rolls the transaction back. It does nothing after Commit, so it can be deferred.
func (t *Tx) Abort() {
	_ = t.tx.Rollback() // It fails only once there is nothing to undo.
}

// Exec runs a statement that returns no rows.
func (t *Tx) Exec(query string, args ...any) {
	if t.err == nil {
		_, t.err = t.tx.ExecContext(t.ctx, query, args...)
	}
}

// Get scans a query's first row into the targets, and reports whether there was a row.
func (t *Tx) Get(query string, args []any, targets ...any) bool {
	if t.err != nil {
		return false
	}
	err := t.tx.QueryRowContext(t.ctx, query, args...).Scan(targets...)
	if !errors.Is(err, sql.ErrNoRows) {
		t.err = err
	}
	return err == nil
}

// Exists reports whether a query of the form SELECT 1 returns a row.
func (t *Tx) Exists(query string, args ...any) bool { return t.Get(query, args, new(int)) }

// Each calls visit for each row of a query, until visit fails, which fails the transaction. The
// function visit must make no query of its own.
func (t *Tx) Each(query string, args []any, visit func(*sql.Rows) error) {
	if t.err != nil {
		return
	}
	rows, err := t.tx.QueryContext(t.ctx, query, args...)
	t.err = err
	if err != nil {
		return
	}
	defer rows.Close()
	for err == nil && rows.Next() {
		err = visit(rows)
	}
	t.err = errors.Join(err, rows.Err())
}

// List returns one T for each row of a query. The function fields gives the targets within a T that
// the columns are scanned into. The result is never nil, so that it encodes as an empty JSON list.
func List[T any](t *Tx, query string, args []any, fields func(*T) []any) []T {
	all := []T{}
	t.Each(query, args, func(rows *sql.Rows) error {
		all = append(all, *new(T))
		return rows.Scan(fields(&all[len(all)-1])...)
	})
	return all
}

// ListJSON is List for a query whose only column holds a T as JSON.
func ListJSON[T any](t *Tx, query string, args ...any) []T {
	return List(t, query, args, func(value *T) []any { return []any{JSON(value)} })
}
