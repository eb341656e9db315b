package e2e

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

// disk is a small file system that a test can fill. It is mounted in a namespace of its own, which
// needs no privileges, and ends with the process that holds it.
type disk struct {
	t      *testing.T
	holder *testenv.Process
	// mountPoint is its path in that namespace, and outside is the same folder for the test.
	mountPoint, outside string
}

func newDisk(t *testing.T) *disk {
	d := &disk{t: t, mountPoint: t.TempDir()}
	const script = `mount -t tmpfs -o size=8m tmpfs "$0" && echo mounted && exec sleep 600`
	d.holder = testenv.Start(t, exec.Command(testenv.Program(t, "unshare"), "--user", "--map-root-user", "--mount", "sh", "-c", script, d.mountPoint))
	testenv.Eventually(t, "the mount", func() bool { return d.holder.Exited() || d.holder.Output() == "mounted\n" })
	if d.holder.Exited() {
		testenv.Skip(t, "no file system can be mounted here: "+d.holder.Output())
	}
	d.outside = fmt.Sprintf("/proc/%d/root%s", d.holder.Pid(), d.mountPoint)
	return d
}

// command runs a program where the disk is mounted.
func (d *disk) command(program string, args ...string) *exec.Cmd {
	enter := []string{"--target", strconv.Itoa(d.holder.Pid()), "--user", "--mount", "--preserve-credentials", testenv.Program(d.t, program)}
	cmd := exec.Command(testenv.Program(d.t, "nsenter"), append(enter, args...)...)
	cmd.Env = []string{"GORACE=" + raceOptions, "WEIR_DATA_DIR=" + d.mountPoint}
	return cmd
}

func (d *disk) run(program string, args ...string) string {
	d.t.Helper()
	cmd := d.command(program, args...)
	var errs strings.Builder
	cmd.Stderr = &errs
	output, err := cmd.Output()
	if err != nil {
		d.t.Fatalf("%s %v: %v: %s", program, args, err, &errs)
	}
	return strings.TrimSpace(string(output))
}

func (d *disk) serve(flags ...string) *node {
	d.t.Helper()
	args := []string{"serve", "--listen", "127.0.0.1:0", "--grpc-listen", "off", "--admin-listen", "127.0.0.1:0", "--store-timeout", "20s"}
	return watchNode(d.t, d.command("weir", append(args, flags...)...))
}

func (d *disk) fill() {
	d.t.Helper()
	if err := os.WriteFile(filepath.Join(d.outside, "filler"), make([]byte, 9<<20), 0o600); !errors.Is(err, syscall.ENOSPC) {
		d.t.Fatalf("the disk did not fill: %v", err)
	}
}

func (d *disk) makeRoom() {
	testenv.Equal(d.t, "making room", os.Remove(filepath.Join(d.outside, "filler")), nil)
}

func (d *disk) remount(mode string) {
	d.run("mount", "--options-mode", "ignore", "-o", "remount,"+mode, d.mountPoint)
}

func (n *node) awaitSaveFailing(value string) {
	n.t.Helper()
	url := n.listener("admin") + "/metrics"
	testenv.Eventually(n.t, "weir_save_failing to be "+value, func() bool {
		response, err := http.Get(url)
		if err != nil {
			n.t.Fatal(err)
		}
		defer response.Body.Close()
		return strings.Contains(string(must(io.ReadAll(response.Body))(n.t)), "\nweir_save_failing "+value+"\n")
	})
}

