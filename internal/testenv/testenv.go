// Package testenv starts the real servers that tests and benchmarks use, on
// free loopback ports.
package testenv

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"sync"
	"testing"
	"time"
)

// Program finds a server's executable. Without it the test is skipped, or fails
// if WEIR_TEST_REQUIRE_SERVERS is set, as under `make test`.
func Program(tb testing.TB, name string) string {
	tb.Helper()
	path, err := exec.LookPath(name)
	if err != nil {
		if os.Getenv("WEIR_TEST_REQUIRE_SERVERS") != "" {
			tb.Fatalf("%s is required: %v", name, err)
		}
		Skip(tb, name+" is not installed; `make test` installs it")
	}
	return path
}

// Skip also names the test on the terminal, since `go test` without -v hides skips.
func Skip(tb testing.TB, why string) {
	tb.Helper()
	if terminal, err := os.OpenFile("/dev/tty", os.O_WRONLY, 0); err == nil && !testing.Verbose() {
		defer terminal.Close()
		fmt.Fprintf(terminal, "skip\t%s: %s\n", tb.Name(), why)
	}
	tb.Skip(why)
}

// FreeAddress returns a loopback address that nothing listened on a moment ago.
func FreeAddress(tb testing.TB) string {
	tb.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		tb.Fatal(err)
	}
	defer listener.Close()
	return listener.Addr().String()
}

// Eventually fails the test if done does not hold within a generous time.
func Eventually(tb testing.TB, what string, done func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(90 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("gave up waiting for %s", what)
		}
	}
}

// Process is a program that ends with its test.
type Process struct {
	cmd    *exec.Cmd
	exited chan struct{}

	mu     sync.Mutex
	output bytes.Buffer
}

// Start runs the command and gathers what it prints.
func Start(tb testing.TB, cmd *exec.Cmd) *Process {
	tb.Helper()
	p := &Process{cmd: cmd, exited: make(chan struct{})}
	cmd.Stdout = p
	cmd.Stderr = p
	cmd.WaitDelay = time.Second
	if err := cmd.Start(); err != nil {
		tb.Fatal(err)
	}
	go func() {
		_ = cmd.Wait() // Stop gives the exit code
		close(p.exited)
	}()
	tb.Cleanup(func() {
		p.Stop(os.Kill)
		if tb.Failed() {
			tb.Logf("%s printed:\n%s", cmd.Path, p.Output())
		}
	})
	return p
}

func (p *Process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(b)
}

// Output is all that the process has printed.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// Pid is the process's id.
func (p *Process) Pid() int { return p.cmd.Process.Pid }

// Exited reports whether the process has ended.
func (p *Process) Exited() bool {
	select {
	case <-p.exited:
		return true
	default:
		return false
	}
}

// Signal does nothing to a process that has ended.
func (p *Process) Signal(signal os.Signal) { _ = p.cmd.Process.Signal(signal) }

// Stop signals the process and returns its exit code.
func (p *Process) Stop(signal os.Signal) int {
	p.Signal(signal)
	<-p.exited
	return p.cmd.ProcessState.ExitCode()
}
