package control

import (
	"context"
	"database/sql"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/limit/policy"
)

// Bounds of a table, which every node holds in memory.
const (
	MaxImportSize = 64 << 20
	maxTableRows  = 500_000
	maxEditedRows = 1000
	maxColumns    = 64
	// auditedRows are listed one by one in an entry.
	auditedRows = 100
)

// Table is a summary of one.
type Table struct {
	Name string `json:"name"`
	Rows int    `json:"rows"`
}

// Edit changes some rows at once. A row keeps the cells that Set leaves out, and loses those that it gives as empty.
type Edit struct {
	Set    []policy.Row `json:"set,omitempty"`
	Remove []string     `json:"remove,omitempty"`
	Reason string       `json:"reason,omitempty"`
}

// Edited counts the rows that changed, and those that the table now has.
type Edited struct {
	Table    string   `json:"table"`
	Added    int      `json:"added"`
	Changed  int      `json:"changed"`
	Removed  int      `json:"removed"`
	Rows     int      `json:"rows"`
	Warnings []string `json:"warnings,omitempty"`
}

// rowChange has nil for the side on which there is no row.
type rowChange struct {
	Key    string            `json:"key"`
	Before map[string]string `json:"before"`
	After  map[string]string `json:"after"`
}

func (t *tx) cells(table, key string) (cells map[string]string) {
	t.get(`SELECT cells FROM table_rows WHERE table_name = $1 AND row_key = $2`, with(table, key), asJSON{&cells})
	return cells
}

func (t *tx) wholeTable(table string) map[string]map[string]string {
	rows := map[string]map[string]string{}
	t.each(
		`SELECT row_key, cells FROM table_rows WHERE table_name = $1 AND cells IS NOT NULL`,
		with(table),
		func(r *sql.Rows) error {
			var row policy.Row
			err := r.Scan(&row.Key, asJSON{&row.Cells})
			rows[row.Key] = row.Cells
			return err
		},
	)
	return rows
}

func checkKey(key string) error { return checkText("key", key, policy.MaxValueSize/2) }

// EditTable makes all of the edit, or none.
func (p *Plane) EditTable(ctx context.Context, actor Actor, table string, edit Edit) (done Edited, err error) {
	if n := len(edit.Set) + len(edit.Remove); n == 0 || n > maxEditedRows {
		return done, invalid("set or remove from 1 to %d rows; import more", maxEditedRows)
	}
	err = p.change(ctx, actor, func(t *tx) error {
		lookups, err := t.lookups(table)
		if err == nil {
			err = t.keepSpelling(lookups[0])
		}
		if err != nil {
			return err
		}
		var changes []rowChange
		for i, row := range slices.Concat(edit.Set, make([]policy.Row, len(edit.Remove))) {
			removes := i >= len(edit.Set)
			if removes {
				row.Key = edit.Remove[i-len(edit.Set)]
			}
			c, err := t.planRow(table, lookups, row, removes)
			if err == nil &&
				slices.ContainsFunc(changes, func(earlier rowChange) bool { return earlier.Key == c.Key }) {
				err = invalid("the row %.80s is given twice", policy.Printable(c.Key))
			}
			changes = append(changes, c)
			if err != nil {
				return err
			}
		}
		var written []policy.Row
		for _, c := range changes {
			if c.After != nil {
				written = append(written, policy.Row{Key: c.Key, Cells: c.After})
			}
		}
		done, err = t.writeRows(table, "table_edited", changes, edit.Reason, details{})
		done.Warnings = unusedColumns(lookups, written)
		return err
	})
	return done, err
}

func (t *tx) planRow(table string, lookups []*policy.Lookup, row policy.Row, removes bool) (c rowChange, err error) {
	if err := checkKey(row.Key); err != nil {
		return c, err
	}
	c.Key = lookups[0].Key(row.Key)
	c.Before = t.cells(table, c.Key)
	if removes && c.Before == nil {
		return c, refusal(http.StatusNotFound, "%s has no row %.80s", policy.Printable(table), policy.Printable(c.Key))
	}
	if removes {
		return c, nil
	}
	if column, _, isCell := strings.Cut(row.Key, "="); isCell && c.Before == nil && lookups[0].Uses(column) {
		return c, invalid(
			"the key starts with %s=, as a cell does; give the row's %s first, by itself",
			policy.Printable(column),
			lookups[0].By(),
		)
	}
	checked, err := byAny(lookups, func(l *policy.Lookup) (policy.Row, error) {
		cells := map[string]string{}
		for _, layer := range []map[string]string{c.Before, row.Cells} {
			for column, text := range layer {
				cells[l.ColumnName(column)] = text
			}
		}
		maps.DeleteFunc(cells, func(_, text string) bool { return strings.TrimSpace(text) == "" })
		return l.CheckRow(policy.Row{Key: row.Key, Cells: cells})
	})
	c.After = checked.Cells
	if err != nil {
		return c, invalid("the row is not valid: %v", err)
	}
	return c, nil
}

