package weir_test

import (
	"context"
	"fmt"
	"log"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"os"
	"time"

	"github.com/weirhq/weir"
)

func Example() {
	policy, err := weir.OneLimit("signups", "2/min", "ip")
	if err != nil {
		log.Fatal(err)
	}
	limiter, err := weir.New(weir.Config{Policy: policy})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	for range 3 {
		d, err := limiter.Allow(context.Background(), weir.Request{Attrs: weir.Attrs{"ip", "192.0.2.1"}})
		fmt.Println(d.Allowed, d.Reason, d.Remaining, err)
	}
	// Output:
	// true ok 1 <nil>
	// true ok 0 <nil>
	// false limit_exceeded 0 <nil>
}

func newLimiter(source string) *weir.Limiter {
	policy, err := weir.ParsePolicy([]byte(source))
	if err != nil {
		log.Fatal(err)
	}
	limiter, err := weir.New(weir.Config{Policy: policy})
	if err != nil {
		log.Fatal(err)
	}
	return limiter
}

func ExampleParsePolicy() {
	_, err := weir.ParsePolicy([]byte("limits:\n  - {name: api, rate: 60/min, brust: 10}"))
	fmt.Println(err)
	// Output:
	// weir: invalid policy:
	// line 2: unknown key "brust" in a limit; did you mean "burst"?
}

