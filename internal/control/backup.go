package control

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"database/sql"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/nodefile"
	"github.com/weirhq/weir/internal/base/utf8text"
)

// A backup is JSON Lines, the same for either database: a first line with its
// format and schema, a line for each row, and a last one with the digest of the others.
const backupFormat = 1

// BackupStart is how one begins.
const BackupStart = `{"weir_backup":`

type backupLine struct {
	Format int            `json:"weir_backup,omitempty"`
	Schema int64          `json:"schema,omitempty"`
	Table  string         `json:"table,omitempty"`
	Row    map[string]any `json:"row,omitempty"`
	Digest string         `json:"sha256,omitempty"`
}

// backedUp leaves out what nodes report anew, and the history of traffic.
func backedUp() []string {
	return []string{
		"plane",
		"versions",
		"standings",
		"exemptions",
		"table_rows",
		"tokens",
		"audit",
		"model_usage",
		"usage_sources",
		"wrong_denials",
	}
}

// Backup writes the database as it is at one instant, while changes go on.
func (p *Plane) Backup(ctx context.Context, actor Actor, w io.Writer) error {
	if err := p.change(ctx, actor, func(t *tx) error {
		t.audit("backup_taken", "", details{})
		return nil
	}); err != nil {
		return err
	}
	digest := sha256.New()
	lines := json.NewEncoder(io.MultiWriter(w, digest))
	if err := p.read(ctx, func(t *tx) error {
		t.err = errors.Join(t.err, lines.Encode(backupLine{Format: backupFormat, Schema: p.schema.Load()}))
		for _, table := range backedUp() {
			t.each(`SELECT * FROM `+table, nil, func(rows *sql.Rows) error {
				row, err := scanAny(rows)
				if err != nil {
					return err
				}
				return lines.Encode(backupLine{Table: table, Row: row})
			})
		}
		return nil
	}); err != nil {
		return err
	}
	return lines.Encode(backupLine{Digest: hex.EncodeToString(digest.Sum(nil))})
}

func scanAny(rows *sql.Rows) (map[string]any, error) {
	columns, err := rows.Columns()
	row := map[string]any{}
	values := make([]any, len(columns))
	for i := range values {
		values[i] = new(any)
	}
	if err == nil {
		err = rows.Scan(values...)
	}
	for i, column := range columns {
		row[column] = *values[i].(*any)
	}
	return row, err
}

var errNotABackup = errors.New("it is not a backup that `weir backup` wrote")

// readBackup fails, after the last row, unless the backup is whole. Line ends and a byte order mark do not count.
func readBackup(r io.Reader, take func(backupLine) error) error {
	digest := sha256.New()
	lines := bufio.NewScanner(utf8text.NewReader(r))
	lines.Buffer(nil, 256<<20)
	for number := 1; lines.Scan(); number++ {
		text := bytes.TrimSpace(lines.Bytes())
		var line backupLine
		decoder := json.NewDecoder(bytes.NewReader(text))
		decoder.UseNumber()
		switch err := decoder.Decode(&line); {
		case len(text) == 0:
			continue
		case number == 1 && line.Format > backupFormat:
			return fmt.Errorf("its format is %d: %w", line.Format, ErrNewerSchema)
		case number == 1 && (line.Format != backupFormat || line.Schema < 1):
			return errNotABackup
		case err != nil:
			return fmt.Errorf("line %d is damaged or cut short: %w", number, err)
		case line.Digest != "" && line.Digest != hex.EncodeToString(digest.Sum(nil)):
			return errors.New("it was altered or damaged: its digest does not match")
		case line.Digest != "":
			return nil
		}
		fmt.Fprintf(digest, "%s\n", text)
		if err := take(line); err != nil {
			return fmt.Errorf("line %d: %w", number, err)
		}
	}
	return errors.Join(lines.Err(), errors.New("it is cut short: its last line is missing"))
}

// CheckBackup reads one to its end.
func CheckBackup(r io.Reader) error { return readBackup(r, func(backupLine) error { return nil }) }

