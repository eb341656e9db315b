// Package queueing puts a route's requests in a durable queue, and delivers them to the upstream at
// the route's pace.
//
// A Manager (manager.go) holds the broker and every open Queue (queue.go), and makes a Table for
// each load of the gateway file. Stage (accept.go) stores requests, with caller.go telling callers
// apart for idempotency keys. deliver.go sends the jobs, Poller (poll.go) tells callers how their
// jobs stand, and Admin (admin.go) has the operators' commands. stored.go and record.go define what
// the broker stores.
//
// A queue is retired when the file no longer has a route of its name with a queue. It takes no new
// jobs, but those that it has are still delivered. census.go finds such queues on the broker, and
// target.go and reroute.go decide where their jobs go.
package queueing

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/weirhq/weir/internal/api/gatewayapi"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/gateway/caching"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/gateway/upstream"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/queue/broker"
	"github.com/weirhq/weir/internal/queue/jobs"
)

// namePrefix starts the broker's name for a route's queue. Its dot keeps these apart from the
// queues of Go programs.
const namePrefix = "route."

// Options configure a gateway's queues.
type Options struct {
	// Open opens the broker. It is called when the first route needs one.
	Open func() (broker.Broker, error)
	// Store has the counters that pace the workers of all nodes. It may be nil.
	Store store.Store
	// Nodes, if not 0, is the number of nodes that share the pace, in place of the Store's count.
	Nodes int
	// AcceptOnly makes this node store jobs, and leave their delivery to other nodes.
	AcceptOnly bool
	// MayHoldJobs opens the broker even if no route has a queue, since jobs may remain from an
	// earlier gateway file.
	MayHoldJobs bool
}

// Caches is told of each delivery, so that it can delete the cache entries which a write outdates.
// *caching.Set implements it.
type Caches interface {
	// BeforeWrite is called before a job goes to its upstream. It may block on Redis.
	BeforeWrite(ctx context.Context, method, path string)
	// AfterWrite is called once the upstream has responded or failed. It may block on Redis.
	AfterWrite(ctx context.Context, w caching.Write)
}

// Table holds the queues of one routing table. It never changes, and is safe for concurrent use.
type Table struct {
	routes *routing.Table
	caches Caches
	// live lists the queues of the routes that are configured with one, in the order of the routes.
	live []*Queue
	// hasBroker is true if the broker is open, so that jobs may exist even if no route has a queue
	// now.
	hasBroker bool
}

// Queue returns the queue of the route with that name, or nil if the route has none.
func (t *Table) Queue(route string) *Queue {
	for _, q := range t.live {
		if q.name == route {
			return q
		}
	}
	return nil
}

// IsJobPath reports whether requests for a path belong to the Poller, and not to any route.
func (t *Table) IsJobPath(path string) bool { return t.hasBroker && strings.HasPrefix(path, jobsPath) }

// Manager holds a gateway's broker and queues, and runs their workers. It is safe for concurrent
// use.
type Manager struct {
	options   Options
	events    *event.Sink
	observers upstream.Observers
	// life ends when the gateway closes.
	life   context.Context
	census *census

	// table is the Table that the latest Load built.
	table atomic.Pointer[Table]
	// queues maps a route's name to its open queue. The map is replaced under mu, and never
	// changed.
	queues atomic.Pointer[map[string]*Queue]
	// closing counts the queues that are waiting for their last deliveries.
	closing sync.WaitGroup

	mu sync.Mutex
	// broker is nil until it is needed.
	broker broker.Broker
}

// NewManager returns a Manager that has opened nothing yet. Its workers stop when life ends. Close
// it after that.
func NewManager(life context.Context, options Options, observers upstream.Observers) *Manager {
	m := &Manager{options: options, events: observers.Events, observers: observers, life: life}
	m.census = &census{manager: m, wanted: make(chan struct{}, 1)}
	m.table.Store(&Table{routes: &routing.Table{}})
	m.queues.Store(&map[string]*Queue{})
	return m
}

// Load opens the queues of a routing table, calls install with them, and then points all workers at
// the table's routes. It holds the Manager's lock throughout, so that a queue which has just been
// opened is never mistaken for a removed route's. Load fails, before it calls install, if a route
// needs the broker and that cannot be opened. install must not call the Manager.
func (m *Manager) Load(routes *routing.Table, caches Caches, install func(*Table)) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	t := &Table{routes: routes, caches: caches}
	for _, r := range routes.Routes {
		if r.Queue == nil {
			continue
		}
		if err := m.openBroker(); err != nil {
			return fmt.Errorf("route %q: %w", r.Name, err)
		}
		t.live = append(t.live, m.open(r.Name, settingsOf(r)))
	}
	if m.options.MayHoldJobs {
		// If this fails, no route needs the broker, so the file still loads.
		if err := m.openBroker(); err != nil {
			m.events.Emit(slog.LevelError, event.QueueWarning, slog.Any("error", err))
		}
	}
	t.hasBroker = m.broker != nil
	install(t)
	m.table.Store(t)
	m.directAll()
	m.census.wake()
	return nil
}

