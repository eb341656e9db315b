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
	"slices"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/base/sleep"
	"github.com/weirhq/weir/internal/middleware"
)

// TransportOptions configure [NewTransport]. The zero value is usable.
type TransportOptions struct {
	// Base makes the calls. The default is [http.DefaultTransport].
	Base http.RoundTripper
	// Amend may add attributes and costs to the call's host, method and path.
	Amend func(r *http.Request, request *weir.Request)
	// MaxAttempts counts the first one too. The default is 4.
	MaxAttempts int
	// Backoff is the longest pause before the first retry, and doubles for each
	// later one. The pause is a random time from half of that up. The default is 200 ms.
	Backoff time.Duration
	// MaxPause caps the backoff. A Retry-After beyond it is not waited for: the
	// caller gets that response. The default is 1 minute.
	MaxPause time.Duration
	// RetryRatio is the retry budget: the retries that each call earns, beyond a
	// reserve of 10. The default is 0.1.
	RetryRatio float64
}

// ErrLimited says that a call, or a retry that it needed, was not made, because the limiter denied it, or
// because its turn or the end of a Retry-After would come too late.
var ErrLimited = errors.New("weirhttp: the call is rate limited")

type transport struct {
	TransportOptions
	limiter *weir.Limiter
	hosts   hosts
}

// NewTransport paces calls through the limiter, each attempt waiting for its
// turn, so that all processes that share the limiter's store share the limit.
//
// It retries a network error, 429, 502, 503 or 504, if the request is idempotent
// (by its method, or an Idempotency-Key) and its body can be sent again. A
// Retry-After holds back all of this transport's calls to that host.
func NewTransport(limiter *weir.Limiter, options TransportOptions) http.RoundTripper {
	t := &transport{TransportOptions: options, limiter: limiter}
	t.Base, t.MaxAttempts = cmp.Or(t.Base, http.DefaultTransport), cmp.Or(t.MaxAttempts, 4)
	t.Backoff, t.MaxPause = cmp.Or(t.Backoff, 200*time.Millisecond), cmp.Or(t.MaxPause, time.Minute)
	t.RetryRatio = cmp.Or(t.RetryRatio, 0.1)
	return t
}

func (t *transport) RoundTrip(r *http.Request) (*http.Response, error) {
	ctx := r.Context()
	host := t.hosts.get(r.URL.Host)
	host.earn(t.RetryRatio)
	// last is the answer to give if a retry gets no turn.
	var last *http.Response
	for attempt, backoff := 1, min(t.Backoff, t.MaxPause); ; attempt, backoff = attempt+1, min(2*backoff, t.MaxPause) {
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
		asked := host.heed(response)
		pause := asked + jittered(backoff)
		if attempt >= t.MaxAttempts || !isRetryable(r, response) || asked > t.MaxPause || !fits(ctx, pause) ||
			!host.spend() {
			return response, err
		}
		last = setAside(response)
		if err := sleep.For(ctx, pause); err != nil {
			return nil, err
		}
		r = r.Clone(ctx)
		if r.GetBody != nil {
			r.Body, err = r.GetBody()
			if err != nil {
				return nil, err
			}
		}
	}
}

// setAside frees a response's connection and permits, and keeps it if it is small.
func setAside(response *http.Response) *http.Response {
	const small = 64 << 10
	if response == nil {
		return nil
	}
	body, err := io.ReadAll(io.LimitReader(response.Body, small))
	_ = response.Body.Close()
	if err != nil || len(body) == small {
		return nil
	}
	response.Body = io.NopCloser(bytes.NewReader(body))
	return response
}

// awaitTurn takes a turn only once the host may be called, so that the calls that
// it held back do not all go at once.
func (t *transport) awaitTurn(r *http.Request, host *host) (weir.Decision, error) {
	ctx := r.Context()
	request := weir.Request{
		Attrs: weir.Attrs{
			"host",
			r.URL.Hostname(),
			"method",
			cmp.Or(r.Method, http.MethodGet),
			"path",
			r.URL.EscapedPath(),
		},
		Final: true,
	}
	if t.Amend != nil {
		t.Amend(r, &request)
	}
	for {
		if pause := host.pause(); pause > t.MaxPause || pause > 0 && !fits(ctx, pause) {
			return weir.Decision{}, fmt.Errorf(
				"%w: %s asked for a pause, of which %s is left",
				ErrLimited,
				r.URL.Host,
				pause.Round(time.Millisecond),
			)
		} else if err := sleep.For(ctx, pause); err != nil {
			return weir.Decision{}, err
		}
		d, err := t.limiter.Wait(ctx, request)
		switch {
		case err != nil:
			return d, err
		case !d.Allowed || d.Delay > 0:
			d.Release()
			return d, fmt.Errorf("%w: limit %q has no turn for it in time (%s)", ErrLimited, d.Limit, d.Reason)
		case host.pause() <= 0:
			return d, nil
		}
		d.Release()
	}
}

// send holds any permits until the response's body ends.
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
		response.Body = heldBody{response.Body, func() { end(response.StatusCode) }}
	}
	return response, nil
}

type heldBody struct {
	io.ReadCloser
	end func()
}

func (b heldBody) Read(p []byte) (int, error) {
	n, err := b.ReadCloser.Read(p)
	if err != nil {
		b.end()
	}
	return n, err
}

func (b heldBody) Close() error {
	defer b.end()
	return b.ReadCloser.Close()
}

// isRetryable takes a nil response for a network error.
func isRetryable(r *http.Request, response *http.Response) bool {
	idempotent := r.Header.Get("Idempotency-Key") != "" ||
		slices.Contains(
			[]string{
				"",
				http.MethodGet,
				http.MethodHead,
				http.MethodOptions,
				http.MethodTrace,
				http.MethodPut,
				http.MethodDelete,
			},
			r.Method,
		)
	return idempotent && (r.Body == nil || r.Body == http.NoBody || r.GetBody != nil) &&
		(response == nil || mayPass(response))
}

func mayPass(response *http.Response) bool {
	return slices.Contains(
		[]int{
			http.StatusTooManyRequests,
			http.StatusBadGateway,
			http.StatusServiceUnavailable,
			http.StatusGatewayTimeout,
		},
		response.StatusCode,
	)
}

func jittered(most time.Duration) time.Duration { return most - rand.N(max(most/2, 1)) }

func fits(ctx context.Context, pause time.Duration) bool {
	deadline, ok := ctx.Deadline()
	return ctx.Err() == nil && (!ok || pause < time.Until(deadline))
}
