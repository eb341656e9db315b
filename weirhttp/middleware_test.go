package weirhttp

import (
	"context"
	"fmt"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/frontend/httpapi"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store/memory"
	"github.com/weirhq/weir/internal/testenv"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func local(t *testing.T, source string) *weir.Limiter {
	l := must(weir.New(weir.Config{Policy: must(weir.ParsePolicy([]byte(source))), Logger: slog.New(slog.DiscardHandler)}))
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func connect(t *testing.T, node string, mode weir.FailureMode) *weir.Limiter {
	l := must(weir.Connect(weir.Remote{Nodes: []string{node}, OnFailure: mode, Timeout: time.Minute, Logger: slog.New(slog.DiscardHandler)}))
	t.Cleanup(func() { _ = l.Close() })
	return l
}

func bothWays(t *testing.T, source string, test func(*testing.T, *weir.Limiter)) {
	t.Run("local", func(t *testing.T) { test(t, local(t, source)) })
	t.Run("connected", func(t *testing.T) {
		counters := must(memory.Open(memory.Options{}))
		defer counters.Close()
		node := httptest.NewServer(httpapi.New(httpapi.Options{Engine: engine.New(engine.Options{Store: counters, Policy: must(policy.ParseIn("", []byte(source)))})}))
		defer node.Close()
		test(t, connect(t, node.URL, weir.FailClosed))
	})
}

func post(ctx context.Context, handler http.Handler, path, body string, headers ...string) *httptest.ResponseRecorder {
	w, r := httptest.NewRecorder(), httptest.NewRequestWithContext(ctx, http.MethodPost, path, strings.NewReader(body))
	r.Header.Set("Content-Type", "application/x-www-form-urlencoded")
	for i := 0; i < len(headers); i += 2 {
		r.Header.Set(headers[i], headers[i+1])
	}
	handler.ServeHTTP(w, r)
	return w
}

func limited(l *weir.Limiter, handle http.HandlerFunc) http.Handler {
	return Middleware(l, Options{})(handle)
}

func nothing(http.ResponseWriter, *http.Request) {}

func TestOnlyFailedLoginsCount(t *testing.T) {
	const source = `
attributes: {login: {form: user, lowercase: true}}
limits: [{name: bad-logins, match: {path: /login}, per: login, rate: 2/h, count_if: {status: 401}}]`
	bothWays(t, source, func(t *testing.T, l *weir.Limiter) {
		handler := limited(l, func(w http.ResponseWriter, r *http.Request) {
			if r.FormValue("password") != "right" {
				w.WriteHeader(http.StatusUnauthorized)
			}
		})
		for _, step := range []struct {
			body string
			want int
		}{
			{"user=ann&password=right", 200}, {"user=ann&password=right", 200}, {"user=ann&password=right", 200},
			{"user=ann", 401}, {"user=ANN+", 401}, {"user=bob&user=ann", 400}, {"user=bob&password=right", 200},
		} {
			testenv.Equal(t, step.body, post(t.Context(), handler, "/login", step.body).Code, step.want)
		}
		w := post(t.Context(), handler, "/LOGIN/", "user=ann&password=right")
		testenv.Equal(t, "the denial", fmt.Sprint(w.Code, w.Header()["Ratelimit-Policy"], w.Header()["Content-Type"]), `429 ["bad-logins";q=2;w=3600] [application/problem+json]`)
		testenv.Equal(t, w.Body.String(), strings.Contains(w.Body.String(), `#quota-exceeded`) && strings.Contains(w.Body.String(), `["bad-logins"]`), true)
		testenv.Equal(t, "Retry-After and the id are set", w.Header().Get("Retry-After") != "" && w.Header().Get("Weir-Decision-Id") != "", true)
	})
}

func TestPermitsAreFreedOnReturnPanicAndDisconnect(t *testing.T) {
	bothWays(t, "limits: [{name: slots, concurrency: 1, hold: 1h}]", func(t *testing.T, l *weir.Limiter) {
		isFree := func() bool { return must(l.Allow(t.Context(), weir.Request{Peek: true})).Allowed }
		post(t.Context(), limited(l, func(http.ResponseWriter, *http.Request) { testenv.Equal(t, "free within", isFree(), false) }), "/", "")
		testenv.Equal(t, "free after a return", isFree(), true)
		func() {
			defer func() { testenv.Equal(t, "the panic goes on", recover(), "boom") }()
			post(t.Context(), limited(l, func(http.ResponseWriter, *http.Request) { panic("boom") }), "/", "")
		}()
		testenv.Equal(t, "free after a panic", isFree(), true)

		stuck := make(chan struct{})
		server := httptest.NewServer(limited(l, func(w http.ResponseWriter, _ *http.Request) {
			testenv.Equal(t, "flushing", http.NewResponseController(w).Flush(), nil)
			<-stuck
		}))
		defer server.Close()
		defer close(stuck)
		response, err := server.Client().Get(server.URL)
		testenv.Equal(t, "streaming", err, nil)
		testenv.Equal(t, "free during a stream", isFree(), false)
		testenv.Equal(t, "hanging up", response.Body.Close(), nil)
		testenv.Eventually(t, "the permit to be freed", isFree)
	})
}

func TestHangingUpAvoidsNoSettlement(t *testing.T) {
	bothWays(t, "limits: [{name: slots, concurrency: 1}, {name: budget, unit: tokens, rate: 1000/h, algorithm: sliding_log}]", func(t *testing.T, l *weir.Limiter) {
		ctx, hangUp := context.WithCancel(t.Context())
		defer hangUp()
		peek := func(n int64) weir.Decision {
			return must(l.Allow(t.Context(), weir.Request{Peek: true, Costs: []weir.Cost{{Unit: "tokens", Amount: n}}}))
		}
		estimate := Options{Amend: func(_ *http.Request, r *weir.Request) { r.Costs = []weir.Cost{{Unit: "tokens", Amount: 10}} }}
		post(ctx, Middleware(l, estimate)(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
			hangUp()
			testenv.Eventually(t, "the permit to be freed", func() bool { return peek(0).Allowed })
			testenv.Equal(t, "settling", DecisionFrom(r.Context()).Settle(t.Context(), weir.Cost{Unit: "tokens", Amount: 400}), nil)
		})), "/", "")
		testenv.Equal(t, "left", peek(1000).Remaining, 600)
	})
}

