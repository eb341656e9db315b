package tables

import (
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/limit/policy"
)

// auditedRows is how many of the changed rows an audit entry lists.
const auditedRows = 100

// Edit is a change to some rows of one table.
type Edit struct {
	// Set adds or changes rows. A row keeps the cells that are left out, and loses those that are
	// given as empty.
	Set []policy.Row `json:"set,omitempty"`
	// Remove lists the keys of the rows to remove.
	Remove []string `json:"remove,omitempty"`
	Reason string   `json:"reason,omitempty"`
}

// Check refuses an edit that has no rows, or too many.
func (e Edit) Check() error {
	if n := len(e.Set) + len(e.Remove); n == 0 || n > maxEditedRows {
		return refusal.Invalid.New("set or remove from 1 to %d rows; import more", maxEditedRows)
	}
	return nil
}

// Edited is the result of an edit or an import.
type Edited struct {
	Table   string `json:"table"`
	Added   int    `json:"added"`
	Changed int    `json:"changed"`
	Removed int    `json:"removed"`
	// Rows is the number of rows that the table has afterwards.
	Rows     int      `json:"rows"`
	Warnings []string `json:"warnings,omitempty"`
}

// rowChange is one row before and after a change. Before is nil for a new row, and After is nil for
// a removed row. Audit entries store it as JSON.
type rowChange struct {
	Key    string            `json:"key"`
	Before map[string]string `json:"before"`
	After  map[string]string `json:"after"`
}

// Edit applies an edit that has passed Edit.Check. It writes no row if it refuses any.
func (s Store) Edit(table string, edit Edit) (Edited, error) {
	lookups, err := s.Lookups(table)
	if err != nil {
		return Edited{}, err
	}
	if err := s.recordKeyFormat(lookups[0]); err != nil {
		return Edited{}, err
	}
	changes, err := s.planEdit(table, lookups, edit)
	if err != nil {
		return Edited{}, err
	}
	var written []policy.Row
	for _, c := range changes {
		if c.After != nil {
			written = append(written, policy.Row{Key: c.Key, Cells: c.After})
		}
	}
	done, err := writeRows(s.tx, table, "table_edited", changes, edit.Reason, audit.Details{})
	done.Warnings = rowWarnings(lookups, written)
	return done, err
}

// planEdit checks each row of an edit, and returns the changes to make.
func (s Store) planEdit(table string, lookups []*policy.Lookup, edit Edit) (changes []rowChange, err error) {
	add := func(c rowChange) error {
		if slices.ContainsFunc(changes, func(earlier rowChange) bool { return earlier.Key == c.Key }) {
			return refusal.Invalid.New("the row %.80s is given twice", policy.Printable(c.Key))
		}
		changes = append(changes, c)
		return nil
	}
	for _, row := range edit.Set {
		c, err := s.planSet(table, lookups, row)
		if err != nil {
			return nil, err
		}
		if err := add(c); err != nil {
			return nil, err
		}
	}
	for _, key := range edit.Remove {
		row, err := s.find(table, lookups[0], key)
		if err != nil {
			return nil, err
		}
		if err := add(rowChange{Key: row.Key, Before: row.Cells}); err != nil {
			return nil, err
		}
	}
	return changes, nil
}

// planSet lays a row's new cells over its stored cells, and checks the result.
func (s Store) planSet(table string, lookups []*policy.Lookup, row policy.Row) (c rowChange, err error) {
	if err := checkKey(row.Key); err != nil {
		return c, err
	}
	c.Key = lookups[0].Key(row.Key)
	c.Before = cellsOf(s.tx, table, c.Key)
	column, _, looksLikeCell := strings.Cut(row.Key, "=")
	if looksLikeCell && c.Before == nil && lookups[0].Uses(column) {
		const format = "the key starts with %s=, as a cell does; give the row's %s first, by itself"
		return c, refusal.Invalid.New(format, policy.Printable(column), lookups[0].By())
	}
	checked, err := tryEach(lookups, func(l *policy.Lookup) (policy.Row, error) {
		cells := map[string]string{}
		for _, layer := range []map[string]string{c.Before, row.Cells} {
			for column, text := range layer {
				cells[l.ColumnName(column)] = text
			}
		}
		maps.DeleteFunc(cells, func(_, text string) bool { return strings.TrimSpace(text) == "" })
		return l.CheckRow(policy.Row{Key: row.Key, Cells: cells})
	})
	if err != nil {
		return c, refusal.Invalid.New("the row is not valid: %v", err)
	}
	c.After = checked.Cells
	return c, nil
}

// writeRows stores the changes that make a difference, and audits them under action, together with
// details. It writes nothing if it refuses.
func writeRows(
	tx *state.Tx, table, action string, changes []rowChange, reason string, details audit.Details,
) (Edited, error) {
	done := Edited{Table: table}
	changes = slices.DeleteFunc(changes, func(c rowChange) bool {
		return c.Before != nil && c.After != nil && maps.Equal(c.Before, c.After)
	})
	for _, c := range changes {
		switch {
		case len(c.After) > maxColumns:
			return done, refusal.Invalid.New("a row has more than %d cells", maxColumns)
		case c.Before == nil:
			done.Added++
		case c.After == nil:
			done.Removed++
		default:
			done.Changed++
		}
	}
	done.Rows = tx.Sizes[table] + done.Added - done.Removed
	if done.Rows > maxTableRows {
		return done, refusal.Invalid.New("a table has at most %d rows", maxTableRows)
	}
	if err := refusal.CheckOptionalReason(reason); err != nil || len(changes) == 0 {
		return done, err
	}
	// Rows that are written in the order of their keys touch each page of the index only once.
	slices.SortFunc(changes, func(a, b rowChange) int { return strings.Compare(a.Key, b.Key) })
	for batch := range slices.Chunk(changes, 50) {
		upsertRows(tx, table, batch)
	}
	if tx.Sizes == nil {
		tx.Sizes = map[string]int{}
	}
	tx.Revision = tx.NextRevision
	tx.Sizes[table] = done.Rows
	maps.Copy(details, audit.Details{
		"added":   done.Added,
		"changed": done.Changed,
		"removed": done.Removed,
		"reason":  reason,
		"rows":    changes[:min(len(changes), auditedRows)],
	})
	tx.Audit(action, "table "+table, details)
	return done, nil
}

// upsertRows writes a batch in one statement. A removed row stays, with NULL cells, so that nodes
// hear of the removal.
func upsertRows(tx *state.Tx, table string, batch []rowChange) {
	values := make([]string, len(batch))
	args := []any{table, tx.NextRevision}
	for i, c := range batch {
		values[i] = fmt.Sprintf("($1, $2, $%d, $%d)", len(args)+1, len(args)+2)
		args = append(args, c.Key, sql.NullString{String: db.ToJSON(c.After), Valid: c.After != nil})
	}
	const upsert = `INSERT INTO table_rows (table_name, revision, row_key, cells) VALUES %s
		ON CONFLICT (table_name, row_key) DO UPDATE SET cells = excluded.cells, revision = excluded.revision`
	tx.Exec(fmt.Sprintf(upsert, strings.Join(values, ", ")), args...)
}
