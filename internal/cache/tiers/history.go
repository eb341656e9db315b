package tiers

import (
	"slices"
	"strings"
	"sync"
	"time"
)

const (
	// A node remembers its latest deletes up to this size. A key counts as its length and keyOverhead.
	maxHistoryBytes = 1 << 20
	keyOverhead     = 64
	// It remembers a clearing for this long, which is the longest that Redis waits with a snapshot
	// by default.
	rememberClearingFor = time.Hour
)

// history has the deletes that the shared level has taken from this node. A failover or a restart
// may lose them and bring the old values back, so they are then made again.
type history struct {
	mu      sync.Mutex
	keys    []string
	bytes   int
	cleared time.Time
}

func (h *history) noteDeletes(keys []string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	for _, key := range keys {
		// The key may be a part of a much larger text.
		h.keys = append(h.keys, strings.Clone(key))
		h.bytes += len(key) + keyOverhead
	}
	for h.bytes > maxHistoryBytes {
		h.bytes -= len(h.keys[0]) + keyOverhead
		h.keys[0] = ""
		h.keys = h.keys[1:]
	}
}

func (h *history) noteClearing() {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.cleared = time.Now()
}

// take empties the history, since each delete comes back into it when it is made again.
func (h *history) take() (keys []string, hasCleared bool) {
	h.mu.Lock()
	defer h.mu.Unlock()
	keys, hasCleared = h.keys, time.Since(h.cleared) < rememberClearingFor
	h.keys = nil
	h.bytes = 0
	h.cleared = time.Time{}
	slices.Sort(keys)
	return slices.Compact(keys), hasCleared
}

// Reverted owes the shared level this node's latest deletes again.
func (l listener[V]) Reverted() {
	// A journal that cannot be written matters only after a restart.
	keys, hasCleared := l.history.take()
	if hasCleared {
		_ = l.debts.addAll()
	} else if len(keys) > 0 {
		_ = l.debts.add(keys)
	}
}
