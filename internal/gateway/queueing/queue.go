package queueing

import (
	"cmp"
	"context"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/gateway/upstream"
	"github.com/weirhq/weir/internal/limit/pace"
	"github.com/weirhq/weir/internal/queue/jobs"
)

// longestDelivery bounds one attempt. It is only a last resort, since the route's own timeouts come
// first.
const longestDelivery = 24 * time.Hour

// Queue is a route's queue, which outlasts reloads and even the route. It is safe for concurrent
// use.
type Queue struct {
	*jobs.Queue
	manager *Manager
	// name is the route's name.
	name string
	// target is the current destination of the jobs. It is nil until direct has been called.
	target atomic.Pointer[target]
	// These keep a flood of refused requests, worker errors or dead jobs from flooding the log.
	refusals       event.Health
	faults, deaths throttle

	// survey is what the broker has stored about the queue of a removed route. It is nil until that
	// has been read, and while the route exists.
	survey atomic.Pointer[jobs.Survey]
	// matched is set on the queue of a removed route. It names a current route with a queue that
	// one of the remaining jobs matches.
	matched atomic.Pointer[string]
	// isStranded is true if the last job that was tried had no upstream.
	isStranded atomic.Bool

	// The manager's lock guards this field and those below.
	settings jobs.Settings
	// lastOrigin is the route's upstream as this node last had it, or nil if it never had the
	// route.
	lastOrigin *upstream.Upstream
	// rebuiltOrigin is the removed route's upstream as rebuilt from the description stored with the
	// queue, or nil.
	rebuiltOrigin *upstream.Upstream
	worker        workerSettings
	stopWorker    context.CancelFunc
	workers       sync.WaitGroup
}

// workerSettings are what a worker cannot change while it runs. The zero value means no worker.
type workerSettings struct {
	config.Pace
	// paceOf names the route whose rate and concurrency the worker counts against.
	paceOf string
}

func openQueue(m *Manager, route string, settings jobs.Settings) *Queue {
	name := slog.String(event.RouteKey, route)
	q := &Queue{manager: m, name: route, settings: settings, stopWorker: func() {}}
	q.refusals = event.Health{
		Events:    m.events,
		Failing:   event.QueueRefusing,
		Recovered: event.QueueAccepting,
		Subject:   []slog.Attr{name},
	}
	q.Queue = jobs.Open(m.broker, namePrefix+route, settings, func(err error) {
		if err != nil {
			m.events.Emit(slog.LevelError, event.QueueFailing, name, slog.Any("error", err))
		} else {
			m.events.Emit(slog.LevelInfo, event.QueueRecovered, name)
		}
	})
	return q
}

// direct updates the queue's settings, destination and worker to match t. The manager's lock must
// be held.
func (q *Queue) direct(t *Table) {
	before := q.target.Load()
	if before != nil && before.table != t {
		q.matched.Store(nil)
		q.isStranded.Store(false)
	}
	switch {
	case t.Queue(q.name) != q:
		q.directRetired(t)
	case before == nil || before.table != t:
		q.directLive(t, t.routes.Route(q.name))
	}
}

func (q *Queue) directLive(t *Table, r *routing.Route) {
	q.settings = settingsOf(r)
	q.lastOrigin = r.Origin
	q.Configure(q.settings)
	q.survey.Store(nil)
	q.target.Store(&target{table: t, route: r, settings: r.Queue, checksJobs: true})
	q.setWorker(workerSettings{r.Queue.Pace, r.Name})
}

func (q *Queue) directRetired(t *Table) {
	q.settings.IsRetired = true
	q.Configure(q.settings)
	label := q.settings.Label
	// A node that had the route until now goes on delivering before it has asked the broker whether
	// another node does.
	deliversHere := q.lastOrigin != nil
	if survey := q.survey.Load(); survey != nil {
		// The broker's label is preferred, since a node that still has the route may have updated
		// it.
		label = cmp.Or(survey.Label, label)
		deliversHere = !survey.IsServed
	}
	to := q.retiredTarget(t, label)
	q.target.Store(to)
	switch {
	case !deliversHere:
		q.setWorker(workerSettings{})
	case to.successor != nil:
		q.setWorker(workerSettings{to.settings.Pace, to.successor.Name})
	default:
		q.setWorker(workerSettings{to.settings.Pace, q.name})
	}
}

// setWorker replaces the queue's worker if its settings have changed. The old worker and the new
// one share their counters, so the pace holds while they overlap.
func (q *Queue) setWorker(next workerSettings) {
	m := q.manager
	if m.options.AcceptOnly || q.worker == next {
		return
	}
	q.stopWorker()
	q.worker = next
	if next == (workerSettings{}) {
		return
	}
	var ctx context.Context
	ctx, q.stopWorker = context.WithCancel(m.life)
	options := jobs.WorkOptions{
		Concurrency: next.Concurrency,
		NewPacer: func(_ string, concurrency int) (jobs.Pacer, error) {
			return pace.New(pace.Options{
				Queue:       namePrefix + next.paceOf,
				Rate:        next.Rate,
				Concurrency: concurrency,
				Store:       m.options.Store,
				Nodes:       m.options.Nodes,
			})
		},
		Attempts:   next.Attempts,
		Backoff:    next.Backoff,
		MaxBackoff: next.MaxBackoff,
		Timeout:    longestDelivery,
		IsBlocked:  func() bool { return q.target.Load().blockedBy() != "" },
		OnError:    q.logFault,
		OnDead:     q.logDeath,
		Handle: func(ctx context.Context, batch []jobs.Job) []jobs.Outcome {
			return []jobs.Outcome{q.deliver(ctx, batch[0])}
		},
	}
	q.workers.Go(func() {
		if err := q.Work(ctx, options); err != nil {
			q.logFault(err)
		}
	})
}

func (q *Queue) logFault(err error) {
	q.faults.add(func(int64) {
		name := slog.String(event.RouteKey, q.name)
		q.manager.events.Emit(slog.LevelWarn, event.QueueWarning, name, slog.Any("error", err))
	})
}

func (q *Queue) logDeath(job jobs.Status) {
	q.deaths.add(func(count int64) {
		q.manager.events.Emit(
			slog.LevelError,
			event.JobsDead,
			slog.String(event.RouteKey, q.name),
			slog.Int64("jobs", count),
			slog.String("reason", job.Reason),
			slog.String("error", job.Fault),
		)
	})
}
