package gateway

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/queue/jobs"
)

const (
	// listEvery is how often the broker is asked for its queues, unless someone waits for that.
	listEvery = 10 * time.Second
	// censusRest is the least time between two rounds, however many wait for one.
	censusRest = 250 * time.Millisecond
	// censusWait bounds the wait for a round.
	censusWait = 5 * time.Second
)

// census finds the queues that the broker has and the file does not. It runs in rounds.
type census struct {
	// wanted starts a round early.
	wanted chan struct{}
	// hasListed says that a round has ended while the broker was up.
	hasListed atomic.Bool
	running   sync.WaitGroup
	faults    throttle

	mu sync.Mutex
	// next is the round that callers wait for, or nil if none does.
	next *censusRound
}

type censusRound struct {
	// done is closed once err is set.
	done chan struct{}
	err  error
}

func (c *census) wake() {
	select {
	case c.wanted <- struct{}{}:
	default:
	}
}

// await waits for a round that lists the queues after the call.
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

func (c *census) takeNext() *censusRound {
	c.mu.Lock()
	defer c.mu.Unlock()
	round := c.next
	c.next = nil
	return round
}

// keepCensus runs from the opening of the broker until the gateway's end.
func (g *Gateway) keepCensus() {
	var listed, announced time.Time
	for g.life.Err() == nil {
		if time.Since(announced) >= jobs.AnnounceEvery/2 {
			announced = time.Now()
			g.announceQueues()
		}
		awaited := g.census.takeNext()
		var err error
		isListing := awaited != nil || time.Since(listed) >= listEvery
		if isListing {
			err = g.openStoredQueues()
		}
		g.surveyQueues()
		if isListing && err == nil {
			listed = time.Now()
			g.census.hasListed.Store(true)
		}
		if awaited != nil {
			awaited.err = err
			close(awaited.done)
		}
		_ = sleep.For(g.life, censusRest) // the loop sees the end
		select {
		case <-g.census.wanted:
		case <-g.life.Done():
		case <-time.After(jobs.AnnounceEvery - censusRest):
		}
	}
}

// openStoredQueues opens those that are new to this node, and closes retired ones that have been deleted.
func (g *Gateway) openStoredQueues() error {
	// A load that is in progress ends first, so that its queues are not taken for retired.
	g.mu.Lock()
	retired := g.retiredQueues()
	g.mu.Unlock()
	stored, err := jobs.List(g.life, g.broker, queuePrefix)
	if err != nil {
		if g.life.Err() == nil {
			g.census.faults.add(
				func(int64) { g.Events.Emit(slog.LevelWarn, event.QueueWarning, slog.Any("error", err)) },
			)
		}
		return fmt.Errorf("%w: %v", jobs.ErrUnavailable, err) //nolint:errorlint // a timeout here is not the caller's
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for name, settings := range stored {
		g.queueNamed(strings.TrimPrefix(name, queuePrefix), settings)
	}
	for _, q := range retired {
		if _, exists := stored[queuePrefix+q.name]; !exists && q.target.Load().isRetired {
			g.closeQueue(q)
		}
	}
	g.directQueues()
	return nil
}

// announceQueues tells other nodes which queues this one delivers as routes of its own.
func (g *Gateway) announceQueues() {
	if g.Queues.AcceptOnly {
		return
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, r := range g.table.Load().queued {
		g.census.running.Go(func() {
			_ = r.queued.Announce(g.life) // a queue reports by itself that its broker fails
		})
	}
}

// surveyQueues reads what is stored about the retired queues, and directs them by that.
func (g *Gateway) surveyQueues() {
	var asking sync.WaitGroup
	for _, q := range g.retiredQueues() {
		asking.Go(func() { g.surveyQueue(q) })
	}
	asking.Wait()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.directQueues()
}

func (g *Gateway) surveyQueue(q *queued) {
	survey, err := q.Survey(g.life)
	if err != nil {
		return
	}
	if q.survey.Swap(&survey) != nil || survey.IsServed {
		return
	}
	if stats, err := q.Stats(g.life); err == nil && stats.Depth+stats.Dead > 0 {
		g.Events.Emit(
			slog.LevelWarn,
			event.QueueWarning,
			slog.String(event.RouteKey, q.name),
			slog.Int64("jobs", stats.Depth),
			slog.Int64("dead", stats.Dead),
			slog.String(
				"warning",
				"the route no longer has a queue here; weir queue lists its jobs under its name until they have ended",
			),
		)
	}
}

// findQueue returns a route's queue, retired or not, or ErrNoQueue.
func (g *Gateway) findQueue(ctx context.Context, name string) (*queued, error) {
	q := (*g.queues.Load())[name]
	// Another node may have made it just now.
	if q == nil && g.table.Load().queued != nil {
		if err := g.census.await(ctx); err != nil {
			return nil, err
		}
		q = (*g.queues.Load())[name]
	}
	if q == nil {
		return nil, ErrNoQueue
	}
	return q, nil
}

// findRepeat looks for a request's idempotency key in the other queues that may have taken the same
// request before its route was renamed. It returns a nil queue if none has it.
func (g *Gateway) findRepeat(ctx context.Context, r *route, once *jobs.Once) (*queued, string, error) {
	if !g.census.hasListed.Load() {
		if err := r.queued.Ready(ctx); err != nil {
			return nil, "", err
		}
		// A broker that is up and will not list its queues must not keep this one from working.
		_ = g.census.await(ctx)
		if err := ctx.Err(); err != nil {
			return nil, "", err
		}
		g.census.hasListed.Store(true)
	}
	isReused := false
	for _, q := range *g.queues.Load() {
		id, err := q.findFor(ctx, r, once)
		switch {
		case errors.Is(err, jobs.ErrKeyReused):
			isReused = true
		case !errors.Is(err, jobs.ErrNotFound):
			return q, id, err
		}
	}
	if !isReused {
		return nil, "", nil
	}
	// The route's own queue may have taken this request before the other queue was retired.
	id, err := r.queued.Find(ctx, once)
	if errors.Is(err, jobs.ErrNotFound) {
		err = jobs.ErrKeyReused
	}
	return r.queued, id, err
}

// findFor looks for a key that came to a route, if this queue may have been that route's.
func (q *queued) findFor(ctx context.Context, r *route, once *jobs.Once) (id string, err error) {
	to := q.target.Load()
	if to == nil || q == r.queued {
		return "", jobs.ErrNotFound
	}
	if !to.isRetired {
		return q.FindFormer(ctx, r.match, once)
	}
	leadsThere := func(other *route) bool { return other != nil && other.origin.Name == r.origin.Name }
	if to.route != nil && !leadsThere(to.route) && !leadsThere(to.former) {
		return "", jobs.ErrNotFound
	}
	if survey := q.survey.Load(); survey != nil && !survey.HasKeys {
		return "", jobs.ErrNotFound
	}
	id, err = q.Find(ctx, once)
	// A key holds on one route, so another route's use of it does not count.
	if errors.Is(err, jobs.ErrKeyReused) && !to.isSucceededBy(r) {
		return "", jobs.ErrNotFound
	}
	return id, err
}
