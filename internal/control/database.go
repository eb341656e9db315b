package control

import (
	"context"
	"database/sql"
	"embed"
	"errors"
	"fmt"
	"io/fs"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/gofrs/flock"
	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
	"github.com/pressly/goose/v3"
	"github.com/pressly/goose/v3/lock"
)

const (
	maxConnections = 8
	connectTimeout = 3 * time.Second
	// lockTimeout is the longest that a change waits for another, such as a large import.
	lockTimeout = time.Minute
)

//go:embed migrations
var migrations embed.FS

// ErrNewerSchema says that a later release has migrated the database.
var ErrNewerSchema = errors.New("a later release of Weir wrote this; upgrade")

// database is SQLite if it has a file, and else PostgreSQL. Both take the same queries.
type database struct {
	*sql.DB
	file string
	// frozen reads SQLite's file as it lies on the disk. An ordinary connection must first make two
	// files beside it, which a full or read-only disk refuses. It is nil for PostgreSQL.
	frozen *sql.DB
}

// openDatabase connects to nothing yet.
func openDatabase(address, dataDir string) (d database, err error) {
	switch {
	case strings.HasPrefix(address, "postgres://") || strings.HasPrefix(address, "postgresql://"):
		config, err := pgx.ParseConfig(address)
		if err != nil {
			return d, fmt.Errorf("--database: %w", err)
		}
		if config.ConnectTimeout == 0 {
			config.ConnectTimeout = connectTimeout
		}
		// Otherwise the pool would settle on a standby among the hosts, or on a primary that has become one.
		if config.ValidateConnect == nil &&
			slices.ContainsFunc(
				config.Fallbacks,
				func(f *pgconn.FallbackConfig) bool { return f.Host != config.Host || f.Port != config.Port },
			) {
			config.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
		}
		d.DB = stdlib.OpenDB(*config, stdlib.OptionAfterConnect(renewEpochAfterFailover))
		d.SetConnMaxLifetime(time.Minute)
	case address != "" && address != "sqlite":
		return d, errors.New("--database must be a postgres:// URL, or sqlite for a file in the data dir")
	case dataDir == "":
		return d, errors.New("a control plane needs a --data-dir, or a --database")
	default:
		d, err = openSQLite(dataDir)
		if err != nil {
			return d, fmt.Errorf("use the data dir: %w", err)
		}
	}
	d.SetMaxOpenConns(maxConnections)
	d.SetMaxIdleConns(maxConnections)
	return d, nil
}

// migrator has the migrations for this kind of database.
func (d database) migrator() (*goose.Provider, error) {
	dialect := goose.DialectSQLite3
	foreign := "migrations/*.postgres.sql"
	options := []goose.ProviderOption{goose.WithDisableGlobalRegistry(true), goose.WithTableName("weir_migrations")}
	if d.file == "" {
		locker, err := lock.NewPostgresSessionLocker(lock.WithLockTimeout(1, 60))
		if err != nil {
			return nil, err
		}
		dialect = goose.DialectPostgres
		foreign = "migrations/*.sqlite.sql"
		options = append(options, goose.WithSessionLocker(locker))
	}
	excluded, _ := fs.Glob(migrations, foreign) // the pattern is well formed
	for i := range excluded {
		excluded[i] = path.Base(excluded[i])
	}
	files, _ := fs.Sub(migrations, "migrations") // likewise
	return goose.NewProvider(dialect, d.DB, files, append(options, goose.WithExcludeNames(excluded))...)
}

func latestSchema(provider *goose.Provider) int64 {
	known := provider.ListSources()
	return known[len(known)-1].Version
}

// migrate goes up to that schema, or with 0 to the latest, while no other process does.
func (d database) migrate(ctx context.Context, to int64) (schema int64, err error) {
	if d.file != "" {
		if err := d.createFile(); err != nil {
			return 0, err
		}
		turn := flock.New(d.file + ".lock")
		if _, err := turn.TryLockContext(ctx, 20*time.Millisecond); err != nil {
			return 0, err
		}
		defer turn.Close()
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
	if max(schema, to) > latest {
		return 0, fmt.Errorf(
			"the schema is %d, and this release knows up to %d: %w",
			max(schema, to),
			latest,
			ErrNewerSchema,
		)
	}
	if schema < to {
		_, err = provider.UpTo(ctx, to)
	}
	return max(schema, to), err
}
