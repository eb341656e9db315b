package e2e

import (
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/tlsconfig"
	"github.com/weirhq/weir/internal/testenv"
)

func TestStarterPolicyAndCheckNeedNoFlags(t *testing.T) {
	t.Parallel()
	dir := t.TempDir()
	n := startNode(t, dir)
	output, err := command(t, dir, "check", "user=alice", "--cost", "5").Output()
	testenv.Equal(t, "weir check", fmt.Sprint(string(output), err), "allowed\n  per-user  allowed  0 left\n<nil>")
	denied := command(t, dir, "check", "user=alice", "--cost", "6", "--json")
	output, _ = denied.Output()
	testenv.Equal(t, "a denial's exit code", denied.ProcessState.ExitCode(), 1)
	testenv.Equal(t, "its reason", strings.Contains(string(output), `"reason": "cost_too_large"`), true)
	output, _ = command(t, dir, "check", "--token", "wrong").CombinedOutput()
	testenv.Equal(t, "a wrong admin token", strings.Contains(string(output), "the token is wrong"), true)

	path := filepath.Join(dir, "weir-data", "admin-token")
	token, err := os.ReadFile(path)
	info, _ := os.Stat(path)
	if err != nil || info.Mode().Perm() != 0o600 || strings.Contains(n.Output(), strings.TrimSpace(string(token))) {
		t.Errorf("the admin token is not private: %v", err)
	}
}

func TestQuotaSurvivesRestarts(t *testing.T) {
	t.Parallel()
	dir, policy := t.TempDir(), testenv.File(t, "policy.yaml", "limits: [{name: a, rate: 100/month, algorithm: sliding_log}]")
	n := startNode(t, dir, "--policy", policy)
	n.check(`{"cost": 30}`)
	testenv.Equal(t, "exit code", n.Stop(syscall.SIGTERM), 0)

	n = startNode(t, dir, "--policy", policy)
	snapshot := func() string {
		content, _ := os.ReadFile(filepath.Join(dir, "weir-data", "counters.snapshot"))
		return string(content)
	}
	before := snapshot()
	testenv.Equal(t, "after a restart", n.check(`{"cost": 30}`).Remaining.String(), "40")
	testenv.Eventually(t, "a save", func() bool { return snapshot() != before })
	// The save that was seen may be unfinished, but it ends before the next begins.
	before = snapshot()
	n.check(`{"cost": 0, "ticket": true}`)
	testenv.Eventually(t, "another save", func() bool { return snapshot() != before })
	output, _ := command(t, dir, "serve", "--listen", "127.0.0.1:0", "--admin-listen", "off").CombinedOutput()
	testenv.Equal(t, "a second node is kept out of the data dir", strings.Contains(string(output), "its own data dir"), true)
	n.Stop(os.Kill)

	testenv.Equal(t, "after kill -9", startNode(t, dir, "--policy", policy).check(`{"peek": true}`).Remaining.String(), "40")
}

func TestReloadKeepsTheLastGoodPolicy(t *testing.T) {
	t.Parallel()
	policy := testenv.File(t, "policy.yaml", "limits: [{name: a, rate: 100/365day}]")
	replace := func(text string) {
		testenv.Equal(t, "replacing", os.Rename(testenv.File(t, "next.yaml", text), policy), nil)
	}
	n := startNode(t, t.TempDir(), "--policy", policy)
	n.check(`{"cost": 60}`)
	replace("limits: [{name: a, rate: 200/36")
	n.awaitLog("policy_rejected")
	n.Signal(syscall.SIGHUP)
	answer := n.check(`{"peek": true}`)
	testenv.Equal(t, "with a broken file", fmt.Sprint(answer.PolicyVersion, answer.Remaining), "1 40")
	replace("limits: [{name: a, rate: 200/365day}]")
	n.awaitLog("version=2")
	answer = n.check(`{"peek": true}`)
	testenv.Equal(t, "with a mended one", fmt.Sprint(answer.PolicyVersion, answer.Remaining), "2 140")
	replace("limits: [{name: a, per: tenant, rate: 200/365day}]")
	n.awaitLog("what was used of a budget no longer counts: a: ")
}

func TestShutdownAnswersCallsInProgress(t *testing.T) {
	t.Parallel()
	policy := testenv.File(t, "policy.yaml", "limits: [{name: a, rate: 1/5min, algorithm: leaky_bucket, max_wait: 9min}]")
	n := startNode(t, t.TempDir(), "--policy", policy, "--drain-delay", "2s")
	n.check("{}")
	held := make(chan wire.CheckResponse)
	go func() { held <- n.check(`{"wait_ms": 600000}`) }()
	testenv.Eventually(t, "the call to be held", func() bool { return !n.check(`{"peek": true}`).Allowed })
	n.Signal(syscall.SIGTERM)
	testenv.Eventually(t, "readiness to end", func() bool {
		status, _ := n.send(http.MethodGet, "/readyz", "")
		return status != http.StatusOK
	})
	answer := <-held
	testenv.Equal(t, "the held call is told the rest of its delay", answer.Allowed && answer.Delay > 0, true)
	testenv.Equal(t, "exit code", n.Stop(syscall.Signal(0)), 0)
}

func TestTokenAndClientCertificates(t *testing.T) {
	t.Parallel()
	cert, key := testenv.Certificate(t)
	n := startNode(t, t.TempDir(), "--api-token", "secret", "--tls-cert", cert, "--tls-key", key, "--tls-client-ca", cert)
	check := func(flags ...string) bool {
		return command(t, t.TempDir(), append([]string{"check", "--admin", n.url}, flags...)...).Run() == nil
	}
	testenv.Equal(t, "with everything", check("--ca", cert, "--client-cert", cert, "--client-key", key, "--token", "secret"), true)
	testenv.Equal(t, "without a certificate", check("--ca", cert, "--token", "secret"), false)
	testenv.Equal(t, "without trust in the node", check("--client-cert", cert, "--client-key", key, "--token", "secret"), false)

	config, err := tlsconfig.Client(cert, cert, key)
	testenv.Equal(t, "loading", err, nil)
	n.client.Transport.(*http.Transport).TLSClientConfig = config
	status, _ := n.send(http.MethodPost, wire.CheckPath, "{}")
	testenv.Equal(t, "without a token", status, http.StatusUnauthorized)
}