func (t *tx) writeRows(table, action string, changes []rowChange, reason string, about details) (Edited, error) {
	done := Edited{Table: table}
	changes = slices.DeleteFunc(
		changes,
		func(c rowChange) bool { return c.Before != nil && c.After != nil && maps.Equal(c.Before, c.After) },
	)
	for _, c := range changes {
		switch {
		case len(c.After) > maxColumns:
			return done, invalid("a row has more than %d cells", maxColumns)
		case c.Before == nil:
			done.Added++
		case c.After == nil:
			done.Removed++
		default:
			done.Changed++
		}
	}
	done.Rows = t.Sizes[table] + done.Added - done.Removed
	if done.Rows > maxTableRows {
		return done, invalid("a table has at most %d rows", maxTableRows)
	}
	if err := checkText("reason", reason, maxReasonSize); err != nil || len(changes) == 0 {
		return done, err
	}
	// In the order of their keys, rows touch each page of the index once.
	slices.SortFunc(changes, func(a, b rowChange) int { return strings.Compare(a.Key, b.Key) })
	for batch := range slices.Chunk(changes, 50) {
		values := make([]string, len(batch))
		args := with(table, t.next)
		for i, c := range batch {
			values[i] = fmt.Sprintf("($1, $2, $%d, $%d)", len(args)+1, len(args)+2)
			args = append(args, c.Key, sql.NullString{String: toJSON(c.After), Valid: c.After != nil})
		}
		t.exec(`INSERT INTO table_rows (table_name, revision, row_key, cells) VALUES `+strings.Join(values, ", ")+
			` ON CONFLICT (table_name, row_key) DO UPDATE SET cells = excluded.cells, revision = excluded.revision`, args...)
	}
	if t.Sizes == nil {
		t.Sizes = map[string]int{}
	}
	t.Revision = t.next
	t.Sizes[table] = done.Rows
	maps.Copy(
		about,
		details{
			"added":   done.Added,
			"changed": done.Changed,
			"removed": done.Removed,
			"reason":  reason,
			"rows":    changes[:min(len(changes), auditedRows)],
		},
	)
	t.audit(action, "table "+table, about)
	return done, nil
}

// Tables lists those that have rows.
func (p *Plane) Tables(ctx context.Context) (all []Table, err error) {
	err = p.read(ctx, func(t *tx) error {
		all = []Table{}
		for _, name := range slices.Sorted(maps.Keys(t.Sizes)) {
			if t.Sizes[name] > 0 {
				all = append(all, Table{name, t.Sizes[name]})
			}
		}
		return nil
	})
	return all, err
}

// Rows lists those after a key.
func (p *Plane) Rows(ctx context.Context, table, after string, most int) (rows []policy.Row, err error) {
	err = p.read(ctx, func(t *tx) error {
		table, after = storable(table, maxNameSize), storable(after, policy.MaxValueSize)
		rows = list(
			t,
			`SELECT row_key, cells FROM table_rows WHERE table_name = $1 AND row_key > $2 AND cells IS NOT NULL ORDER BY row_key LIMIT $3`,
			with(table, after, most),
			func(row *policy.Row) []any { return with(&row.Key, asJSON{&row.Cells}) },
		)
		if len(rows) > 0 || after != "" {
			return nil
		}
		_, err := t.lookups(table)
		return err
	})
	return rows, err
}

// Row finds one by its key as a caller sends it.
func (p *Plane) Row(ctx context.Context, table, key string) (row policy.Row, err error) {
	err = p.read(ctx, func(t *tx) error {
		lookups, err := t.lookups(table)
		if err != nil {
			return err
		}
		c, err := t.planRow(table, lookups, policy.Row{Key: key}, true)
		row = policy.Row{Key: c.Key, Cells: c.Before}
		return err
	})
	return row, err
}
