package testenv

import (
	"crypto/rand"
	"fmt"
	"net"
	"os"
	"os/exec"
	"os/user"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"
)

// Postgres is a running PostgreSQL server. Resume must not run concurrently with its other methods.
type Postgres struct {
	*Process
	Address  string
	bin, dir string
	// as is the user who runs the server, or nil for the current user.
	as *syscall.Credential
}

// StartPostgres starts a server that asks for no password, and blocks until it accepts connections.
// PostgreSQL refuses to run as root, so under root it runs as the user nobody.
func StartPostgres(tb testing.TB) *Postgres {
	tb.Helper()
	program := "postgres"
	if debians, _ := filepath.Glob("/usr/lib/postgresql/*/bin/postgres"); debians != nil {
		program = debians[len(debians)-1]
	}
	p := &Postgres{bin: filepath.Dir(Program(tb, program))}
	var err error
	p.dir, err = os.MkdirTemp("", "weir-postgres-")
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = os.RemoveAll(p.dir) })
	if os.Geteuid() == 0 {
		nobody, err := user.Lookup("nobody")
		if err != nil {
			tb.Fatal(err)
		}
		id, _ := strconv.Atoi(nobody.Uid)
		p.as = &syscall.Credential{Uid: uint32(id), Gid: uint32(id)}
		if os.Chown(p.dir, id, id) != nil {
			tb.Fatal("the folder could not be given to nobody")
		}
	}
	p.run(tb, "initdb", "--no-sync", "--auth=trust", "--username=weir", "--encoding=UTF8", "--locale=C", p.dir)
	// Another test may take the port first.
	for range 5 {
		p.Address = FreeAddress(tb)
		if p.Resume(tb) {
			return p
		}
	}
	tb.Fatal("PostgreSQL did not start")
	return nil
}

// Tool returns the path of a program that came with the server, such as pg_dump.
func (p *Postgres) Tool(name string) string { return filepath.Join(p.bin, name) }

func (p *Postgres) command(name string, args ...string) *exec.Cmd {
	cmd := exec.Command(p.Tool(name), args...)
	cmd.Dir = p.dir
	cmd.SysProcAttr = &syscall.SysProcAttr{Credential: p.as}
	cmd.Env = []string{"LC_ALL=C"}
	return cmd
}

func (p *Postgres) run(tb testing.TB, name string, args ...string) {
	tb.Helper()
	if output, err := p.command(name, args...).CombinedOutput(); err != nil {
		tb.Fatalf("%s: %v: %s", name, err, output)
	}
}

// Resume starts the server again after Crash, on the same address and data. It blocks until the
// server is ready or has exited, and reports whether it is ready.
func (p *Postgres) Resume(tb testing.TB) bool {
	tb.Helper()
	host, port, _ := net.SplitHostPort(p.Address)
	args := []string{"-D", p.dir, "-h", host, "-p", port, "-k", "", "-c", "fsync=off", "-c", "max_connections=200"}
	process := Start(tb, p.command("postgres", args...))
	tb.Cleanup(func() { process.Stop(syscall.SIGQUIT) })
	Eventually(tb, "PostgreSQL to start", func() bool {
		return process.Exited() || strings.Contains(process.Output(), "ready to accept connections")
	})
	p.Process = process
	return !process.Exited()
}

// Crash ends the server without a checkpoint, and blocks until it has exited.
func (p *Postgres) Crash() { p.Stop(syscall.SIGQUIT) }

// NewDatabase creates an empty database and returns its URL.
func (p *Postgres) NewDatabase(tb testing.TB) string {
	tb.Helper()
	name := "weir_" + strings.ToLower(rand.Text())
	host, port, _ := net.SplitHostPort(p.Address)
	p.run(tb, "createdb", "--host", host, "--port", port, "--username", "weir", name)
	return fmt.Sprintf("postgres://weir@%s/%s?sslmode=disable", p.Address, name)
}
