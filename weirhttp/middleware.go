// Package weirhttp puts a Weir limiter in front of an HTTP handler, or of a
// client's calls to someone else's API.
package weirhttp

import (
	"context"
	"net/http"

	"github.com/felixge/httpsnoop"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/middleware"
)

// Options configure [Middleware]. The zero value is usable.
type Options struct {
	// Amend may add what only the program knows: attributes, such as the user of
	// a session, and costs. It must not copy them from what the client says.
	Amend func(r *http.Request, request *weir.Request)
	// Denied replaces [weir.Decision.WriteDenial]. The headers are already set.
	Denied func(w http.ResponseWriter, r *http.Request, d weir.Decision)
}

// Middleware admits requests by the limiter's policy, whose rules turn them into
// attributes. It waits out a leaky bucket's delay, reports the handler's status
// for count_if, and holds permits until the handler returns or panics, or the
// client disconnects.
func Middleware(limiter *weir.Limiter, options Options) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r = r.WithContext(r.Context()) // a copy, whose body may be replaced
			d, err := options.decide(limiter, r)
			d.SetHeaders(w.Header())
			switch {
			case err != nil:
			case d.Allowed:
				err = middleware.Run(r.Context(), d, func(ctx context.Context) int {
					if d.Hold() == 0 {
						next.ServeHTTP(w, r.WithContext(ctx))
						return 0
					}
					return httpsnoop.CaptureMetrics(next, w, r.WithContext(ctx)).Code
				})
			case options.Denied != nil:
				options.Denied(w, r, d)
			default:
				d.WriteDenial(w)
			}
			if err != nil {
				weir.WriteError(w, err)
			}
		})
	}
}

func (o *Options) decide(limiter *weir.Limiter, r *http.Request) (weir.Decision, error) {
	request, err := limiter.RequestFrom(r)
	if err != nil {
		return weir.Decision{}, err
	}
	if o.Amend != nil {
		o.Amend(r, &request)
	}
	return limiter.Allow(r.Context(), request)
}

// DecisionFrom is the decision that admitted the request, for a handler to
// settle an estimate with. Outside the middleware it is the zero one.
func DecisionFrom(ctx context.Context) weir.Decision { return middleware.From(ctx) }
