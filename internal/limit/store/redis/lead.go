package redis

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/redis/rueidis"

	"github.com/weirhq/weir/internal/base/redisconn"
)

// A batch that is sent while no other is in flight has the route's direct connection to itself. A
// caller that finds the route idle leads its batch: it makes the call in its own goroutine, so that no
// other goroutine has to wake. Whenever that takes more than one call and its timely reply, a
// background goroutine takes over.

// directPause is the least time between two attempts to make a route's direct connection.
const directPause = time.Second

// directLine is a route's direct connection, with what is needed to use it. Apart from the atomic
// fields, only the goroutine that sends a batch with isOnly set may use it.
type directLine struct {
	conn atomic.Pointer[direct]
	// sender sends the batches that callers lead.
	sender sender
	// dialledAt is when the last attempt to connect began, and isDialling says that it has not ended.
	dialledAt  time.Time
	isDialling atomic.Bool
}

// leadBatch sends a batch for the caller that began it. It returns once the batch is complete or ctx
// has ended, or earlier if it leaves the batch to the background.
func (r *route) leadBatch(ctx context.Context, b *batch) {
	rest := r.tryDirect(ctx, &r.line.sender, b)
	if rest == nil {
		r.finishAside(b)
		return
	}
	r.store.running.Go(func() {
		rest()
		r.finishAside(b)
	})
}

// tryDirect sends a batch that is the only one in flight on the direct connection, and completes it.
// It blocks until the batch times out or ctx ends at the longest. If it has not completed the batch,
// it returns a function that does so, which may block for longer.
func (r *route) tryDirect(ctx context.Context, s *sender, b *batch) (rest func()) {
	d := r.directFor(b)
	if d == nil {
		return func() { r.sendByClient(s, b) }
	}
	at := r.store.clocks()
	e := s.encoder(0)
	e.encode(b, b.lanes, r.store.lanes[b.lanes.first()].keeper, at)
	if !d.prepare(e) {
		return func() { r.sendByClient(s, b) }
	}

	calls := r.calls.Load()
	b.direct.Store(d)
	if b.completed.Load() {
		d.interrupt()
	}
	if ctx.Done() != nil {
		defer context.AfterFunc(ctx, d.interrupt)()
	}
	reply, err := d.exchange()
	b.direct.Store(nil)
	if errors.Is(err, errInterrupted) {
		return func() {
			reply, err := d.finishReceiving(calls)
			if !r.takeDirectReply(s, b, at, reply, err) {
				r.sendByClient(s, b)
			}
		}
	}
	if !r.takeDirectReply(s, b, at, reply, err) {
		return func() { r.sendByClient(s, b) }
	}
	return nil
}

// takeDirectReply completes a batch from the reply on the direct connection. It reports false if the
// batch charged nothing, and must be sent through the Redis client instead, which knows how to deal
// with the cause.
func (r *route) takeDirectReply(s *sender, b *batch, at clocks, reply []byte, err error) bool {
	if err != nil {
		refused, _ := errors.AsType[serverError](err)
		code := redisconn.CodeOf(string(refused))
		if code != "NOSCRIPT" {
			r.dropDirect()
		}
		if code == "NOSCRIPT" || code == "NOTLOCAL" || code == "MOVED" || code == "ASK" || redisconn.IsTransient(code) {
			return false
		}
		r.primary.Store(nil)
	}
	if errors.Is(s.takeReply(b, s.encoder(0), at, reply, err), errClockMissed) {
		return false
	}
	r.conclude(b)
	return true
}

// directFor returns the direct connection if the batch can be one call on it, and otherwise nil. It
// never blocks, but may start to connect in the background.
func (r *route) directFor(b *batch) *direct {
	client := r.store.connection.current.Load()
	if client == nil {
		return nil
	}
	p := r.primary.Load()
	isCluster := (*client).Mode() == rueidis.ClientModeCluster
	if isCluster && (p == nil || b.lanes&^p.lanes != 0) || b.lanes.hasSeveral() && (!isCluster || b.narrow != 0) {
		return nil
	}
	address := r.store.connection.soleAddress(*client)
	if isCluster {
		address = p.address
	}
	d := r.line.conn.Load()
	if d != nil && d.address == address && d.dials == r.store.connection.dials.Load() && d.isOpen() {
		return d
	}
	r.dropDirect()
	if time.Since(r.line.dialledAt) >= directPause && r.line.isDialling.CompareAndSwap(false, true) {
		r.line.dialledAt = time.Now()
		r.store.running.Go(func() { r.dialDirect(address) })
	}
	return nil
}

// dialDirect makes the route's direct connection. If that fails, calls go on through the Redis
// client, which reports the cause if it has the same trouble.
func (r *route) dialDirect(address string) {
	defer r.line.isDialling.Store(false)
	ctx, cancel := context.WithTimeout(r.store.stopped, redisconn.StuckAfter)
	defer cancel()
	if d, err := r.store.connection.dialDirect(ctx, address); err == nil {
		r.line.conn.Store(d)
	}
}

// dropDirect closes the direct connection, if there is one. Any goroutine may call it.
func (r *route) dropDirect() {
	if d := r.line.conn.Swap(nil); d != nil {
		d.close()
	}
}
