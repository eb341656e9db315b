package weirllm_test

import (
	"fmt"

	"github.com/weirhq/weir/weirllm"
)

func ExampleEstimator_Estimate() {
	estimator := weirllm.NewEstimator()
	fmt.Println(estimator.Estimate("/v1/chat/completions", []byte(`{"messages": [{"role": "user", "content": "hello"}], "n": 2}`), 500))
	fmt.Println(estimator.Estimate("/v1/messages", []byte(`{"messages": [{"role": "user", "content": "hello"}], "max_tokens": 64}`), 500))
	fmt.Println(estimator.Estimate("/v1/images/generations", []byte(`{}`), 500))
	// Output:
	// {8 1000} <nil>
	// {8 64} <nil>
	// {0 0} weirllm: "/v1/images/generations" is not a path like /v1/chat/completions or /v1/messages
}

func ExampleTokens_UncachedCosts() {
	fmt.Println(weirllm.Tokens{Input: 1000, Output: 50}.UncachedCosts(900))
	// Output: [{uncached_tokens 150 0} {uncached_input_tokens 100 0}]
}
