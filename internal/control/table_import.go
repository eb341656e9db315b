package control

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"

	"github.com/weirhq/weir/internal/limit/policy"
)

// Import is a CSV file of whole rows.
type Import struct {
	CSV []byte
	// Replace removes the rows that the file lacks.
	Replace bool
	Reason  string
}

// ImportTable takes all of the file, or none.
func (p *Plane) ImportTable(ctx context.Context, actor Actor, table string, file Import) (done Edited, err error) {
	var lookups []*policy.Lookup
	if err := p.read(ctx, func(t *tx) (err error) {
		lookups, err = t.lookups(table)
		return err
	}); err != nil {
		return done, err
	}
	rows, err := byAny(lookups, func(l *policy.Lookup) ([]policy.Row, error) { return parseRows(l, file.CSV) })
	if err != nil {
		return done, err
	}
	if len(rows) == 0 {
		return done, invalid("the file has no rows")
	}
	err = p.change(ctx, actor, func(t *tx) (err error) {
		err = t.keepSpelling(lookups[0])
		if err == nil {
			done, err = t.importRows(table, rows, file)
		}
		return err
	})
	done.Warnings = unusedColumns(lookups, rows)
	return done, err
}

func parseRows(l *policy.Lookup, csv []byte) ([]policy.Row, error) {
	rows, err := l.ParseRows(csv)
	for i := 0; err == nil && i < len(rows); i++ {
		err = checkKey(rows[i].Key)
		if err != nil {
			err = fmt.Errorf("row %d: %w", i+1, err)
		}
	}
	if err != nil {
		return nil, invalid("the file is not valid: %v", err)
	}
	return rows, nil
}

// importRows writes nothing if it refuses.
func (t *tx) importRows(table string, rows []policy.Row, file Import) (Edited, error) {
	stored := t.wholeTable(table)
	changes := make([]rowChange, 0, len(rows))
	for _, row := range rows {
		changes = append(changes, rowChange{row.Key, stored[row.Key], row.Cells})
		delete(stored, row.Key)
	}
	if file.Replace {
		for _, key := range slices.Sorted(maps.Keys(stored)) {
			changes = append(changes, rowChange{Key: key, Before: stored[key]})
		}
	}
	return t.writeRows(
		table,
		"table_imported",
		changes,
		file.Reason,
		details{"file_sha256": fmt.Sprintf("%x", sha256.Sum256(file.CSV))},
	)
}
