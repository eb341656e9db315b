package embeddedbroker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/queue/jobs"
	"github.com/weirhq/weir/internal/testenv"
)

// platter records what has been synced, which is all that a power cut is sure to leave.
type platter struct {
	t    *testing.T
	root string
	// syncs counts those of files. While fault is set, every sync fails.
	syncs atomic.Int64
	fault atomic.Bool
	// failsNewFiles fails only the first sync of a block that has been created or compacted.
	failsNewFiles atomic.Bool

	mu sync.Mutex
	// contents has each file by its inode, and entries the names in each folder.
	contents map[uint64][]byte
	entries  map[string]map[string]fs.FileInfo
}

func inodeOf(info fs.FileInfo) uint64 { return info.Sys().(*syscall.Stat_t).Ino }

// pin keeps the file open, so that no other gets its inode.
func (p *platter) pin(path string) (fs.FileInfo, error) {
	file, err := os.Open(path)
	if err != nil {
		return nil, err
	}
	p.t.Cleanup(func() { file.Close() })
	return file.Stat()
}

func (p *platter) sync(path string, isFolder bool) error {
	if p.fault.Load() || p.failsNewFiles.Load() && filepath.Base(path) == pendingLink {
		return syscall.EIO
	}
	time.Sleep(5 * time.Millisecond) // a disk takes time, in which more callers arrive
	p.mu.Lock()
	defer p.mu.Unlock()
	if isFolder {
		names, err := os.ReadDir(path)
		p.entries[path] = map[string]fs.FileInfo{}
		for _, name := range names {
			if info, err := p.pin(filepath.Join(path, name.Name())); err == nil {
				p.entries[path][name.Name()] = info
			}
		}
		return err
	}
	p.syncs.Add(1)
	info, err := p.pin(path)
	if err == nil {
		p.contents[inodeOf(info)], err = os.ReadFile(path)
	}
	return err
}

