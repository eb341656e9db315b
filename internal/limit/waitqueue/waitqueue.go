// Package waitqueue keeps the callers that wait for a counter in a FIFO queue. Only the caller at
// the head of a queue retries the store, so callers are admitted in order, and waiting costs the
// store little.
package waitqueue

import (
	"context"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/limit/store"
)

// maxWaiting is the most callers that wait at once, in all queues together.
const maxWaiting = 10_000

// Set has one FIFO queue for each counter that callers wait for. It is safe for concurrent use.
type Set struct {
	mu      sync.Mutex
	queues  map[store.Counter]*queue
	waiting int

	closed    chan struct{}
	closeOnce sync.Once
}

type queue struct {
	// head has a buffer of one. The caller whose value is in the buffer is at the head of the
	// queue. The other callers block in sending, and a channel serves its senders in order.
	head    chan struct{}
	members int
}

// NewSet returns a set with no queues.
func NewSet() *Set {
	return &Set{queues: map[store.Counter]*queue{}, closed: make(chan struct{})}
}

// Result says how a call to Wait ended.
type Result uint8

const (
	// Served means that the caller reached the head of the queue, and its function has run.
	Served Result = iota
	// Full means that too many callers were already waiting, so the caller did not wait.
	Full
	// TimedOut means that the deadline passed, or that the set was closed.
	TimedOut
	// Canceled means that the context ended.
	Canceled
)

// Wait joins the counter's queue, and blocks until the caller is at its head. It then calls atHead,
// and leaves the queue when atHead returns. With any result but Served, atHead was not called.
func (s *Set) Wait(ctx context.Context, counter store.Counter, deadline time.Time, atHead func()) Result {
	q := s.join(counter)
	if q == nil {
		return Full
	}
	defer s.leave(counter, q)
	expired := time.NewTimer(time.Until(deadline))
	defer expired.Stop()
	select {
	case q.head <- struct{}{}:
		defer func() { <-q.head }()
		atHead()
		return Served
	case <-expired.C:
		return TimedOut
	case <-s.closed:
		return TimedOut
	case <-ctx.Done():
		return Canceled
	}
}

// join returns the counter's queue with one more member, or nil if too many callers are waiting.
func (s *Set) join(counter store.Counter) *queue {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.waiting >= maxWaiting {
		return nil
	}
	q := s.queues[counter]
	if q == nil {
		q = &queue{head: make(chan struct{}, 1)}
		s.queues[counter] = q
	}
	q.members++
	s.waiting++
	return q
}

func (s *Set) leave(counter store.Counter, q *queue) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.waiting--
	q.members--
	if q.members == 0 {
		delete(s.queues, counter)
	}
}

// Sleep blocks for d, or until the context ends or the set is closed. It reports whether the whole
// time passed.
func (s *Set) Sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-s.closed:
	case <-ctx.Done():
	}
	return false
}

// Len returns how many counters have callers waiting for them.
func (s *Set) Len() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	return len(s.queues)
}

// Close wakes every caller in Wait or Sleep, and keeps later callers from blocking there. It may
// be called more than once.
func (s *Set) Close() { s.closeOnce.Do(func() { close(s.closed) }) }
