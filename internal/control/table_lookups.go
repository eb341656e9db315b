package control

import (
	"cmp"
	"fmt"
	"maps"
	"net/http"
	"slices"

	"github.com/weirhq/weir/internal/limit/policy"
)

// lookups are those that may come to read the table, the enforced one first. They
// say which of its values are secret, so no row is taken without one.
func (t *tx) lookups(table string) (lookups []*policy.Lookup, err error) {
	spelling := t.spellingOf(table)
	for _, v := range t.versions(`number = $1 OR base = $1 ORDER BY CASE WHEN number = $1 THEN 0 ELSE 1 END, number DESC LIMIT 20`, t.Enforced) {
		p, err := t.policy(v.Number)
		if err != nil || v.State == rejected || p.Lookup == nil {
			continue
		}
		if p.Lookup.File() != "" && v.State == enforced && t.options.File != "" {
			return nil, conflict("the lookup's rows come from %s; use that file", p.Lookup.File())
		}
		if p.NeedsTable() && p.Lookup.Table == table && cmp.Or(spelling, p.Lookup.Spelling()) == p.Lookup.Spelling() {
			lookups, spelling = append(lookups, p.Lookup), p.Lookup.Spelling()
		}
	}
	if lookups == nil {
		// The name is not repeated, since it may be a key that was typed in its place.
		return nil, refusal(
			http.StatusNotFound,
			"no enforced or open version has a lookup with that table; check its name, or propose one first, since the policy says which values are secret",
		)
	}
	return lookups, nil
}

// spellingOf is empty for a table with no rows.
func (t *tx) spellingOf(table string) string {
	if t.Sizes[table] > 0 {
		return t.Spellings[table]
	}
	return ""
}

// checkSpelling keeps a version from a table whose rows it could not find, nor anyone remove.
func (t *tx) checkSpelling(l *policy.Lookup) error {
	if l == nil || l.File() != "" {
		return nil
	}
	if stored := t.spellingOf(l.Table); stored != "" && stored != l.Spelling() {
		return conflict(
			"the rows of table %s are stored by %s, and this version finds them by %s; give it a table of a new name, and import the rows into that",
			l.Table,
			stored,
			l.Spelling(),
		)
	}
	return nil
}

// checkColumns keeps a version from a table that has, under another name, what its limits go by.
func (t *tx) checkColumns(p *policy.Policy) error {
	if !p.NeedsTable() {
		return nil
	}
	if err := p.Lookup.CheckTable(t.wholeTable(p.Lookup.Table)); err != nil {
		return conflict("table %s: %v", p.Lookup.Table, err)
	}
	return nil
}

// keepSpelling comes before rows are written for that lookup.
func (t *tx) keepSpelling(l *policy.Lookup) error {
	if r := t.Rollout; r != nil {
		if p, _ := t.policy(
			r.Version,
		); p != nil && p.NeedsTable() && p.Lookup.Table == l.Table &&
			p.Lookup.Spelling() != l.Spelling() {
			return conflict(
				"version %d, which is being rolled out, finds rows by %s, and these would be stored by %s; enforce it, or roll it back, first",
				r.Version,
				p.Lookup.Spelling(),
				l.Spelling(),
			)
		}
	}
	err := t.checkSpelling(l)
	if t.Spellings == nil {
		t.Spellings = map[string]string{}
	}
	t.Spellings[l.Table] = l.Spelling()
	return err
}

// unusedColumns warns of what may be misspelled, and adds the lookup's own doubts about the rows.
func unusedColumns(lookups []*policy.Lookup, rows []policy.Row) (warnings []string) {
	columns := map[string]string{}
	for _, row := range rows {
		maps.Copy(columns, row.Cells)
	}
	for _, column := range slices.Sorted(maps.Keys(columns)) {
		if columns[column] != "" && len(warnings) < 10 &&
			!slices.ContainsFunc(lookups, func(l *policy.Lookup) bool { return l.Uses(column) }) {
			warnings = append(warnings, fmt.Sprintf("the policy does not use the column %.64q", column))
		}
	}
	if len(lookups) > 0 {
		warnings = append(warnings, lookups[0].WarningsOf(rows)...)
	}
	return warnings
}

// byAny gives the first lookup's error if none accepts.
func byAny[T any](lookups []*policy.Lookup, try func(*policy.Lookup) (T, error)) (result T, first error) {
	for _, l := range lookups {
		accepted, err := try(l)
		if err == nil {
			return accepted, nil
		}
		if first == nil {
			first = err
		}
	}
	return result, first
}

// tableWarnings gives the lookup the table's rows, so it must not be a shared one.
func (t *tx) tableWarnings(l *policy.Lookup) (warnings []string) {
	if l == nil {
		return nil
	}
	rows := t.wholeTable(l.Table)
	if len(rows) == 0 {
		return []string{
			fmt.Sprintf("table %s has no rows, so every caller is unknown; `weir table import` adds them", l.Table),
		}
	}
	for _, fault := range l.SetTable(rows) {
		warnings = append(
			warnings,
			fmt.Sprintf("table %s: this version passes over what it cannot use: %s", l.Table, fault),
		)
	}
	for _, warning := range l.Warnings() {
		warnings = append(warnings, fmt.Sprintf("table %s: %s", l.Table, warning))
	}
	return warnings
}
