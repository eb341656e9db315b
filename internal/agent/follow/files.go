package follow

import (
	"encoding/json"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"github.com/weirhq/weir/internal/base/atomicfile"
)

// readEach gives what a folder's files have, in the order of their names.
func readEach[T any](dir string, logger *slog.Logger, complaint string, pathOf func(T) string) (all []T) {
	entries, _ := os.ReadDir(dir) // there is none before the first file
	for _, entry := range entries {
		var value T
		path := filepath.Join(dir, entry.Name())
		if content, err := os.ReadFile(
			path,
		); err == nil && json.Unmarshal(content, &value) == nil &&
			pathOf(value) == path {
			all = append(all, value)
		} else if filepath.Ext(
			path,
		) == ".json" {
			logger.Warn(complaint, "file", path)
		}
	}
	return all
}

// outbox keeps a file for each thing that waits to be delivered. What it cannot write stays in
// memory until retry succeeds. It is safe for concurrent use.
type outbox struct {
	onError func(error)

	mu      sync.Mutex
	unsaved map[string]any
	// isOpen is false until the node has started, so that a start that fails leaves no file.
	isOpen bool
}

func newOutbox(onError func(error)) *outbox {
	return &outbox{onError: onError, unsaved: map[string]any{}}
}

// save reports whether the file has been written.
func (o *outbox) save(path string, value any) bool {
	o.mu.Lock()
	defer o.mu.Unlock()
	o.unsaved[path] = value
	return o.isOpen && o.write(path)
}

// open writes what has come so far, and from then on each thing as it comes.
func (o *outbox) open() {
	o.mu.Lock()
	o.isOpen = true
	o.mu.Unlock()
	o.retry()
}

// retry stops at the first file that still cannot be written.
func (o *outbox) retry() {
	o.mu.Lock()
	defer o.mu.Unlock()
	for path := range o.unsaved {
		if !o.isOpen || !o.write(path) {
			return
		}
	}
}

func (o *outbox) write(path string) bool {
	content, _ := json.Marshal(o.unsaved[path]) // these types always encode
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
	_ = os.Remove(path) // one that stays is sent again, and taken once
}
