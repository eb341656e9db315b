package engine

import (
	"context"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/limit/waitqueue"
)

// permitPoll is how often the caller at the head of a queue checks whether a permit was freed.
const permitPoll = 20 * time.Millisecond

// EndWaits makes every call that is waiting for its turn return its decision now, and keeps later
// calls from waiting. It does not block, and may be called more than once.
func (e *Engine) EndWaits() { e.waiters.Close() }

// awaitTurn follows the first attempt at a call that may wait until deadline. It retries a denied
// call while the call could still pass in time, and then sleeps through any leaky bucket's delay.
// A denied attempt charges nothing, so a caller that leaves the queue costs the others nothing.
func (e *Engine) awaitTurn(ctx context.Context, c *Call, deadline time.Time) error {
	for c.mayPassBy(deadline) {
		again, err := e.retryInQueue(ctx, c, deadline)
		if err != nil {
			return err
		}
		if !again {
			break
		}
	}
	if delay := c.Decision.Delay; delay == 0 || delay > time.Until(deadline) {
		return nil
	}
	return e.sleepThroughDelay(ctx, c)
}

// retryInQueue joins the FIFO queue of the counter that denied the call, and retries the call from
// the head of that queue. It reports true if another counter now denies the call, so that the call
// must queue again.
func (e *Engine) retryInQueue(ctx context.Context, c *Call, deadline time.Time) (again bool, err error) {
	counter := c.blocker()
	due := time.Now().Add(c.nextTry())
	result := e.waiters.Wait(ctx, counter, deadline, func() {
		for {
			slept := e.waiters.Sleep(ctx, time.Until(due))
			err = ctx.Err()
			if err == nil {
				err = e.attempt(ctx, c)
			}
			if err != nil || !slept || !c.mayPassBy(deadline) {
				return
			}
			if c.blocker() != counter {
				again = true
				return
			}
			due = time.Now().Add(c.nextTry())
		}
	})
	switch result {
	case waitqueue.Served:
		return again, err
	case waitqueue.TimedOut:
		// A last attempt brings the decision up to date.
		return false, e.attempt(ctx, c)
	case waitqueue.Canceled:
		return false, ctx.Err()
	}
	return false, nil // The queues are full, so the denial stands.
}

// sleepThroughDelay blocks until an admitted call's turn in a leaky bucket, and leaves in Delay
// whatever time EndWaits cut off.
func (e *Engine) sleepThroughDelay(ctx context.Context, c *Call) error {
	d := &c.Decision
	turn := time.Now().Add(d.Delay)
	for slept := true; slept && time.Until(turn) > 0; {
		if d.Ticket == "" {
			slept = e.waiters.Sleep(ctx, time.Until(turn))
			continue
		}
		// The ticket is renewed during the delay, so that the delay does not use up its lifetime.
		// If a renewal fails, the caller learns of that when it finishes the ticket.
		slept = e.waiters.Sleep(ctx, min(time.Until(turn), d.Hold/2))
		_, _ = e.Renew(ctx, d.Ticket)
	}
	if ctx.Err() == nil {
		d.Delay = max(time.Until(turn), 0)
		return nil
	}
	if d.Ticket != "" {
		// The caller will never see the ticket, so its permits and estimates are given back here.
		// If that fails, the permits lapse and the estimates stand.
		_, _ = e.Finish(context.WithoutCancel(ctx), d.Ticket, nothingUsed(c.Costs))
	}
	return ctx.Err()
}

// nothingUsed returns the usage that refunds every cost in a unit other than requests.
func nothingUsed(costs []amount.Cost) (usage decision.Usage) {
	for _, cost := range costs {
		if cost.Unit != amount.Requests {
			usage.Used = append(usage.Used, amount.Cost{Unit: cost.Unit})
		}
	}
	return usage
}

// nextTry returns how soon a denied call could pass. A permit may be freed at any moment, so a
// concurrency limit adds at most permitPoll.
func (c *Call) nextTry() (wait time.Duration) {
	for i := range c.Decision.Limits {
		l := &c.Decision.Limits[i]
		if l.Limit.Shadow {
			continue
		}
		if l.Quota.Rule.Kind == algorithm.Permits {
			wait = max(wait, min(l.RetryAfter, permitPoll))
		} else {
			wait = max(wait, l.RetryAfter)
		}
	}
	return wait
}

// mayPassBy reports whether the call was denied, and waiting could admit it by the deadline.
func (c *Call) mayPassBy(deadline time.Time) bool {
	return c.Decision.Reason == decision.LimitExceeded && c.nextTry() <= time.Until(deadline)
}

// blocker returns the name of the queue in which a denied call waits.
func (c *Call) blocker() (name store.Counter) {
	l := c.Decision.Deciding
	// Callers with a guarantee or a reserve get queues of their own, so that they never wait behind
	// ordinary callers.
	name.Table = l.Limit.Table.ID + uint64(l.Floor)
	if l.Own != nil {
		name.Table = l.Own.Table.ID
	}
	name.Key.Set(l.Key)
	return name
}
