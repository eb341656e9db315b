package weirhttp

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"strconv"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir/internal/testenv"
)

// api is a third party in fake time. It gives its answers in turn, and then the last again.
type api struct {
	// answers are a status and perhaps a Retry-After, or "error".
	answers []string
	start   time.Time
	calls   []time.Duration
	bodies  string
}

func (a *api) RoundTrip(r *http.Request) (*http.Response, error) {
	answer := a.answers[min(len(a.calls), len(a.answers)-1)]
	a.calls = append(a.calls, time.Since(a.start))
	if r.Body != nil {
		a.bodies += string(must(io.ReadAll(r.Body)))
	}
	code, wait, _ := strings.Cut(answer, " ")
	status, err := strconv.Atoi(code)
	if err != nil {
		return nil, io.ErrUnexpectedEOF
	}
	return &http.Response{StatusCode: status, Header: http.Header{"Retry-After": {wait}}, Body: io.NopCloser(strings.NewReader("x"))}, nil
}

func withAPI(t *testing.T, limit string, answers []string, test func(*testing.T, *api, http.RoundTripper)) {
	synctest.Test(t, func(t *testing.T) {
		a := &api{answers: answers, start: time.Now()}
		test(t, a, NewTransport(local(t, "limits: [{name: a, per: host, "+limit+"}]"), TransportOptions{Base: a}))
	})
}

// call gives the status, or the error.
func call(ctx context.Context, transport http.RoundTripper, method string, body io.Reader, header http.Header) any {
	r := must(http.NewRequestWithContext(ctx, method, "http://api.test/", body))
	r.Header = header
	response, err := transport.RoundTrip(r)
	if err != nil {
		return cmp.Or(errors.Unwrap(err), err)
	}
	defer response.Body.Close()
	return response.StatusCode
}

func get(t *testing.T, transport http.RoundTripper) any {
	return call(t.Context(), transport, http.MethodGet, nil, nil)
}

func TestEveryAttemptIsPaced(t *testing.T) {
	withAPI(t, "rate: 1/10s", []string{"200", "502", "error", "200"}, func(t *testing.T, a *api, transport http.RoundTripper) {
		testenv.Equal(t, "answers", fmt.Sprint(get(t, transport), get(t, transport), len(a.calls)), "200 200 4")
		for i, at := range a.calls {
			testenv.Equal(t, "its turn, in the limiter's whole microseconds", at.Truncate(time.Microsecond), time.Duration(i)*10*time.Second)
		}
		ctx, cancel := context.WithTimeout(t.Context(), time.Second)
		defer cancel()
		testenv.Equal[any](t, "with no time for a turn", call(ctx, transport, http.MethodGet, nil, nil), ErrLimited)
	})
}

func TestARetryWithNoTurnGivesTheLastAnswer(t *testing.T) {
	withAPI(t, "rate: 1/min", []string{"503"}, func(t *testing.T, _ *api, transport http.RoundTripper) {
		ctx, cancel := context.WithTimeout(t.Context(), 3*time.Second)
		defer cancel()
		testenv.Equal[any](t, "the answer", call(ctx, transport, http.MethodGet, nil, nil), 503)
	})
}

func TestBackoffDoublesWithJitterWithinABudget(t *testing.T) {
	withAPI(t, "rate: 1000/s", []string{"503"}, func(t *testing.T, a *api, transport http.RoundTripper) {
		for range 20 {
			testenv.Equal[any](t, "the last answer", get(t, transport), 503)
		}
		for i, most := range []time.Duration{200 * time.Millisecond, 400 * time.Millisecond, 800 * time.Millisecond} {
			pause := a.calls[i+1] - a.calls[i]
			testenv.Equal(t, fmt.Sprint("a pause of ", pause), pause >= most/2 && pause <= most, true)
		}
		testenv.Equal(t, "two calls pause alike", a.calls[3] == a.calls[7]-a.calls[4], false)
		testenv.Equal(t, "attempts: the calls, the reserve, and one earned", len(a.calls), 20+10+1)
	})
}

func TestRetryAfterIsObeyed(t *testing.T) {
	// Fake time starts at this midnight.
	for _, wait := range []string{"30", "Sat, 01 Jan 2000 00:00:30 GMT"} {
		withAPI(t, "rate: 1000/s", []string{"429 " + wait, "200"}, func(t *testing.T, a *api, transport http.RoundTripper) {
			testenv.Equal[any](t, "a POST is not retried", call(t.Context(), transport, http.MethodPost, nil, nil), 429)
			testenv.Equal(t, "the next call waits", fmt.Sprint(get(t, transport), a.calls), "200 [0s 30s]")
		})
	}
	withAPI(t, "rate: 1000/s", []string{"502 5", "503 3600", "200"}, func(t *testing.T, a *api, transport http.RoundTripper) {
		testenv.Equal[any](t, "too long to wait for", get(t, transport), 503)
		testenv.Equal(t, "the retry waited", a.calls[1] > 5*time.Second, true)
		testenv.Equal[any](t, "meanwhile", get(t, transport), ErrLimited)
		time.Sleep(time.Hour)
		testenv.Equal[any](t, "afterwards", get(t, transport), 200)
	})
}

func TestOnlyWhatIsSafeIsSentAgain(t *testing.T) {
	for _, c := range []struct {
		method, answer, want string
		body                 io.Reader
		header               http.Header
	}{
		{http.MethodPut, "error", "bb", strings.NewReader("b"), nil},
		{http.MethodPut, "500", "b", strings.NewReader("b"), nil},
		{http.MethodPut, "error", "b", io.MultiReader(strings.NewReader("b")), nil},
		{http.MethodPost, "error", "b", strings.NewReader("b"), nil},
		{http.MethodPatch, "503", "b", strings.NewReader("b"), nil},
		{http.MethodPost, "503", "bb", strings.NewReader("b"), http.Header{"Idempotency-Key": {"1"}}},
	} {
		withAPI(t, "rate: 1000/s", []string{c.answer, "200"}, func(t *testing.T, a *api, transport http.RoundTripper) {
			call(t.Context(), transport, c.method, c.body, c.header)
			testenv.Equal(t, fmt.Sprint(c), a.bodies, c.want)
		})
	}
}

func TestAPermitLastsUntilTheBodyIsClosed(t *testing.T) {
	withAPI(t, "concurrency: 1, hold: 1s", []string{"502", "200"}, func(t *testing.T, a *api, transport http.RoundTripper) {
		response, err := transport.RoundTrip(must(http.NewRequestWithContext(t.Context(), http.MethodGet, "http://api.test/", nil)))
		testenv.Equal(t, "error", err, nil)
		time.AfterFunc(time.Minute, func() { _ = response.Body.Close() })
		get(t, transport)
		testenv.Equal(t, "the second call's wait", (a.calls[2] - a.calls[1]).Round(time.Second), time.Minute)
	})
}
