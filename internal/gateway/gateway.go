// Package gateway is a reverse proxy for any HTTP backend. A request meets the
// limits, the queue or the cache, the breaker and the upstream, and on a failure the ladder.
package gateway

import (
	"context"
	"log"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/cache/redistier"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/limit/reload"
	"github.com/weirhq/weir/internal/llm"
	"github.com/weirhq/weir/internal/queue/broker"
)

// Options configure a Gateway.
type Options struct {
	Policy  *reload.Policy
	Dialect wire.Dialect
	Events  *event.Sink
	Logger  *slog.Logger
	// Redis has no URL for caches that are in memory alone. It is opened when the first needs it.
	Redis redistier.Options
	// DataDir keeps failed deletes and unsettled calls to models through a restart. It may be empty.
	DataDir string
	Queues  Queues
	Watchers
}

// Gateway is safe for concurrent use.
type Gateway struct {
	Options
	table                atomic.Pointer[table]
	redis                atomic.Pointer[redistier.Tier]
	buffers, evaluations sync.Pool
	journalWarning       sync.Once
	proxyLog             *log.Logger
	tokenizer            func() *llm.Tokenizer
	// unsettled counts the tickets that wait for the store.
	unsettled atomic.Int32
	// arriving is the sum of every intake.
	arriving atomic.Int64
	models   modelMemory
	pending  pendingCalls
	// serving also counts the WebSockets, which a server's shutdown does not wait for.
	serving sync.WaitGroup

	mu     sync.Mutex
	forces []fleet.Force
	// broker is nil until it is needed. closing has the queues that are on their way out.
	broker broker.Broker
	// queues has every open one by its route's name. The map is replaced under mu, and never changed.
	queues  atomic.Pointer[map[string]*queued]
	census  census
	closing sync.WaitGroup
	polls   atomic.Int32

	life    context.Context
	stop    context.CancelFunc
	running sync.WaitGroup
}

// New gives a gateway that must be loaded before it serves. Close it when done.
func New(options Options) *Gateway {
	g := &Gateway{
		Options:   options,
		proxyLog:  slog.NewLogLogger(options.Logger.Handler(), slog.LevelDebug),
		tokenizer: sync.OnceValue(llm.NewTokenizer),
	}
	g.table.Store(&table{Config: &config.Config{}})
	g.queues.Store(&map[string]*queued{})
	g.census.wanted = make(chan struct{}, 1)
	g.life, g.stop = context.WithCancel(context.Background())
	g.running.Go(func() {
		for sleep.For(g.life, time.Second) == nil {
			for _, r := range g.table.Load().routes {
				r.endEpisode(episodeQuiet)
			}
			for _, q := range *g.queues.Load() {
				q.deaths.flush(false)
			}
		}
	})
	return g
}

// Load swaps the routes in. Requests in progress end as they began, and what has
// not changed keeps its state. After an error the old routes stay.
func (g *Gateway) Load(config *config.Config) error {
	g.mu.Lock()
	defer g.mu.Unlock()
	old := g.table.Load()
	next, err := g.build(config, old)
	if err != nil {
		g.retire(next, old)
		return err
	}
	next.force(g.forces)
	if old.routes != nil {
		g.clearUnshared(next, old)
		g.clearUnshared(old, next)
	}
	g.table.Store(next)
	g.directQueues()
	g.census.wake()
	g.retire(old, next)
	return nil
}

// clearUnshared clears the caches that only one table has, or has for other paths, since no write deletes from those meanwhile.
func (g *Gateway) clearUnshared(t, other *table) {
	for _, r := range t.cached {
		if twin := other.route(r.Name); twin == nil || twin.cache == nil || twin.Paths != r.Paths {
			g.noteJournal(r.cache.Clear(g.life))
		}
	}
}

// SetForces replaces all that operators have forced.
func (g *Gateway) SetForces(forces []fleet.Force) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.forces = forces
	g.table.Load().force(forces)
}

func (t *table) force(forces []fleet.Force) {
	routes := map[string]fleet.Force{}
	upstreams := map[string]fleet.Force{}
	for _, f := range forces {
		routes[f.Route] = f
		upstreams[f.Upstream] = f
	}
	// A state from a later release is passed over.
	left := func(f fleet.Force, state fleet.ForcedState) time.Duration {
		if f.State != state {
			return 0
		}
		return max(time.Until(f.Expires), 0)
	}
	for _, r := range t.routes {
		r.ladder.Force(left(routes[r.Name], fleet.Degraded))
	}
	for _, u := range t.upstreams {
		if open := left(upstreams[u.Name], fleet.Open); open > 0 {
			u.breaker.Force(breaker.Open, open)
		} else {
			u.breaker.Force(breaker.Closed, left(upstreams[u.Name], fleet.Closed))
		}
	}
}

// Names are those of the routes and upstreams. A nil gateway has none.
func (g *Gateway) Names() (names fleet.GatewayNames) {
	if g == nil {
		return names
	}
	t := g.table.Load()
	for _, r := range t.routes {
		names.Routes = append(names.Routes, r.Name)
	}
	for _, u := range t.upstreams {
		names.Upstreams = append(names.Upstreams, u.Name)
	}
	return names
}

// Close waits for the requests in progress, whose contexts must have ended.
func (g *Gateway) Close() {
	g.stop()
	g.serving.Wait()
	g.census.running.Wait()
	g.mu.Lock()
	defer g.mu.Unlock()
	g.running.Wait()
	g.pending.close()
	// A delivery that ends still deletes from the caches.
	for _, q := range *g.queues.Load() {
		g.closeQueue(q)
	}
	g.closing.Wait()
	g.retire(g.table.Load(), &table{})
	if g.broker != nil {
		g.broker.Close()
	}
	if redis := g.redis.Load(); redis != nil {
		redis.Close()
	}
}
