package admin_test

import (
	"bytes"
	"database/sql"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/frontend/admin"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/testenv/admintest"
)

func TestOnlyAnUnavailableDatabaseIsReportedAsOne(t *testing.T) {
	t.Parallel()
	serve := func(options control.Options) (ask func() string) {
		options.RootToken = "root"
		plane, err := control.Open(options)
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = plane.Close() })
		var log bytes.Buffer
		r := admintest.Serve(t, &admin.API{Plane: plane, Logger: slog.New(slog.NewTextHandler(&log, nil))})
		return func() string {
			log.Reset()
			w := r.Send("root", "GET /v1/policy", "")
			return fmt.Sprint(w.Code, " ", strings.Contains(w.Body.String(), "database is unavailable"), " ", strings.Contains(log.String(), "admin_call_failed"))
		}
	}
	expect := func(what, got, want string) {
		t.Helper()
		if got != want {
			t.Errorf("%s: got %s, want %s", what, got, want)
		}
	}

	dir := t.TempDir()
	ask := serve(control.Options{DataDir: dir})
	expect("at first", ask(), "200 false false")
	db, err := sql.Open("sqlite", filepath.Join(dir, control.SQLiteName)+"?_pragma=busy_timeout(10000)")
	if err != nil {
		t.Fatal(err)
	}
	defer db.Close()
	for _, damage := range []string{`UPDATE standings SET review = 'no JSON'`, `DROP TABLE standings`} {
		if _, err := db.ExecContext(t.Context(), damage); err != nil {
			t.Fatal(err)
		}
		expect(damage, ask(), "500 false true")
	}

	server := testenv.StartPostgres(t)
	ask = serve(control.Options{Database: server.NewDatabase(t)})
	expect("with PostgreSQL", ask(), "200 false false")
	server.Crash()
	for range 3 {
		expect("without it", ask(), "503 true false")
	}
}
