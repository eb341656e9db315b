package control

import (
	"context"
	"crypto/rand"
	"errors"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
)

// renewEpochAfterFailover runs on each new connection to PostgreSQL, before any other query.
//
// A replica that lagged gives the revisions that it never got to other changes, so a node that has
// the lost ones would take itself for current. Each promotion begins a new timeline in PostgreSQL.
// The epoch is renewed once on each timeline, which makes every node fetch everything.
func renewEpochAfterFailover(ctx context.Context, conn *pgx.Conn) error {
	_, err := conn.Exec(ctx, `UPDATE plane
		SET head = regexp_replace(head, '"epoch":"[^"]*"', '"epoch":"' || timeline || '-' || $1 || '"')
		FROM substr(pg_walfile_name(pg_current_wal_lsn()), 1, 8) AS timeline
		WHERE timeline <> '00000001' AND strpos(head, '"epoch":"' || timeline || '-') = 0`, rand.Text())
	if errors.As(err, new(*pgconn.PgError)) {
		return nil // the database has no tables yet, or is a standby, or does not tell its timeline
	}
	return err
}
