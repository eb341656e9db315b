package engine

import (
	"context"
	"sync"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/store"
)

const (
	// maxWaiting callers are held at once. One more gets its denial straight away.
	maxWaiting = 10_000
	// permitPoll is how often the head of a line asks whether a permit was freed.
	permitPoll = 20 * time.Millisecond
)

// lines queue the callers that wait on each counter. Only the first in a line
// asks the store again, so turns go in order, and waiting costs the store little.
type lines struct {
	mu      sync.Mutex
	byName  map[store.Counter]*line
	waiting int

	ended chan struct{}
	end   sync.Once
}

type line struct {
	name store.Counter
	// head holds one token. Senders to a channel are served in order.
	head    chan struct{}
	members int
}

func (ls *lines) join(name store.Counter) *line {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	if ls.waiting >= maxWaiting {
		return nil
	}
	if ls.byName == nil {
		ls.byName = map[store.Counter]*line{}
	}
	l := ls.byName[name]
	if l == nil {
		l = &line{name: name, head: make(chan struct{}, 1)}
		ls.byName[name] = l
	}
	l.members++
	ls.waiting++
	return l
}

func (ls *lines) leave(l *line) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.waiting--
	l.members--
	if l.members == 0 {
		delete(ls.byName, l.name)
	}
}

// EndWaits answers the calls that are held, and holds no more.
func (e *Engine) EndWaits() { e.lines.end.Do(func() { close(e.lines.ended) }) }

// awaitTurn follows a first attempt. It charges nothing until the turn comes, so a caller that leaves
// before then costs the others nothing.
func (e *Engine) awaitTurn(ctx context.Context, c *Call, deadline time.Time) (err error) {
	for again := true; again && err == nil && c.mayPassBy(deadline); {
		again, err = e.waitInLine(ctx, c, deadline)
	}
	d := &c.Decision
	if err != nil || d.Delay == 0 || d.Delay > time.Until(deadline) {
		return err
	}
	turn := time.Now().Add(d.Delay)
	for slept := true; slept && time.Until(turn) > 0; {
		if d.Ticket == "" {
			slept = e.sleep(ctx, time.Until(turn))
			continue
		}
		// The caller's hold must start with its turn. If renewing fails, finish says so.
		slept = e.sleep(ctx, min(time.Until(turn), d.Hold/2))
		_, _ = e.Renew(ctx, d.Ticket)
	}
	if ctx.Err() != nil {
		e.abandon(ctx, c)
		return ctx.Err()
	}
	d.Delay = max(time.Until(turn), 0)
	return nil
}

// abandon frees the permits, and refunds the estimates, of a caller that will never learn of its ticket.
func (e *Engine) abandon(ctx context.Context, c *Call) {
	var usage Usage
	for _, cost := range c.Costs {
		if cost.Unit != amount.Requests {
			usage.Used = append(usage.Used, amount.Cost{Unit: cost.Unit})
		}
	}
	if c.Decision.Ticket != "" {
		// If this fails, the permits lapse and the estimates stand.
		_, _ = e.Finish(context.WithoutCancel(ctx), c.Decision.Ticket, usage)
	}
}

// nextTry is when a denied call could pass. Permits may be freed at any moment.
func (c *Call) nextTry() (wait time.Duration) {
	for i := range c.Decision.Limits {
		switch l := &c.Decision.Limits[i]; {
		case l.Limit.Shadow:
		case l.Quota.Rule.Kind == algorithm.Permits:
			wait = max(wait, min(l.RetryAfter, permitPoll))
		default:
			wait = max(wait, l.RetryAfter)
		}
	}
	return wait
}

func (c *Call) mayPassBy(deadline time.Time) bool {
	return c.Decision.Reason == LimitExceeded && c.nextTry() <= time.Until(deadline)
}

func (c *Call) blocker() (name store.Counter) {
	l := c.Decision.Deciding
	// Callers with a guarantee or a reserve must not queue behind those without.
	name.Table = l.Limit.Table.ID + uint64(l.Floor)
	if l.Own != nil {
		name.Table = l.Own.Table.ID
	}
	name.Key.Set(l.Key)
	return name
}

// waitInLine tries until the call passes, cannot pass in time, or is blocked by
// another counter. It returns false if the call must wait no more.
func (e *Engine) waitInLine(ctx context.Context, c *Call, deadline time.Time) (again bool, err error) {
	l := e.lines.join(c.blocker())
	if l == nil {
		return false, nil
	}
	defer e.lines.leave(l)
	due := time.Now().Add(c.nextTry())
	expired := time.NewTimer(time.Until(deadline))
	defer expired.Stop()
	select {
	case l.head <- struct{}{}:
		defer func() { <-l.head }()
	case <-expired.C:
		return false, e.attempt(ctx, c)
	case <-e.lines.ended:
		return false, e.attempt(ctx, c)
	case <-ctx.Done():
		return false, ctx.Err()
	}
	for {
		slept := e.sleep(ctx, time.Until(due))
		if err := ctx.Err(); err != nil {
			return false, err
		}
		if err := e.attempt(ctx, c); err != nil || !slept || !c.mayPassBy(deadline) {
			return false, err
		}
		if c.blocker() != l.name {
			return true, nil
		}
		due = time.Now().Add(c.nextTry())
	}
}

// sleep reports whether the whole time passed.
func (e *Engine) sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return true
	case <-e.lines.ended:
	case <-ctx.Done():
	}
	return false
}
