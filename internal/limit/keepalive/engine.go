package keepalive

import (
	"context"
	"errors"
	"time"

	"github.com/weirhq/weir/internal/limit/engine"
)

// Of is the ticket of an engine's decision.
func Of(e *engine.Engine, d *engine.Decision) Ticket {
	return ticket{e, d.Ticket, d.Hold, d.HoldsPermits}
}

type ticket struct {
	engine  *engine.Engine
	text    string
	hold    time.Duration
	permits bool
}

func (t ticket) Hold() time.Duration { return t.hold }

func (t ticket) Release() {
	if t.permits {
		_, _ = t.engine.Finish(context.Background(), t.text, engine.Usage{PermitsOnly: true})
	}
}

// Renew goes on after a permit has lapsed, for the others and for the estimate.
func (t ticket) Renew(ctx context.Context) bool {
	_, err := t.engine.Renew(ctx, t.text)
	return errors.Is(err, engine.ErrTicketGone) || errors.Is(err, engine.ErrTicketFinished)
}

func (t ticket) Finish(ctx context.Context, status int) {
	_, _ = t.engine.Finish(ctx, t.text, engine.Usage{Status: status})
}
