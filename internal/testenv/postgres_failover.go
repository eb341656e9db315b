package testenv

import (
	"net"
	"os"
	"path/filepath"
	"testing"
)

// LaggingReplica copies the server as it is now. Calling failOver crashes the server, and promotes
// the copy on the same address, so that all that was written in between is lost.
func (p *Postgres) LaggingReplica(tb testing.TB) (failOver func()) {
	tb.Helper()
	dir, err := os.MkdirTemp("", "weir-postgres-")
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = os.RemoveAll(dir) })
	if p.as != nil {
		if err := os.Chown(dir, int(p.as.Uid), int(p.as.Gid)); err != nil {
			tb.Fatal(err)
		}
	}
	host, port, _ := net.SplitHostPort(p.Address)
	p.run(
		tb,
		"pg_basebackup",
		"--host",
		host,
		"--port",
		port,
		"--username",
		"weir",
		"--pgdata",
		dir,
		"--checkpoint",
		"fast",
		"--no-sync",
	)
	// A recovery that finds no more log ends in a promotion.
	for name, text := range map[string]string{"recovery.signal": "", "postgresql.auto.conf": "restore_command = 'exit 1'\n"} {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
			tb.Fatal(err)
		}
	}
	return func() {
		tb.Helper()
		p.Crash()
		p.dir = dir
		if !p.Resume(tb) {
			tb.Fatal("the replica did not start")
		}
	}
}
