package weirhttp

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net/http"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/middleware"
)

// TransportOptions configure [NewTransport]. The zero value is usable.
type TransportOptions struct {
	// Base sends each attempt. The default is [http.DefaultTransport].
	Base http.RoundTripper
	// Amend, if not nil, is called before each attempt is decided. It may add costs, and attributes
	// beyond the host, method and path that the transport sets. It may be called concurrently.
	Amend func(r *http.Request, request *weir.Request)
	// MaxAttempts is the most times that a request is sent, including the first. The default is 4.
	MaxAttempts int
	// Backoff is the longest pause before the first retry, and doubles for each later retry. The
	// actual pause is a random time between half of the backoff and all of it, plus any
	// Retry-After. The default is 200 ms.
	Backoff time.Duration
	// MaxPause caps the backoff. If a response has a longer Retry-After, the transport returns that
	// response instead of waiting. The default is 1 minute.
	MaxPause time.Duration
	// RetryRatio sets the retry budget. Each host starts with a reserve of 10 retries, and each
	// request to it earns back RetryRatio of a retry. While the reserve is empty, failures are not
	// retried. The default is 0.1.
	RetryRatio float64
}

// ErrLimited is wrapped by the error that the transport returns when it does not send a request, or
// a retry that the request needed. Either the limiter denied the request, or the wait for the
// limiter or for the end of a Retry-After would have been too long. Test for it with [errors.Is].
var ErrLimited = errors.New("weirhttp: the call is rate limited")

type transport struct {
	TransportOptions
	limiter *weir.Limiter
	hosts   hostTable
}

// NewTransport returns an [http.RoundTripper] that paces outgoing requests with limiter. Each
// attempt blocks in [weir.Limiter.Wait], with the attributes host, method and path, so all
// processes that share the limiter's store share its limits. Concurrency permits are held until the
// response's body is read to its end or closed.
//
// The transport retries a network error and the statuses 429, 502, 503 and 504, with exponential
// backoff. It does so only if the request is idempotent, by its method or by an Idempotency-Key
// header, and its body can be sent again. A Retry-After on one of those statuses pauses all of this
// transport's requests to that host.
//
// The transport is safe for concurrent use.
func NewTransport(limiter *weir.Limiter, options TransportOptions) http.RoundTripper {
	t := &transport{TransportOptions: options, limiter: limiter}
	t.Base = cmp.Or(t.Base, http.DefaultTransport)
	t.MaxAttempts = cmp.Or(t.MaxAttempts, 4)
	t.Backoff = cmp.Or(t.Backoff, 200*time.Millisecond)
	t.MaxPause = cmp.Or(t.MaxPause, time.Minute)
	t.RetryRatio = cmp.Or(t.RetryRatio, 0.1)
	return t
}

// RoundTrip implements http.RoundTripper, as NewTransport describes.
func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	ctx := r.Context()
	host := t.hosts.get(r.URL.Host)
	host.earnRetries(t.RetryRatio)
	// last is the previous attempt's response, which is returned if the retry is rate limited.
	var last *http.Response
	backoff := min(t.Backoff, t.MaxPause)
	for attempt := 1; ; attempt++ {
		d, err := t.awaitTurn(r, host)
		if err != nil {
			if r.Body != nil {
				_ = r.Body.Close()
			}
			if last != nil && errors.Is(err, ErrLimited) {
				return last, nil
			}
			return nil, err
		}
		response, err := t.send(r, d)
		asked := host.noteRetryAfter(response)
		pause := asked + jittered(backoff)
		if attempt >= t.MaxAttempts || !isRetryable(r, response) || asked > t.MaxPause ||
			!endsBeforeDeadline(ctx, pause) {
			return response, err
		}
		if !host.spendRetry() {
			return response, err
		}
		last = bufferResponse(response)
		if err := sleep.For(ctx, pause); err != nil {
			return nil, err
		}
		backoff = min(2*backoff, t.MaxPause)
		r = r.Clone(ctx)
		if r.GetBody != nil {
			r.Body, err = r.GetBody()
			if err != nil {
				return nil, err
			}
		}
	}
}

