package weir

import (
	"context"
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os/exec"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/frontend/httpapi"
	"github.com/weirhq/weir/internal/testenv"
)

const noNode = "http://127.0.0.1:0"

func opened(t *testing.T) func(*Limiter, error) *Limiter {
	return func(l *Limiter, err error) *Limiter {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		t.Cleanup(func() { _ = l.Close() })
		return l
	}
}

func local(t *testing.T, limits string, config Config) *Limiter {
	t.Helper()
	var err error
	config.Policy, err = ParsePolicy([]byte("{units: {usd: {decimals: 6}}, limits: [" + limits + "]}"))
	if err != nil {
		t.Fatal(err)
	}
	return opened(t)(New(config))
}

func serve(t *testing.T, handler http.Handler) string {
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return server.URL
}

func node(t *testing.T, limits string) string {
	return serve(t, httpapi.New(httpapi.Options{Engine: local(t, limits, Config{}).engine, Guard: httpapi.Guard{Token: "s"}}))
}

func connected(t *testing.T, mode FailureMode, nodes ...string) *Limiter {
	return opened(t)(Connect(Remote{Nodes: nodes, Token: "s", OnFailure: mode, Timeout: time.Minute, Logger: slog.New(slog.DiscardHandler)}))
}

func inEveryWay(t *testing.T, limits string, test func(*testing.T, *Limiter)) {
	t.Parallel()
	t.Run("memory", func(t *testing.T) { test(t, local(t, limits, Config{})) })
	t.Run("redis", func(t *testing.T) {
		test(t, local(t, limits, Config{Store: testenv.StartRedis(t).URL(), StoreTimeout: time.Minute}))
	})
	t.Run("connected", func(t *testing.T) { test(t, connected(t, FailClosed, node(t, limits))) })
}

func allow(t *testing.T, l *Limiter, r Request) Decision {
	t.Helper()
	d, err := l.Allow(t.Context(), r)
	if err != nil {
		t.Fatal(err)
	}
	return d
}

func TestDecisionsAreTheSameInEveryWay(t *testing.T) {
	const limits = `{name: spend, per: user, unit: usd, rate: 0.5/day, algorithm: sliding_log}, {name: trial, per: user, rate: 1/h, shadow: true}`
	inEveryWay(t, limits, func(t *testing.T, l *Limiter) {
		request := Request{Attrs: Attrs{"user", "replaced", "user", "\"é\n"}, Costs: []Cost{{"usd", 3, 1}}}
		first, second := allow(t, l, request), allow(t, l, request)
		if !first.Allowed || first.Remaining != 0.2 || first.Limit != "spend" || first.ShadowLimit != "" {
			t.Errorf("first: %+v", first)
		}
		if second.Reason != ReasonLimitExceeded || second.RetryAfter < 23*time.Hour || second.ShadowLimit != "trial" {
			t.Errorf("second: %+v", second)
		}
		if err := errors.Join(first.Settle(t.Context(), Cost{"usd", 125, 4}), second.Settle(t.Context(), Cost{"usd", 1, 0})); err != nil {
			t.Fatal(err)
		}
		request.Attrs, request.Final = request.Attrs[2:], true
		third := allow(t, l, request)
		if third.Remaining != 0.1875 || third.Settle(t.Context(), Cost{"usd", 0, 0}) == nil {
			t.Errorf("third: %+v", third)
		}
		for want, bad := range map[string]Request{
			"is negative": {Costs: []Cost{{"usd", -1, 2}}}, "is finer": {Costs: []Cost{{"usd", 1, 200}}}, "has no value": {Attrs: Attrs{"user"}},
		} {
			if d, err := l.Allow(t.Context(), bad); d.Allowed || err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("%+v gives %+v, %v", bad, d, err)
			}
		}
	})
}

func TestReleaseOutlivesTheContext(t *testing.T) {
	inEveryWay(t, "{name: slots, concurrency: 1}", func(t *testing.T, l *Limiter) {
		ctx, cancel := context.WithCancel(t.Context())
		first, err := l.Allow(ctx, Request{})
		cancel()
		if err != nil || allow(t, l, Request{}).Allowed || first.Renew(t.Context()) != nil {
			t.Fatalf("the permit is not held: %v", err)
		}
		first.Release()
		second := allow(t, l, Request{})
		first.Release()
		Decision{}.Release()
		if !second.Allowed || allow(t, l, Request{}).Allowed || !errors.Is(first.Renew(t.Context()), ErrExpired) {
			t.Fatal("releasing twice did not free exactly one permit")
		}
	})
}

