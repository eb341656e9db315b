package gateway

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/broker"
	"github.com/weirhq/weir/internal/event"
	"github.com/weirhq/weir/internal/gatewayfile"
	"github.com/weirhq/weir/internal/jobs"
	"github.com/weirhq/weir/internal/store"
)

// Queues configure those of a gateway.
type Queues struct {
	// Open is called when the first route needs a broker.
	Open func() (broker.Broker, error)
	// Store paces the workers, and may be nil. Nodes replaces its count of them.
	Store store.Store
	Nodes int
	// AcceptOnly leaves the work to other nodes.
	AcceptOnly bool
}

// queued is a route's queue, which outlasts reloads.
type queued struct {
	*jobs.Queue
	name string
	// target is where jobs go now.
	target atomic.Pointer[target]
	// These keep a flood of refusals, faults or deaths from flooding the log.
	refusals       event.Health
	faults, deaths throttle

	// The gateway's lock guards pace and stopWorker.
	pace       gatewayfile.Pace
	stopWorker context.CancelFunc
	workers    sync.WaitGroup
}

type target struct {
	table *table
	route *route
}

// throttle emits at most one event in ten seconds: the latest, with the count of those that it stands for.
type throttle struct {
	mu      sync.Mutex
	emitted time.Time
	count   int64
	emit    func(count int64)
}

func (t *throttle) add(emit func(count int64)) {
	t.mu.Lock()
	t.count, t.emit = t.count+1, emit
	t.mu.Unlock()
	t.flush(false)
}

func (t *throttle) flush(isLast bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.count > 0 && (isLast || time.Since(t.emitted) >= 10*time.Second) {
		t.emit(t.count)
		t.emitted, t.count = time.Now(), 0
	}
}

func (g *Gateway) openQueue(r *route) (q *queued, err error) {
	if g.broker == nil {
		if g.Queues.Open == nil {
			return nil, errors.New("this node has no broker for a queue")
		}
		b, err := g.Queues.Open()
		if err != nil {
			return nil, err
		}
		g.broker = b
	}
	name := slog.String(event.RouteKey, r.Name)
	q = &queued{name: r.Name, stopWorker: func() {}}
	q.refusals = event.Health{Events: g.Events, Failing: event.QueueRefusing, Recovered: event.QueueAccepting, Subject: []slog.Attr{name}}
	// The dot keeps a route's name from those of Go programs' queues.
	q.Queue = jobs.Open(g.broker, "route."+r.Name, r.Queue.Settings, func(err error) {
		if err != nil {
			g.Events.Emit(slog.LevelError, event.QueueFailing, name, slog.Any("error", err))
		} else {
			g.Events.Emit(slog.LevelInfo, event.QueueRecovered, name)
		}
	})
	return q, nil
}

// adopt comes after the table is in force. An old worker and a new one share their counters, so the pace holds between them.
func (g *Gateway) adopt(t *table, r *route) {
	q, pace := r.queued, r.Queue.Pace
	q.Configure(r.Queue.Settings)
	if q.target.Store(&target{t, r}); g.Queues.AcceptOnly || q.pace == pace {
		return
	}
	q.stopWorker()
	var ctx context.Context
	q.pace = pace
	ctx, q.stopWorker = context.WithCancel(g.life)
	name := slog.String(event.RouteKey, r.Name)
	warn := func(err error) {
		q.faults.add(func(int64) { g.Events.Emit(slog.LevelWarn, event.QueueWarning, name, slog.Any("error", err)) })
	}
	options := jobs.WorkOptions{
		Rate: pace.Rate, Concurrency: pace.Concurrency, Store: g.Queues.Store, Nodes: g.Queues.Nodes,
		Attempts: pace.Attempts, Backoff: pace.Backoff, MaxBackoff: pace.MaxBackoff, Timeout: longestDelivery,
		IsBlocked: func() bool { return q.target.Load().route.blockedBy() != "" }, OnError: warn,
		OnDead: func(s jobs.Status) {
			q.deaths.add(func(count int64) {
				g.Events.Emit(slog.LevelError, event.JobsDead, name, slog.Int64("jobs", count), slog.String("reason", s.Reason), slog.String("error", s.Fault))
			})
		},
		Handle: func(ctx context.Context, batch []jobs.Job) []jobs.Outcome {
			return []jobs.Outcome{g.deliver(ctx, q.target.Load(), batch[0])}
		},
	}
	q.workers.Go(func() {
		if err := q.Work(ctx, options); err != nil {
			warn(err)
		}
	})
}

// blockedBy says why this node sends the upstream no job, or is empty.
func (r *route) blockedBy() string {
	switch {
	case r.ladder.Forced():
		return "forced"
	case r.origin.breaker.RetryAfter() > 0:
		return "breaker_open"
	}
	return ""
}

// closeQueue lets the deliveries in progress end, without holding up a reload.
func (g *Gateway) closeQueue(q *queued) {
	q.stopWorker()
	g.closing.Go(func() {
		q.workers.Wait()
		if q.deaths.flush(true); g.life.Err() == nil && q.target.Load() != nil {
			if stats, err := q.Stats(g.life); err == nil && stats.Depth+stats.Dead > 0 {
				g.Events.Emit(slog.LevelWarn, event.QueueWarning, slog.String(event.RouteKey, q.name), slog.Int64("jobs", stats.Depth), slog.Int64("dead", stats.Dead),
					slog.String("error", "the route no longer has a queue here; its jobs stay in the broker until a route of that name has one"))
			}
		}
		q.Close()
	})
}
