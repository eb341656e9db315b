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

// Gate starts a TCP proxy to the address, which the test can cut to simulate a partition. The proxy
// is closed when the test ends.
func Gate(tb testing.TB, address string) *faultproxy.Proxy {
	tb.Helper()
	g, err := faultproxy.Start(address)
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(g.Close)
	return g
}

// Deployment is a set of Redis servers in a topology that users run: one primary, Sentinel or a
// Cluster. A field is nil if the topology has no such part.
type Deployment struct {
	// URL is the store address that a node is given.
	URL       string
	Primaries []*Redis
	// Gate is the proxy through which clients and the other servers reach the first primary.
	Gate *faultproxy.Proxy
	// Replica replicates the first primary.
	Replica  *Redis
	Sentinel *Redis
	// AllowFailover lets the replica take over from a failed primary. Until it is called there is
	// no failover, so an outage lasts as long as a slow machine needs.
	AllowFailover func()
}

func hostAndPort(address string) []string {
	host, port, _ := net.SplitHostPort(address)
	return []string{host, port}
}

func portOf(address string) string { return hostAndPort(address)[1] }

// Text runs a command and returns its reply as a string, or "" if the reply is not a string.
func (r *Redis) Text(tb testing.TB, command ...string) string {
	tb.Helper()
	text, _ := r.Do(tb, command...).ToString()
	return text
}

// await repeats the command until its reply contains want.
func (r *Redis) await(tb testing.TB, want string, command ...string) {
	tb.Helper()
	Eventually(tb, want, func() bool { return strings.Contains(r.Text(tb, command...), want) })
}

// StartPrimary starts one Redis server behind a proxy that the test can cut. The settings are as
// for StartRedis.
func StartPrimary(tb testing.TB, settings ...string) *Deployment {
	tb.Helper()
	primary := StartRedis(tb, append(settings, "--repl-diskless-sync-delay", "0")...)
	g := Gate(tb, primary.Address)
	return &Deployment{URL: "redis://" + g.Address(), Primaries: []*Redis{primary}, Gate: g}
}

// sentinelConfig takes the Sentinel's port, and the primary's host and port.
const sentinelConfig = `bind 127.0.0.1
port %s
requirepass watchword
sentinel monitor main %s %s 1
sentinel down-after-milliseconds main 600000
sentinel failover-timeout main 3000
`

// StartSentinel starts a replica, a Sentinel, and a primary behind a proxy that the test can cut.
// It blocks until the Sentinel has found the replica.
func StartSentinel(tb testing.TB) *Deployment {
	tb.Helper()
	d := StartPrimary(tb)
	at := hostAndPort(d.Gate.Address())
	d.Replica = StartRedis(tb, "--replicaof", at[0], at[1], "--repl-diskless-sync-delay", "0")
	d.Replica.await(tb, "master_link_status:up", "INFO", "replication")
	d.AwaitReplica(tb)
	address := FreeAddress(tb)
	config := File(tb, "sentinel.conf", fmt.Sprintf(sentinelConfig, portOf(address), at[0], at[1]))
	sentinel := &Redis{Start(tb, exec.Command(redisProgram(tb), config, "--sentinel")), address, "watchword"}
	d.AllowFailover = func() { sentinel.Do(tb, "SENTINEL", "SET", "main", "down-after-milliseconds", "1000") }
	Eventually(tb, "Sentinel to find the replica", func() bool {
		return strings.Contains(sentinel.Output(), "+slave slave")
	})
	d.Sentinel = sentinel
	d.URL = "redis+sentinel://" + address + "/main?sentinel_password=watchword"
	return d
}

// slots is the number of hash slots in a Redis Cluster.
const slots = 16384

// StartCluster starts a Cluster of three shards, and blocks until every server reports it healthy.
// If failover is set, the first shard has a replica, and is behind a proxy that the test can cut.
// Each server gets the settings, which are as for StartRedis.
func StartCluster(tb testing.TB, failover bool, settings ...string) *Deployment {
	tb.Helper()
	nodeTimeout := "60000"
	if failover {
		nodeTimeout = "2000"
	}
	var all []*Redis
	join := func() *Redis {
		bus := portOf(FreeAddress(tb))
		common := "--cluster-enabled yes --cluster-port " + bus + " --cluster-node-timeout " + nodeTimeout +
			" --cluster-require-full-coverage no --cluster-allow-replica-migration no --repl-diskless-sync-delay 0"
		r := StartRedis(tb, append(strings.Fields(common), settings...)...)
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
		// A replica that has had no byte of the replication stream does not stand for election.
		d.AwaitReplica(tb)
	}
	return d
}

// AwaitReplica blocks until the replica has every write that the first primary took before the
// call.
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

// ID returns the server's node id in its Cluster.
func (r *Redis) ID(tb testing.TB) string { return r.Text(tb, "CLUSTER", "MYID") }

// MoveSlot moves a hash slot between two primaries of a Cluster, as redis-cli does, but one key at
// a time. It blocks until the move is complete.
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

// MoveSlotAtomically is like MoveSlot, but has the servers move the whole slot at once, as Redis 8.4
// and Valkey 9 can. It skips the test on an older server.
func MoveSlotAtomically(tb testing.TB, slot string, from, to *Redis) {
	tb.Helper()
	commands, _ := from.Do(tb, "COMMAND", "LIST", "FILTERBY", "PATTERN", "cluster|*").AsStrSlice()
	switch {
	case slices.Contains(commands, "cluster|migrateslots"):
		from.Do(tb, "CLUSTER", "MIGRATESLOTS", "SLOTSRANGE", slot, slot, "NODE", to.ID(tb))
	case slices.Contains(commands, "cluster|migration"):
		to.Do(tb, "CLUSTER", "MIGRATION", "IMPORT", slot, slot)
	default:
		Skip(tb, "this server has no atomic slot migration")
	}
	Eventually(tb, "slot "+slot+" to move", func() bool {
		left, _ := from.Do(tb, "CLUSTER", "COUNTKEYSINSLOT", slot).AsInt64()
		return left == 0 && to.HasSlot(tb, slot) && !from.HasSlot(tb, slot)
	})
}

// HasSlot reports whether a server of a Cluster takes itself for the slot's primary.
func (r *Redis) HasSlot(tb testing.TB, slot string) bool {
	tb.Helper()
	number := Must[int](tb)(strconv.Atoi(slot))
	_, own, _ := strings.Cut(r.Text(tb, "CLUSTER", "NODES"), "myself,master")
	own, _, _ = strings.Cut(own, "\n")
	_, ranges, _ := strings.Cut(own, "connected")
	return slices.ContainsFunc(strings.Fields(ranges), func(text string) bool {
		var first, last int
		count, _ := fmt.Sscanf(text, "%d-%d", &first, &last) // a single slot has no last
		return count > 0 && first <= number && number <= max(first, last)
	})
}

// Restart kills the server if it still runs, starts it again on the same address and folder, and
// blocks until it is ready.
func (r *Redis) Restart(tb testing.TB) {
	tb.Helper()
	r.Stop(os.Kill)
	r.Process = Start(tb, exec.Command(r.cmd.Path, r.cmd.Args[1:]...))
	r.awaitStart(tb)
}
