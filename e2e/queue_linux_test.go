package e2e

import (
	"fmt"
	"io/fs"
	"net/http"
	"os"
	"path/filepath"
	"strings"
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
	testenv.Equal(t, "meanwhile", s.order(0).status, http.StatusServiceUnavailable)
	capFiles(unix.RLIM_INFINITY)
	testenv.Eventually(t, "orders to be accepted again", func() bool { return s.order(0).status == http.StatusAccepted })
	p.weir(rootToken, "queue", "resume", "orders")
	s.expectAllDone(p)
}

// unsyncedPages asks the kernel how many of a file's pages have yet to reach the disk.
func unsyncedPages(path string) (uint64, error) {
	file, err := os.Open(path)
	if err != nil {
		return 0, err
	}
	defer file.Close()
	var stat unix.Cachestat_t
	err = unix.Cachestat(uint(file.Fd()), &unix.CachestatRange{}, &stat, 0)
	return stat.Dirty + stat.Writeback, err
}

// unsyncedAnswers stores twenty jobs, and counts those after which a file of messages was not synced.
func unsyncedAnswers(t *testing.T, dir string, store func(key string)) (count int) {
	for i := range 20 {
		store(fmt.Sprint(i))
		var files, pages uint64
		err := filepath.WalkDir(dir, func(path string, _ fs.DirEntry, _ error) error {
			if !strings.HasSuffix(path, ".blk") || !strings.Contains(path, "jetstream") {
				return nil
			}
			more, err := unsyncedPages(path)
			files, pages = files+1, pages+more
			return err
		})
		if err != nil || files == 0 {
			t.Fatalf("found %d files: %v", files, err)
		}
		if pages > 0 {
			count++
		}
	}
	return count
}

func TestAnAcceptedJobIsOnTheDisk(t *testing.T) {
	t.Parallel()
	if pages, err := unsyncedPages(testenv.File(t, "probe", "not synced")); err != nil || pages == 0 {
		t.Skipf("this kernel or file system does not show unsynced pages: %v", err)
	}
	throughGateway := func(flags ...string) int {
		s := newSale(t)
		p := startPlane(t, s.flags("rate: 500/s", flags...)...)
		s.use(p)
		p.awaitQueue()
		p.weir(rootToken, "queue", "pause", "orders")
		return unsyncedAnswers(t, p.dir, func(string) { testenv.Equal(t, "an order", s.order(0).status, http.StatusAccepted) })
	}
	testenv.Equal(t, "202s before the sync", throughGateway(), 0)
	testenv.Equal(t, "any with --queue-sync=false", throughGateway("--queue-sync=false") > 0, true)

	dir := t.TempDir()
	j := openJobs(t, dir)
	testenv.Equal(t, "early returns from Enqueue", unsyncedAnswers(t, dir, func(string) { must(j.Enqueue(t.Context(), nil))(t) }), 0)
	testenv.Equal(t, "and from EnqueueOnce", unsyncedAnswers(t, dir, func(key string) { must(j.EnqueueOnce(t.Context(), "", key, nil))(t) }), 0)
}
