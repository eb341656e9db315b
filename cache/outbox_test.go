package cache_test

import (
	"database/sql"
	"path/filepath"
	"testing"

	_ "github.com/jackc/pgx/v5/stdlib"
	_ "modernc.org/sqlite"

	"github.com/weirhq/weir/cache"
	"github.com/weirhq/weir/internal/testenv"
)

func TestTheOutboxLosesNoDelete(t *testing.T) {
	t.Parallel()
	for driver, address := range map[string]func(*testing.T) string{
		"sqlite": func(t *testing.T) string { return filepath.Join(t.TempDir(), "db") + "?_pragma=busy_timeout(20000)" },
		"pgx":    func(t *testing.T) string { return testenv.StartPostgres(t).NewDatabase(t) },
	} {
		t.Run(driver, func(t *testing.T) {
			const key = "it's \x00\xff'); --"
			db, err := sql.Open(driver, address(t))
			testenv.Equal(t, "opening", err, nil)
			defer db.Close()
			o, ctx := &origin{}, t.Context()
			nodes := o.fleet(t, testenv.StartRedis(t).URL(), 2)
			open := func(n node) *cache.Outbox {
				outbox, err := cache.NewOutbox(ctx, db, n.Cache, cache.OutboxOptions{})
				if err != nil {
					t.Fatal(err)
				}
				return outbox
			}
			write := func(value string) *sql.Tx {
				o.values.Store(key, value)
				tx, err := db.BeginTx(ctx, nil)
				testenv.Equal(t, "beginning", err, nil)
				return tx
			}
			outbox := open(nodes[0])
			outbox.Close() // so that nothing sweeps
			nodes[0].get(key)
			testenv.Equal(t, "committing", outbox.Commit(ctx, write("first"), key, "other"), nil)
			testenv.Equal(t, "at once", nodes[0].get(key), "first")

			tx := write("undone")
			testenv.Equal(t, "recording", outbox.Record(ctx, tx, key), nil)
			testenv.Equal(t, "rolling back", tx.Rollback(), nil)
			testenv.Equal(t, "flushing", outbox.Flush(ctx), nil)
			testenv.Equal(t, "after a rollback", nodes[0].get(key), "first")

			tx = write("second")
			testenv.Equal(t, "recording", outbox.Record(ctx, tx, key), nil)
			testenv.Equal(t, "committing before a crash", tx.Commit(), nil)
			testenv.Equal(t, "until a sweep", nodes[0].get(key), "first")
			defer open(nodes[1]).Close()
			nodes[0].await(key, "second")
			testenv.Eventually(t, "the table to empty", func() bool {
				var rows int
				return db.QueryRowContext(ctx, `SELECT count(*) FROM cache_outbox`).Scan(&rows) == nil && rows == 0
			})
		})
	}
}
