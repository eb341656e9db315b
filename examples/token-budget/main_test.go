package main

import (
	"fmt"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/weirllm"
)

// Each call reserves 208 of 250 tokens, and uses 18.
func TestCallsSettleOnWhatWasUsed(t *testing.T) {
	limiter, err := newLimiter("")
	if err != nil {
		t.Fatal(err)
	}
	defer limiter.Close()
	a := &assistant{limiter: limiter, estimator: weirllm.NewEstimator(), provider: testenv.StartProvider(t).URL}
	for _, c := range [][2]string{
		{"500", "the provider answered 500 Internal Server Error"},
		{"m", "one two three<nil>"}, {"m", "one two three<nil>"}, {"m", "one two three<nil>"},
		{"m", "denied by budget: limit_exceeded"},
	} {
		a.model = c[0]
		if got := fmt.Sprint(a.ask(t.Context(), "u", "hello")); got != c[1] {
			t.Errorf("got %s, want %s", got, c[1])
		}
	}
}
