// Package backup writes the control plane's database to a file, and restores it.
//
// A backup is JSON Lines, and is the same for SQLite and PostgreSQL. Its first line has the numbers
// of the format and of the schema. Then comes one line for each row. The last line has the SHA-256
// of all the others. backup.go writes and reads that format, and restore.go fills a database from
// it.
package backup

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"

	"github.com/weirhq/weir/internal/base/utf8text"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
)

const formatVersion = 1

// Start is the text with which every backup begins.
const Start = `{"weir_backup":`

// record is one line of a backup.
type record struct {
	Format int            `json:"weir_backup,omitempty"`
	Schema int64          `json:"schema,omitempty"`
	Table  string         `json:"table,omitempty"`
	Row    map[string]any `json:"row,omitempty"`
	Digest string         `json:"sha256,omitempty"`
}

// savedTables returns the tables that a backup holds. It leaves out the history of traffic, and
// whatever nodes will report again.
func savedTables() []string {
	return []string{
		"plane", "versions", "standings", "exemptions", "table_rows",
		"tokens", "audit", "model_usage", "usage_sources", "wrong_denials",
	}
}

// Write writes a backup of what tx sees to w. The number schema is that of the database's schema.
// If Write fails, the output lacks its last line, and so cannot pass for a whole backup.
func Write(tx *db.Tx, schema int64, w io.Writer) error {
	digest := sha256.New()
	lines := json.NewEncoder(io.MultiWriter(w, digest))
	tx.Fail(lines.Encode(record{Format: formatVersion, Schema: schema}))
	for _, table := range savedTables() {
		tx.Each(`SELECT * FROM `+table, nil, func(rows *sql.Rows) error {
			row, err := scanByName(rows)
			if err != nil {
				return err
			}
			return lines.Encode(record{Table: table, Row: row})
		})
	}
	if err := tx.Err(); err != nil {
		return err
	}
	return lines.Encode(record{Digest: hex.EncodeToString(digest.Sum(nil))})
}

// scanByName returns the current row's values by the names of their columns.
func scanByName(rows *sql.Rows) (map[string]any, error) {
	columns, err := rows.Columns()
	if err != nil {
		return nil, err
	}
	values := make([]any, len(columns))
	targets := make([]any, len(columns))
	for i := range values {
		targets[i] = &values[i]
	}
	err = rows.Scan(targets...)
	row := map[string]any{}
	for i, column := range columns {
		row[column] = values[i]
	}
	return row, err
}

func notABackup() error { return refusal.Invalid.New("it is not a backup").With(refusal.NotABackup) }

// read calls visit for each line of a backup but the last. Only at the end can it tell whether the
// backup is whole and unaltered. The kind of line end and a byte order mark make no difference.
func read(r io.Reader, visit func(record) error) error {
	digest := sha256.New()
	lines := bufio.NewScanner(utf8text.NewReader(r))
	lines.Buffer(nil, 256<<20)
	for number := 1; lines.Scan(); number++ {
		text := bytes.TrimSpace(lines.Bytes())
		if len(text) == 0 {
			continue
		}
		var line record
		decoder := json.NewDecoder(bytes.NewReader(text))
		decoder.UseNumber()
		err := decoder.Decode(&line)
		switch {
		case number == 1 && line.Format > formatVersion:
			return fmt.Errorf("its format is %d: %w", line.Format, db.ErrNewerSchema)
		case number == 1 && (line.Format != formatVersion || line.Schema < 1):
			return notABackup()
		case err != nil:
			return fmt.Errorf("line %d is damaged or cut short: %w", number, err)
		case line.Digest != "" && line.Digest != hex.EncodeToString(digest.Sum(nil)):
			return errors.New("it was altered or damaged: its digest does not match")
		case line.Digest != "":
			return nil
		}
		fmt.Fprintf(digest, "%s\n", text)
		if err := visit(line); err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
	}
	return errors.Join(lines.Err(), errors.New("it is cut short: its last line is missing"))
}

// Check reads a backup to its end, and returns the number of its schema. It returns an error unless
// the backup is whole and unaltered.
func Check(r io.Reader) (schema int64, err error) {
	err = read(r, func(line record) error {
		schema = max(schema, line.Schema)
		return nil
	})
	return schema, err
}
