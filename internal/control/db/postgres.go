package db

import (
	"context"
	"crypto/rand"
	"errors"
	"slices"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/stdlib"
)

// openPostgres returns a pool for a postgres:// URL. It does not connect.
func openPostgres(address string) (*DB, error) {
	config, err := pgx.ParseConfig(address)
	if err != nil {
		return nil, err
	}
	if config.ConnectTimeout == 0 {
		config.ConnectTimeout = connectTimeout
	}
	isOtherHost := func(f *pgconn.FallbackConfig) bool { return f.Host != config.Host || f.Port != config.Port }
	if config.ValidateConnect == nil && slices.ContainsFunc(config.Fallbacks, isOtherHost) {
		// Otherwise the pool could settle on a standby, or on a primary that has become a standby.
		config.ValidateConnect = pgconn.ValidateConnectTargetSessionAttrsReadWrite
	}
	pool := stdlib.OpenDB(*config, stdlib.OptionAfterConnect(renewEpochAfterFailover))
	pool.SetConnMaxLifetime(time.Minute)
	return &DB{DB: pool}, nil
}

// renewEpochAfterFailover runs on each new connection to PostgreSQL, before any other query.
//
// A promoted replica that lagged never got the last changes, and gives their revision numbers to
// new changes. A node that has the lost changes would then seem to be current. Each promotion
// begins a new timeline in PostgreSQL. So state.Head.Epoch gets a new random value once on each
// timeline, which makes every node fetch everything.
func renewEpochAfterFailover(ctx context.Context, conn *pgx.Conn) error {
	_, err := conn.Exec(ctx, `UPDATE plane
		SET head = regexp_replace(head, '"epoch":"[^"]*"', '"epoch":"' || timeline || '-' || $1 || '"')
		FROM substr(pg_walfile_name(pg_current_wal_lsn()), 1, 8) AS timeline
		WHERE timeline <> '00000001' AND strpos(head, '"epoch":"' || timeline || '-') = 0`, rand.Text())
	if errors.As(err, new(*pgconn.PgError)) {
		return nil // The database has no tables yet, is a standby, or does not tell its timeline.
	}
	return err
}
