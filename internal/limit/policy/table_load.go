package policy

import (
	"fmt"
	"maps"
	"slices"
)

// Table has the cells of a control plane's table, by row key and then by column.
type Table map[string]map[string]string

// lacks reports whether no row has a value in the column.
func (t Table) lacks(column string) bool {
	for _, cells := range t {
		if cells[column] != "" {
			return false
		}
	}
	return true
}

// maxPatched is the most changed keys that PatchTable keeps on top of the compiled rows. With more,
// it compiles all the rows again.
const maxPatched = 2000

// SetTable replaces the rows with those of a control plane's table. The rows may have been checked
// against another version of the policy, and must never block a rollback. So SetTable leaves out
// whatever it cannot use, and returns up to ten messages that say what.
func (l *Lookup) SetTable(table Table) (unused []string) {
	built, unused := l.build(table, table.columns())
	l.rows.Store(built)
	return unused
}

// PatchTable is like SetTable, for a table in which only the given keys have changed since the last
// call of either method. Its cost mostly depends on the number of changed keys. Calls must not
// overlap.
func (l *Lookup) PatchTable(table Table, keys []string) (unused []string) {
	last := l.rows.Load()
	under := last
	patch := Table{}
	if last.base != nil {
		under = last.base
		keys = slices.AppendSeq(slices.Clip(keys), maps.Keys(last.patched))
	}
	if len(keys) > maxPatched || slices.ContainsFunc(under.tableColumns, table.lacks) {
		return l.SetTable(table)
	}
	patched := make(map[string]bool, len(keys))
	for _, key := range keys {
		// Every row replaces the same attributes, so a new column affects all the rows.
		for column := range table[key] {
			if !slices.Contains(under.tableColumns, column) {
				return l.SetTable(table)
			}
		}
		patched[key] = true
		if l.Key(key) != key {
			return l.SetTable(table)
		}
		if table[key] != nil {
			patch[key] = table[key]
		}
	}
	built, unused := l.build(patch, under.tableColumns)
	built.base = under
	built.patched = patched
	built.count = len(table)
	l.rows.Store(built)
	return unused
}

// build compiles a table's rows with the given columns. It also returns up to ten messages about
// what it could not use.
func (l *Lookup) build(table Table, columns []string) (built *rows, unused []string) {
	r := l.newReader()
	faults := map[string]bool{}
	r.header = []string{l.By()}
	r.onBadQuota = func(err error) { faults[err.Error()] = true }
	r.rows.byKey = make(map[string]int32, len(table))
	r.rows.tableColumns = columns
	for _, column := range columns {
		r.header = append(r.header, column)
		if err := r.addColumn(len(r.header) - 1); err != nil {
			faults[fmt.Sprintf("column %.64q %v", column, err)] = true
		}
	}
	var err error
	r.rows.warnings, err = l.checkColumns(r.header)
	if err != nil {
		faults[err.Error()] = true
	}
	cells := make([]string, len(r.header))
	for key, row := range table {
		for i, column := range r.header {
			cells[i] = row[column]
		}
		cells[0] = key
		if r.add(cells, 0) != nil {
			faults["two keys are the same under this version's spelling of "+l.By()] = true
		}
	}
	unused = slices.Sorted(maps.Keys(faults))
	return new(r.rows), unused[:min(len(unused), 10)]
}
