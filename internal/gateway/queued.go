package gateway

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/jobs"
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
	// MayHoldJobs has the broker opened even if no route has a queue, since one may have had.
	MayHoldJobs bool
}

// queuePrefix starts the name of a route's queue. Its dot keeps those apart from Go programs' queues.
const queuePrefix = "route."

// queued is a route's queue, which outlasts reloads and the route itself.
type queued struct {
	*jobs.Queue
	name string
	// target is where jobs go now. It is nil until the queue has been directed.
	target atomic.Pointer[target]
	// These keep a flood of refusals, faults or deaths from flooding the log.
	refusals       event.Health
	faults, deaths throttle

	// survey is nil until a retired queue has been surveyed.
	survey atomic.Pointer[jobs.Survey]
	// matched names a route with a queue that one of a retired queue's jobs matches.
	matched atomic.Pointer[string]
	// isStranded says that the last job that was tried had no upstream.
	isStranded atomic.Bool

	// The gateway's lock guards the rest.
	settings jobs.Settings
	// lastOrigin is nil unless this node has had the route. rebuiltOrigin was made from the route's record.
	lastOrigin, rebuiltOrigin *upstream
	work                      work
	stopWorker                context.CancelFunc
	workers                   sync.WaitGroup
}

// work is what a worker cannot change while it runs. It is zero for none.
type work struct {
	config.Pace
	// paceOf names the route whose rate and concurrency it counts against.
	paceOf string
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
	t.count = t.count + 1
	t.emit = emit
	t.mu.Unlock()
	t.flush(false)
}

func (t *throttle) flush(isLast bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.count > 0 && (isLast || time.Since(t.emitted) >= 10*time.Second) {
		t.emit(t.count)
		t.emitted = time.Now()
		t.count = 0
	}
}

// openBroker does nothing if it is open. Like the rest of this file, it needs the gateway's lock.
func (g *Gateway) openBroker() error {
	if g.broker != nil {
		return nil
	}
	if g.Queues.Open == nil {
		return errors.New("this node has no broker for a queue")
	}
	b, err := g.Queues.Open()
	if err != nil {
		return err
	}
	g.broker = b
	g.census.running.Go(g.keepCensus)
	return nil
}

// openQueue returns the queue of a route in a table that is being built.
func (g *Gateway) openQueue(t *table, r *route) (*queued, error) {
	if err := g.openBroker(); err != nil {
		return nil, err
	}
	return g.queueNamed(r.Name, t.settingsOf(r)), nil
}

// queueNamed opens the queue with those settings, unless it is open.
func (g *Gateway) queueNamed(route string, settings jobs.Settings) *queued {
	if q := (*g.queues.Load())[route]; q != nil {
		return q
	}
	name := slog.String(event.RouteKey, route)
	q := &queued{name: route, settings: settings, stopWorker: func() {}}
	q.refusals = event.Health{
		Events:    g.Events,
		Failing:   event.QueueRefusing,
		Recovered: event.QueueAccepting,
		Subject:   []slog.Attr{name},
	}
	q.Queue = jobs.Open(g.broker, queuePrefix+route, settings, func(err error) {
		if err != nil {
			g.Events.Emit(slog.LevelError, event.QueueFailing, name, slog.Any("error", err))
		} else {
			g.Events.Emit(slog.LevelInfo, event.QueueRecovered, name)
		}
	})
	queues := maps.Clone(*g.queues.Load())
	queues[route] = q
	g.queues.Store(&queues)
	return q
}

// retiredQueues returns them in the order of their names. It needs no lock.
func (g *Gateway) retiredQueues() (retired []*queued) {
	for _, q := range *g.queues.Load() {
		if to := q.target.Load(); to != nil && to.isRetired {
			retired = append(retired, q)
		}
	}
	slices.SortFunc(retired, func(a, b *queued) int { return cmp.Compare(a.name, b.name) })
	return retired
}

