// Package weirllm estimates the tokens of a call to a language model, in the same way as Weir's
// gateway.
//
// It is for programs that call a provider directly. Use [Estimator.Estimate] and [Tokens.Costs] to
// reserve the estimated cost before the call, and settle the reservation with the usage that the
// provider reports afterwards.
package weirllm

import (
	"fmt"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/llm"
)

// Tokens is the estimated or actual token usage of one call.
type Tokens struct {
	// Input is the number of tokens in the prompt, including any that the provider has cached.
	Input int64
	// Output is the number of tokens that the model generates.
	Output int64
}

// Costs returns the usage as costs in three units: tokens, which is the sum of Input and Output,
// input_tokens and output_tokens.
func (t Tokens) Costs() []weir.Cost {
	return []weir.Cost{
		{Unit: llm.TokensUnit, Amount: t.Input + t.Output},
		{Unit: llm.InputUnit, Amount: t.Input},
		{Unit: llm.OutputUnit, Amount: t.Output},
	}
}

// UncachedCosts returns the usage as costs in the units uncached_tokens and uncached_input_tokens.
// They leave out cached, which is the part of Input that was read from the provider's prompt cache,
// and is clamped to the range from 0 to Input. For an estimate, pass 0.
func (t Tokens) UncachedCosts(cached int64) []weir.Cost {
	input := t.Input - min(max(cached, 0), t.Input)
	return []weir.Cost{{Unit: llm.UncachedUnit, Amount: input + t.Output}, {Unit: llm.UncachedInputUnit, Amount: input}}
}

// An Estimator estimates the tokens of calls. It counts text with OpenAI's o200k_base vocabulary,
// whichever model a call names. It is safe for concurrent use. Create one with [NewEstimator].
type Estimator struct{ tokenizer *llm.Tokenizer }

// NewEstimator returns an Estimator. It builds tables from a vocabulary that is compiled into the
// program, which takes about a tenth of a second and several megabytes, so create one Estimator and
// reuse it.
func NewEstimator() *Estimator { return &Estimator{llm.NewTokenizer()} }

// Estimate returns the estimated tokens of the call with the given URL path and JSON body. It does
// no I/O. The path must be that of OpenAI's chat completions, completions, embeddings or responses,
// or of Anthropic's messages.
//
// Input counts the prompt, with 1,000 tokens for each image, sound or file. Output is the call's
// own cap on output tokens, or defaultOutput if it has none, times the number of completions that
// it asks for. For embeddings, Output is 0.
//
// Estimate returns an error if the path is not one of those above, or the body is not a valid
// request.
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
