package testenv

import (
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/base/faultproxy"
)

// Gate relays to the address until the test ends.
func Gate(tb testing.TB, address string) *faultproxy.Gate {
	tb.Helper()
	g, err := faultproxy.To(address)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(g.Close)
	return g
}

// Deployment is Redis as users run it.
type Deployment struct {
	URL string
	// Everyone reaches the first primary through Gate. Replica, if any, is that one's.
	Primaries []*Redis
	Gate      *faultproxy.Gate
	Replica   *Redis
	Sentinel  *Redis
	// AllowFailover lets the replica take over, which it does not before, so
	// that an outage lasts as long as a slow machine needs.
	AllowFailover func()
}

func hostAndPort(address string) []string {
	host, port, _ := net.SplitHostPort(address)
	return []string{host, port}
}

func portOf(address string) string { return hostAndPort(address)[1] }

// Text is a command's answer.
func (r *Redis) Text(tb testing.TB, command ...string) string {
	tb.Helper()
	text, _ := r.Do(tb, command...).ToString()
	return text
}

func (r *Redis) await(tb testing.TB, want string, command ...string) {
	tb.Helper()
	Eventually(tb, want, func() bool { return strings.Contains(r.Text(tb, command...), want) })
}

// StartPrimary is one server behind a gate.
func StartPrimary(tb testing.TB, settings ...string) *Deployment {
	tb.Helper()
	primary := StartRedis(tb, append(settings, "--repl-diskless-sync-delay", "0")...)
	g := Gate(tb, primary.Address)
	return &Deployment{URL: "redis://" + g.Address(), Primaries: []*Redis{primary}, Gate: g}
}

// StartSentinel is a primary, a replica, and a Sentinel.
func StartSentinel(tb testing.TB) *Deployment {
	tb.Helper()
	d := StartPrimary(tb)
	at := hostAndPort(d.Gate.Address())
	d.Replica = StartRedis(tb, "--replicaof", at[0], at[1], "--repl-diskless-sync-delay", "0")
	d.Replica.await(tb, "master_link_status:up", "INFO", "replication")
	d.AwaitReplica(tb)
	address := FreeAddress(tb)
	config := File(
		tb,
		"sentinel.conf",
		fmt.Sprintf("bind 127.0.0.1\nport %s\nrequirepass watchword\nsentinel monitor main %s %s 1\n"+
			"sentinel down-after-milliseconds main 600000\nsentinel failover-timeout main 3000\n", portOf(address), at[0], at[1]),
	)
	sentinel := &Redis{Start(tb, exec.Command(redisProgram(tb), config, "--sentinel")), address, "watchword"}
	d.AllowFailover = func() { sentinel.Do(tb, "SENTINEL", "SET", "main", "down-after-milliseconds", "1000") }
	Eventually(
		tb,
		"Sentinel to find the replica",
		func() bool { return strings.Contains(sentinel.Output(), "+slave slave") },
	)
	d.Sentinel = sentinel
	d.URL = "redis+sentinel://" + address + "/main?sentinel_password=watchword"
	return d
}

const slots = 16384

