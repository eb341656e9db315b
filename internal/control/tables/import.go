package tables

import (
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/limit/policy"
)

// Import is a CSV file whose rows are to be stored. Each replaces the whole row with the same key.
type Import struct {
	CSV []byte
	// Replace also removes the rows that the file lacks.
	Replace bool
	Reason  string
}

// Parsed is an Import whose file has been parsed.
type Parsed struct {
	file     Import
	rows     []policy.Row
	lookup   *policy.Lookup
	warnings []string
}

// Parse reads the file with the first of the lookups that accepts it. The lookups come from
// Store.Lookups. It refuses a file with no rows. A large file is slow to parse, so call Parse
// outside of a transaction.
func (file Import) Parse(lookups []*policy.Lookup) (Parsed, error) {
	rows, err := tryEach(lookups, func(l *policy.Lookup) ([]policy.Row, error) { return ParseRows(l, file.CSV) })
	if err != nil {
		return Parsed{}, err
	}
	if len(rows) == 0 {
		return Parsed{}, refusal.Invalid.New("the file has no rows")
	}
	return Parsed{file, rows, lookups[0], rowWarnings(lookups, rows)}, nil
}

// ParseRows reads a CSV file as rows of the lookup l, or returns a refusal.
func ParseRows(l *policy.Lookup, csv []byte) ([]policy.Row, error) {
	rows, err := l.ParseRows(csv)
	if err != nil {
		return nil, refusal.Invalid.New("the file is not valid: %v", err)
	}
	for i, row := range rows {
		if err := checkKey(row.Key); err != nil {
			return nil, refusal.Invalid.New("the file is not valid: row %d: %v", i+1, err)
		}
	}
	return rows, nil
}

// Import stores the rows of a parsed file in a table. It writes no row if it refuses any.
func (s Store) Import(table string, p Parsed) (Edited, error) {
	if err := s.recordKeyFormat(p.lookup); err != nil {
		return Edited{}, err
	}
	done, err := importRows(s.tx, table, p.rows, p.file)
	done.Warnings = p.warnings
	return done, err
}

// ReplaceFileRows stores the rows that were parsed from csv, the content of a lookup's own file, in
// place of the earlier content. It writes nothing if it refuses, so the transaction can go on.
func ReplaceFileRows(tx *state.Tx, rows []policy.Row, csv []byte) error {
	_, err := importRows(tx, fleet.FileTable, rows, Import{CSV: csv, Replace: true})
	return err
}

func importRows(tx *state.Tx, table string, rows []policy.Row, file Import) (Edited, error) {
	stored := allRows(tx, table)
	changes := make([]rowChange, 0, len(rows))
	for _, row := range rows {
		changes = append(changes, rowChange{Key: row.Key, Before: stored[row.Key], After: row.Cells})
		delete(stored, row.Key)
	}
	if file.Replace {
		for _, key := range slices.Sorted(maps.Keys(stored)) {
			changes = append(changes, rowChange{Key: key, Before: stored[key]})
		}
	}
	details := audit.Details{"file_sha256": fmt.Sprintf("%x", sha256.Sum256(file.CSV))}
	return writeRows(tx, table, "table_imported", changes, file.Reason, details)
}
