package main

import (
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"testing"

	"github.com/weirhq/weir/weirllm"
)

// complete stands in for a provider. It fails for the model "500".
func complete(w http.ResponseWriter, r *http.Request) {
	var call struct{ Model string }
	switch {
	case r.URL.Path != "/v1/chat/completions" || json.NewDecoder(r.Body).Decode(&call) != nil:
		w.WriteHeader(http.StatusBadRequest)
	case call.Model == "500":
		w.WriteHeader(http.StatusInternalServerError)
	default:
		fmt.Fprint(w, `{"choices": [{"message": {"content": "one two three"}}], "usage": {"prompt_tokens": 11, "completion_tokens": 7}}`)
	}
}

// Each call reserves 208 of 250 tokens, and uses 18.
func TestCallsSettleOnWhatWasUsed(t *testing.T) {
	limiter, err := newLimiter("")
	if err != nil {
		t.Fatal(err)
	}
	defer limiter.Close()
	provider := httptest.NewServer(http.HandlerFunc(complete))
	defer provider.Close()
	a := &assistant{limiter: limiter, estimator: weirllm.NewEstimator(), provider: provider.URL}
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
