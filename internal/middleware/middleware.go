// Package middleware looks after a decision while its request runs, for the
// middleware, the interceptors and the transport.
package middleware

import (
	"context"
	"errors"
	"net/http"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/limit/keepalive"
)

type contextKey struct{}

// From is the decision that Run put in a context, or the zero one.
func From(ctx context.Context) weir.Decision {
	d, _ := ctx.Value(contextKey{}).(weir.Decision)
	return d
}

// Keep renews the decision until end is called, which finishes it with a status.
// If the context ends first, its permits are freed then.
func Keep(ctx context.Context, d weir.Decision) (end func(status int)) {
	if d.Hold() == 0 {
		return func(int) {}
	}
	return keepalive.Alive(ctx, ticket{d})
}

type ticket struct{ weir.Decision }

func (t ticket) Renew(ctx context.Context) bool {
	return errors.Is(t.Decision.Renew(ctx), weir.ErrExpired)
}

func (t ticket) Finish(ctx context.Context, status int) { _ = t.Decision.Finish(ctx, status) }

// Run waits out the decision's delay, and calls handle, which gives an HTTP
// status. Its error is the context's, if that ends before the turn comes.
func Run(ctx context.Context, d weir.Decision, handle func(context.Context) (status int)) error {
	status := 0
	end := Keep(ctx, d)
	defer func() { end(status) }()
	if d.Delay > 0 {
		if err := sleep.For(ctx, d.Delay); err != nil {
			return err
		}
	}
	status = http.StatusInternalServerError // unless handle returns
	status = handle(context.WithValue(ctx, contextKey{}, d))
	// A caller that hangs up on a failed login must not get its charge back.
	if ctx.Err() != nil {
		status = 0
	}
	return nil
}
