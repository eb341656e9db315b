package gateway

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptrace"
	"sync/atomic"
	"time"

	"golang.org/x/time/rate"

	"github.com/weirhq/weir/breaker"
	"github.com/weirhq/weir/internal/base/event"
	"github.com/weirhq/weir/internal/gateway/adaptive"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/limit/engine"
)

// upstream shares all that it points to with the one before, if its settings are the same.
type upstream struct {
	*config.Upstream
	basePath  string
	transport *http.Transport
	// upgrades is the transport for a WebSocket, which HTTP/2 cannot carry.
	upgrades *http.Transport
	// An upstream without a breaker has one that hears of no failure, for an operator to force.
	breaker *breaker.Breaker
	// extras paces the calls that pass beside the probes, and probeAbandoned is when a client last
	// left a probe, in Unix milliseconds.
	extras         *rate.Limiter
	probeAbandoned atomic.Int64
	// limiter may be nil.
	limiter *adaptive.Limiter
	// key hears of what a provider says to the gateway's own.
	key      event.Health
	watchers *Watchers
}

func newUpstream(c *config.Upstream, old *upstream, events *event.Sink, watchers *Watchers) (u *upstream, err error) {
	u = &upstream{
		Upstream: c,
		basePath: c.URL.EscapedPath(),
		watchers: watchers,
		extras:   rate.NewLimiter(rate.Every(extraSpacing), extraBurst),
	}
	name := slog.String(event.UpstreamKey, c.Name)
	u.key = event.Health{
		Events:    events,
		Failing:   event.KeyRefused,
		Recovered: event.KeyAccepted,
		Subject:   []slog.Attr{name},
	}
	same := old != nil && old.Settings == c.Settings
	// A certificate may have been renewed in its file.
	if same && c.TLS == nil {
		u.transport = old.transport
		u.upgrades = old.upgrades
	} else {
		u.transport, u.upgrades = newTransport(c, true), newTransport(c, false)
	}
	if same {
		u.breaker = old.breaker
		u.limiter = old.limiter
		return u, nil
	}
	if c.MaxWait > 0 {
		u.limiter = adaptive.New(c.MaxWait)
	}
	options := *cmp.Or(c.Breaker, &breaker.Options{Probes: 1})
	isOpen := false
	// A probe that fails is no news.
	options.OnChange = func(state breaker.State) {
		if state == breaker.Open && !isOpen {
			events.Emit(slog.LevelError, event.BreakerOpened, name)
		} else if state == breaker.Closed {
			events.Emit(slog.LevelInfo, event.BreakerClosed, name)
		}
		isOpen = state != breaker.Closed
	}
	u.breaker, err = breaker.New(options)
	return u, err
}

func newTransport(c *config.Upstream, http2 bool) *http.Transport {
	t := &http.Transport{
		// A dial outlives the call that began it, so that the next can use it.
		DialContext:            (&net.Dialer{Timeout: 2 * c.Timeout}).DialContext,
		TLSHandshakeTimeout:    2 * c.Timeout,
		TLSClientConfig:        c.TLS.Clone(),
		MaxIdleConnsPerHost:    1024,
		IdleConnTimeout:        50 * time.Second,
		MaxResponseHeaderBytes: 256 << 10,
		DisableCompression:     true,
		ExpectContinueTimeout:  min(time.Second, c.Timeout/2),
		// A gRPC server hangs up on a client that pings more often than every five minutes. TCP's keepalive finds a dead one sooner.
		Protocols: &http.Protocols{},
		HTTP2:     &http.HTTP2Config{SendPingTimeout: 6 * time.Minute},
	}
	cleartext := http2 && c.HTTP2 && c.URL.Scheme == "http"
	t.Protocols.SetHTTP1(!cleartext)
	t.Protocols.SetHTTP2(http2)
	t.Protocols.SetUnencryptedHTTP2(cleartext)
	return t
}

// call is a request on its way to an upstream. Nothing changes it, so it may outlive its exchange.
type call struct {
	request  *http.Request
	path     string
	priority int
	// streamed is the request's body, unless that is at hand.
	streamed *streamedBody
	// labels is nil for a call that reports leave out.
	labels *engine.Labels
	// by is when it is given up, if it has not been answered.
	by time.Time
	// read may take in the body, so that its failure counts as the call's.
	read func(*http.Response) error
	// isSpared keeps a failure from the breaker, since another call to the same upstream will follow.
	isSpared bool
}

var (
	errTimeout   = errors.New("the upstream did not answer in time")
	errBadAnswer = errors.New("the upstream's answer is not valid")
	errReset     = errors.New("the upstream reset the request's stream")
	errSilent    = errors.New("the request fell silent")
)

const grpcUnavailable = "14"

// clientError is a failure to read the request.
type clientError struct{ error }

// sentError is the failure of a call that the upstream may have seen.
type sentError struct{ error }

func (e sentError) Unwrap() error { return e.error }

// isFailure leaves out 501, which is a healthy server's answer to a method that it lacks.
func isFailure(status int) bool {
	return status >= http.StatusInternalServerError && status != http.StatusNotImplemented
}

