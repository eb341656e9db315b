// Package weirllm gives a program that calls a model itself the gateway's
// estimate, to reserve before the call and settle after it.
package weirllm

import (
	"fmt"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/llm"
)

// Tokens are those of one call. Input includes any that the provider has cached.
type Tokens struct{ Input, Output int64 }

// Costs are in the units tokens, input_tokens and output_tokens.
func (t Tokens) Costs() []weir.Cost {
	return []weir.Cost{
		{Unit: llm.TokensUnit, Amount: t.Input + t.Output},
		{Unit: llm.InputUnit, Amount: t.Input},
		{Unit: llm.OutputUnit, Amount: t.Output},
	}
}

// UncachedCosts are in the units uncached_tokens and uncached_input_tokens, which leave out the
// part of Input that was read from the provider's cache. For an estimate, cached is 0.
func (t Tokens) UncachedCosts(cached int64) []weir.Cost {
	input := t.Input - min(max(cached, 0), t.Input)
	return []weir.Cost{{Unit: llm.UncachedUnit, Amount: input + t.Output}, {Unit: llm.UncachedInputUnit, Amount: input}}
}

// Estimator holds a tokenizer. It is safe for concurrent use.
type Estimator struct{ tokenizer *llm.Tokenizer }

// NewEstimator loads the vocabulary, which is in the program, so make one and keep it.
func NewEstimator() *Estimator { return &Estimator{llm.NewTokenizer()} }

// Estimate takes the path and JSON of a call to OpenAI's chat, completions,
// embeddings or responses, or to Anthropic's messages. Output is the call's own
// cap, or if it has none, defaultOutput for each answer.
func (e *Estimator) Estimate(path string, body []byte, defaultOutput int64) (Tokens, error) {
	api := llm.APIOf(path)
	if api == llm.Unknown {
		return Tokens{}, fmt.Errorf("weirllm: %.100q is not a path like /v1/chat/completions or /v1/messages", path)
	}
	r, err := e.tokenizer.Parse(api, body, llm.DefaultMedia)
	if err != nil {
		return Tokens{}, fmt.Errorf("weirllm: %w", err)
	}
	return Tokens{r.Prompt, r.Output(max(defaultOutput, 0))}, nil
}
