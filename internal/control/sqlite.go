package control

import (
	"context"
	"database/sql"
	"errors"
	"fmt"
	"io/fs"
	"net/url"
	"os"
	"path"
	"path/filepath"

	"modernc.org/sqlite"
	sqlitecodes "modernc.org/sqlite/lib"

	"github.com/weirhq/weir/internal/base/atomicfile"
)

// SQLiteName is the database's file in a data dir.
const SQLiteName = "control.db"

// openSQLite touches no file yet.
func openSQLite(dataDir string) (d database, err error) {
	d.file, err = filepath.Abs(filepath.Join(dataDir, SQLiteName))
	if err != nil {
		return d, err
	}
	open := func(settings url.Values) (*sql.DB, error) {
		address := url.URL{Scheme: "file", Path: path.Join("/", filepath.ToSlash(d.file)), RawQuery: settings.Encode()}
		return sql.Open("sqlite", address.String())
	}
	d.frozen, err = open(url.Values{"mode": {"ro"}, "immutable": {"1"}})
	if err != nil {
		return d, err
	}
	// Such a connection never notices a change, so none may outlast its query or transaction.
	d.frozen.SetMaxIdleConns(0)
	d.frozen.SetMaxOpenConns(maxConnections)
	d.DB, err = open(url.Values{
		"_txlock": {"immediate"},
		"_pragma": {
			fmt.Sprintf("busy_timeout(%d)", lockTimeout.Milliseconds()),
			"journal_mode(WAL)",
			"synchronous(FULL)",
		},
	})
	return d, err
}

// createFile makes SQLite's file if it is missing, since SQLite would make it readable by all.
// It never opens one that exists: closing that would drop the locks that SQLite holds on it.
func (d database) createFile() error {
	if _, err := os.Stat(d.file); err == nil {
		return nil
	}
	folder := filepath.Dir(d.file)
	if err := atomicfile.MakeFolder(folder); err != nil {
		return err
	}
	file, err := os.OpenFile(d.file, os.O_CREATE|os.O_WRONLY, 0o600)
	if err != nil {
		return err
	}
	return errors.Join(file.Close(), atomicfile.SyncFolder(folder))
}

// canReadFrozen reports whether the database is SQLite, and its main file has every change.
func (d database) canReadFrozen() bool {
	if d.frozen == nil {
		return false
	}
	log, err := os.Stat(d.file + "-wal")
	return errors.Is(err, fs.ErrNotExist) || err == nil && log.Size() == 0
}

// BeginTx begins a transaction. One that only reads also works on a full or read-only disk.
func (d database) BeginTx(ctx context.Context, options *sql.TxOptions) (*sql.Tx, error) {
	begun, err := d.DB.BeginTx(ctx, options)
	if err != nil && options != nil && options.ReadOnly && d.canReadFrozen() {
		return d.frozen.BeginTx(ctx, options)
	}
	return begun, err
}

// QueryRowContext reads one row, also on a full or read-only disk.
func (d database) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	row := d.DB.QueryRowContext(ctx, query, args...)
	if row.Err() != nil && d.canReadFrozen() {
		return d.frozen.QueryRowContext(ctx, query, args...)
	}
	return row
}

// readableSchema is the schema of a SQLite database that can be read with no write first, and
// else 0. Such a database has had every migration, and has an enforced version.
func (d database) readableSchema(ctx context.Context) (schema int64) {
	if _, err := os.Stat(d.file); err != nil {
		return 0
	}
	var h head
	row := d.QueryRowContext(ctx, `SELECT head, (SELECT max(version_id) FROM weir_migrations) FROM plane`)
	if row.Scan(asJSON{&h}, &schema) != nil || h.Enforced == 0 {
		return 0
	}
	if provider, err := d.migrator(); err != nil || schema != latestSchema(provider) {
		return 0
	}
	return schema
}

// ReconnectAfter takes a failed write, and closes the connections that are not in use. One that
// SQLite opened on a read-only disk would stay read-only, even after the disk has been mended.
//
// On a full disk it keeps them. A first connection makes the index of SQLite's log anew, and
// another file may take that room meanwhile, after which nothing could be read.
func (p *Plane) ReconnectAfter(failure error) {
	if answer, ok := errors.AsType[*sqlite.Error](failure); ok {
		if code := answer.Code() & 0xff; code == sqlitecodes.SQLITE_FULL || code == sqlitecodes.SQLITE_IOERR {
			return
		}
	}
	p.db.SetMaxIdleConns(0)
	p.db.SetMaxIdleConns(maxConnections)
}

// Close ends all connections.
func (d database) Close() error {
	if d.frozen == nil {
		return d.DB.Close()
	}
	return errors.Join(d.frozen.Close(), d.DB.Close())
}