// do makes the call, if the breaker and the limiter let it. waiting bounds its time
// in line, and life the rest. The body must be closed, or life end.
func (u *upstream) do(waiting, life context.Context, c *call) (response *http.Response, err error) {
	verdict := breaker.Neutral
	took := time.Duration(0)
	defer func() { u.report(c, response, took, err) }()
	counted := u.askBreaker(c.streamed != nil)
	if counted == nil {
		return nil, breaker.ErrOpen
	}
	defer func() {
		if u.Breaker == nil {
			verdict = breaker.Success
		} else if c.isSpared && verdict == breaker.Failure {
			verdict = breaker.Neutral
		}
		counted.end(verdict, took, errors.Is(err, context.Canceled))
	}()
	var permit adaptive.Permit
	if u.limiter != nil {
		permit, err = u.limiter.Acquire(waiting, c.priority, c.by)
		if err != nil {
			return nil, err
		}
	}
	w := newWatchdog(life, u.Timeout, u.IdleTimeout, c.by, permit)
	counted.watch(w)
	response, sent, err := u.send(w, c)
	took = w.waited()
	if err == nil && c.read != nil {
		err = c.read(response)
		if err != nil {
			w.cancel(err)
			err = context.Cause(w.ctx)
		}
	}
	var outcome adaptive.Outcome
	verdict, outcome = judge(response, err)
	// A server that refuses a large body may close before its answer is read.
	if err != nil && sent && outcome == adaptive.Unmeasured && w.isUploading() {
		verdict = breaker.Neutral
	}
	if w.endPermit(outcome, took) && outcome == adaptive.TimedOut {
		verdict = breaker.Neutral
	}
	if err != nil && sent {
		return nil, sentError{err}
	}
	if err != nil {
		return nil, err
	}
	return response, nil
}

// send also reports whether the upstream may have seen the request.
func (u *upstream) send(w *watchdog, c *call) (response *http.Response, sent bool, err error) {
	r := u.address(c)
	ctx := w.ctx
	transport := u.transport
	if r.Header["Upgrade"] != nil {
		transport = u.upgrades
	}
	if r.Body != nil && r.GetBody == nil {
		r.Body = w.upload(r.Body)
	}
	if c.streamed != nil {
		defer context.AfterFunc(w.ctx, c.streamed.interrupt)()
	}
	if u.watchers.Trace != nil {
		end := u.watchers.Trace(r, u.Name)
		defer func() {
			if response == nil {
				end(0, err)
			} else {
				end(response.StatusCode, err)
			}
		}()
	}
	var connected *atomic.Bool
	if !c.isRepeatable() || u.HTTP2 || u.URL.Scheme == "https" {
		connected = new(atomic.Bool)
		ctx = httptrace.WithClientTrace(ctx, c.trace(connected, w.cancel))
	}
	response, err = transport.RoundTrip(r.WithContext(ctx))
	if err == nil && (response.StatusCode < http.StatusOK && r.Header["Upgrade"] == nil || response.StatusCode > 599) {
		err = errBadAnswer
	}
	err = w.answered(response, err)
	if err != nil {
		if connected == nil {
			return nil, !isDialError(err), err
		}
		return nil, connected.Load(), err
	}
	if u.hidesKey() {
		if err := redact(response, u.Secrets); err != nil {
			_ = response.Body.Close() // it cannot be passed on
			return nil, true, err
		}
	}
	return response, true, nil
}

// hidesKey reports whether the upstream is a provider of models whose key is the gateway's.
func (u *upstream) hidesKey() bool { return u.ServesModels && len(u.Secrets) > 0 }

func isDialError(err error) bool {
	failure, ok := errors.AsType[*net.OpError](err)
	return ok && failure.Op == "dial"
}

// trace ends a call that net/http would send again over HTTP/2, which it does for any method when its stream is reset.
func (c *call) trace(connected *atomic.Bool, cancel context.CancelCauseFunc) *httptrace.ClientTrace {
	var sends atomic.Int32
	return &httptrace.ClientTrace{
		WroteHeaderField: func(name string, _ []string) {
			if name == ":method" {
				sends.Add(1)
			}
		},
		GotConn: func(httptrace.GotConnInfo) {
			connected.Store(true)
			if sends.Load() > 2 || sends.Load() > 0 && !c.isRepeatable() {
				cancel(errReset)
			}
		},
	}
}

// isRepeatable says that the request has no effect, and that any body can be read again.
func (c *call) isRepeatable() bool {
	return httpcache.IsSafe(c.request.Method) && (c.request.Body == nil || c.request.GetBody != nil)
}

func judge(response *http.Response, err error) (breaker.Result, adaptive.Outcome) {
	switch {
	case errors.Is(err, errTimeout) || errors.Is(err, context.DeadlineExceeded):
		return breaker.Failure, adaptive.TimedOut
	case errors.Is(err, context.Canceled):
		return breaker.Neutral, adaptive.Abandoned
	case err != nil && errors.As(err, new(clientError)):
		return breaker.Neutral, adaptive.Unmeasured
	case err != nil || isFailure(response.StatusCode) || response.Header.Get("Grpc-Status") == grpcUnavailable:
		return breaker.Failure, adaptive.Unmeasured
	case response.StatusCode == http.StatusTooManyRequests:
		return breaker.Success, adaptive.Unmeasured
	}
	return breaker.Success, adaptive.Answered
}
