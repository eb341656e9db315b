package control

import (
	"context"
	"database/sql"
	"database/sql/driver"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/audit"
)

// head is the plane's row. It is stored data.
type head struct {
	Epoch string `json:"epoch"`
	// Revision counts the changes that nodes must hear of, and Released is the last that was not to rows.
	Revision int64          `json:"revision"`
	Released int64          `json:"released"`
	Enforced int64          `json:"enforced"`
	Rollout  *fleet.Rollout `json:"rollout,omitempty"`
	Forces   []fleet.Force  `json:"forces,omitempty"`
	Resets   []fleet.Reset  `json:"resets,omitempty"`
	// Burned is the last canary that its budget ended, until a version is next promoted.
	Burned *Burned `json:"burned,omitempty"`
	// Due is when a scheduled version or an expiry next needs settling.
	Due   time.Time  `json:"due,omitzero"`
	Audit audit.Head `json:"audit"`
	// LacksRows is the version whose lookup's file could not be taken, or 0.
	LacksRows int64 `json:"lacks_rows,omitempty"`
	// Sizes has how many rows each table has.
	Sizes map[string]int `json:"sizes,omitempty"`
	// Spellings has how each table's keys are stored.
	Spellings map[string]string `json:"spellings,omitempty"`
}

// tx is one transaction. After a query fails it does nothing, and ends with that error.
type tx struct {
	*Plane
	head
	ctx   context.Context
	sql   *sql.Tx
	err   error
	actor Actor
	at    time.Time
	// next is the revision that a change gets.
	next int64
}

func (p *Plane) takeTurn(ctx context.Context) (end func(), err error) {
	select {
	case p.turn <- struct{}{}:
		return func() { <-p.turn }, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// change commits all that do did, or if it fails, nothing.
func (p *Plane) change(ctx context.Context, actor Actor, do func(*tx) error) error {
	if err := p.Prepare(ctx); err != nil {
		return err
	}
	end, err := p.takeTurn(ctx)
	if err != nil {
		return err
	}
	defer end()
	return p.transact(ctx, actor, do)
}

func (p *Plane) transact(ctx context.Context, actor Actor, do func(*tx) error) error {
	t, err := p.begin(
		ctx,
		&sql.TxOptions{Isolation: sql.LevelReadCommitted},
	) // to see what the last holder of the lock wrote
	if err != nil {
		return err
	}
	defer t.rollBack()
	if p.db.file == "" {
		// A control plane that hangs with the lock must not hold up the others, and an acknowledged change must be on disk.
		t.exec(
			fmt.Sprintf(
				`SELECT set_config('lock_timeout', '%[1]d', true), set_config('idle_in_transaction_session_timeout', '%[2]d', true),
			set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'on'), true)`,
				lockTimeout.Milliseconds(),
				lockTimeout.Milliseconds()/4,
			),
		)
		t.get(`SELECT head FROM plane FOR UPDATE`, nil, asJSON{&t.head})
	} else {
		t.get(`SELECT head FROM plane`, nil, asJSON{&t.head})
	}
	before := toJSON(t.head)
	t.at = p.now()
	t.next = t.Revision + 1
	t.actor = system
	t.settle()
	t.actor = actor
	if err := t.end(do(t)); err != nil {
		return err
	}
	if t.Released == t.next {
		t.Due = t.nextDue()
	}
	if toJSON(t.head) != before {
		t.exec(`UPDATE plane SET head = $1`, asJSON{t.head})
	}
	err = t.err
	if err == nil {
		err = t.sql.Commit()
	}
	if err == nil {
		p.news.tell(t.head)
	}
	return err
}

// read sees one instant, at which whatever was due has been settled.
func (p *Plane) read(ctx context.Context, do func(*tx) error) error {
	if err := p.Prepare(ctx); err != nil {
		return err
	}
	for settled := false; ; settled = true {
		t, err := p.begin(ctx, &sql.TxOptions{ReadOnly: true, Isolation: sql.LevelRepeatableRead})
		if err != nil {
			return err
		}
		t.get(`SELECT head FROM plane`, nil, asJSON{&t.head})
		if settled || t.Due.IsZero() || t.at.Before(t.Due) {
			defer t.rollBack()
			return t.end(do(t))
		}
		t.rollBack()
		if err := p.change(ctx, system, func(*tx) error { return nil }); err != nil {
			return err
		}
	}
}

func (p *Plane) begin(ctx context.Context, options *sql.TxOptions) (*tx, error) {
	begun, err := p.db.BeginTx(ctx, options)
	return &tx{Plane: p, ctx: ctx, sql: begun, at: p.now()}, err
}

func (t *tx) rollBack() { _ = t.sql.Rollback() } // it fails only once there is nothing to undo

// end prefers the database's error, since a refusal may rest on what it failed to read.
func (t *tx) end(err error) error {
	if t.err != nil {
		return t.err
	}
	return err
}

// released tells nodes of a change to the versions or exemptions.
func (t *tx) released() {
	t.Revision = t.next
	t.Released = t.next
}

func (t *tx) exec(query string, args ...any) {
	if t.err == nil {
		_, t.err = t.sql.ExecContext(t.ctx, query, args...)
	}
}

// get reports whether there was a row.
func (t *tx) get(query string, args []any, into ...any) bool {
	if t.err != nil {
		return false
	}
	err := t.sql.QueryRowContext(t.ctx, query, args...).Scan(into...)
	if !errors.Is(err, sql.ErrNoRows) {
		t.err = err
	}
	return err == nil
}

// each calls row for every one. It must make no query meanwhile.
func (t *tx) each(query string, args []any, row func(*sql.Rows) error) {
	if t.err != nil {
		return
	}
	rows, err := t.sql.QueryContext(t.ctx, query, args...)
	t.err = err
	if err != nil {
		return
	}
	defer rows.Close()
	for err == nil && rows.Next() {
		err = row(rows)
	}
	t.err = errors.Join(err, rows.Err())
}

// list never gives nil, so that JSON has an empty list.
func list[T any](t *tx, query string, args []any, fields func(*T) []any) []T {
	all := []T{}
	t.each(query, args, func(rows *sql.Rows) error {
		all = append(all, *new(T))
		return rows.Scan(fields(&all[len(all)-1])...)
	})
	return all
}

func with(args ...any) []any { return args }

// toJSON is empty for what cannot be encoded, so a column that may hold a time takes asJSON.
func toJSON(value any) string {
	text, _ := json.Marshal(value)
	return string(text)
}

// asJSON is a column of JSON. Scanning a null leaves its target alone.
type asJSON struct{ target any }

func (j asJSON) Value() (driver.Value, error) {
	text, err := json.Marshal(j.target)
	return string(text), err
}

func (j asJSON) Scan(value any) error {
	var text sql.NullString
	if err := text.Scan(value); err != nil || !text.Valid {
		return err
	}
	return json.Unmarshal([]byte(text.String), j.target)
}

// asTime is a column of microseconds, with 0 for the zero time.
type asTime struct{ *time.Time }

func (t asTime) Scan(value any) error {
	var micros sql.NullInt64
	err := micros.Scan(value)
	*t.Time = (time.Time{})
	if micros.Int64 != 0 {
		*t.Time = time.UnixMicro(micros.Int64).UTC()
	}
	return err
}

func (t asTime) Value() (driver.Value, error) {
	if t.IsZero() {
		return int64(0), nil
	}
	return t.UnixMicro(), nil
}
