package e2e

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/testenv"
)

const (
	fleetsPolicy = "limits: [{name: real, rate: 100/365day}]"
	strayPolicy  = "limits: [{name: stray, rate: 1/365day}]"
)

// failToServe gives what a node printed as it failed to start.
func failToServe(t *testing.T, dir string, flags ...string) string {
	t.Helper()
	args := append([]string{"serve", "--listen", "127.0.0.1:0", "--grpc-listen", "off", "--admin-listen", "127.0.0.1:0", "--store-timeout", "20s"}, flags...)
	process := testenv.Start(t, command(t, dir, args...))
	testenv.Eventually(t, "the start to end", func() bool { return process.Exited() || listening.MatchString(process.Output()) })
	if code := process.Stop(os.Kill); code != 1 {
		t.Fatalf("a start with %v did not fail: its exit code is %d", flags, code)
	}
	return process.Output()
}

// filesIn lists a folder's files, each with a digest of its content.
func filesIn(t *testing.T, dir string) string {
	t.Helper()
	var listing strings.Builder
	testenv.Equal(t, "listing", filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			fmt.Fprintf(&listing, "%s %.4x\n", entry.Name(), sha256.Sum256([]byte(readText(t, path))))
		}
		return err
	}), nil)
	return listing.String()
}

func (p *plane) enforces(limit string) {
	p.t.Helper()
	contains(p.t, p.weir(rootToken, "policy", "show"), "name: "+limit)
}

func TestADataDirOnRedisHasOneOwner(t *testing.T) {
	t.Parallel()
	redis := testenv.StartRedis(t)
	p := startPlane(t, "--store", redis.URL())
	p.apply(fleetsPolicy)
	stray := testenv.File(t, "try.yaml", strayPolicy)
	for _, flags := range [][]string{
		{"--policy", stray, "--admin-listen", p.address},
		{"--policy", stray},
		{"--control", "http://" + p.address, "--control-token", rootToken},
		{},
	} {
		contains(t, failToServe(t, p.dir, append(flags, "--store", redis.URL())...), "another process is using")
		p.enforces("real")
		testenv.Equal(t, "the address", readText(t, filepath.Join(p.dir, "weir-data", "admin-url")), "http://"+p.address+"\n")
	}
}

func TestAStartThatFailsChangesNothing(t *testing.T) {
	t.Parallel()
	taken := must(net.Listen("tcp", "127.0.0.1:0"))(t)
	defer taken.Close()
	guarded := testenv.StartRedis(t, "--requirepass", "right")
	broken := testenv.File(t, "broken.yaml", "{")
	gateway := testenv.File(t, "gateway.yaml", "{upstreams: {u: {url: 'http://"+taken.Addr().String()+"'}}, routes: [{upstream: u, cache: {ttl: 1s}}]}")
	wrongPassword := "redis://:wrong@" + guarded.Address
	counters := testenv.StartRedis(t).URL()

	used, file := t.TempDir(), testenv.File(t, "policy.yaml", fleetsPolicy)
	startNode(t, used, "--policy", file, "--store", counters).Stop(syscall.SIGTERM)
	writeBytes(t, file, []byte(strayPolicy))
	for _, c := range []struct {
		cause string
		flags []string
	}{
		{"address already in use", []string{"--admin-listen", taken.Addr().String()}},
		{"address already in use", []string{"--gateway", gateway, "--gateway-listen", taken.Addr().String()}},
		{"not a valid gateway file", []string{"--gateway", broken}},
		{"load TLS certificate", []string{"--tls-cert", broken, "--tls-key", broken}},
		{"needs a client CA", []string{"--grpc-listen", "127.0.0.1:0", "--grpc-tls-client-san", "envoy"}},
		{"WRONGPASS", []string{"--store", wrongPassword}},
		{"WRONGPASS", []string{"--gateway", gateway, "--gateway-listen", "127.0.0.1:0", "--cache-store", wrongPassword}},
		{"broken.yaml", []string{"--envoy-config", broken}},
		{"--decision-log", []string{"--decision-log", filepath.Join(broken, "log")}},
		{"not a valid policy", []string{"--policy", broken}},
	} {
		for _, dir := range []string{used, t.TempDir()} {
			before := filesIn(t, dir)
			contains(t, failToServe(t, dir, slices.Concat([]string{"--policy", file, "--store", counters}, c.flags)...), c.cause)
			testenv.Equal(t, "the files after "+c.cause, filesIn(t, dir), before)
		}
	}

	fresh := t.TempDir()
	failToServe(t, fresh, "--listen", taken.Addr().String())
	testenv.Equal(t, "the files of a control plane that never started", filesIn(t, fresh), "")
}

