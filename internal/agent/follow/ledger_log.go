package follow

import (
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/atomicfile"
	"github.com/weirhq/weir/internal/base/journal"
)

// A call log has a frame for each call that is not yet in a batch, so that killing the node loses
// no usage. Its first frame names the first batch that the calls will go into. Every frame holds
// JSON.
const (
	callLogHeader = "weir usage 1\n"
	callLogSuffix = ".journal"
	// maxCallLog bounds the size of a call log. It is reached only if no more batches can be made,
	// after a very long time without a control plane.
	maxCallLog = 256 << 20
)

// callLog appends to one call log file at a time, and syncs it in the background. It creates the
// file on the first append after each close. Calls to append and close must not overlap.
type callLog struct {
	// syncFile is a field so that tests can observe and delay syncs.
	syncFile func(*os.File) error
	// onSyncError is called from a background goroutine.
	onSyncError func(error)
	// syncing counts the goroutines that are syncing a file. There is at most one for each file.
	syncing sync.WaitGroup

	file *logFile
	size int
	// hasFailed is true after a failed write. The file may end in part of a frame, so nothing more
	// is appended.
	hasFailed bool
}

// logFile is an open call log, with the state that its writer shares with the goroutine that syncs
// it.
type logFile struct {
	*os.File
	// isNameSynced is true once the file's name would survive a power cut. Only the goroutine that
	// syncs the file uses it.
	isNameSynced bool

	// mu guards the fields below, and is never held during a sync.
	mu sync.Mutex
	// isDirty is true if something was written after the latest sync began.
	isDirty   bool
	isSyncing bool
	// isRetired is true once nothing more will be written, so that the last sync closes the file.
	isRetired bool
}

func callLogPath(batchPath string) string {
	return strings.TrimSuffix(batchPath, filepath.Ext(batchPath)) + callLogSuffix
}

func jsonFrame(value any) []byte {
	content, _ := json.Marshal(value) // Batches and calls always encode.
	return journal.Frame{Records: content}.Encode()
}

// append logs one call, and creates the file if needed. The call survives a crash of the process
// at once. append does not wait for the disk, so the call survives a power cut only after the sync
// in progress, if any, and one more.
func (c *callLog) append(path string, first fleet.UsageBatch, call fleet.Usage) (err error) {
	if c.hasFailed || c.size > maxCallLog {
		return nil
	}
	defer func() { c.hasFailed = err != nil }()
	var content []byte
	if c.file == nil {
		if err := os.MkdirAll(filepath.Dir(path), 0o700); err != nil {
			return err
		}
		file, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o600)
		if err != nil {
			return err
		}
		c.file = &logFile{File: file}
		content = append([]byte(callLogHeader), jsonFrame(first)...)
	}
	n, err := c.file.Write(append(content, jsonFrame(call)...))
	c.size += n
	c.syncSoon(c.file)
	return err
}

// syncSoon has all that was written to f synced in the background. It never waits for the disk.
func (c *callLog) syncSoon(f *logFile) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.isDirty = true
	if f.isSyncing {
		return
	}
	f.isSyncing = true
	c.syncing.Go(func() {
		for f.beginSync() {
			if err := errors.Join(c.syncFile(f.File), f.syncName()); err != nil {
				c.onSyncError(fmt.Errorf("sync the usage of models: %w", err))
			}
		}
	})
}

// beginSync reports whether the file needs another sync. If it does not, the caller must stop using
// the file.
func (f *logFile) beginSync() bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.isSyncing = f.isDirty
	f.isDirty = false
	f.closeIfDone()
	return f.isSyncing
}

// syncName makes the file's name survive a power cut. It syncs the data dir too, since the file's
// folder may be as new as the file.
func (f *logFile) syncName() error {
	if f.isNameSynced {
		return nil
	}
	folder := filepath.Dir(f.Name())
	err := errors.Join(atomicfile.SyncFolder(folder), atomicfile.SyncFolder(filepath.Dir(folder)))
	f.isNameSynced = err == nil
	return err
}

// closeIfDone closes a retired file that is not being synced. The caller must hold f.mu.
func (f *logFile) closeIfDone() {
	if f.isRetired && !f.isSyncing {
		_ = f.Close() // The ledger also has the calls in memory.
	}
}

// close ends the current file without waiting for the disk. Its last calls are still synced.
func (c *callLog) close() {
	if f := c.file; f != nil {
		f.mu.Lock()
		f.isRetired = true
		f.closeIfDone()
		f.mu.Unlock()
	}
	c.file = nil
	c.size = 0
	c.hasFailed = false
}

// readCallLogs returns the batches for the calls that are logged in dir, and the set of the calls'
// ids. A log gives the same batches each time it is read, so the control plane counts them only once.
func readCallLogs(dir string, logger *slog.Logger) (batches []fleet.UsageBatch, ids map[string]bool) {
	ids = map[string]bool{}
	entries, _ := os.ReadDir(dir) // The folder does not exist until a file is written.
	for _, entry := range entries {
		if filepath.Ext(entry.Name()) != callLogSuffix {
			continue
		}
		path := filepath.Join(dir, entry.Name())
		var first fleet.UsageBatch
		sums := map[fleet.UsageKey]fleet.UsageCounts{}
		_, err := journal.Open(path, callLogHeader, func(frame journal.Frame) bool {
			if first.Source == "" {
				return json.Unmarshal(frame.Records, &first) == nil
			}
			var call fleet.Usage
			if json.Unmarshal(frame.Records, &call) != nil {
				return false
			}
			if call.Call != "" {
				ids[call.Call] = true
			}
			sums[call.UsageKey] = sums[call.UsageKey].Plus(call.UsageCounts)
			return true
		})
		if err != nil {
			logger.Warn("usage_unreadable", "file", path, "error", err)
		}
		batches = append(batches, splitIntoBatches(first, sums)...)
	}
	return batches, ids
}