// Restored says what a backup held.
type Restored struct {
	Version      int64 `json:"version"`
	AuditEntries int64 `json:"audit_entries"`
	// Tokens are valid after the restore, though some may have been revoked after the backup was taken.
	Tokens []Token `json:"tokens"`
}

// Restore fills a database that no control plane has used, with all of a backup or none of it.
// It revokes the named tokens in the same transaction, so that they are never valid there.
func Restore(ctx context.Context, options Options, backup io.ReadSeeker, revoke ...string) (done Restored, err error) {
	var schema int64
	err = readBackup(backup, func(line backupLine) error {
		schema = max(schema, line.Schema)
		return nil
	})
	if err == nil {
		_, err = backup.Seek(0, io.SeekStart)
	}
	if err != nil {
		return done, fmt.Errorf("the backup cannot be used: %w", err)
	}
	options.Clock = time.Now
	p := &Plane{options: options}
	p.db, err = openDatabase(options.Database, options.DataDir)
	if err != nil {
		return done, err
	}
	if p.db.file != "" {
		unlock, err := nodefile.Dir(options.DataDir).Lock()
		if err != nil {
			return done, errors.Join(err, p.db.Close())
		}
		defer func() { _ = unlock() }() // the lock ends with the process in any case
	}
	defer p.db.Close()
	// The rows go into the schema that they came from, and the next start migrates them.
	reached, err := p.db.migrate(ctx, schema)
	if err != nil {
		return done, err
	}
	t, err := p.begin(ctx, nil)
	if err != nil {
		return done, err
	}
	defer t.rollBack()
	if t.get(`SELECT 1 FROM plane`, nil, new(int)) || reached != schema {
		return done, errors.New(
			"a control plane has already used this database; stop it and move control.db* out of its data dir, or restore into a new PostgreSQL database",
		)
	}
	if err := t.end(t.restore(backup, revoke)); err != nil {
		return done, err
	}
	done = Restored{Version: t.Enforced, AuditEntries: t.Audit.Seq, Tokens: t.tokens(`revoked_at = 0 ORDER BY name`)}
	if t.err != nil {
		return Restored{}, t.err
	}
	return done, t.sql.Commit()
}

var columnPattern = regexp.MustCompile(`^[a-z_]+$`)

func (t *tx) restore(backup io.Reader, revoke []string) error {
	if err := readBackup(backup, t.insert); err != nil {
		return err
	}
	if !t.get(`SELECT head FROM plane`, nil, asJSON{&t.head}) {
		return errNotABackup
	}
	// A new epoch makes nodes fetch everything.
	t.actor, t.Epoch = system, rand.Text()
	t.audit("backup_restored", "", details{"enforced": t.Enforced})
	for _, name := range slices.Compact(slices.Sorted(slices.Values(revoke))) {
		if _, found := t.revoke(name); !found {
			return fmt.Errorf("the backup has no valid token named %.64q; nothing was restored", name)
		}
	}
	t.exec(`UPDATE plane SET head = $1`, asJSON{t.head})
	return nil
}

func (t *tx) insert(line backupLine) error {
	if line.Table == "" {
		return nil
	}
	columns := slices.Sorted(maps.Keys(line.Row))
	if !slices.Contains(backedUp(), line.Table) ||
		slices.ContainsFunc(columns, func(name string) bool { return !columnPattern.MatchString(name) }) {
		return errNotABackup
	}
	places := make([]string, len(columns))
	values := make([]any, len(columns))
	for i, column := range columns {
		places[i] = fmt.Sprint("$", i+1)
		values[i] = line.Row[column]
		if number, ok := values[i].(json.Number); ok {
			values[i], _ = number.Int64() // only whole ones are written
		}
	}
	t.exec(
		fmt.Sprintf(
			`INSERT INTO %s (%s) VALUES (%s)`,
			line.Table,
			strings.Join(columns, ", "),
			strings.Join(places, ", "),
		),
		values...)
	return t.err
}
