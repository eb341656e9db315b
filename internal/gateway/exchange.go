package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"time"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/fallback"
	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/httpattrs"
)

const (
	sourceHeader = "Weir-Source"
	causeHeader  = "Weir-Cause"
)

var (
	errLimited = errors.New("the request is over a limit")
	errNoCopy  = errors.New("there is no copy that may be given")
)

// statusError is an upstream's 5xx, or a provider's 429.
type statusError int

func (e statusError) Error() string { return fmt.Sprint("the upstream answered ", int(e)) }

// exchange is one request and its answer. It is the transport of its own proxy.
type exchange struct {
	*Gateway
	table     *table
	route     *route
	w         http.ResponseWriter
	in        *http.Request
	call      *engine.Call
	extractor *httpattrs.Extractor
	path      string
	priority  int
	fromProxy bool
	// overrides are the other methods that the request asks to be taken for.
	overrides []string
	// otherRoutes are those that an upstream could take the request for.
	otherRoutes []*route
	isQueued    bool
	// vouched has the names and values of the attributes that a queued request takes along.
	vouched []string
	// tenant is whose usage a call to a model is.
	tenant string

	began time.Time
	// out is the call that the origin gets, unless the cache makes its own.
	out call
	// slot is where the cache has, or would have, the answer. It has no key if the request passes it by.
	slot tiers.Slot
	key  cacheKey
	// personal says that no cache in front may share the answer.
	personal bool
	// failure is the upstream's own 5xx, until it is known whether it is passed on.
	failure *http.Response

	// streamed is the request's body unless that is at hand, and tunnel that of a 101.
	streamed *streamedBody
	tunnel   io.Closer

	source source
	// isRefused says that the answer is the gateway's own error, and has been written whole.
	isRefused bool
	// cause is nil unless the answer is degraded.
	cause error
	// status is for count_if, and 0 if the upstream may have acted and did not say how.
	status int
	// wasSent says that an upstream may have seen the request, and inDoubt that it then gave no answer.
	wasSent, inDoubt bool
	// wasHeldBack says that the request ended while it waited for its turn.
	wasHeldBack bool
}

func (x *exchange) RoundTrip(out *http.Request) (response *http.Response, err error) {
	if x.call.Decision.Allowed {
		if err := x.takeBody(out); err != nil {
			return nil, err
		}
	}
	x.began = time.Now()
	x.out = call{request: out, path: x.path, priority: x.priority, labels: x.labels(), streamed: x.streamed}
	if x.route.cache != nil {
		x.findSlot()
	}
	response, err = x.ask(out.Context())
	if err == nil {
		x.status = response.StatusCode
	} else {
		x.inDoubt = errors.As(err, new(sentError)) && x.failure == nil
		if out.Context().Err() == nil && !errors.As(err, new(clientError)) {
			response, err = x.descend(out.Context(), err)
		}
	}
	x.afterWrite(out.Context(), response)
	if err == nil && response.StatusCode == http.StatusSwitchingProtocols {
		x.tunnel = response.Body
	}
	return response, err
}

// ask gives the cache's answer or the origin's, unless that is a failure.
func (x *exchange) ask(ctx context.Context) (*http.Response, error) {
	if !x.call.Decision.Allowed {
		return nil, errLimited
	}
	if refusal := x.screen(ctx); refusal != nil {
		return refusal, nil
	}
	if x.slot.Key != "" {
		return x.askCache(ctx)
	}
	reason := "bypass"
	if !httpcache.IsSafe(x.in.Method) {
		reason = "method"
	}
	return x.pass(ctx, reason)
}

// pass asks the origin, and stores nothing.
func (x *exchange) pass(ctx context.Context, reason string) (*http.Response, error) {
	c := x.out
	c.by = time.Now().Add(x.route.OriginTime)
	life, answered := x.lifeOfCall(ctx)
	defer answered()
	response, err := x.route.askOrigin(ctx, life, &c)
	if err != nil {
		return nil, err
	}
	return x.fromOrigin(response, reason)
}

func (x *exchange) fromOrigin(response *http.Response, reason string) (*http.Response, error) {
	x.source = fromOrigin
	if x.route.cache != nil {
		addCacheStatus(response.Header, "fwd="+reason)
		if httpcache.IsSafe(x.in.Method) {
			x.guardUnstored(response.Header)
		}
	}
	if isFailure(response.StatusCode) {
		x.failure = response
		return nil, sentError{statusError(response.StatusCode)}
	}
	return response, nil
}

func (r *route) askOrigin(waiting, life context.Context, c *call) (*http.Response, error) {
	if r.ladder.Forced() {
		return nil, fallback.ErrForced
	}
	return r.origin.do(waiting, life, c)
}

// descend goes down the ladder, in what is left of the route's time.
func (x *exchange) descend(ctx context.Context, cause error) (*http.Response, error) {
	// More than the origin's part has gone only if the client was slow, or the upstream was answering.
	within, cancel := context.WithTimeout(ctx, x.route.Timeout-min(time.Since(x.began), x.route.OriginTime))
	defer cancel()
	x.wasSent = errors.As(cause, new(sentError))
	if !x.wasSent {
		x.status = http.StatusServiceUnavailable
	} else if x.failure != nil {
		x.status = x.failure.StatusCode
	}
	rungs := fallback.Rungs[*http.Response]{}
	if x.slot.Key != "" {
		rungs.Stale = func(ctx context.Context) (*http.Response, time.Duration, error) { return x.standIn(ctx) }
	}
	if x.route.backup != nil && x.call.Decision.Allowed && (!x.wasSent || x.out.isRepeatable()) {
		rungs.Backup = func(waiting context.Context) (*http.Response, error) { return x.askBackup(waiting, ctx) }
	}
	if s := x.route.Static; s != nil && (httpcache.IsSafe(x.in.Method) || s.ForWrites) &&
		x.out.request.Header["Upgrade"] == nil {
		rungs.Static = func() *http.Response {
			return httpcache.Whole(s.Status, http.Header{"Content-Type": {s.ContentType}}, []byte(s.Body))
		}
	}
	result, err := fallback.Do(within, x.route.ladder, rungs)
	if err != nil && x.failure != nil && !x.route.HidesErrors {
		return x.failure, nil
	}
	if x.failure != nil {
		_ = x.failure.Body.Close() // it is of no more use
	}
	x.cause = cause
	if err != nil {
		return nil, err
	}
	if result.Source != fallback.Stale {
		x.source = source(result.Source)
	}
	markDegraded(result.Value.Header)
	return result.Value, nil
}

