package robustness

import (
	"net"
	"os"
	"strings"

	"github.com/weirhq/weir/e2e/robustness/history"
	"github.com/weirhq/weir/internal/base/faultproxy"
	"github.com/weirhq/weir/internal/testenv"
)

// store is a Redis at one address, as a managed one is: after a failover the replica answers there.
type store struct {
	fleet   *fleet
	address string
	primary *server
	replica *server
	// link carries the replication, and holds it back to make the replica lag.
	link    *faultproxy.Proxy
	servers []*server
	fault   history.Fault
}

type server struct {
	*testenv.Redis
	dir string
}

func newStore(f *fleet) *store {
	s := &store{fleet: f, address: f.lastingAddress()}
	s.primary = s.startServer(s.address, s.newDir())
	return s
}

func (s *store) newDir() string {
	dir, err := os.MkdirTemp(s.fleet.dir, "redis-")
	s.fleet.must(err)
	return dir
}

// startServer runs a Redis that writes to its log before it answers. It needs no sync to outlive a
// kill, since the machine stays up.
func (s *store) startServer(address, dir string, settings ...string) *server {
	settings = append(settings, "--dir", dir, "--appendonly", "yes", "--appendfsync", "no", "--repl-diskless-sync-delay", "0")
	started := &server{testenv.StartRedisAt(quiet{s.fleet.t}, address, settings...), dir}
	s.servers = append(s.servers, started)
	if started.Exited() {
		s.fleet.t.Fatal("Redis did not start")
	}
	return started
}

// attachReplica returns once a new replica has a whole copy, in memory and in its log.
func (s *store) attachReplica() {
	t := s.fleet.t
	s.link = testenv.Gate(t, s.address)
	host, port, _ := net.SplitHostPort(s.link.Address())
	s.replica = s.startServer(s.fleet.lastingAddress(), s.newDir(), "--replicaof", host, port)
	testenv.Eventually(t, "the replica to have a copy", func() bool {
		info := s.replica.Text(t, "INFO")
		return strings.Contains(info, "master_link_status:up") &&
			strings.Contains(info, "aof_rewrite_in_progress:0") && strings.Contains(info, "aof_rewrite_scheduled:0")
	})
}

// promoteReplica makes the replica the primary, at the address of the one that has died.
func (s *store) promoteReplica() {
	_, port, _ := net.SplitHostPort(s.address)
	s.replica.Do(s.fleet.t, "REPLICAOF", "NO", "ONE")
	s.link.Close()
	s.replica.Do(s.fleet.t, "CONFIG", "SET", "port", port)
	s.replica.Address = s.address
	s.primary = s.replica
	s.replica = nil
}

func (s *store) output() string {
	var text strings.Builder
	for _, server := range s.servers {
		text.WriteString(server.Output())
	}
	return text.String()
}
