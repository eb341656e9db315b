// Package db opens and migrates the control plane's database, and runs SQL transactions on it. The
// same queries work on SQLite and on PostgreSQL.
//
// database.go opens and migrates, and sqlite.go and postgres.go have what is particular to each
// database. tx.go has the transaction, column.go converts values, and unavailable.go classifies
// errors. The files in migrations are a stored format: never edit one that has been released.
package db

import (
	"context"
	"database/sql"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"strings"
	"time"

	"github.com/gofrs/flock"
	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/lock"

	"github.com/weirhq/weir/internal/control/refusal"
)

const (
	maxConnections = 8
	connectTimeout = 3 * time.Second
	// LockTimeout is the longest that a change waits for another change, such as a large import.
	LockTimeout = time.Minute
)

//go:embed migrations
var migrations embed.FS

// ErrNewerSchema says that a later release of Weir wrote the database or the backup.
var ErrNewerSchema = errors.New("a later release of Weir wrote this; upgrade")

// DB is a pool of connections to SQLite or PostgreSQL. It is safe for concurrent use.
type DB struct {
	*sql.DB
	// file is the path of SQLite's file. It is empty for PostgreSQL.
	file string
	// frozen opens SQLite's file as immutable, for reading on a full or read-only disk. An ordinary
	// connection fails there, since it must first create two more files. frozen is nil for
	// PostgreSQL.
	frozen *sql.DB
}

// Open returns the database at address, which is a postgres:// URL, or else "sqlite" or empty for a
// file in dataDir. It does not connect, and touches no file.
func Open(address, dataDir string) (d *DB, err error) {
	switch {
	case strings.HasPrefix(address, "postgres://") || strings.HasPrefix(address, "postgresql://"):
		d, err = openPostgres(address)
		if err != nil {
			return nil, refusal.Invalid.New("%v", err).With(refusal.BadDatabaseURL)
		}
	case address != "" && address != "sqlite":
		const detail = "the database must be a postgres:// URL, or sqlite"
		return nil, refusal.Invalid.New(detail).With(refusal.UnknownDatabase)
	case dataDir == "":
		return nil, refusal.Invalid.New("a control plane needs a data dir, or a database").With(refusal.NoDatabase)
	default:
		d, err = openSQLite(dataDir)
		if err != nil {
			return nil, fmt.Errorf("use the data dir: %w", err)
		}
	}
	d.SetMaxOpenConns(maxConnections)
	d.SetMaxIdleConns(maxConnections)
	return d, nil
}

// Close closes all connections.
func (d *DB) Close() error {
	if d.frozen == nil {
		return d.DB.Close()
	}
	return errors.Join(d.frozen.Close(), d.DB.Close())
}

// migrator returns the migrations for this kind of database.
func (d *DB) migrator() (*goose.Provider, error) {
	dialect := goose.DialectSQLite3
	foreign := "migrations/*.postgres.sql"
	options := []goose.ProviderOption{goose.WithDisableGlobalRegistry(true), goose.WithTableName("weir_migrations")}
	if !d.IsSQLite() {
		locker, err := lock.NewPostgresSessionLocker(lock.WithLockTimeout(1, 60))
		if err != nil {
			return nil, err
		}
		dialect = goose.DialectPostgres
		foreign = "migrations/*.sqlite.sql"
		options = append(options, goose.WithSessionLocker(locker))
	}
	excluded, _ := fs.Glob(migrations, foreign) // The pattern is well formed.
	for i := range excluded {
		excluded[i] = path.Base(excluded[i])
	}
	files, _ := fs.Sub(migrations, "migrations") // The path is well formed.
	return goose.NewProvider(dialect, d.DB, files, append(options, goose.WithExcludeNames(excluded))...)
}

func latestSchema(provider *goose.Provider) int64 {
	known := provider.ListSources()
	return known[len(known)-1].Version
}

// IsLatestSchema reports whether schema is the number of this release's last migration.
func (d *DB) IsLatestSchema(schema int64) bool {
	provider, err := d.migrator()
	return err == nil && schema == latestSchema(provider)
}

// Migrate applies the migrations up to the number to, or all of them if to is 0, and returns the
// schema number that the database then has. It blocks while another process migrates. Its error
// wraps ErrNewerSchema if to or the database's schema is newer than this release.
func (d *DB) Migrate(ctx context.Context, to int64) (schema int64, err error) {
	if d.IsSQLite() {
		if err := d.createFile(); err != nil {
			return 0, err
		}
		fileLock := flock.New(d.file + ".lock")
		if _, err := fileLock.TryLockContext(ctx, 20*time.Millisecond); err != nil {
			return 0, err
		}
		defer fileLock.Close()
	}
	provider, err := d.migrator()
	if err != nil {
		return 0, err
	}
	latest := latestSchema(provider)
	if to == 0 {
		to = latest
	}
	schema, err = provider.GetDBVersion(ctx)
	if err != nil {
		return 0, err
	}
	reached := max(schema, to)
	if reached > latest {
		return 0, fmt.Errorf("the schema is %d, and this release knows up to %d: %w", reached, latest, ErrNewerSchema)
	}
	if schema < to {
		_, err = provider.UpTo(ctx, to)
	}
	return reached, err
}
