package follow

import (
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"github.com/weirhq/weir/internal/base/atomicfile"
)

// readJSONFiles decodes the files in dir, in the order of their names. It skips a file that cannot
// be read, or whose path differs from pathOf(value). It logs complaint for each .json file that it
// skips.
func readJSONFiles[T any](dir string, logger *slog.Logger, complaint string, pathOf func(T) string) (all []T) {
	entries, _ := os.ReadDir(dir) // The folder does not exist until a file is written.
	for _, entry := range entries {
		var value T
		path := filepath.Join(dir, entry.Name())
		content, err := os.ReadFile(path)
		if err == nil && json.Unmarshal(content, &value) == nil && pathOf(value) == path {
			all = append(all, value)
		} else if filepath.Ext(path) == ".json" {
			logger.Warn(complaint, "file", path)
		}
	}
	return all
}

// outbox keeps a JSON file for each value that is waiting to be delivered. A value that cannot be
// written stays in memory until retry succeeds. An outbox is safe for concurrent use.
type outbox struct {
	onError func(error)

	mu sync.Mutex
	// unsaved holds the values that are not on disk yet, by path.
	unsaved map[string]any
	// isOpen is false until the node has started, so that a failed start leaves no files.
	isOpen bool
}

func newOutbox(onError func(error)) *outbox {
	return &outbox{onError: onError, unsaved: map[string]any{}}
}

// save writes value to path, or keeps it for a retry. It reports whether the file was written.
func (o *outbox) save(path string, value any) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.unsaved[path] = value
	return o.isOpen && o.write(path)
}

// open enables writing, and writes the values that save has been given so far.
func (o *outbox) open() {
	o.mu.Lock()
	o.isOpen = true
	o.mu.Unlock()
	o.retry()
}

// retry writes the unsaved values. It stops at the first file that still cannot be written.
func (o *outbox) retry() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for path := range o.unsaved {
		if !o.isOpen || !o.write(path) {
			return
		}
	}
}

// write writes one unsaved value, and reports whether that worked. The caller must hold o.mu.
func (o *outbox) write(path string) bool {
	content, _ := json.Marshal(o.unsaved[path]) // Events and batches always encode.
	if err := atomicfile.Write(path, content); err != nil {
		o.onError(err)
		return false
	}
	delete(o.unsaved, path)
	return true
}

func (o *outbox) remove(path string) {
	o.mu.Lock()
	defer o.mu.Unlock()
	delete(o.unsaved, path)
	_ = os.Remove(path) // A leftover file is sent again, and the control plane ignores repeats.
}
