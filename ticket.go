package weir

import (
	"context"
	"errors"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/limit/engine"
)

// ErrExpired says that a decision can no longer be settled or renewed, so its
// charges stand, or that it has lost a permit.
var ErrExpired = errors.New("weir: the decision has expired or is finished")

// redeemer is the engine, or the client of a node.
type redeemer interface {
	Settle(ctx context.Context, ticket string, usage engine.Usage) (repeated bool, err error)
	Renew(ctx context.Context, ticket string) (time.Duration, error)
}

// ticket is shared by the copies of a decision.
type ticket struct {
	at       redeemer
	text     string
	hold     time.Duration
	permits  bool
	finished atomic.Bool
}

// Release frees the decision's concurrency permits, if it has any, even after
// the request's context has ended. It is made for defer. An estimate in a unit
// other than requests can still be settled afterwards. If the store is down, the
// permits lapse.
func (d Decision) Release() {
	if t := d.ticket; t != nil && t.permits && !t.finished.Load() {
		_, _ = t.at.Settle(context.Background(), t.text, engine.Usage{PermitsOnly: true})
	}
}

// Settle corrects the estimate to what was used, and frees any permits. Units
// that it does not name stand as estimated. Only the first Settle or Finish
// has an effect, and after an error it is safe to call again. Another spelling
// of a unit that the policy counts, such as USD for usd, is an error.
func (d Decision) Settle(ctx context.Context, used ...Cost) error {
	return d.Finish(ctx, 0, used...)
}

// Finish is [Decision.Settle] with the response's HTTP status, which decides
// whether a limit with count_if keeps its charge.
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
	_, err := t.at.Settle(ctx, t.text, engine.Usage{Status: status, Used: appendCosts(nil, used)})
	if err == nil {
		t.finished.Store(true)
	}
	return ticketError(ctx, err)
}

// Hold is how soon the decision must be finished or renewed, or zero if it holds nothing.
func (d Decision) Hold() time.Duration {
	if d.ticket == nil {
		return 0
	}
	return d.ticket.hold
}

// Renew gives the decision and its permits their whole [Decision.Hold] again.
func (d Decision) Renew(ctx context.Context) error {
	if d.ticket == nil {
		return nil
	}
	_, err := d.ticket.at.Renew(ctx, d.ticket.text)
	return ticketError(ctx, err)
}

func ticketError(ctx context.Context, err error) error {
	if errors.Is(err, engine.ErrTicketGone) || errors.Is(err, engine.ErrTicketFinished) ||
		errors.Is(err, engine.ErrPermitLapsed) {
		return ErrExpired
	}
	return wrap(ctx, err)
}