// StartCluster is three shards. With failover, the first has a replica.
func StartCluster(tb testing.TB, failover bool) *Deployment {
	tb.Helper()
	patience := map[bool]string{true: "2000", false: "60000"}[failover]
	var all []*Redis
	join := func() *Redis {
		bus := portOf(FreeAddress(tb))
		r := StartRedis(
			tb,
			"--cluster-enabled",
			"yes",
			"--cluster-port",
			bus,
			"--cluster-node-timeout",
			patience,
			"--cluster-require-full-coverage",
			"no",
			"--cluster-allow-replica-migration",
			"no",
			"--repl-diskless-sync-delay",
			"0",
		)
		r.Do(tb, "CLUSTER", "SET-CONFIG-EPOCH", strconv.Itoa(len(all)+1))
		for _, other := range all {
			other.Do(tb, "CLUSTER", "MEET", "127.0.0.1", portOf(r.Address), bus)
		}
		all = append(all, r)
		return r
	}
	d := &Deployment{}
	for i := range 3 {
		d.Primaries = append(d.Primaries, join())
		d.Primaries[i].Do(tb, "CLUSTER", "ADDSLOTSRANGE", strconv.Itoa(slots*i/3), strconv.Itoa(slots*(i+1)/3-1))
	}
	first := d.Primaries[0]
	d.URL = "redis+cluster://" + d.Primaries[1].Address + "," + d.Primaries[2].Address
	if failover {
		d.Gate = Gate(tb, first.Address)
		first.Do(tb, "CONFIG", "SET", "cluster-announce-port", portOf(d.Gate.Address()))
		d.Replica = join()
		d.Replica.Do(tb, "CONFIG", "SET", "cluster-replica-no-failover", "yes", "cluster-replica-validity-factor", "0")
		d.AllowFailover = func() { d.Replica.Do(tb, "CONFIG", "SET", "cluster-replica-no-failover", "no") }
		for _, r := range all {
			r.await(tb, first.ID(tb)+" "+d.Gate.Address(), "CLUSTER", "NODES")
		}
		d.Replica.Do(tb, "CLUSTER", "REPLICATE", first.ID(tb))
		d.Replica.await(tb, "master_link_status:up", "INFO", "replication")
	}
	for _, r := range all {
		r.await(tb, "cluster_slots_ok:16384", "CLUSTER", "INFO")
		if failover {
			r.await(tb, "slave", "CLUSTER", "NODES")
		}
		r.await(tb, "cluster_state:ok", "CLUSTER", "INFO")
	}
	if failover {
		d.AwaitReplica(tb) // one that has had no byte of the stream does not stand for election
	}
	return d
}

// AwaitReplica waits until it has all that was written before.
func (d *Deployment) AwaitReplica(tb testing.TB) {
	tb.Helper()
	offset := func(r *Redis) (n int64) {
		_, text, _ := strings.Cut(r.Text(tb, "INFO", "replication"), "master_repl_offset:")
		if _, err := fmt.Sscan(text, &n); err != nil {
			tb.Fatal(err)
		}
		return n
	}
	d.Primaries[0].Do(tb, "SET", "{b}", "", "EX", "1")
	written := offset(d.Primaries[0])
	Eventually(tb, "the replica to catch up", func() bool { return offset(d.Replica) >= written })
}

// ID is a server's in its Cluster.
func (r *Redis) ID(tb testing.TB) string { return r.Text(tb, "CLUSTER", "MYID") }

// MoveSlot reshards as redis-cli does, but a key at a time.
func MoveSlot(tb testing.TB, slot string, from, to *Redis) {
	tb.Helper()
	to.Do(tb, "CLUSTER", "SETSLOT", slot, "IMPORTING", from.ID(tb))
	from.Do(tb, "CLUSTER", "SETSLOT", slot, "MIGRATING", to.ID(tb))
	for {
		keys, _ := from.Do(tb, "CLUSTER", "GETKEYSINSLOT", slot, "1").AsStrSlice()
		if len(keys) == 0 {
			break
		}
		from.Do(tb, slices.Concat([]string{"MIGRATE"}, hostAndPort(to.Address), []string{keys[0], "0", "20000"})...)
	}
	to.Do(tb, "CLUSTER", "SETSLOT", slot, "NODE", to.ID(tb))
	from.Do(tb, "CLUSTER", "SETSLOT", slot, "NODE", to.ID(tb))
}

// Restart runs a server again on its address and folder, killing it if it still runs.
func (r *Redis) Restart(tb testing.TB) {
	tb.Helper()
	r.Stop(os.Kill)
	r.Process = Start(tb, exec.Command(r.cmd.Path, r.cmd.Args[1:]...))
	r.awaitStart(tb)
}
