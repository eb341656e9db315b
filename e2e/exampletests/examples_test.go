// Package exampletests runs the code in examples/ against real servers. The tests are here because
// an example, which users copy, may not import internal/testenv.
package exampletests

import (
	"io"
	"net"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

// An example's own tests reach its unexported functions. They skip themselves without a database.
func TestOwnTestsPassOnADatabase(t *testing.T) {
	postgres := testenv.StartPostgres(t)
	for _, example := range []string{"counts", "flash-sale"} {
		t.Run(example, func(t *testing.T) {
			cmd := goCommand(t, example, "test", "-vet=off", "-count=1", "-v")
			cmd.Env = append(cmd.Environ(), "WEIR_TEST_POSTGRES="+postgres.NewDatabase(t))
			output, err := cmd.CombinedOutput()
			if err != nil || !strings.Contains(string(output), "--- PASS") || strings.Contains(string(output), "--- SKIP") {
				t.Errorf("%v:\n%s", err, output)
			}
		})
	}
}

// goCommand returns a go command that runs in the example's folder.
func goCommand(t *testing.T, example string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), "go", args...)
	cmd.Dir = filepath.Join("..", "..", "examples", example)
	// Go's test cache sees only what this process reads. Listing the folder makes an edit rerun the test.
	testenv.Must[[]os.DirEntry](t)(os.ReadDir(cmd.Dir))
	return cmd
}

// build compiles the example, and returns the path of the program.
func build(t *testing.T, example string) string {
	program := filepath.Join(t.TempDir(), example)
	if output, err := goCommand(t, example, "build", "-o", program).CombinedOutput(); err != nil {
		t.Fatalf("%v:\n%s", err, output)
	}
	return program
}

// server is a running example that serves HTTP.
type server struct {
	*testenv.Process
	t       *testing.T
	address string
	client  *http.Client
}

// serve starts the program on a free port, and waits until it listens.
func serve(t *testing.T, program string, flags ...string) *server {
	s := &server{t: t, address: testenv.FreeAddress(t), client: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 20}}}
	cmd := exec.Command(program, append(flags, "-listen", s.address)...)
	cmd.Env = append(cmd.Environ(), "GORACE=halt_on_error=1 atexit_sleep_ms=0")
	s.Process = testenv.Start(t, cmd)
	testenv.Eventually(t, "the example to listen", func() bool {
		if s.Exited() {
			t.Fatal("the example did not start")
		}
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", s.address)
		return err == nil && conn.Close() == nil
	})
	return s
}

// send returns the response's Location and body, or an error's text in place of the body.
func (s *server) send(method, path, body string) (location, answer string) {
	request, _ := http.NewRequestWithContext(s.t.Context(), method, "http://"+s.address+path, strings.NewReader(body))
	response, err := s.client.Do(request)
	if err != nil {
		return "", err.Error()
	}
	defer response.Body.Close()
	content, _ := io.ReadAll(response.Body)
	return response.Header.Get("Location"), string(content)
}
