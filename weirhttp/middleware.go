// Package weirhttp applies a [weir.Limiter] to HTTP traffic. [Middleware] limits the requests that
// a server receives. [NewTransport] paces and retries the requests that a client sends.
package weirhttp

import (
	"context"
	"net/http"

	"github.com/felixge/httpsnoop"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/middleware"
)

// Options configure [Middleware]. The zero value is usable. The functions are called concurrently,
// on the goroutines of their requests.
type Options struct {
	// Amend, if not nil, is called before each decision. It may add costs, and attributes that only
	// the program knows, such as the user of a session. The limiter trusts these values, so Amend
	// must not copy them from unverified client input.
	Amend func(r *http.Request, request *weir.Request)
	// Denied, if not nil, writes the response to a denied request in place of
	// [weir.Decision.WriteDenial]. The rate limit headers are already set when it is called.
	Denied func(w http.ResponseWriter, r *http.Request, d weir.Decision)
}

// Middleware returns a function that wraps a handler, so that the handler receives only the
// requests that limiter admits. The policy's rules turn each request into attributes. The response
// gets the decision's rate limit headers. A denied request gets the response of
// [weir.Decision.WriteDenial], and an invalid one that of [weir.WriteError].
//
// For an admitted request, the middleware first waits for any delay that a leaky bucket imposes. It
// holds concurrency permits until the handler returns or panics, or the client disconnects. It
// reports the handler's status to limits with count_if.
func Middleware(limiter *weir.Limiter, options Options) func(http.Handler) http.Handler {
	return func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			r = r.WithContext(r.Context()) // a copy, since RequestFrom may replace the body
			d, err := options.decide(limiter, r)
			d.SetHeaders(w.Header())
			switch {
			case err != nil:
				weir.WriteError(w, err)
			case d.Allowed:
				serveAdmitted(w, r, d, next)
			case options.Denied != nil:
				options.Denied(w, r, d)
			default:
				d.WriteDenial(w)
			}
		})
	}
}

// serveAdmitted passes an admitted request to next, and finishes its decision afterwards.
func serveAdmitted(w http.ResponseWriter, r *http.Request, d weir.Decision, next http.Handler) {
	err := middleware.Run(r.Context(), d, func(ctx context.Context) int {
		if d.Hold() == 0 {
			// Without a ticket nothing needs the status, so the writer is not wrapped.
			next.ServeHTTP(w, r.WithContext(ctx))
			return 0
		}
		return httpsnoop.CaptureMetrics(next, w, r.WithContext(ctx)).Code
	})
	if err != nil {
		weir.WriteError(w, err)
	}
}

// decide builds the limiter's request from r, lets Amend add to it, and decides it.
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

// DecisionFrom returns the decision with which [Middleware] admitted the request that ctx belongs
// to. A handler can call [weir.Decision.Settle] on it to correct an estimated cost. For any other
// context DecisionFrom returns the zero Decision.
func DecisionFrom(ctx context.Context) weir.Decision { return middleware.From(ctx) }