func TestANodeRestartsOnADiskThatTakesNoWrites(t *testing.T) {
	t.Parallel()
	type fault struct{ begin, end func(*disk) }
	full := fault{(*disk).fill, (*disk).makeRoom}
	readOnly := fault{func(d *disk) { d.remount("ro") }, func(d *disk) { d.remount("rw") }}
	for name, c := range map[string]struct {
		fault
		hasFile, onRedis bool
		stop             os.Signal
	}{
		"full, with a file":            {fault: full, hasFile: true, stop: syscall.SIGTERM},
		"full, with a control plane":   {fault: full, stop: syscall.SIGTERM},
		"full, on Redis, after a kill": {fault: full, onRedis: true, stop: os.Kill},
		"read-only":                    {fault: readOnly, stop: syscall.SIGTERM},
		"read-only, after a kill":      {fault: readOnly, hasFile: true, onRedis: true, stop: os.Kill},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d, file := newDisk(t), testenv.File(t, "policy.yaml", "owner: ops\n"+fleetsPolicy)
			var flags []string
			if c.hasFile {
				flags = append(flags, "--policy", file)
			}
			if c.onRedis {
				flags = append(flags, "--store", testenv.StartRedis(t).URL())
			}
			n := d.serve(flags...)
			if !c.hasFile {
				d.run("weir", "policy", "apply", file, "--reason", "a test")
			}
			nodeToken := d.run("weir", "token", "create", "fleet", "--role", "node")
			version := n.check(`{"cost": 30}`).PolicyVersion
			n.Stop(c.stop)
			// On a read-only disk the node could not record another address.
			if strings.HasPrefix(name, "read-only") {
				flags = append(flags, "--admin-listen", strings.TrimPrefix(n.listener("admin"), "http://"))
			}

			c.begin(d)
			n = d.serve(flags...)
			answer := n.check(`{"cost": 30}`)
			testenv.Equal(t, "what is left", answer.Remaining.String(), "40")
			testenv.Equal(t, "the version", answer.PolicyVersion, version)
			follower := startNode(t, t.TempDir(), "--control", n.listener("admin"), "--control-token", nodeToken)
			testenv.Equal(t, "a new follower's limit", follower.check(`{}`).Remaining.String(), "99")
			n.awaitSaveFailing("1")
			contains(t, d.run("weir", "status"), "data dir: cannot save")
			contains(t, d.run("weir", "status", "--json"), `"save_error": "`)

			c.end(d)
			n.awaitSaveFailing("0")
			testenv.Equal(t, "the status still says so", strings.Contains(d.run("weir", "status"), "cannot save"), false)
			n.awaitLog("save_recovered")
			if failures, ends := strings.Count(n.Output(), "msg=snapshot_failed"), strings.Count(n.Output(), "msg=save_recovered"); failures > ends {
				t.Errorf("%d failures were logged for %d outages", failures, ends)
			}
			d.run("weir", "token", "create", "later", "--role", "viewer")
			n.Stop(os.Kill)
			testenv.Equal(t, "what is left after a kill", d.serve(flags...).check(`{"peek": true}`).Remaining.String(), "40")
		})
	}
}

func TestAFirstStartOnAFullDiskSavesOnceThereIsRoom(t *testing.T) {
	t.Parallel()
	d := newDisk(t)
	d.fill()
	n := d.serve("--policy", testenv.File(t, "policy.yaml", fleetsPolicy))
	testenv.Equal(t, "a check", n.check(`{}`).Allowed, true)
	n.awaitSaveFailing("1")
	d.makeRoom()
	n.awaitSaveFailing("0")
	contains(t, d.run("weir", "policy", "show"), "name: real")
}

func TestAFollowerOnAFullDiskSavesOnceThereIsRoom(t *testing.T) {
	t.Parallel()
	d, p, redis := newDisk(t), startPlane(t), testenv.StartRedis(t)
	flags := []string{"--control", "http://" + p.address, "--control-token", p.token("fleet", "node"), "--store", redis.URL()}
	n := d.serve(flags...)
	d.fill()
	p.apply(fleetsPolicy)
	n.awaitSaveFailing("1")
	testenv.Eventually(t, "the control plane to know", func() bool {
		var nodes any
		return p.call(http.MethodGet, "/v1/nodes", "", &nodes) && strings.Contains(fmt.Sprint(nodes), "no space left on device")
	})

	// With the control plane gone, the new policy and the event are only in the node's memory.
	p.Stop(syscall.SIGTERM)
	redis.Stop(os.Kill)
	n.awaitLog("store_failing")
	d.makeRoom()
	n.awaitSaveFailing("0")
	n.Stop(os.Kill)
	redis.Restart(t)
	testenv.Equal(t, "the limit after a restart", d.serve(flags...).check(`{}`).Remaining.String(), "99")
	p.start()
	p.awaitAudit("action=store_failing")
}