func TestWait(t *testing.T) {
	const limits = `{name: a, match: {k: a}, rate: 20/s, burst: 1}, {name: b, match: {k: b}, rate: 20/s, algorithm: leaky_bucket}, {name: slow, match: {k: slow}, rate: 1/h}`
	inEveryWay(t, limits, func(t *testing.T, l *Limiter) {
		for _, key := range []string{"a", "b"} {
			start := time.Now()
			for range 3 {
				if d, err := l.Wait(t.Context(), Request{Attrs: Attrs{"k", key}}); !d.Allowed || d.Delay != 0 || err != nil {
					t.Fatalf("got %+v, %v", d, err)
				}
			}
			if took := time.Since(start); took < 99*time.Millisecond {
				t.Errorf("%s: three turns at 20/s took %s", key, took)
			}
		}
		slow := Request{Attrs: Attrs{"k", "slow"}}
		allow(t, l, slow)
		ctx, cancel := context.WithTimeout(t.Context(), 30*time.Minute)
		defer cancel()
		if d, err := l.Wait(ctx, slow); d.Reason != ReasonLimitExceeded || err != nil {
			t.Errorf("a turn after the deadline gives %+v, %v", d, err)
		}
		ctx, cancel = context.WithCancel(t.Context())
		time.AfterFunc(20*time.Millisecond, cancel)
		if _, err := l.Wait(ctx, slow); !errors.Is(err, context.Canceled) {
			t.Errorf("a cancelled wait gives %v", err)
		}
	})
}

func TestConnectFailsOverWithoutChargingTwice(t *testing.T) {
	good := node(t, "{name: a, rate: 5/h}")
	if d := allow(t, connected(t, FailClosed, noNode, good), Request{}); d.Remaining != 4 {
		t.Errorf("past a node that is down: %+v", d)
	}
	var reached atomic.Int64
	broken := serve(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) {
		reached.Add(1)
		panic(http.ErrAbortHandler)
	}))
	l := connected(t, FailClosed, broken, good)
	if d := allow(t, l, Request{}); d.Allowed || !d.Degraded || d.Reason != ReasonStoreUnavailable {
		t.Errorf("after a call with an unknown outcome: %+v", d)
	}
	if d := allow(t, l, Request{}); d.Remaining != 3 || reached.Load() != 1 {
		t.Errorf("the next call: %+v, and the broken node got %d", d, reached.Load())
	}
}

func TestConnectLeavesANodeThatHangsOrIsNotTrusted(t *testing.T) {
	good := node(t, "{name: a, rate: 5/h}")
	untrusted := httptest.NewUnstartedServer(nil)
	untrusted.Config.ErrorLog = slog.NewLogLogger(slog.DiscardHandler, slog.LevelInfo)
	untrusted.StartTLS()
	defer untrusted.Close()
	if d := allow(t, connected(t, FailOpen, untrusted.URL, good), Request{}); d.Degraded {
		t.Errorf("past a failed handshake: %+v", d)
	}
	l := connected(t, FailOpen, serve(t, http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-t.Context().Done() })), good)
	ctx, cancel := context.WithTimeout(t.Context(), 500*time.Millisecond)
	defer cancel()
	// On a busy machine the deadline may come before the answer by OnFailure.
	if d, err := l.Allow(ctx, Request{}); !d.Degraded && !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("from a node that hangs: %+v, %v", d, err)
	}
	if d := allow(t, l, Request{}); d.Degraded {
		t.Errorf("the next call: %+v", d)
	}
}

func TestMistakesAreErrors(t *testing.T) {
	wrongToken := opened(t)(Connect(Remote{Nodes: []string{node(t, "")}, OnFailure: FailOpen, Timeout: time.Minute}))
	_, refused := wrongToken.Allow(t.Context(), Request{})
	_, noPolicy := New(Config{})
	_, noMode := Connect(Remote{Nodes: []string{noNode}})
	_, noURL := Connect(Remote{Nodes: []string{"localhost:8080"}, OnFailure: FailOpen})
	_, badRate := OneLimit("a", "5")
	for want, err := range map[string]error{
		"Weir-Token": refused, "a policy is required": noPolicy, "OnFailure": noMode, "is not a URL": noURL, "write N/period": badRate,
		"follows its node": wrongToken.SetPolicy(nil),
	} {
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestCacheLinksNoBackend(t *testing.T) {
	deps, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "./cache").Output()
	if err != nil || !strings.Contains(string(deps), "otter") {
		t.Fatalf("go list: %v", err)
	}
	if found := regexp.MustCompile(`(?m)^.*(rueidis|sqlite|pgx|weir/queue|weir/internal/(limit|queue)\b).*`).FindAllString(string(deps), -1); found != nil {
		t.Fatalf("the cache links %q", found)
	}
}

func TestQueueLinksNoBackend(t *testing.T) {
	deps, err := exec.CommandContext(t.Context(), "go", "list", "-deps", "./queue").Output()
	if err != nil || !strings.Contains(string(deps), "internal/queue/jobs") {
		t.Fatalf("go list: %v", err)
	}
	if found := regexp.MustCompile(`(?m)^.*(rueidis|sqlite|pgx|nats|franz-go|grpc).*`).FindAllString(string(deps), -1); found != nil {
		t.Fatalf("the queue links %q", found)
	}
}

func TestRootPackageLinksNoServers(t *testing.T) {
	deps, err := exec.CommandContext(t.Context(), "go", "list", "-deps", ".").Output()
	if err != nil || !strings.Contains(string(deps), "internal/limit/engine") {
		t.Fatalf("go list: %v", err)
	}
	heavy := regexp.MustCompile(`(?m)^(database/sql$|.*(grpc|sqlite|pgx|nats|franz-go|prometheus|opentelemetry|cobra|tiktoken|weir/internal/(frontend|gateway|app|tools|control|testenv)\b)).*`)
	if found := heavy.FindAllString(string(deps), -1); found != nil {
		t.Fatalf("the root package links %q", found)
	}
}
