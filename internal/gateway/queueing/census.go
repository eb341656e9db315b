package queueing

import (
	"context"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/queue/jobs"
)

const (
	// listEvery is how often the broker is asked for its queues while no one waits for the list.
	listEvery = 10 * time.Second
	// censusRest is the least time between two passes of the loop that lists the broker's queues,
	// however many callers wait for one.
	censusRest = 250 * time.Millisecond
	// censusWait bounds a caller's wait for the broker's queues to be listed.
	censusWait = 5 * time.Second
)

// census is the background loop that finds the queues which the broker has and the file does not,
// and tells other nodes which queues this one delivers. One pass of the loop is called a round.
type census struct {
	manager *Manager
	// wanted wakes the loop before its next pass is due.
	wanted chan struct{}
	// hasListed is true once callers need no longer wait for a first list of the broker's queues.
	hasListed atomic.Bool
	running   sync.WaitGroup
	faults    throttle

	mu sync.Mutex
	// next is the coming pass of the loop, if a caller waits for its result, and otherwise nil.
	next *censusRound
}

type censusRound struct {
	// done is closed once err is set.
	done chan struct{}
	err  error
}

// wake asks the loop to make its next pass soon, and does not wait for it.
func (c *census) wake() {
	select {
	case c.wanted <- struct{}{}:
	default:
	}
}

// await blocks until the broker's queues have been listed anew. It fails if the listing fails, ctx
// ends or censusWait passes.
func (c *census) await(ctx context.Context) error {
	c.mu.Lock()
	if c.next == nil {
		c.next = &censusRound{done: make(chan struct{})}
	}
	round := c.next
	c.mu.Unlock()
	c.wake()
	select {
	case <-round.done:
		return round.err
	case <-ctx.Done():
		return ctx.Err()
	case <-time.After(censusWait):
		return fmt.Errorf("%w: it has yet to list its queues", jobs.ErrUnavailable)
	}
}

// takeAwaited removes and returns the pass of the loop that callers wait for, or nil. Later callers
// wait for the following pass.
func (c *census) takeAwaited() *censusRound {
	c.mu.Lock()
	defer c.mu.Unlock()
	round := c.next
	c.next = nil
	return round
}

// run periodically announces this node's queues, lists the broker's queues, and checks on those of
// removed routes. It runs from the opening of the broker until the gateway closes.
func (c *census) run() {
	life := c.manager.life
	var listed, announced time.Time
	for life.Err() == nil {
		if time.Since(announced) >= jobs.AnnounceEvery/2 {
			announced = time.Now()
			c.announce()
		}
		awaited := c.takeAwaited()
		var err error
		isListing := awaited != nil || time.Since(listed) >= listEvery
		if isListing {
			err = c.list()
		}
		c.surveyRetired()
		if isListing && err == nil {
			listed = time.Now()
			c.hasListed.Store(true)
		}
		if awaited != nil {
			awaited.err = err
			close(awaited.done)
		}
		_ = sleep.For(life, censusRest) // The loop's condition sees that life has ended.
		select {
		case <-c.wanted:
		case <-life.Done():
		case <-time.After(jobs.AnnounceEvery - censusRest):
		}
	}
}

// list opens and closes queues so that the manager has the same ones as the broker, and logs a
// failure.
func (c *census) list() error {
	m := c.manager
	err := m.syncWithBroker()
	if err == nil {
		return nil
	}
	if m.life.Err() == nil {
		c.faults.add(func(int64) { m.events.Emit(slog.LevelWarn, event.QueueWarning, slog.Any("error", err)) })
	}
	return fmt.Errorf("%w: %v", jobs.ErrUnavailable, err) //nolint:errorlint // A timeout here is not the caller's.
}

// announce tells other nodes which queues this one delivers as routes of its own.
func (c *census) announce() {
	m := c.manager
	if m.options.AcceptOnly {
		return
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, q := range m.table.Load().live {
		c.running.Go(func() {
			_ = q.Announce(m.life) // A queue logs by itself that its broker fails.
		})
	}
}

// surveyRetired reads what the broker has stored about the queues of removed routes, and then
// updates where each queue's jobs go.
func (c *census) surveyRetired() {
	m := c.manager
	var asking sync.WaitGroup
	for _, q := range m.retired() {
		asking.Go(func() { c.survey(q) })
	}
	asking.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	m.directAll()
}

// survey reads the broker's record of a removed route's queue into q.survey. The first time, it
// logs a warning if the queue has jobs and no node has its route.
func (c *census) survey(q *Queue) {
	m := c.manager
	survey, err := q.Survey(m.life)
	if err != nil {
		return
	}
	previous := q.survey.Swap(&survey)
	if previous != nil || survey.IsServed {
		return
	}
	counts, err := q.Stats(m.life)
	if err != nil || counts.Depth+counts.Dead <= 0 {
		return
	}
	const warning = "the route no longer has a queue here; " +
		"weir queue lists its jobs under its name until they have ended"
	m.events.Emit(
		slog.LevelWarn,
		event.QueueWarning,
		slog.String(event.RouteKey, q.name),
		slog.Int64("jobs", counts.Depth),
		slog.Int64("dead", counts.Dead),
		slog.String("warning", warning),
	)
}
