// Package testenv has what tests and benchmarks share. It starts real servers on free loopback
// ports, and stops them when the test ends. A helper that takes a testing.TB fails the test instead
// of returning an error.
//
// testenv.go finds and runs programs, and expect.go has the assertions. redis.go, topology.go and
// the postgres files start servers, and provider.go stands in for an LLM provider. The subpackages
// have the rigs that a package's own tests share with the e2e module.
package testenv

import (
	"bytes"
	"fmt"
	"net"
	"os"
	"os/exec"
	"runtime/debug"
	"slices"
	"sync"
	"testing"
	"time"
)

// Program returns the path of an executable, and skips the test under -short. If the program is not
// installed, it skips the test too, or fails it if WEIR_TEST_REQUIRE_SERVERS is set, as in CI.
func Program(tb testing.TB, name string) string {
	tb.Helper()
	if testing.Short() {
		Skip(tb, "-short starts no "+name)
	}
	path, err := exec.LookPath(name)
	if err != nil {
		if os.Getenv("WEIR_TEST_REQUIRE_SERVERS") != "" {
			tb.Fatalf("%s is required: %v", name, err)
		}
		Skip(tb, name+" is not installed; `make servers` fetches it if it can")
	}
	return path
}

// SkipIfShort skips a slow test under -short, which `make unit` sets.
func SkipIfShort(tb testing.TB) {
	tb.Helper()
	if testing.Short() {
		Skip(tb, "too slow for -short")
	}
}

// Skip skips the test, and prints its name and the reason on the terminal, since `go test` without
// -v hides skips.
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

// Eventually polls done until it returns true, and fails the test after 90 seconds. what names the
// awaited condition in the failure message.
func Eventually(tb testing.TB, what string, done func() bool) {
	tb.Helper()
	for deadline := time.Now().Add(90 * time.Second); !done(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			tb.Fatalf("gave up waiting for %s", what)
		}
	}
}

// SkipWithRaceDetector skips a test that cannot work in a build with the race detector, for the given
// reason. The test must be named in the Makefile, which runs it in a build without the detector.
func SkipWithRaceDetector(tb testing.TB, reason string) {
	tb.Helper()
	build, _ := debug.ReadBuildInfo()
	if slices.Contains(build.Settings, debug.BuildSetting{Key: "-race", Value: "true"}) {
		tb.Skip("with the race detector, " + reason)
	}
}

// Process is a child process that is killed when its test ends. It is safe for concurrent use.
type Process struct {
	cmd    *exec.Cmd
	exited chan struct{}

	mu     sync.Mutex
	output bytes.Buffer
}

// Start starts the command without waiting for it, and collects its standard output and error. If
// the test fails, the output is logged.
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
		_ = cmd.Wait() // Stop returns the exit code.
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

// Write appends to the collected output. It implements io.Writer for the process's two streams.
func (p *Process) Write(b []byte) (int, error) {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.Write(b)
}

// Output returns all that the process has printed so far.
func (p *Process) Output() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.output.String()
}

// Pid returns the operating system's id of the process.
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

// Signal sends the signal without waiting. It does nothing if the process has ended.
func (p *Process) Signal(signal os.Signal) { _ = p.cmd.Process.Signal(signal) }

// Stop sends the signal, blocks until the process has ended, and returns its exit code.
func (p *Process) Stop(signal os.Signal) int {
	p.Signal(signal)
	<-p.exited
	return p.cmd.ProcessState.ExitCode()
}
