// Package watch serves the long polls with which nodes follow the control plane. watch.go holds a
// poll until there is a change, and changes.go reads what a node lacks.
package watch

import (
	"context"
	"fmt"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/state"
)

// maxWait is the longest that one poll is held.
const maxWait = 30 * time.Second

// ReadFunc runs do in a read-only transaction.
type ReadFunc func(ctx context.Context, do func(*state.Tx) error) error

// Hub holds the nodes' polls, and wakes them when the revision changes. It is safe for concurrent
// use.
type Hub struct {
	read ReadFunc
	// reads lets the polls that one change wakes share one transaction.
	reads    singleflight.Group
	releases releaseCache

	mu       sync.Mutex
	epoch    string
	revision int64
	// changed is closed and replaced whenever epoch or revision changes.
	changed chan struct{}

	// ended is closed by EndWaits.
	ended   chan struct{}
	endOnce sync.Once
}

// NewHub returns a Hub that reads the database through read.
func NewHub(read ReadFunc) *Hub {
	return &Hub{read: read, changed: make(chan struct{}), ended: make(chan struct{})}
}

// Publish gives the Hub the control plane's latest state. If its epoch or revision is new, the
// waiting polls wake.
func (h *Hub) Publish(head *state.Head) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.epoch != head.Epoch || h.revision != head.Revision {
		close(h.changed)
		h.epoch = head.Epoch
		h.revision = head.Revision
		h.changed = make(chan struct{})
	}
}

// Revision returns the revision that was last published.
func (h *Hub) Revision() int64 {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.revision
}

// EndWaits makes every poll, now and later, return without waiting for a change.
func (h *Hub) EndWaits() { h.endOnce.Do(func() { close(h.ended) }) }

// nextChange returns a channel that is closed at the next change.
func (h *Hub) nextChange() <-chan struct{} {
	h.mu.Lock()
	defer h.mu.Unlock()
	return h.changed
}

// Watch returns what has changed since the state that a node already has, which c identifies. If
// nothing has, it blocks until something does, until c.Wait or maxWait is over, or until EndWaits
// is called or ctx ends.
func (h *Hub) Watch(ctx context.Context, c fleet.Cursor) (fleet.State, error) {
	timer := time.NewTimer(time.Duration(min(c.Wait, maxWait.Milliseconds())) * time.Millisecond)
	defer timer.Stop()
	read := h.readChanges
	for {
		changed := h.nextChange()
		s, err := read(ctx, c)
		if err != nil || s.Release != nil || s.Revision != c.Revision {
			return s, err
		}
		select {
		case <-changed:
			read = h.readChangesShared
		case <-timer.C:
			return s, nil
		case <-h.ended:
			return s, nil
		case <-ctx.Done():
			return s, ctx.Err()
		}
	}
}

func (h *Hub) readChanges(ctx context.Context, c fleet.Cursor) (s fleet.State, err error) {
	err = h.read(ctx, func(tx *state.Tx) error {
		s = changesSince(tx, c, &h.releases)
		return nil
	})
	return s, err
}

// readChangesShared is readChanges, but the polls with the same cursor share one read.
func (h *Hub) readChangesShared(ctx context.Context, c fleet.Cursor) (fleet.State, error) {
	key := fmt.Sprint(h.nextChange(), c.Epoch, c.Revision, c.NeedsRelease, c.HasFile)
	s, err, _ := h.reads.Do(key, func() (any, error) {
		// The read must go on for the other polls, even if the first is cancelled.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), db.LockTimeout)
		defer cancel()
		return h.readChanges(ctx, c)
	})
	return s.(fleet.State), err
}