func TestAStrayFileDoesNotTakeOverAStoppedControlPlane(t *testing.T) {
	t.Parallel()
	p, stray := startPlane(t), testenv.File(t, "try.yaml", strayPolicy)
	p.apply(fleetsPolicy)
	p.Stop(syscall.SIGTERM)
	before := filesIn(t, p.dir)
	contains(t, failToServe(t, p.dir, "--policy", stray), "takes proposals", "--replace-version 2")
	contains(t, failToServe(t, p.dir, "--policy", stray, "--replace-version", "1"), "--replace-version 2")
	testenv.Equal(t, "the files", filesIn(t, p.dir), before)

	// The deliberate move keeps the content, so it makes no version. It is needed only once.
	same := testenv.File(t, "weir.yaml", "owner: ops\n"+fleetsPolicy)
	p.flags = []string{"--policy", same, "--replace-version", "2"}
	p.start()
	p.awaitAudit("action=policy_file_adopted")
	p.Stop(syscall.SIGTERM)
	writeBytes(t, same, []byte("limits: [{name: edited, rate: 5/s}]"))
	p.flags = []string{"--policy", same}
	p.start()
	p.enforces("edited")

	p.follow(t.TempDir(), p.token("fleet", "node"), "--node-name", "follower")
	p.awaitCurrent(2)
	p.Stop(syscall.SIGTERM)
	contains(t, failToServe(t, p.dir, "--policy", stray), "node follower gets its policy from this database", same)
}

func TestALoneNodeMayChangeItsPolicyFile(t *testing.T) {
	t.Parallel()
	p := startPlane(t)
	p.awaitCurrent(1)
	for _, name := range []string{"first", "second"} {
		p.Stop(os.Kill)
		p.flags = []string{"--policy", testenv.File(t, "policy.yaml", "limits: [{name: "+name+", rate: 1/s}]")}
		p.start()
		p.enforces(name)
	}
}

func TestAStrayFileDoesNotTakeOverPostgreSQL(t *testing.T) {
	t.Parallel()
	postgres := testenv.StartPostgres(t)
	database := postgres.NewDatabase(t)
	p := startPlane(t, "--database", database)
	stray := []string{"--database", database, "--policy", testenv.File(t, "try.yaml", strayPolicy)}
	p.awaitCurrent(1)
	contains(t, failToServe(t, t.TempDir(), stray...), "node plane gets its policy from this database")
	p.apply(fleetsPolicy)
	contains(t, failToServe(t, t.TempDir(), stray...), "takes proposals")
	p.enforces("real")

	// One that starts while the database is down cannot be stopped, but stays alone with its file.
	postgres.Crash()
	late := startNode(t, t.TempDir(), append(stray, "--node-name", "late")...)
	testenv.Equal(t, "PostgreSQL is back", postgres.Resume(t), true)
	late.awaitLog("may not replace version 2")
	p.await("the stray to report", func(s control.FleetStatus) bool {
		return slices.ContainsFunc(s.Nodes, func(n control.NodeStatus) bool { return n.Name == "late" })
	})
	p.enforces("real")
	p.apply("limits: [{name: next, rate: 5/s}]")
	p.enforces("next")

	startNode(t, t.TempDir(), append(stray, "--replace-version", "3")...)
	p.enforces("stray")
}

func TestRestoreListsTheTokensThatItBringsBack(t *testing.T) {
	t.Parallel()
	p, backup := startPlane(t), filepath.Join(t.TempDir(), "weir.backup")
	p.token("ann", "approver")
	p.token("gone", "viewer")
	leaked := p.token("leaked", "admin")
	p.weir(rootToken, "token", "revoke", "gone")
	p.weir(rootToken, "backup", backup)
	restore := func(dir string, flags ...string) string {
		output, _ := command(t, dir, append([]string{"restore", backup}, flags...)...).CombinedOutput()
		return string(output)
	}
	output := restore(t.TempDir())
	contains(t, output, "revoked after the backup", "ann (approver)", "leaked (admin)")
	testenv.Equal(t, "one that the backup knows as revoked is listed", strings.Contains(output, "gone"), false)
	contains(t, restore(p.dir), "another process is using")

	p.Stop(syscall.SIGTERM)
	p.dir = t.TempDir()
	contains(t, restore(p.dir, "--revoke", "leaky"), `no valid token named "leaky"`)
	var done struct{ Tokens []struct{ Name, Role string } }
	testenv.Equal(t, "reading", json.Unmarshal([]byte(restore(p.dir, "--revoke", "leaked", "--json")), &done), nil)
	testenv.Equal(t, "the tokens", fmt.Sprint(done.Tokens), "[{ann approver}]")
	p.start()
	refusal, _ := command(t, p.dir, "status", "--token", leaked).CombinedOutput()
	contains(t, string(refusal), "the token was revoked")
}
