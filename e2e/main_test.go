// Package e2e drives the weir command as a process, against real servers.
package e2e

import (
	"encoding/json"
	"io"
	"net/http"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/rogpeppe/go-internal/testscript"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/app/cli"
	"github.com/weirhq/weir/internal/testenv"
)

// TestMain puts this binary on the PATH as weir, so that under -race the nodes
// are checked for races too.
func TestMain(m *testing.M) {
	testscript.Main(m, map[string]func(){"weir": func() { os.Exit(cli.Main()) }, "nats-server": runNATS})
}

func TestCommands(t *testing.T) {
	testscript.Run(t, testscript.Params{Dir: "testdata", RequireExplicitExec: true, Setup: func(env *testscript.Env) error {
		env.Setenv("GORACE", raceOptions)
		return nil
	}})
}

const raceOptions = "halt_on_error=1 atexit_sleep_ms=0"

// command runs weir in a folder, free of the developer's WEIR_ variables.
func command(t *testing.T, dir string, args ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), "weir", args...)
	cmd.Dir, cmd.Env = dir, []string{"GORACE=" + raceOptions}
	return cmd
}

// node is a running `weir serve`.
type node struct {
	*testenv.Process
	t      *testing.T
	url    string
	client *http.Client
}

var listening = regexp.MustCompile(`msg=listening for=decisions url=(\S+)\n`)

func startNode(t *testing.T, dir string, flags ...string) *node {
	t.Helper()
	args := append([]string{"serve", "--listen", "127.0.0.1:0", "--grpc-listen", "127.0.0.1:0", "--admin-listen", "127.0.0.1:0", "--store-timeout", "20s"}, flags...)
	return watchNode(t, command(t, dir, args...))
}

func watchNode(t *testing.T, cmd *exec.Cmd) *node {
	t.Helper()
	n := &node{Process: testenv.Start(t, cmd), t: t, client: &http.Client{Transport: &http.Transport{MaxIdleConnsPerHost: 64}}}
	t.Cleanup(n.client.CloseIdleConnections)
	testenv.Eventually(t, "the node to listen", func() bool { return n.Exited() || listening.MatchString(n.Output()) })
	if n.Exited() {
		t.Fatal("the node did not start")
	}
	n.url = listening.FindStringSubmatch(n.Output())[1]
	return n
}

func (n *node) awaitLog(text string) {
	n.t.Helper()
	testenv.Eventually(n.t, "the log to say "+text, func() bool { return strings.Contains(n.Output(), text) })
}

// send gives status 0 and the error's text if there is no answer.
func (n *node) send(method, path, body string) (status int, answer string) {
	request, err := http.NewRequestWithContext(n.t.Context(), method, n.url+path, strings.NewReader(body))
	if err != nil {
		return 0, err.Error()
	}
	response, err := n.client.Do(request)
	if err != nil {
		return 0, err.Error()
	}
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	if err != nil {
		return 0, err.Error()
	}
	return response.StatusCode, string(content)
}

func (n *node) check(body string) (answer wire.CheckResponse) {
	n.t.Helper()
	if _, content := n.send(http.MethodPost, wire.CheckPath, body); json.Unmarshal([]byte(content), &answer) != nil || answer.Reason == "" || answer.Degraded {
		n.t.Errorf("got %s", content)
	}
	return answer
}
