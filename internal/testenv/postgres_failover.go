package testenv

import (
	"net"
	"os"
	"path/filepath"
	"testing"
)

// LaggingReplica copies the server's data as it is now. The returned function crashes the server
// and promotes the copy on the same address, so that every write since the copy is lost.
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
	source := []string{"--host", host, "--port", port, "--username", "weir"}
	p.run(tb, "pg_basebackup", append(source, "--pgdata", dir, "--checkpoint", "fast", "--no-sync")...)
	// These files start a recovery that finds no more log to replay, and so ends in a promotion.
	files := map[string]string{"recovery.signal": "", "postgresql.auto.conf": "restore_command = 'exit 1'\n"}
	for name, text := range files {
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
