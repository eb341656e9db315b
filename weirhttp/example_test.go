package weirhttp_test

import (
	"fmt"
	"log"
	"net/http"
	"net/http/httptest"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/weirhttp"
)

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

func ExampleMiddleware() {
	limiter := newLimiter("limits: [{name: client, per: [ip], rate: 1/h}]")
	defer limiter.Close()
	handler := weirhttp.Middleware(limiter, weirhttp.Options{})(http.NotFoundHandler())

	for range 2 {
		w := httptest.NewRecorder()
		handler.ServeHTTP(w, httptest.NewRequest(http.MethodGet, "/", nil))
		fmt.Println(w.Code, w.Header().Get("RateLimit-Policy"))
	}
	// Output:
	// 404 "client";q=1;w=3600
	// 429 "client";q=1;w=3600
}

func ExampleDecisionFrom() {
	limiter := newLimiter("limits: [{name: budget, unit: tokens, rate: 1000/h, algorithm: sliding_log}]")
	defer limiter.Close()
	limit := weirhttp.Middleware(limiter, weirhttp.Options{Amend: func(_ *http.Request, request *weir.Request) {
		request.Costs = []weir.Cost{{Unit: "tokens", Amount: 500}}
	}})
	handler := limit(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) {
		d := weirhttp.DecisionFrom(r.Context())
		fmt.Println(d.Remaining, d.Settle(r.Context(), weir.Cost{Unit: "tokens", Amount: 100}))
	}))

	for range 2 {
		handler.ServeHTTP(httptest.NewRecorder(), httptest.NewRequest(http.MethodPost, "/chat", nil))
	}
	// Output:
	// 500 <nil>
	// 400 <nil>
}

func ExampleNewTransport() {
	answers := make(chan int, 2)
	answers <- http.StatusServiceUnavailable
	answers <- http.StatusOK
	partner := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(<-answers) }))
	defer partner.Close()

	limiter := newLimiter("limits: [{name: partner, per: [host], rate: 10/s}]")
	defer limiter.Close()
	client := &http.Client{Transport: weirhttp.NewTransport(limiter, weirhttp.TransportOptions{})}
	response, err := client.Get(partner.URL)
	if err != nil {
		panic(err)
	}
	defer response.Body.Close()
	fmt.Println(response.Status)
	// Output: 200 OK
}
