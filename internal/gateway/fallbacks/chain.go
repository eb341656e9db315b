// Package fallbacks finds the next best response when a route's origin fails, or a limit keeps a
// request from it. chain.go has the fallback chain, which both the reverse proxy and the model
// proxy use. stage.go has the stage that runs the chain for the reverse proxy.
package fallbacks

import (
	"context"
	"errors"
	"net/http"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/fallback"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/gateway/routing"
)

// Step tries one fallback. It returns an error if it has no response to give.
type Step func(ctx context.Context) (*http.Response, error)

// Chain holds the fallbacks that are available to one request. The zero Chain offers only the
// route's static response. A Chain is not safe for concurrent use.
type Chain struct {
	// Stale gets a copy from the cache, and sets the request's Source. It may be nil.
	Stale Step
	// Backups call other upstreams or other models.
	Backups []Step
	// SkipsStatic rules out the route's static response.
	SkipsStatic bool

	// failure is an upstream's own error response, or nil, and failureSource tells whether the
	// origin or a backup sent it.
	failure       *http.Response
	failureSource routing.Source
}

// KeepFailure offers an upstream's error response, which Run passes on if no fallback responds.
// Only the first offer is kept, and Run then either returns or closes it. A Step may call
// KeepFailure.
func (c *Chain) KeepFailure(response *http.Response, source routing.Source) {
	if c.failure == nil {
		c.failure = response
		c.failureSource = source
	}
}

// Run returns the first response that it gets from these, in order: the stale copy, each backup,
// the route's static response, and the error response given to KeepFailure. If there is none, it
// returns an error, and the caller must send the gateway's own error response. cause says why the
// origin did not respond. Run sets r.Source and r.Cause, and blocks while the steps do. Their
// contexts end with ctx or the route's timeout.
func (c *Chain) Run(ctx context.Context, r *pipeline.Request, cause error) (*http.Response, error) {
	result, err := fallback.Do(ctx, r.Route.Fallbacks, c.steps(r))
	response := result.Value
	switch {
	case err != nil && c.mayPassFailure(r.Route):
		response = c.failure
		r.Source = c.failureSource
		if r.Source == routing.FromOrigin {
			return response, nil // The origin's own error is not a degraded response.
		}
	case c.failure != nil:
		_ = c.failure.Body.Close() // No one will read it.
	}
	r.Cause = cause
	if response == nil {
		return nil, err
	}
	if result.Source == fallback.Backup || result.Source == fallback.Static {
		r.Source = routing.Source(result.Source)
	}
	markDegraded(response.Header)
	return response, nil
}

// steps lists the chain's fallbacks in the form that fallback.Do takes.
func (c *Chain) steps(r *pipeline.Request) (steps fallback.Rungs[*http.Response]) {
	if stale := c.Stale; stale != nil {
		steps.Stale = func(ctx context.Context) (*http.Response, time.Duration, error) {
			response, err := stale(ctx)
			return response, 0, err // The copy's age is in its Age header.
		}
	}
	if backups := c.Backups; len(backups) > 0 {
		steps.Backup = func(ctx context.Context) (response *http.Response, err error) {
			for _, backup := range backups {
				response, err = backup(ctx)
				if err == nil {
					break
				}
			}
			return response, err
		}
	}
	static := r.Route.Static
	if static != nil && !c.SkipsStatic && (static.ForWrites || rfc9111.IsSafe(r.In.Method)) {
		steps.Static = func() *http.Response {
			header := http.Header{"Content-Type": {static.ContentType}}
			return rfc9111.NewResponse(static.Status, header, []byte(static.Body))
		}
	}
	return steps
}

// mayPassFailure reports whether KeepFailure has saved an error response that the client may see. A
// model provider's 429 is passed on even by a route that hides errors.
func (c *Chain) mayPassFailure(route *routing.Route) bool {
	return c.failure != nil && (!route.HidesErrors || c.failure.StatusCode == http.StatusTooManyRequests)
}

// markDegraded keeps caches in front of the gateway from storing a fallback response.
func markDegraded(header http.Header) {
	rfc9111.Restrict(header, "no-store")
	if header["Age"] == nil {
		rfc9111.SetAge(header, 0)
	}
}

// RetryAfter returns how long a client should wait after Run has failed: as long as the origin's
// breaker stays open, within a second and a minute.
func RetryAfter(r *pipeline.Request) time.Duration {
	if errors.Is(r.Cause, breaker.ErrOpen) {
		return min(max(r.Route.Origin.Circuit.RetryAfter(), time.Second), time.Minute)
	}
	return time.Second
}