func TestDelayIsWaitedOutAndPermitsAreRenewed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l, start := local(t, "limits: [{name: a, rate: 1/5s, algorithm: leaky_bucket, max_wait: 9s}, {name: b, concurrency: 1, hold: 1s}]"), time.Now()
		post(t.Context(), limited(l, nothing), "/", "")
		post(t.Context(), limited(l, func(http.ResponseWriter, *http.Request) {
			testenv.Equal(t, "its turn", time.Since(start), 5*time.Second)
			time.Sleep(time.Minute)
			testenv.Equal(t, "meanwhile", post(t.Context(), limited(l, nothing), "/", "").Code, 429)
		}), "/", "")
	})
}

func TestAPIKeysAreLookedUpAndReloaded(t *testing.T) {
	rows := testenv.File(t, "rows.csv", "key,tenant\nk1,acme\n")
	source := "attributes: {key: {header: X-Key, secret: true}}\nlookup: {by: key, unknown: deny, file: " + rows + "}\nlimits: [{name: a, per: tenant, rate: 1/h}]"
	bothWays(t, source, func(t *testing.T, l *weir.Limiter) {
		for i, key := range []string{"k2", "k1", "k1"} {
			testenv.Equal(t, key, post(t.Context(), limited(l, nothing), "/", "", "X-Key", key, "Tenant", "other").Code, []int{401, 200, 429}[i])
		}
	})
	handler := limited(local(t, source), nothing)
	testenv.Equal(t, "replacing", os.Rename(testenv.File(t, "next.csv", "key,tenant\nk2,acme\n"), rows), nil)
	testenv.Eventually(t, "the new key", func() bool { return post(t.Context(), handler, "/", "", "X-Key", "k2").Code == 200 })
	w := post(t.Context(), handler, "/", "", "X-Key", "k1")
	testenv.Equal(t, "the old key", fmt.Sprint(w.Code, w.Header()["Weir-Policy-Version"]), "401 [1]")
}

func TestWithoutANodeTheFailureModeAnswers(t *testing.T) {
	for mode, want := range map[weir.FailureMode]int{weir.FailOpen: 200, weir.FailClosed: 503} {
		testenv.Equal(t, "status", post(t.Context(), limited(connect(t, "http://127.0.0.1:0", mode), nothing), "/", "").Code, want)
	}
}

func TestANodeThatRefusesTheLimitersTokenIsNotTheCallersFault(t *testing.T) {
	node := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
		httperr.New(http.StatusUnauthorized, "the token is wrong").Send(w)
	}))
	defer node.Close()
	l := connect(t, node.URL, weir.FailOpen)
	_, err := l.Allow(t.Context(), weir.Request{})
	testenv.EqualText(t, "the error", err, "weir: the node refused the call: the token is wrong")
	written := httptest.NewRecorder()
	weir.WriteError(written, err)
	for _, got := range []*httptest.ResponseRecorder{written, post(t.Context(), limited(l, nothing), "/", "")} {
		if got.Code != http.StatusInternalServerError || strings.Contains(got.Body.String(), "token") {
			t.Errorf("the end user gets %d %s", got.Code, got.Body)
		}
	}
}
