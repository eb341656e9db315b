package weir

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/limit/decision"
)

// ErrExpired is returned when a decision can no longer be settled or renewed, because its ticket
// has expired or is finished, or because one of its permits has expired. The decision's charges
// then stay as they are.
var ErrExpired = errors.New("weir: the decision has expired or is finished")

// ticketService settles and renews tickets. The engine implements it for New, and the client of a
// node for Connect.
type ticketService interface {
	Settle(ctx context.Context, ticket string, usage decision.Usage) (repeated bool, err error)
	Renew(ctx context.Context, ticket string) (time.Duration, error)
}

// ticket is the handle of an open decision's record in the store. All copies of a Decision point to
// the same ticket.
type ticket struct {
	service      ticketService
	text         string
	hold         time.Duration
	holdsPermits bool
	// finished is set once Finish has succeeded, so that later calls need not reach the store.
	finished atomic.Bool
}

// Release frees the decision's concurrency permits, and does nothing if it holds none. It takes no
// context, so that it can be deferred and still works after the request's context has ended. It may
// block for a call to Redis or to a node. If that call fails, the permits expire on their own.
//
// Calling Release again has no effect. An estimate in a unit other than "requests" can still be
// settled afterwards.
func (d Decision) Release() {
	if t := d.ticket; t != nil && t.holdsPermits && !t.finished.Load() {
		_, _ = t.service.Settle(context.Background(), t.text, decision.Usage{PermitsOnly: true})
	}
}

// Settle replaces the request's estimated costs by the amounts that were used, and frees any
// permits. Units that are not listed stay charged as estimated. It may block for a call to Redis or
// to a node.
//
// Only the first successful call to Settle or [Decision.Finish] has an effect, so it is safe to
// call again after an error.
//
// Settle returns [ErrExpired] if the ticket has expired. It also returns an error if amounts are
// given for an admitted request that has no ticket (see [Request.Final] and [Request.Ticket]), or
// if a unit is another spelling of one that the policy counts, such as USD for usd.
func (d Decision) Settle(ctx context.Context, used ...Cost) error {
	return d.Finish(ctx, 0, used...)
}

// Finish is like [Decision.Settle], but also reports the HTTP status of the response. A limit with
// count_if keeps or refunds its charge according to that status. A status of 0 means unknown, and
// keeps the charge.
func (d Decision) Finish(ctx context.Context, status int, used ...Cost) error {
	t := d.ticket
	if t == nil && len(used) > 0 && d.Allowed && !d.Degraded {
		return errors.New(
			"weir: the request had no estimate to settle; give it a Cost that is not Final, or set Ticket",
		)
	}
	if t == nil || t.finished.Load() {
		return nil
	}
	_, err := t.service.Settle(ctx, t.text, decision.Usage{Status: status, Used: appendCosts(nil, used)})
	if err == nil {
		t.finished.Store(true)
	}
	return ticketError(ctx, err)
}

// Hold returns how long the decision's ticket lasts, counted from the decision or from its last
// renewal. The caller must finish or renew the decision within that time. Hold returns zero if the
// decision has no ticket.
func (d Decision) Hold() time.Duration {
	if d.ticket == nil {
		return 0
	}
	return d.ticket.hold
}

// Renew extends the decision's ticket and permits, so that they last for [Decision.Hold] from now.
// It may block for a call to Redis or to a node. It returns [ErrExpired] if the ticket has expired
// or is finished, or if a permit has expired. For a decision without a ticket it does nothing.
func (d Decision) Renew(ctx context.Context) error {
	if d.ticket == nil {
		return nil
	}
	_, err := d.ticket.service.Renew(ctx, d.ticket.text)
	return ticketError(ctx, err)
}

// ticketError converts an error from settling or renewing a ticket to the error that callers see.
func ticketError(ctx context.Context, err error) error {
	if errors.Is(err, decision.ErrTicketGone) || errors.Is(err, decision.ErrTicketFinished) ||
		errors.Is(err, decision.ErrPermitLapsed) {
		return ErrExpired
	}
	return wrapError(ctx, withoutNodeStatus(err))
}
