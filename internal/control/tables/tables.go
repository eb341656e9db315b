// Package tables stores the rows that a policy's lookup reads, such as each API key's tenant and
// plan. Rows change without a new policy version.
//
// tables.go reads rows, edit.go and import.go change them, and lookups.go keeps the rows and the
// versions that read them in step.
package tables

import (
	"database/sql"
	"maps"
	"slices"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Every node holds the tables in memory, so their size is bounded.
const (
	// MaxImportSize is the size in bytes of the largest CSV file that can be imported.
	MaxImportSize = 64 << 20
	maxTableRows  = 500_000
	maxEditedRows = 1000
	maxColumns    = 64
)

// Store reads and changes tables within one transaction. It is not safe for concurrent use.
type Store struct {
	tx            *state.Tx
	versions      versions.Store
	hasPolicyFile bool
}

// NewStore returns a Store that works in tx. The flag hasPolicyFile says that a policy file is this
// control plane's source of truth.
func NewStore(tx *state.Tx, v versions.Store, hasPolicyFile bool) Store {
	return Store{tx, v, hasPolicyFile}
}

// Table is a table's name and its number of rows.
type Table struct {
	Name string `json:"name"`
	Rows int    `json:"rows"`
}

// List returns the tables that have rows, by name.
func List(tx *state.Tx) []Table {
	all := []Table{}
	for _, name := range slices.Sorted(maps.Keys(tx.Sizes)) {
		if tx.Sizes[name] > 0 {
			all = append(all, Table{name, tx.Sizes[name]})
		}
	}
	return all
}

// Rows returns up to most rows whose stored keys come after the key after, in order. It returns a
// refusal if the first page is empty and no version reads the table.
func (s Store) Rows(table, after string, most int) ([]policy.Row, error) {
	table = db.StorableName(table)
	after = db.Storable(after, policy.MaxValueSize)
	const query = `SELECT row_key, cells FROM table_rows
		WHERE table_name = $1 AND row_key > $2 AND cells IS NOT NULL ORDER BY row_key LIMIT $3`
	rows := db.List(s.tx.Tx, query, []any{table, after, most}, func(row *policy.Row) []any {
		return []any{&row.Key, db.JSON(&row.Cells)}
	})
	if len(rows) > 0 || after != "" {
		return rows, nil
	}
	_, err := s.Lookups(table)
	return rows, err
}

// Find returns the row for a key as a caller sends it, which for a secret is before hashing. It
// returns a refusal if there is no such row.
func (s Store) Find(table, key string) (policy.Row, error) {
	lookups, err := s.Lookups(table)
	if err != nil {
		return policy.Row{}, err
	}
	return s.find(table, lookups[0], key)
}

func (s Store) find(table string, l *policy.Lookup, key string) (policy.Row, error) {
	if err := checkKey(key); err != nil {
		return policy.Row{}, err
	}
	row := policy.Row{Key: l.Key(key)}
	row.Cells = cellsOf(s.tx, table, row.Key)
	if row.Cells == nil {
		return row, refusal.NotFound.New("%s has no row %.80s", policy.Printable(table), policy.Printable(row.Key))
	}
	return row, nil
}

// CellsFor returns the cells that the lookup l finds for a caller's key, or nil if it finds no row.
func CellsFor(tx *state.Tx, l *policy.Lookup, key string) map[string]string {
	return cellsOf(tx, storedName(l), db.Storable(l.Key(key), policy.MaxValueSize))
}

// ChangesSince returns the rows of all tables but skipped that changed after a revision. A removed
// row has no cells, and is left out if the revision is 0.
func ChangesSince(tx *state.Tx, revision int64, skipped string) []fleet.RowChange {
	const query = `SELECT table_name, row_key, cells FROM table_rows
		WHERE revision > $1 AND table_name <> $2 AND (cells IS NOT NULL OR $1 > 0)`
	return db.List(tx.Tx, query, []any{revision, skipped}, func(r *fleet.RowChange) []any {
		return []any{&r.Table, &r.Key, db.JSON(&r.Cells)}
	})
}

// cellsOf returns the cells of the row with a stored key, or nil if there is no such row.
func cellsOf(tx *state.Tx, table, key string) (cells map[string]string) {
	tx.Get(`SELECT cells FROM table_rows WHERE table_name = $1 AND row_key = $2`, []any{table, key}, db.JSON(&cells))
	return cells
}

// allRows returns the cells of every row in a table, by stored key.
func allRows(tx *state.Tx, table string) map[string]map[string]string {
	const query = `SELECT row_key, cells FROM table_rows WHERE table_name = $1 AND cells IS NOT NULL`
	rows := map[string]map[string]string{}
	tx.Each(query, []any{table}, func(r *sql.Rows) error {
		var row policy.Row
		err := r.Scan(&row.Key, db.JSON(&row.Cells))
		rows[row.Key] = row.Cells
		return err
	})
	return rows
}

// storedName returns the name of the table in which a lookup's rows are stored.
func storedName(l *policy.Lookup) string {
	if l.File() != "" {
		return fleet.FileTable
	}
	return l.Table
}

func checkKey(key string) error { return refusal.CheckText("key", key, policy.MaxValueSize/2) }
