package tiers

import (
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// maxHistoryBytes bounds the deletes that a node remembers. A key counts as its length plus
	// keyOverhead.
	maxHistoryBytes = 1 << 20
	keyOverhead     = 64
	// rememberClearFor is how long a node remembers a clear. By default, Redis takes a snapshot at
	// least this often.
	rememberClearFor = time.Hour
)

// history remembers this node's latest deletes that the shared tier has accepted. A failover or a
// restart of the tier may lose them and bring the old values back, so they are then repeated.
type history struct {
	mu      sync.Mutex
	keys    []string
	bytes   int
	cleared time.Time
}

func (h *history) recordDeletes(keys []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, key := range keys {
		// The key is cloned because it may be a substring that keeps a much larger string alive.
		h.keys = append(h.keys, strings.Clone(key))
		h.bytes += len(key) + keyOverhead
	}
	for h.bytes > maxHistoryBytes {
		h.bytes -= len(h.keys[0]) + keyOverhead
		h.keys[0] = ""
		h.keys = h.keys[1:]
	}
}

func (h *history) recordClear() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.cleared = time.Now()
}

// take returns the remembered keys, and whether there was a recent clear. It empties the history,
// since each delete is recorded again when it is repeated.
func (h *history) take() (keys []string, hasCleared bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	keys = h.keys
	hasCleared = time.Since(h.cleared) < rememberClearFor
	h.keys = nil
	h.bytes = 0
	h.cleared = time.Time{}
	slices.Sort(keys)
	return slices.Compact(keys), hasCleared
}

// Reverted adds this node's latest deletes to the set of deletes to retry, since the shared tier
// may have lost them.
func (l listener[V]) Reverted() {
	keys, hasCleared := l.history.take()
	// Journal errors are ignored: the deletes are retried from memory unless the process restarts.
	if hasCleared {
		_ = l.owed.addAll()
	} else if len(keys) > 0 {
		_ = l.owed.add(keys)
	}
}
