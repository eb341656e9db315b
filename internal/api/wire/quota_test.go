package wire

import (
	"fmt"
	"net/http"
	"testing"

	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/limit/store/memory"
)

func TestLessThanAUnitIsNotSentAsNothing(t *testing.T) {
	// Each is charged 0.25, and gives X-RateLimit-Limit and -Remaining, and then Envoy's numbers.
	for limit, want := range map[string]string{
		"rate: 0.5/day":           "50 25 50 25",
		"rate: 0.001/s, burst: 1": "1 75 1 75",
		"rate: 1/day":             "1 1 1 1",
		"rate: 50.5/day":          "50 50 50 50",
		"rate: 0.25/day":          "25 0 25 0",
		"rate: 2/s, burst: 0.1":   "2 0 2 0",
	} {
		p, err := policy.Parse([]byte("{baseline: none, units: {usd: {decimals: 2}}, limits: [{name: a, unit: usd, " + limit + "}]}"))
		if err != nil {
			t.Fatal(err)
		}
		counters, err := memory.Open(memory.Options{})
		if err != nil {
			t.Fatal(err)
		}
		e := engine.New(engine.Options{Store: counters, Policy: p})
		t.Cleanup(func() {
			e.Close()
			_ = counters.Close()
		})
		c, header := e.NewCall(), http.Header{}
		c.Costs = []amount.Cost{{Unit: "usd", Amount: amount.Decimal{Digits: 25, Decimals: 2}}}
		if err := e.Decide(t.Context(), c); err != nil {
			t.Fatal(err)
		}
		XRateLimit.Headers(&c.Decision, header.Set)
		quota, remaining := PerPeriod(c.Decision.Deciding)
		if got := fmt.Sprint(header.Get("X-RateLimit-Limit"), " ", header.Get("X-RateLimit-Remaining"), " ", quota, remaining); got != want {
			t.Errorf("%s: got %s, want %s", limit, got, want)
		}
	}
}