// FlushLogs logs the dead jobs that throttling has held back for long enough. Call it about once a
// second.
func (m *Manager) FlushLogs() {
	for _, q := range *m.queues.Load() {
		q.deaths.flushIfDue()
	}
}

// CloseQueues waits for the deliveries in flight, and closes the queues. The context that was given
// to NewManager must have ended.
func (m *Manager) CloseQueues() {
	m.census.running.Wait()
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, q := range *m.queues.Load() {
		m.close(q)
	}
	m.queues.Store(&map[string]*Queue{})
	m.closing.Wait()
}

// Close calls CloseQueues if need be, and then closes the broker, which may take seconds.
func (m *Manager) Close() {
	m.CloseQueues()
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.broker != nil {
		m.broker.Close()
	}
}

// openBroker opens the broker and starts the loop that lists its queues, unless the broker is open.
// m.mu must be held.
func (m *Manager) openBroker() error {
	if m.broker != nil {
		return nil
	}
	if m.options.Open == nil {
		return errors.New("this node has no broker for a queue")
	}
	b, err := m.options.Open()
	if err != nil {
		return err
	}
	m.broker = b
	m.census.running.Go(m.census.run)
	return nil
}

// open returns a route's queue, and opens it with the given settings if need be. m.mu must be held.
func (m *Manager) open(route string, settings jobs.Settings) *Queue {
	if q := (*m.queues.Load())[route]; q != nil {
		return q
	}
	q := openQueue(m, route, settings)
	queues := maps.Clone(*m.queues.Load())
	queues[route] = q
	m.queues.Store(&queues)
	return q
}

// close forgets a queue, and closes it in the background once its deliveries in flight have ended.
// m.mu must be held.
func (m *Manager) close(q *Queue) {
	queues := maps.Clone(*m.queues.Load())
	delete(queues, q.name)
	m.queues.Store(&queues)
	q.stopWorker()
	rebuilt := q.rebuiltOrigin
	m.closing.Go(func() {
		q.workers.Wait()
		q.deaths.flush()
		q.Close()
		if rebuilt != nil {
			rebuilt.Retire(nil)
		}
	})
}

// directAll updates each queue's settings, destination and worker to match the current Table. m.mu
// must be held.
func (m *Manager) directAll() {
	t := m.table.Load()
	if t.routes.Routes == nil {
		return // No file has been loaded.
	}
	for _, q := range *m.queues.Load() {
		q.direct(t)
	}
}

// syncWithBroker opens the queues that the broker has and this node does not, and closes the queues
// of removed routes that the broker no longer has.
func (m *Manager) syncWithBroker() error {
	// The lock lets a Load in progress end first, so that its queues are not mistaken for those of
	// removed routes.
	m.mu.Lock()
	retired := m.retired()
	m.mu.Unlock()
	stored, err := jobs.List(m.life, m.broker, namePrefix)
	if err != nil {
		return err
	}
	m.mu.Lock()
	defer m.mu.Unlock()
	for name, settings := range stored {
		m.open(strings.TrimPrefix(name, namePrefix), settings)
	}
	for _, q := range retired {
		if _, exists := stored[namePrefix+q.name]; !exists && q.target.Load().isRetired {
			m.close(q)
		}
	}
	m.directAll()
	return nil
}

// retired returns the queues that no current route is configured with, sorted by name.
func (m *Manager) retired() (retired []*Queue) {
	for _, q := range *m.queues.Load() {
		if to := q.target.Load(); to != nil && to.isRetired {
			retired = append(retired, q)
		}
	}
	slices.SortFunc(retired, func(a, b *Queue) int { return cmp.Compare(a.name, b.name) })
	return retired
}

// find returns the queue of a current or removed route, or gatewayapi.ErrNoQueue. For an unknown
// name, it may wait for the broker to list its queues.
func (m *Manager) find(ctx context.Context, route string) (*Queue, error) {
	q := (*m.queues.Load())[route]
	// Another node may have made the queue just now.
	if q == nil && m.table.Load().live != nil {
		if err := m.census.await(ctx); err != nil {
			return nil, err
		}
		q = (*m.queues.Load())[route]
	}
	if q == nil {
		return nil, gatewayapi.ErrNoQueue
	}
	return q, nil
}