// cut returns a new folder with only what has been synced. A file whose name alone was synced is all zeros.
func (p *platter) cut() string {
	p.mu.Lock()
	defer p.mu.Unlock()
	written := map[uint64]string{}
	var copyFolder func(from, to string)
	copyFolder = func(from, to string) {
		for name, info := range p.entries[from] {
			path, inode := filepath.Join(to, name), inodeOf(info)
			content, isSynced := p.contents[inode]
			if !isSynced {
				content = make([]byte, info.Size())
			}
			switch {
			case info.IsDir():
				check(p.t, os.Mkdir(path, 0o700))
				copyFolder(filepath.Join(from, name), path)
			case written[inode] != "":
				check(p.t, os.Link(written[inode], path))
			default:
				check(p.t, os.WriteFile(path, content, 0o600))
				written[inode] = path
			}
		}
	}
	image := p.t.TempDir()
	copyFolder(p.root, image)
	return image
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func openOrders(t *testing.T, dir string, syncPath syncFunc) *jobs.Queue {
	b, err := open(Options{Dir: dir}, syncPath)
	check(t, err)
	t.Cleanup(b.Close)
	q := jobs.Open(b, "orders", jobs.Settings{}, nil)
	t.Cleanup(q.Close)
	testenv.Eventually(t, "the queue", func() bool { return q.Ready(t.Context()) == nil })
	return q
}

func openOnPlatter(t *testing.T) (*platter, *jobs.Queue) {
	t.Parallel()
	p := &platter{t: t, root: t.TempDir(), contents: map[uint64][]byte{}, entries: map[string]map[string]fs.FileInfo{}}
	return p, openOrders(t, p.root, p.sync)
}

func order(key string, size int) jobs.Submission {
	return jobs.Submission{Body: []byte(key + " " + strings.Repeat("x", size)), Idempotency: &jobs.IdempotencyKey{Key: key}}
}

// placeOrders stores that many at once, and returns their ids by their keys.
func placeOrders(t *testing.T, q *jobs.Queue, count, size int) map[string]string {
	ids := make([]string, count)
	var callers sync.WaitGroup
	for i := range ids {
		callers.Go(func() {
			var err error
			ids[i], _, err = q.Enqueue(t.Context(), order(fmt.Sprint(i), size))
			if err != nil {
				t.Error(err)
			}
		})
	}
	callers.Wait()
	byKey := map[string]string{}
	for i, id := range ids {
		byKey[fmt.Sprint(i)] = id
	}
	return byKey
}

// work runs a worker until the test ends, and fails the jobs for which fails is true.
func work(t *testing.T, q *jobs.Queue, options jobs.WorkOptions, fails func(key string) bool) {
	options.Handle = func(_ context.Context, batch []jobs.Job) []jobs.Outcome {
		if key, _, _ := strings.Cut(string(batch[0].Body), " "); fails(key) {
			return []jobs.Outcome{{Err: errors.New("it has failed")}}
		}
		return []jobs.Outcome{{}}
	}
	go q.Work(t.Context(), options) //nolint:errcheck // the options are valid, and Close waits for it
}

// expectAllDone opens what a power cut has left, in which each key must find its job and each job must end.
func expectAllDone(t *testing.T, image string, ids map[string]string) {
	q := openOrders(t, image, syncToDisk)
	for key, want := range ids {
		if id, isRepeat, err := q.Enqueue(t.Context(), order(key, 0)); id != want || !isRepeat {
			t.Fatalf("key %s is not a repeat: %v", key, err)
		}
	}
	var err error
	ids["new"], _, err = q.Enqueue(t.Context(), order("new", 0))
	check(t, err)
	work(t, q, jobs.WorkOptions{}, func(string) bool { return false })
	for key, id := range ids {
		testenv.Eventually(t, "job "+key+" to be done", func() bool {
			status, err := q.Status(t.Context(), id)
			check(t, err)
			return status.State == jobs.Done
		})
	}
}

func TestAPowerCutLosesNoAcceptedJob(t *testing.T) {
	p, q := openOnPlatter(t)
	before := p.syncs.Load()
	// They fill more than one block.
	ids := placeOrders(t, q, 64, 150<<10)
	image, syncs := p.cut(), p.syncs.Load()-before
	if blocks, _ := filepath.Glob(filepath.Join(image, streamsDir, "*-jobs", blocksDir, "*"+blockSuffix)); len(blocks) < 2 {
		t.Errorf("the disk has the blocks %v", blocks)
	}
	if syncs >= 2*64 {
		t.Errorf("64 jobs and their keys took %d syncs", syncs)
	}
	expectAllDone(t, image, ids)
}

func TestAPowerCutDuringACompactionLosesNoJob(t *testing.T) {
	p, q := openOnPlatter(t)
	placeOrders(t, q, 1, 0)
	ids := placeOrders(t, q, 64, 150<<10)
	line, _ := filepath.Glob(filepath.Join(p.root, streamsDir, "*-jobs"))
	block, progress := filepath.Join(line[0], blocksDir, blockName(1)), filepath.Join(line[0], "obs", "workers", "o.dat")
	before, err := p.pin(block)
	check(t, err)

	// All jobs but the first end, so that JetStream compacts its block.
	p.failsNewFiles.Store(true)
	work(t, q, jobs.WorkOptions{Attempts: jobs.MaxAttempts, MaxBackoff: time.Second}, func(key string) bool { return key == "0" })
	testenv.Eventually(t, "a compaction", func() bool {
		now, err := os.Stat(block)
		_, noProgress := os.Stat(progress)
		return err == nil && noProgress == nil && !os.SameFile(before, now)
	})
	// The new file's name reaches the disk and its content does not. So it is with the consumer's progress.
	p.mu.Lock()
	for _, path := range []string{block, progress} {
		info, err := p.pin(path)
		if err != nil {
			t.Error(err)
			continue
		}
		p.entries[filepath.Dir(path)][filepath.Base(path)] = info
		delete(p.contents, inodeOf(info))
	}
	p.mu.Unlock()
	expectAllDone(t, p.cut(), ids)
}

func TestAPowerCutLosesNoDeadJob(t *testing.T) {
	p, q := openOnPlatter(t)
	ids := placeOrders(t, q, 20, 0)
	work(t, q, jobs.WorkOptions{Attempts: 1}, func(string) bool { return true })
	testenv.Eventually(t, "all to die", func() bool {
		stats, err := q.Stats(t.Context())
		return err == nil && stats.Depth == 0
	})
	dead, err := openOrders(t, p.cut(), syncToDisk).Stats(t.Context())
	if err != nil || dead.Dead != int64(len(ids)) {
		t.Errorf("got %+v, %v", dead, err)
	}
}

// A worker may take a job before it is synced, and the consumer's progress may then outlast the job.
func TestJobsAreDeliveredAfterAPowerCutHasTakenTheLinesTail(t *testing.T) {
	p, q := openOnPlatter(t)
	ids := placeOrders(t, q, 1, 0)
	image := p.cut()
	ahead := placeOrders(t, q, 20, 0)
	var taken atomic.Int64
	work(t, q, jobs.WorkOptions{Attempts: jobs.MaxAttempts, MaxBackoff: time.Second}, func(key string) bool { taken.Add(1); return key == "0" })
	progress, _ := filepath.Glob(filepath.Join(p.root, streamsDir, "*-jobs", "obs", "workers"))
	var content []byte
	testenv.Eventually(t, "the progress to be written", func() bool {
		content, _ = os.ReadFile(filepath.Join(progress[0], "o.dat"))
		return taken.Load() >= int64(len(ahead)) && strings.ContainsRune(string(content), rune(len(ahead)))
	})
	check(t, os.WriteFile(filepath.Join(image, strings.TrimPrefix(progress[0], p.root), "o.dat"), content, 0o600))
	expectAllDone(t, image, ids)
}

func TestAFailedSyncAcceptsNoJob(t *testing.T) {
	p, q := openOnPlatter(t)
	p.fault.Store(true)
	for _, s := range []jobs.Submission{{}, order("k", 0), order("k", 0)} {
		if _, _, err := q.Enqueue(t.Context(), s); !errors.Is(err, jobs.ErrUnavailable) {
			t.Errorf("got %v", err)
		}
	}
}