func markDegraded(header http.Header) {
	httpcache.Restrict(header, "no-store")
	if header["Age"] == nil {
		httpcache.SetAge(header, 0)
	}
}

func (x *exchange) askBackup(waiting, ctx context.Context) (*http.Response, error) {
	c := x.out
	c.by, _ = waiting.Deadline()
	life, answered := x.lifeOfCall(ctx)
	defer answered()
	// The call keeps that deadline itself, since it alone knows what time is the client's.
	response, err := x.route.backup.do(ctx, life, &c)
	x.inDoubt = x.inDoubt || errors.As(err, new(sentError))
	if err == nil && isFailure(response.StatusCode) {
		_ = response.Body.Close() // it is of no use
		err = sentError{statusError(response.StatusCode)}
	}
	if err == nil {
		x.status = response.StatusCode
	} else if errors.As(err, new(sentError)) {
		x.status = 0
		x.wasSent = true
	}
	return response, err
}

// finishHeader comes after any 1xx, which would have wiped the writer's header.
func (x *exchange) finishHeader(response *http.Response) error {
	if x.source == fromOrigin && (x.route.LLM != nil || x.route.origin.hidesKey()) {
		x.hideAccount(response, x.route.origin)
		watchStream(response, x.tokenizer(), x.route.origin.Secrets)
	} else if x.source == source(fallback.Backup) && x.route.backup.hidesKey() {
		x.hideAccount(response, x.route.backup)
		watchStream(response, x.tokenizer(), x.route.backup.Secrets)
	}
	x.label(x.w.Header())
	x.tidyHeader(response)
	x.watchClient(response)
	if x.call.Decision.Ticket != "" && response.StatusCode != http.StatusSwitchingProtocols {
		response.Body = notingCuts{response.Body, x}
	}
	return nil
}

// notingCuts is an answer's body. One that the upstream does not finish is no answer to count_if.
type notingCuts struct {
	io.ReadCloser
	exchange *exchange
}

func (b notingCuts) Read(into []byte) (int, error) {
	n, err := b.ReadCloser.Read(into)
	if x := b.exchange; err != nil && !errors.Is(err, io.EOF) {
		x.status = 0
		x.cause = err
	}
	return n, err
}

// tidyHeader comes after the gateway's own have been set.
func (x *exchange) tidyHeader(response *http.Response) {
	for name := range response.Header {
		if hasPrefixFold(name, "Weir-") {
			delete(response.Header, name)
		}
	}
	if x.personal && x.cause == nil {
		httpcache.Restrict(response.Header, "private")
	}
	header := x.w.Header()
	delete(header, "Retry-After")
	if header["X-RateLimit-Limit"] != nil { //nolint:staticcheck // it was set so spelled
		for _, name := range []string{"X-Ratelimit-Limit", "X-Ratelimit-Remaining", "X-Ratelimit-Reset"} {
			delete(response.Header, name)
		}
	}
	if response.Header["Content-Type"] == nil {
		header["Content-Type"] = nil // or one would be guessed
	}
}

func (x *exchange) label(header http.Header) {
	x.Dialect.SetHeaders(header, &x.call.Decision)
	x.labelSource(header)
}

func (x *exchange) labelSource(header http.Header) {
	header[sourceHeader] = []string{string(x.source)}
	if x.cause != nil {
		header[causeHeader] = []string{causeOf(x.cause)}
	}
	x.route.count(x.source, x.cause)
	if x.isStillArriving() {
		header.Set("Connection", "close")
	}
}

// fail is the ladder's last rung.
func (x *exchange) fail(w http.ResponseWriter, r *http.Request, err error) {
	switch {
	case r.Context().Err() != nil:
		panic(http.ErrAbortHandler) // or a client that has only closed its own half would read an empty 200
	case !x.call.Decision.Allowed:
		x.deny()
		return
	}
	problem := wire.Denial(engine.Overloaded, nil)
	isHarmless := httpcache.IsSafe(x.in.Method) || !x.wasSent
	problem.Detail = new(fallback.Error).Error()
	if !isHarmless {
		problem.Detail = "The service failed, and it is not known whether this request took effect."
	}
	problem.Detail = cmp.Or(x.route.Message, problem.Detail)
	if errors.As(err, new(clientError)) || x.began.IsZero() {
		problem = httperr.New(http.StatusBadRequest, "The request could not be read.")
	} else if x.cause == nil {
		x.cause = errBadAnswer // it has failed to switch protocols
	}
	x.source = fromNowhere
	x.label(w.Header())
	if x.cause != nil && isHarmless {
		x.send(problem, x.retryAfter())
	} else {
		x.send(problem, 0)
	}
}

func (x *exchange) retryAfter() time.Duration {
	if errors.Is(x.cause, breaker.ErrOpen) {
		return min(max(x.route.origin.breaker.RetryAfter(), time.Second), time.Minute)
	}
	return time.Second
}