// This example needs a control plane, so it is not run.
func ExampleControl() {
	limiter, err := weir.New(weir.Config{
		Control: &weir.Control{URLs: []string{"http://127.0.0.1:8082"}, Token: os.Getenv("WEIR_CONTROL_TOKEN")},
		DataDir: "weir-data",
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()
	fmt.Println("following version", limiter.PolicyStatus().Version)
}

func ExampleLimiter_PolicyStatus() {
	policy, _ := weir.OneLimit("api", "60/min")
	limiter, _ := weir.New(weir.Config{Policy: policy})
	defer limiter.Close()
	_ = limiter.SetPolicy(policy)
	fmt.Printf("%+v\n", limiter.PolicyStatus())
	// Output: {Version:2 Stale:false}
}

func ExampleConnect() {
	limiter, err := weir.Connect(weir.Remote{
		Nodes:     []string{"http://127.0.0.1:0"}, // no node is here
		OnFailure: weir.FailOpen,
		Logger:    slog.New(slog.DiscardHandler),
	})
	if err != nil {
		log.Fatal(err)
	}
	defer limiter.Close()

	d, err := limiter.Allow(context.Background(), weir.Request{Attrs: weir.Attrs{"user", "alice"}})
	fmt.Println(d.Allowed, d.Degraded, err)
	// Output: true true <nil>
}

func ExampleLimiter_Wait() {
	limiter := newLimiter("limits: [{name: partner-api, rate: 100/s, burst: 1}]")
	defer limiter.Close()
	ctx, cancel := context.WithTimeout(context.Background(), time.Minute)
	defer cancel()

	for range 2 {
		d, err := limiter.Wait(ctx, weir.Request{})
		fmt.Println(d.Allowed, err)
	}
	// Output:
	// true <nil>
	// true <nil>
}

func ExampleLimiter_SetPolicy() {
	limiter := newLimiter("{limits: [{name: api, rate: 100/h}]}")
	defer limiter.Close()
	ctx := context.Background()

	before, _ := limiter.Allow(ctx, weir.Request{Costs: []weir.Cost{{Unit: "requests", Amount: 60}}})
	raised, _ := weir.OneLimit("api", "200/h")
	err := limiter.SetPolicy(raised)
	after, _ := limiter.Allow(ctx, weir.Request{Peek: true})
	fmt.Println(before.Remaining, after.Remaining, err)
	// Output: 40 140 <nil>
}

func ExampleDecision_Release() {
	limiter := newLimiter("limits: [{name: exports, concurrency: 1}]")
	defer limiter.Close()

	export := func() {
		d, _ := limiter.Allow(context.Background(), weir.Request{})
		defer d.Release()
		fmt.Println(d.Allowed)
	}
	export()
	export()
	// Output:
	// true
	// true
}

func ExampleDecision_Renew() {
	limiter := newLimiter("limits: [{name: exports, concurrency: 1, hold: 30s}]")
	defer limiter.Close()
	ctx := context.Background()

	d, _ := limiter.Allow(ctx, weir.Request{})
	fmt.Println(d.Hold(), d.Renew(ctx))
	d.Release()
	fmt.Println(d.Renew(ctx))
	// Output:
	// 30s <nil>
	// weir: the decision has expired or is finished
}

func ExampleDecision_Settle() {
	limiter := newLimiter("limits: [{name: budget, unit: tokens, rate: 1000/day, algorithm: sliding_log}]")
	defer limiter.Close()
	ctx := context.Background()

	estimate := weir.Request{Costs: []weir.Cost{{Unit: "tokens", Amount: 500}}}
	d, _ := limiter.Allow(ctx, estimate)
	err := d.Settle(ctx, weir.Cost{Unit: "tokens", Amount: 312})
	estimate.Peek = true
	after, _ := limiter.Allow(ctx, estimate)
	fmt.Println(d.Remaining, after.Remaining, err)
	// Output: 500 688 <nil>
}

func ExampleDecision_Finish() {
	limiter := newLimiter("limits: [{name: bad-logins, per: login, rate: 1/15min, count_if: {status: 401}}]")
	defer limiter.Close()
	ctx := context.Background()

	for _, status := range []int{200, 401, 200} {
		d, _ := limiter.Allow(ctx, weir.Request{Attrs: weir.Attrs{"login", "alice"}})
		fmt.Println(d.Allowed, d.Finish(ctx, status))
	}
	// Output:
	// true <nil>
	// true <nil>
	// false <nil>
}

func ExampleLoadPolicy() {
	_, err := weir.LoadPolicy("examples/policy.yaml")
	fmt.Println(err)
	// Output: <nil>
}

// The middleware in package weirhttp takes these steps for you, and also waits out delays and finishes decisions.
func ExampleLimiter_RequestFrom() {
	limiter := newLimiter("{attributes: {user: {query: user}}, limits: [{name: api, per: user, rate: 1/h}]}")
	defer limiter.Close()
	handle := func(w http.ResponseWriter, r *http.Request) {
		var d weir.Decision
		request, err := limiter.RequestFrom(r)
		if err == nil {
			d, err = limiter.Allow(r.Context(), request)
		}
		switch {
		case err != nil:
			weir.WriteError(w, err)
		case !d.Allowed:
			d.WriteDenial(w)
		default:
			d.SetHeaders(w.Header())
		}
	}

	for _, target := range []string{"/?user=a", "/?user=a", "/?user=a&user=b"} {
		w := httptest.NewRecorder()
		handle(w, httptest.NewRequest(http.MethodGet, target, nil))
		fmt.Println(w.Code)
	}
	// Output:
	// 200
	// 429
	// 400
}

func ExampleLimiter_HotKeys() {
	limiter := newLimiter("limits: [{name: api, per: user, rate: 100/s}]")
	defer limiter.Close()

	for n := range 10_000 {
		user := "alice"
		if n%2 == 0 {
			user = fmt.Sprint("user-", n)
		}
		_, _ = limiter.Allow(context.Background(), weir.Request{Attrs: weir.Attrs{"user", user}})
	}
	keys, _ := limiter.HotKeys()
	fmt.Println(keys[0].Limit, keys[0].Key)
	// Output: api user=alice
}

// Each region would have its own Redis as Store.
func ExampleRegion() {
	policy, _ := weir.ParsePolicy([]byte("limits: [{name: signups, rate: 2/day, regions: {mode: home, home: eu}}]"))
	eu, _ := weir.New(weir.Config{Policy: policy, Region: weir.Region{Name: "eu", Token: "a shared secret"}})
	defer eu.Close()
	mux := http.NewServeMux()
	mux.Handle("/v1/region", eu.RegionHandler())
	server := httptest.NewServer(mux)
	defer server.Close()

	us, _ := weir.New(weir.Config{Policy: policy, Region: weir.Region{
		Name: "us", Token: "a shared secret", Peers: map[string][]string{"eu": {server.URL}}, Timeout: 10 * time.Second,
	}})
	defer us.Close()
	for _, limiter := range []*weir.Limiter{us, eu, us} {
		d, _ := limiter.Allow(context.Background(), weir.Request{})
		fmt.Println(d.Allowed)
	}
	// Output:
	// true
	// true
	// false
}
