package main

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/jackc/pgx/v5/pgxpool"

	"github.com/weirhq/weir/queue"
)

// e2e/exampletests runs this test on a database of its own.
func TestCountsAreExactInFewStatements(t *testing.T) {
	database := os.Getenv("WEIR_TEST_POSTGRES")
	if database == "" {
		t.Skip("set WEIR_TEST_POSTGRES to the URL of an empty database")
	}
	flushes, err := run(t.Context(), database, t.TempDir(), strings.NewReader(strings.Repeat("views:1\nviews:1\r\nviews:2\n\nlikes:1\n", 1500)))
	if err != nil || flushes > 60 {
		t.Fatal(flushes, err)
	}
	db, err := pgxpool.New(t.Context(), database)
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	twice := queue.Job{Key: "delivered again", Body: []byte("likes:1")}
	results := append(add(t.Context(), db, []queue.Job{twice, twice}), add(t.Context(), db, []queue.Job{twice})...)
	var totals string
	err = db.QueryRow(t.Context(), `SELECT string_agg(key || '=' || total, ' ' ORDER BY key) FROM counts`).Scan(&totals)
	if got := fmt.Sprint(totals, " ", err, results[0].Err, results[1].Err); got != "likes:1=1501 views:1=3000 views:2=1500 <nil> <nil> <nil>" {
		t.Error(got)
	}
}
