package e2e

import (
	"net/http"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/weirhq/weir/internal/testenv"
)

// A cap on the size of the node's files makes its writes fail as a full disk would, and needs no privilege.
func TestAFailingDiskGetsNo202AndLosesNothing(t *testing.T) {
	t.Parallel()
	s := newSale(t)
	p := startPlane(t, s.flags("rate: 500/s")...)
	s.use(p)
	p.awaitQueue()
	p.weir(rootToken, "queue", "pause", "orders")
	capFiles := func(size uint64) {
		if err := unix.Prlimit(p.Pid(), unix.RLIMIT_FSIZE, &unix.Rlimit{Cur: size, Max: unix.RLIM_INFINITY}, nil); err != nil {
			t.Fatal(err)
		}
	}
	capFiles(500_000)
	for s.order(10_000).status == http.StatusAccepted {
		if s.next.Load() > 60 {
			t.Fatal("more was accepted than fits")
		}
	}
	p.awaitLog("queue_failing")
	expect(t, "meanwhile", s.order(0).status, http.StatusServiceUnavailable)
	capFiles(unix.RLIM_INFINITY)
	testenv.Eventually(t, "orders to be accepted again", func() bool { return s.order(0).status == http.StatusAccepted })
	p.weir(rootToken, "queue", "resume", "orders")
	s.expectAllDone(p)
}
