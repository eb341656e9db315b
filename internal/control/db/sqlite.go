package db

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

// SQLiteName is the name of the database's file in a data dir.
const SQLiteName = "control.db"

// openSQLite returns the pools for the SQLite file in dataDir. It touches no file.
func openSQLite(dataDir string) (d *DB, err error) {
	d = &DB{}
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
	// An immutable connection never notices a change, so none may outlast its query or transaction.
	d.frozen.SetMaxIdleConns(0)
	d.frozen.SetMaxOpenConns(maxConnections)
	d.DB, err = open(url.Values{
		"_txlock": {"immediate"},
		"_pragma": {
			fmt.Sprintf("busy_timeout(%d)", LockTimeout.Milliseconds()),
			"journal_mode(WAL)",
			"synchronous(FULL)",
		},
	})
	return d, err
}

// IsSQLite reports whether the database is SQLite, and not PostgreSQL.
func (d *DB) IsSQLite() bool { return d.file != "" }

// File returns the absolute path of SQLite's file, or "" for PostgreSQL.
func (d *DB) File() string { return d.file }

// HasFile reports whether the database is SQLite, and its file exists.
func (d *DB) HasFile() bool {
	_, err := os.Stat(d.file)
	return err == nil
}

// createFile makes SQLite's file if it is missing, since SQLite would make the file readable by
// all. It never opens an existing file, since closing that would drop the locks that SQLite holds
// on it.
func (d *DB) createFile() error {
	if d.HasFile() {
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

// canReadFrozen reports whether a read of SQLite's main file alone sees every change, because the
// write-ahead log is missing or empty. It is false for PostgreSQL.
func (d *DB) canReadFrozen() bool {
	if d.frozen == nil {
		return false
	}
	log, err := os.Stat(d.file + "-wal")
	return errors.Is(err, fs.ErrNotExist) || err == nil && log.Size() == 0
}

// QueryRowContext reads one row outside of a transaction. It also works on a full or read-only
// disk.
func (d *DB) QueryRowContext(ctx context.Context, query string, args ...any) *sql.Row {
	row := d.DB.QueryRowContext(ctx, query, args...)
	if row.Err() != nil && d.canReadFrozen() {
		return d.frozen.QueryRowContext(ctx, query, args...)
	}
	return row
}

// ReconnectAfter closes the idle connections after the failed write that returned failure. A
// connection that SQLite opened on a read-only disk would stay read-only, even after the disk has
// been repaired.
//
// If the disk is full, it keeps the connections. A first connection rebuilds the index of SQLite's
// log, and another file may take that room meanwhile. After that, nothing could be read.
func (d *DB) ReconnectAfter(failure error) {
	if sqliteErr, ok := errors.AsType[*sqlite.Error](failure); ok {
		if code := sqliteErr.Code() & 0xff; code == sqlitecodes.SQLITE_FULL || code == sqlitecodes.SQLITE_IOERR {
			return
		}
	}
	d.SetMaxIdleConns(0)
	d.SetMaxIdleConns(maxConnections)
}