// bufferResponse reads and closes a response's body, which frees its connection and its permits. It
// returns the response with the body in memory, or nil if response is nil or the body is too large
// or cannot be read.
func bufferResponse(response *http.Response) *http.Response {
	const maxBuffered = 64 << 10
	if response == nil {
		return nil
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, maxBuffered))
	_ = response.Body.Close()
	if err != nil || len(body) == maxBuffered {
		return nil
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	return response
}

// awaitTurn blocks until the host is not paused and the limiter admits r. It asks the limiter only
// after the pause has ended, so that the requests which the pause held back are not all sent at
// once.
func (t *transport) awaitTurn(r *http.Request, host *hostState) (weir.Decision, error) {
	ctx := r.Context()
	request := weir.Request{
		Attrs: weir.Attrs{
			"host", r.URL.Hostname(),
			"method", cmp.Or(r.Method, http.MethodGet),
			"path", r.URL.EscapedPath(),
		},
		Final: true,
	}
	if t.Amend != nil {
		t.Amend(r, &request)
	}
	for {
		pause := host.pauseLeft()
		if pause > t.MaxPause || pause > 0 && !endsBeforeDeadline(ctx, pause) {
			left := pause.Round(time.Millisecond)
			err := fmt.Errorf("%w: %s asked for a pause, of which %s is left", ErrLimited, r.URL.Host, left)
			return weir.Decision{}, err
		}
		if err := sleep.For(ctx, pause); err != nil {
			return weir.Decision{}, err
		}
		d, err := t.limiter.Wait(ctx, request)
		switch {
		case err != nil:
			return d, err
		case !d.Allowed || d.Delay > 0:
			d.Release()
			return d, fmt.Errorf("%w: limit %q has no turn for it in time (%s)", ErrLimited, d.Limit, d.Reason)
		case host.pauseLeft() <= 0:
			return d, nil
		}
		// The host asked for a new pause while this call was waiting for the limiter.
		d.Release()
	}
}

// send makes one attempt, and keeps the decision's ticket and permits until the response's body
// ends.
func (t *transport) send(r *http.Request, d weir.Decision) (*http.Response, error) {
	end := middleware.Keep(r.Context(), d)
	response, err := t.Base.RoundTrip(r)
	switch {
	case err != nil:
		end(0)
		return nil, err
	case d.Hold() == 0 || response.StatusCode == http.StatusSwitchingProtocols:
		end(response.StatusCode)
	default:
		response.Body = finishingBody{response.Body, func() { end(response.StatusCode) }}
	}
	return response, nil
}

// finishingBody is a response body that calls end when it is closed, or when a read reaches its end
// or fails.
type finishingBody struct {
	io.ReadCloser
	end func()
}

func (b finishingBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		b.end()
	}
	return n, err
}

func (b finishingBody) Close() error {
	defer b.end()
	return b.ReadCloser.Close()
}

// isRetryable reports whether r may be sent again after response. A nil response stands for a
// network error.
func isRetryable(r *http.Request, response *http.Response) bool {
	canResendBody := r.Body == nil || r.Body == http.NoBody || r.GetBody != nil
	return isIdempotent(r) && canResendBody && (response == nil || isTransient(response))
}

func isIdempotent(r *http.Request) bool {
	switch r.Method {
	case "", http.MethodGet, http.MethodHead, http.MethodOptions, http.MethodTrace, http.MethodPut, http.MethodDelete:
		return true
	}
	return r.Header.Get("Idempotency-Key") != ""
}

// isTransient reports whether the response's status is a failure that a later attempt may not meet.
func isTransient(response *http.Response) bool {
	switch response.StatusCode {
	case http.StatusTooManyRequests, http.StatusBadGateway, http.StatusServiceUnavailable, http.StatusGatewayTimeout:
		return true
	}
	return false
}

// jittered returns a random duration between most/2 and most.
func jittered(most time.Duration) time.Duration { return most - rand.N(max(most/2, 1)) }

// endsBeforeDeadline reports whether ctx is still live, and a pause that starts now would end
// before its deadline.
func endsBeforeDeadline(ctx context.Context, pause time.Duration) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() == nil && (!ok || pause < time.Until(deadline))
}