// directQueues gives each queue its settings, its target and its worker under the table in force.
func (g *Gateway) directQueues() {
	t := g.table.Load()
	if t.routes == nil {
		return // no file has been loaded
	}
	for _, q := range *g.queues.Load() {
		if before := q.target.Load(); before != nil && before.table != t {
			q.matched.Store(nil)
			q.isStranded.Store(false)
		}
		if r := t.route(q.name); r != nil && r.queued == q {
			g.directLive(t, r)
		} else {
			g.directRetired(t, q)
		}
	}
}

func (g *Gateway) directLive(t *table, r *route) {
	q := r.queued
	if before := q.target.Load(); before != nil && before.table == t {
		return
	}
	q.settings = t.settingsOf(r)
	q.lastOrigin = r.origin
	q.Configure(q.settings)
	q.survey.Store(nil)
	q.target.Store(&target{table: t, route: r, queue: r.Queue, checksJobs: true})
	g.setWork(q, work{r.Queue.Pace, r.Name})
}

func (g *Gateway) directRetired(t *table, q *queued) {
	q.settings.IsRetired = true
	q.Configure(q.settings)
	// A queue that this node has just served needs no survey to go on.
	label := q.settings.Label
	isDelivered := q.lastOrigin != nil
	if survey := q.survey.Load(); survey != nil {
		// A node that still has the route knows best where its jobs go.
		label = cmp.Or(survey.Label, label)
		isDelivered = !survey.IsServed
	}
	to := g.retiredTarget(t, q, label)
	q.target.Store(to)
	switch {
	case !isDelivered:
		g.setWork(q, work{})
	case to.successor != nil:
		g.setWork(q, work{to.queue.Pace, to.successor.Name})
	default:
		g.setWork(q, work{to.queue.Pace, q.name})
	}
}

// setWork replaces the queue's worker. An old one and a new one share their counters, so the pace holds between them.
func (g *Gateway) setWork(q *queued, next work) {
	if g.Queues.AcceptOnly || q.work == next {
		return
	}
	q.stopWorker()
	q.work = next
	if next == (work{}) {
		return
	}
	var ctx context.Context
	ctx, q.stopWorker = context.WithCancel(g.life)
	name := slog.String(event.RouteKey, q.name)
	options := jobs.WorkOptions{
		Rate:        next.Rate,
		Concurrency: next.Concurrency,
		PaceOf:      queuePrefix + next.paceOf,
		Store:       g.Queues.Store,
		Nodes:       g.Queues.Nodes,
		Attempts:    next.Attempts,
		Backoff:     next.Backoff,
		MaxBackoff:  next.MaxBackoff,
		Timeout:     longestDelivery,
		IsBlocked:   func() bool { return q.target.Load().blockedBy() != "" },
		OnError:     func(err error) { g.warnOfQueue(q, err) },
		OnDead: func(s jobs.Status) {
			q.deaths.add(func(count int64) {
				g.Events.Emit(
					slog.LevelError,
					event.JobsDead,
					name,
					slog.Int64("jobs", count),
					slog.String("reason", s.Reason),
					slog.String("error", s.Fault),
				)
			})
		},
		Handle: func(ctx context.Context, batch []jobs.Job) []jobs.Outcome {
			return []jobs.Outcome{g.deliver(ctx, q, batch[0])}
		},
	}
	q.workers.Go(func() {
		if err := q.Work(ctx, options); err != nil {
			g.warnOfQueue(q, err)
		}
	})
}

// warnOfQueue needs no lock.
func (g *Gateway) warnOfQueue(q *queued, err error) {
	q.faults.add(func(int64) {
		g.Events.Emit(slog.LevelWarn, event.QueueWarning, slog.String(event.RouteKey, q.name), slog.Any("error", err))
	})
}

// closeQueue lets the deliveries in progress end, and does not wait for them.
func (g *Gateway) closeQueue(q *queued) {
	queues := maps.Clone(*g.queues.Load())
	delete(queues, q.name)
	g.queues.Store(&queues)
	q.stopWorker()
	rebuilt := q.rebuiltOrigin
	g.closing.Go(func() {
		q.workers.Wait()
		q.deaths.flush(true)
		q.Close()
		if rebuilt != nil {
			rebuilt.transport.CloseIdleConnections()
		}
	})
}
