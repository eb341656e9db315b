package tables

import (
	"database/sql"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/versions"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Lookups returns the lookups that read a table, in the enforced version first and then in the
// versions proposed on top of it. A lookup says which values are secret and must be hashed, so no
// row is accepted without a lookup. Lookups returns a refusal in place of an empty list.
func (s Store) Lookups(table string) (lookups []*policy.Lookup, err error) {
	keyFormat := keyFormatOf(s.tx, table)
	for _, v := range s.versions.EnforcedAndSuccessors() {
		p, err := s.versions.Policy(v.Number)
		if err != nil || v.State == versions.Rejected || p.Lookup == nil {
			continue
		}
		l := p.Lookup
		if l.File() != "" && v.State == versions.Enforced && s.hasPolicyFile {
			return nil, refusal.Conflict.New("the lookup's rows come from %s; use that file", l.File())
		}
		if p.NeedsTable() && l.Table == table && (keyFormat == "" || keyFormat == l.KeyFormat()) {
			lookups = append(lookups, l)
			keyFormat = l.KeyFormat()
		}
	}
	if lookups == nil {
		// The message leaves out the table's name, since a secret key may have been typed in its
		// place.
		return nil, refusal.NotFound.New("no enforced or open version has a lookup with that table; " +
			"check its name, or propose one first, since the policy says which values are secret")
	}
	return lookups, nil
}

// keyFormatOf returns the format of a table's stored keys, such as plain or hashed, or "" if the
// table has no rows.
func keyFormatOf(tx *state.Tx, table string) string {
	if tx.Sizes[table] > 0 {
		return tx.Spellings[table]
	}
	return ""
}

// CheckPolicy refuses a policy that cannot use the rows of its lookup table. Either the keys are
// stored in a format that the policy does not expect, or a column that its limits depend on is
// there under another name.
func (s Store) CheckPolicy(p *policy.Policy) error {
	if err := checkKeyFormat(s.tx, p.Lookup); err != nil || !p.NeedsTable() {
		return err
	}
	if err := p.Lookup.CheckTable(allRows(s.tx, p.Lookup.Table)); err != nil {
		return refusal.Conflict.New("table %s: %v", p.Lookup.Table, err)
	}
	return nil
}

// checkKeyFormat refuses a lookup that expects its keys in a different format, such as hashed, from
// the table's stored keys. The lookup could not find those rows, and no one could remove them.
func checkKeyFormat(tx *state.Tx, l *policy.Lookup) error {
	if l == nil || l.File() != "" {
		return nil
	}
	if stored := keyFormatOf(tx, l.Table); stored != "" && stored != l.KeyFormat() {
		const format = "the rows of table %s are stored by %s, and this version finds them by %s; " +
			"give it a table of a new name, and import the rows into that"
		return refusal.Conflict.New(format, l.Table, stored, l.KeyFormat())
	}
	return nil
}

// recordKeyFormat records the format in which l stores its table's keys, such as plain or hashed,
// before rows are written for l. It refuses if the stored rows, or the version being rolled out,
// use another format.
func (s Store) recordKeyFormat(l *policy.Lookup) error {
	tx := s.tx
	if r := tx.Rollout; r != nil {
		candidate, _ := s.versions.Policy(r.Version)
		sharesTable := candidate != nil && candidate.NeedsTable() && candidate.Lookup.Table == l.Table
		if sharesTable && candidate.Lookup.KeyFormat() != l.KeyFormat() {
			const format = "version %d, which is being rolled out, finds rows by %s, " +
				"and these would be stored by %s; enforce it, or roll it back, first"
			return refusal.Conflict.New(format, r.Version, candidate.Lookup.KeyFormat(), l.KeyFormat())
		}
	}
	if err := checkKeyFormat(tx, l); err != nil {
		return err
	}
	if tx.Spellings == nil {
		tx.Spellings = map[string]string{}
	}
	tx.Spellings[l.Table] = l.KeyFormat()
	return nil
}

// rowWarnings names the columns that no lookup uses, which may be misspelled, and adds the first
// lookup's own warnings about the rows.
func rowWarnings(lookups []*policy.Lookup, rows []policy.Row) (warnings []string) {
	columns := map[string]string{}
	for _, row := range rows {
		maps.Copy(columns, row.Cells)
	}
	for _, column := range slices.Sorted(maps.Keys(columns)) {
		isUsed := slices.ContainsFunc(lookups, func(l *policy.Lookup) bool { return l.Uses(column) })
		if !isUsed && columns[column] != "" && len(warnings) < 10 {
			warnings = append(warnings, fmt.Sprintf("the policy does not use the column %.64q", column))
		}
	}
	return append(warnings, lookups[0].WarningsOf(rows)...)
}

// tryEach returns the result of try for the first lookup with which it succeeds. If it fails for
// all, tryEach returns the first error.
func tryEach[T any](lookups []*policy.Lookup, try func(*policy.Lookup) (T, error)) (result T, first error) {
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

// TryRows reads the rows of l's table from the database into the lookup l, which must not be
// shared. It returns warnings about the rows that l cannot use, and reports whether the table has
// any rows.
func (s Store) TryRows(l *policy.Lookup) (warnings []string, hasRows bool) {
	rows := allRows(s.tx, l.Table)
	if len(rows) == 0 {
		return nil, false
	}
	for _, fault := range l.SetTable(rows) {
		const format = "table %s: this version passes over what it cannot use: %s"
		warnings = append(warnings, fmt.Sprintf(format, l.Table, fault))
	}
	for _, warning := range l.Warnings() {
		warnings = append(warnings, fmt.Sprintf("table %s: %s", l.Table, warning))
	}
	return warnings, true
}

// ClosedLimits returns the names of the enforced version's limits that some row sets to zero. The
// enforced version must have a lookup.
func (s Store) ClosedLimits() map[string]bool {
	// The cached policy is shared, so only a private copy may be given rows.
	private, err := s.versions.Document(s.tx.Enforced).Compile(policy.Extras{})
	if err != nil {
		return nil
	}
	l := private.Lookup
	// Only the quotas matter, and even a large table has few different quotas. Load each as one
	// row.
	const query = `SELECT cells FROM table_rows
		WHERE table_name = $1 AND (cells LIKE '%"rate:%' OR cells LIKE '%"concurrency:%')`
	quotas := policy.Table{}
	s.tx.Each(query, []any{storedName(l)}, func(rows *sql.Rows) error {
		var cells map[string]string
		err := rows.Scan(db.JSON(&cells))
		for column, text := range cells {
			if strings.Contains(column, ":") {
				quotas[l.Key(column+" "+text)] = map[string]string{column: text}
			}
		}
		return err
	})
	l.SetTable(quotas)
	return l.ClosedByRows()
}
