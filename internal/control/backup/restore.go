package backup

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/tokens"
)

// Restored says what a restored backup held.
type Restored struct {
	// Version is the enforced version.
	Version      int64 `json:"version"`
	AuditEntries int64 `json:"audit_entries"`
	// Tokens are valid after the restore, even those that were revoked after the backup was taken.
	Tokens []tokens.Token `json:"tokens"`
}

// Restore fills an unused database from a backup, for which Check has returned schema. It stores
// all of the backup or none. It revokes the tokens named in revoke within the same transaction, so
// that they are never valid in the new database.
func Restore(ctx context.Context, database *db.DB, backup io.Reader, schema int64, revoke []string) (Restored, error) {
	// The rows go into the schema that they came from, and the next start migrates them.
	reached, err := database.Migrate(ctx, schema)
	if err != nil {
		return Restored{}, err
	}
	begun, err := database.Begin(ctx, nil)
	if err != nil {
		return Restored{}, err
	}
	defer begun.Abort()
	tx := &state.Tx{Tx: begun, Actor: access.System, Now: time.Now().UTC().Truncate(time.Microsecond)}
	if tx.Exists(`SELECT 1 FROM plane`) || reached != schema {
		return Restored{}, errors.New("a control plane has already used this database; " +
			"stop it and move control.db* out of its data dir, or restore into a new PostgreSQL database")
	}
	if err := tx.ErrOr(fill(tx, backup, revoke)); err != nil {
		return Restored{}, err
	}
	done := Restored{Version: tx.Enforced, AuditEntries: tx.AuditHead.Seq, Tokens: tokens.Valid(tx)}
	if err := tx.Commit(); err != nil {
		return Restored{}, err
	}
	return done, nil
}

// fill inserts a backup's rows, audits the restore, and revokes the named tokens.
func fill(tx *state.Tx, backup io.Reader, revoke []string) error {
	if err := read(backup, func(line record) error { return insert(tx.Tx, line) }); err != nil {
		return err
	}
	if !tx.LoadHead() {
		return notABackup()
	}
	tx.Epoch = rand.Text() // A new epoch makes nodes fetch everything.
	tx.Audit("backup_restored", "", audit.Details{"enforced": tx.Enforced})
	for _, name := range slices.Compact(slices.Sorted(slices.Values(revoke))) {
		if _, err := tokens.Revoke(tx, name); err != nil {
			return fmt.Errorf("the backup has no valid token named %.64q; nothing was restored", name)
		}
	}
	tx.SaveHead()
	return nil
}

var columnPattern = regexp.MustCompile(`^[a-z_]+$`)

// insert stores the row on one line of a backup, if the line has one. The names of the table and
// the columns become a part of the SQL, so it checks them first.
func insert(tx *db.Tx, line record) error {
	if line.Table == "" {
		return nil
	}
	if !slices.Contains(savedTables(), line.Table) {
		return notABackup()
	}
	columns := slices.Sorted(maps.Keys(line.Row))
	placeholders := make([]string, len(columns))
	values := make([]any, len(columns))
	for i, column := range columns {
		if !columnPattern.MatchString(column) {
			return notABackup()
		}
		placeholders[i] = fmt.Sprint("$", i+1)
		values[i] = line.Row[column]
		if number, ok := values[i].(json.Number); ok {
			values[i], _ = number.Int64() // A backup has only whole numbers.
		}
	}
	const format = `INSERT INTO %s (%s) VALUES (%s)`
	tx.Exec(fmt.Sprintf(format, line.Table, strings.Join(columns, ", "), strings.Join(placeholders, ", ")), values...)
	return tx.Err()
}
