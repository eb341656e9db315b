package fallbacks

import (
	"context"
	"net/http"
	"time"

	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/gateway/upstream"
)

// StaleCopies is the part of a route's cache that the fallback chain needs.
type StaleCopies interface {
	// StaleCopy returns a cached response that may stand in for the origin's, and sets r.Source. It
	// returns an error if there is none.
	StaleCopy(ctx context.Context, r *pipeline.Request) (*http.Response, error)
}

// Stage is the fetch stage that runs the fallback chain when the stages after it fail. It is safe
// for concurrent use.
type Stage struct {
	// Cache is nil on a route without a cache.
	Cache StaleCopies
}

// Fetch returns next's response, unless next fails or the origin responds with a 5xx. Then it runs
// the fallback chain in what is left of the route's timeout. A request that the limits have denied
// goes straight to the chain, and reaches no upstream. Fetch records the result in r.Outcome.
func (s Stage) Fetch(ctx context.Context, r *pipeline.Request, next pipeline.Fetcher) (*http.Response, error) {
	began := time.Now()
	if !r.Limits.Decision.Allowed {
		return s.fallBack(ctx, r, began, routing.ErrLimited, nil)
	}
	response, err := next.Fetch(ctx, r)
	switch {
	case err != nil:
		r.InDoubt = upstream.WasSent(err)
		return s.fallBack(ctx, r, began, err, nil)
	case r.Source == routing.FromOrigin && upstream.IsFailure(response.StatusCode):
		return s.fallBack(ctx, r, began, upstream.FailedWith(response.StatusCode), response)
	}
	r.Status = response.StatusCode
	return response, nil
}

// fallBack runs the chain, unless the client is at fault or has gone. failure is the origin's error
// response, or nil if the origin gave none.
func (s Stage) fallBack(
	ctx context.Context,
	r *pipeline.Request,
	began time.Time,
	cause error,
	failure *http.Response,
) (*http.Response, error) {
	if ctx.Err() != nil || upstream.IsClientError(cause) {
		return nil, cause
	}
	// The fallbacks get the route's timeout minus the time spent so far. At most OriginTime, the
	// upstream's share of the timeout, is subtracted. A slow client or an upstream that had begun
	// to respond can overrun that share, and must not shorten the fallbacks' time.
	within, cancel := context.WithTimeout(ctx, r.Route.Timeout-min(time.Since(began), r.Route.OriginTime))
	defer cancel()

	chain := Chain{SkipsStatic: r.Out.Request.Header["Upgrade"] != nil}
	r.WasSent = upstream.WasSent(cause)
	if !r.WasSent {
		r.Status = http.StatusServiceUnavailable
	}
	if failure != nil {
		r.Status = failure.StatusCode
		chain.KeepFailure(failure, routing.FromOrigin)
	}
	if s.Cache != nil {
		chain.Stale = func(step context.Context) (*http.Response, error) { return s.Cache.StaleCopy(step, r) }
	}
	if r.Route.BackupUpstream != nil && r.Limits.Decision.Allowed && (!r.WasSent || r.Out.IsRepeatable()) {
		chain.Backups = []Step{func(step context.Context) (*http.Response, error) {
			deadline, _ := step.Deadline()
			return callBackup(ctx, r, deadline)
		}}
	}
	return chain.Run(within, r, cause)
}

// callBackup sends the request to the route's backup upstream. The deadline is not part of ctx,
// because only the call itself can leave out the time that it spends waiting for the client.
func callBackup(ctx context.Context, r *pipeline.Request, deadline time.Time) (*http.Response, error) {
	call := r.Out
	call.Deadline = deadline
	life, responded := r.CallLife(ctx)
	defer responded()
	response, err := r.Route.BackupUpstream.Do(ctx, life, &call)
	r.InDoubt = r.InDoubt || upstream.WasSent(err)
	if err == nil && upstream.IsFailure(response.StatusCode) {
		_ = response.Body.Close() // A backup's error is never passed on.
		err = upstream.FailedWith(response.StatusCode)
	}
	if err == nil {
		r.Status = response.StatusCode
		return response, nil
	}
	if upstream.WasSent(err) {
		r.Status = 0
		r.WasSent = true
	}
	return nil, err
}
