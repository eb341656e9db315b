package engine

import (
	"cmp"
	"context"
	"hash/maphash"
	"log/slog"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/base/journal"
	"github.com/weirhq/weir/internal/limit/hotkeys"
	"github.com/weirhq/weir/internal/limit/lease"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/region"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/carry"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// Options configure an Engine. Store and Policy are required.
type Options struct {
	Store  store.Store
	Policy *policy.Policy
	Events *event.Sink
	// IsGuest leaves the store's upkeep to another engine: the copies of budgets, and the reports of
	// losses and evictions. A store has those for only one engine. A guest's policy has no budgets.
	IsGuest bool
	Fleet
	// HotKeys turns on the search for each limit's heaviest keys.
	HotKeys  bool
	Observer Observer
	// DataDir, if given, keeps across restarts what the engine needs while its store is down.
	// The caller must own it. OnSaveError hears of a failed save there.
	DataDir     string
	OnSaveError func(error)
	// SaveGate, if set, holds back all saves until it is opened.
	SaveGate *journal.Gate
	// Clock replaces the wall clock, in microseconds since the epoch.
	Clock func() int64
}

// Fleet is how a node stands among others.
type Fleet struct {
	// Nodes replaces the store's count of them.
	Nodes int
	// Ramp is how long admissions are capped after an outage. Zero is not at all.
	Ramp time.Duration
	// MaxKeys caps the emergency counters.
	MaxKeys int
	Region  region.Options
}

// New returns an engine whose policy is version 1, and that has no data dir. Close it if its
// store is shared, or it is in a region.
func New(options Options) *Engine {
	options.DataDir = ""
	e, _ := Open(options) // only a data dir can fail
	return e
}

// Open is New with the data dir. If what is there cannot be read, it gives an engine that leaves
// the files alone, with the error. Close the engine in either case.
func Open(options Options) (*Engine, error) {
	e := &Engine{
		observer: options.Observer, clock: options.Clock, began: time.Now(), seed: maphash.MakeSeed(),
		node: rand.Uint32() & idMask, nodes: options.Nodes, regionName: options.Region.Name, events: options.Events,
	}
	if e.clock == nil {
		e.clock = func() int64 { return time.Now().UnixMicro() }
	}
	if e.observer != nil {
		e.issuer = e.observer.Issuer()
	}
	if options.HotKeys {
		e.hotKeys = &hotkeys.Tracker{}
	}
	e.overload = event.Health{Events: options.Events, Failing: event.Overloaded, Recovered: event.OverloadEnded}
	e.evictions.events = options.Events
	if local, ok := options.Store.(*memory.Store); ok && !options.IsGuest {
		local.OnEviction(e.evictions.add)
	}
	e.lines.ended = make(chan struct{})
	first := &Plan{Enforced: Version{options.Policy, 1}}
	e.current.Store(first)

	e.shared, _ = options.Store.(store.Shared)
	if e.shared != nil {
		e.timeout = e.shared.Timeout()
	}
	if !options.IsGuest {
		e.durable, _ = options.Store.(store.Durable)
	}
	e.carry = carry.New(options.Store, e.timeout, e.clock)
	e.store = e.carry
	if e.regionName != "" {
		e.region = region.New(e.store, cmp.Or(e.timeout, time.Second), options.Region, e.events)
		e.region.SetPolicy(options.Policy, nil, nil)
		e.store = e.region
	}
	if e.shared != nil {
		e.leases = lease.New(e.store, e.timeout, e.nodesForLeases)
		e.store = e.leases
	}
	if e.observer == nil && e.region == nil {
		e.unobserved, _ = options.Store.(*memory.Store)
	}
	var err error
	if e.shared != nil || len(options.Region.Peers) > 0 {
		err = e.openFallback(options)
		e.fallback.local.OnEviction(e.evictions.add)
	}
	e.announceTables(first, nil)
	if e.shared != nil {
		e.joinRamp(e.fallback.kept.savedInOutage)
	}
	if f := e.fallback; f != nil {
		var ctx context.Context
		ctx, f.stop = context.WithCancel(context.Background())
		f.running.Go(func() { e.keepUp(ctx) })
		f.running.Go(func() { e.keepStoreUp(ctx) })
		if trimmer, ok := options.Store.(store.Trimmer); ok {
			f.running.Go(func() { e.keepTrimmed(ctx, trimmer, options.MaxKeys) })
		}
	}
	return e, err
}

// nodesForLeases is 0 until the other nodes have made room for this one's.
func (e *Engine) nodesForLeases() int {
	if h := e.shared.Health(); h.Known || e.nodes >= max(h.Nodes, 1) {
		return max(e.nodes, h.Nodes)
	}
	return 0
}

// RegionHandler answers the other regions. It is nil for a node in none.
func (e *Engine) RegionHandler() http.Handler {
	if e.region == nil {
		return nil
	}
	return e.region
}

// Close gives the store what the node still owes it or holds of it. Call it once.
func (e *Engine) Close() {
	e.EndWaits()
	if e.trials != nil {
		e.trials.stop()
		e.trials.running.Wait()
	}
	if f := e.fallback; f != nil {
		f.stop()
		f.running.Wait()
		e.repay(context.Background())
		if !f.outage.began.IsZero() {
			e.endOutage(slog.LevelWarn, event.StoppedInOutage)
		}
		e.closeFallback()
	}
	if e.leases != nil {
		_ = e.leases.Close() // it never fails
	}
	if e.region != nil {
		_ = e.region.Close() // likewise
	}
}
