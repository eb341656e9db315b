// Package pace holds all the workers of a queue to one rate and one concurrency, through counters
// in a store that they share.
//
// The rate is a leaky bucket that hands out evenly spaced start times, called turns. The
// concurrency is a limit with permits. pace.go has the Pacer that takes both, and limits.go
// defines the two limits.
package pace

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/keepalive"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

// Options configure a Pacer.
type Options struct {
	// Queue names the counters. Pacers with the same Queue and Store share their limits.
	Queue string
	// Rate is the most jobs that may start, written as in a policy, such as "2000/s". It is empty
	// for no limit.
	Rate string
	// Concurrency is the most permits that may be held at once.
	Concurrency int
	// Store holds the counters, and Close leaves it open. If it is nil, the Pacer keeps counters of
	// its own in memory.
	Store store.Store
	// Nodes, unless it is zero, replaces the store's count of nodes. While the store is down, each
	// node keeps to an equal share of the limits.
	Nodes int
}

// Pacer limits a queue's workers. It hands out turns, which are evenly spaced start times for jobs,
// and concurrency permits. It is safe for concurrent use.
type Pacer struct {
	engine   *engine.Engine
	interval time.Duration
	// ownStore is the store that New opened, or nil if the caller gave one.
	ownStore store.Store
}

// New returns a Pacer, which the caller must close. It fails only if an option is invalid.
func New(o Options) (*Pacer, error) {
	perSecond, err := CheckRate(o.Rate)
	if err != nil {
		return nil, err
	}
	limits, err := buildPolicy(o.Queue, o.Rate, o.Concurrency)
	if err != nil {
		return nil, err
	}
	p := &Pacer{}
	if perSecond > 0 {
		p.interval = time.Duration(float64(time.Second)/perSecond) + 1
	}
	if o.Store == nil {
		p.ownStore, _ = memory.Open(memory.Options{}) // Only loading a snapshot can fail.
		o.Store = p.ownStore
	}
	p.engine = engine.New(engine.Options{
		Store:   o.Store,
		Policy:  limits,
		IsGuest: true,
		Fleet:   engine.Fleet{Nodes: o.Nodes, MaxKeys: 2*o.Concurrency + 1000},
	})
	return p, nil
}

// Interval returns the time between the starts of two jobs, or zero if there is no rate.
func (p *Pacer) Interval() time.Duration { return p.interval }

// TakeTurns reserves count consecutive start times for jobs, and returns the first. If that would
// be too far off, it reserves none, and returns the zero time and how long to wait before asking
// again. It blocks for a call to the store, but does not wait until the start time.
func (p *Pacer) TakeTurns(ctx context.Context, count int) (first time.Time, retryAfter time.Duration) {
	if p.interval == 0 {
		return time.Now(), 0
	}
	call := p.newCall(forTurn, count)
	defer p.engine.Recycle(call)
	if err := p.engine.Decide(ctx, call); err != nil || !call.Decision.Allowed {
		return time.Time{}, call.Decision.RetryAfter
	}
	return time.Now().Add(call.Decision.Delay), 0
}

// TakePermit takes a permit and renews it in the background until release is called. ok is false
// if no permit is free. TakePermit and release each block for a call to the store.
func (p *Pacer) TakePermit(ctx context.Context) (release func(), ok bool) {
	call := p.newCall(forPermit, 1)
	defer p.engine.Recycle(call)
	// A call that was cancelled halfway could take a permit that no one releases.
	if err := p.engine.Decide(context.WithoutCancel(ctx), call); err != nil || !call.Decision.Allowed {
		return nil, false
	}
	finish := keepalive.Alive(context.Background(), keepalive.Of(p.engine, &call.Decision))
	return func() { finish(0) }, true
}

// newCall prepares a request for count turns or permits. The caller must recycle it.
func (p *Pacer) newCall(purpose string, count int) *engine.Call {
	call := p.engine.NewCall()
	call.Attributes = append(call.Attributes, purposeAttribute, purpose)
	call.Costs = append(call.Costs, amount.Cost{Unit: amount.Requests, Amount: amount.Decimal{Digits: int64(count)}})
	return call
}

// Close stops the Pacer's background work and waits for it. Release every permit first.
func (p *Pacer) Close() {
	p.engine.Close()
	if p.ownStore != nil {
		_ = p.ownStore.Close() // There is no snapshot to save.
	}
}
