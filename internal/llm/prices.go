package llm

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"math/big"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/limit/amount"
)

// moneyDecimals is the number of decimal places to which a call's cost is calculated.
const moneyDecimals = 9

// LongContext is the default number of input tokens above which providers charge a higher rate.
const LongContext = 200_000

// Models maps model names to values. A key that ends in * matches every name with that prefix.
type Models[V any] map[string]V

// Find returns the value for the exact name, or else for the longest matching prefix. ok is false
// if no key matches.
func (m Models[V]) Find(model string) (value V, ok bool) {
	value, ok = m[model]
	if ok {
		return value, true
	}
	longest := -1
	for pattern, v := range m {
		start, isStart := strings.CutSuffix(pattern, "*")
		if isStart && len(start) > longest && strings.HasPrefix(model, start) {
			value = v
			longest = len(start)
		}
	}
	return value, longest >= 0
}

// Overlaps reports whether some model matches both name, which may end in *, and a key of m.
func (m Models[V]) Overlaps(name string) bool {
	start, isStart := strings.CutSuffix(name, "*")
	for pattern := range m {
		if isStart && strings.HasPrefix(pattern, start) {
			return true
		}
	}
	_, ok := m.Find(name)
	return ok
}

// Rates are the prices of Price.Per tokens of each kind, as multiples of 10^-amount.MaxDecimals of
// the unit of money.
type Rates struct {
	// These are the prices of plain input, input read from the prompt cache, input written to that
	// cache, and output. None is nil.
	Input, Cached, CacheWrite, Output *big.Int
	// StatesCacheWrite is false if no price was configured for cache writes, so that CacheWrite
	// equals Input.
	StatesCacheWrite bool
	// These are the prices of long-lived cache writes and of audio. Each is nil unless it was
	// configured.
	LongWrite, AudioInput, AudioOutput *big.Int
}

// TierPrice is what a model costs in one service tier.
type TierPrice struct {
	Rates
	// LongContext replaces Rates for a call with more than LongAbove input tokens. If it is nil,
	// the price of such a call is unknown.
	LongContext *Rates
	LongAbove   int64
}

func (t *TierPrice) ratesFor(input int64) *Rates {
	if t.LongContext != nil && input > t.LongAbove {
		return t.LongContext
	}
	return &t.Rates
}

// Price is what a model costs. Its methods do not modify it, so they are safe for concurrent use.
type Price struct {
	// Unit is the unit of money, such as usd.
	Unit string
	// Per is the number of tokens that each rate is for.
	Per int64
	// TierPrice is the price in the standard tier.
	TierPrice
	// Tiers holds the prices in the other tiers, by name.
	Tiers map[string]*TierPrice
	// Fees holds the price of one use of each tool, on the same scale as Rates.
	Fees map[string]*big.Int
	// FreeFields names further request fields that cost nothing, besides those that this package
	// knows.
	FreeFields []string
}

// Unpriced describes the first thing that the request asks for which has no price, and returns the
// configuration key that would give it one. Both results are empty if the price fully covers a call
// with the given input tokens.
func (p *Price) Unpriced(r *Request, input int64) (what, key string) {
	for _, field := range r.unlisted {
		if !slices.Contains(p.FreeFields, field) {
			return fmt.Sprintf("the field %.64q", field), "free_fields"
		}
	}
	for _, tool := range slices.Sorted(maps.Keys(r.tools)) {
		if p.Fees[tool] == nil {
			return fmt.Sprintf("the tool %.64q", tool), "tools"
		}
	}
	if name := r.Tier.name(); name != "" && name != flexTier && p.Tiers[name] == nil {
		return fmt.Sprintf("the tier %.64q", name), "tiers"
	}
	tier := p.tierOf(r.Tier, Tier{})
	rates := tier.ratesFor(input)
	// In these calls the input is a batch of separate prompts, so its size is not that of one
	// context.
	isBatch := r.API == Embeddings || r.API == Completions && r.Answers > 1
	switch {
	case input > tier.LongAbove && tier.LongContext == nil && !isBatch:
		return fmt.Sprintf("a prompt of more than %d tokens", tier.LongAbove), "long_context"
	case r.hasLongCache && rates.LongWrite == nil:
		return "caching for longer than the default", "long_cache_write"
	case r.API == Messages && r.hasCache && !rates.StatesCacheWrite:
		return "caching", "cache_write"
	case r.audioInput > 0 && rates.AudioInput == nil:
		return "audio in the prompt", "audio_input"
	case r.hasAudioOutput && rates.AudioOutput == nil:
		return "audio in the answer", "audio_output"
	}
	return "", ""
}

// tierOf returns the price of the tier that served the call. If that tier has none, it returns the
// price of the requested tier, or else of the standard tier.
func (p *Price) tierOf(asked, served Tier) *TierPrice {
	actual := asked
	actual.update(served)
	for _, name := range [...]string{actual.name(), asked.name()} {
		if name == "" {
			break
		}
		if tier := p.Tiers[name]; tier != nil {
			return tier
		}
	}
	return &p.TierPrice
}

// Estimate returns the bill to reserve for a request with the given input and output tokens. Where
// tokens may turn out to be of a more expensive kind, it assumes that they are. p may be nil.
func (p *Price) Estimate(r *Request, input, output int64) Bill {
	b := Bill{Usage: Usage{Input: input, Output: output}, Asked: r.Tier, AudioInput: r.audioInput}
	if r.hasAudioOutput {
		b.AudioOutput = output
	}
	b.Uses = r.eachUse(r.expectedUses)
	if p == nil {
		return b
	}
	// Anthropic writes to its prompt cache only on request, while OpenAI does so automatically.
	mayWrite := r.API != Embeddings && (r.API != Messages || r.hasCache)
	rates := p.tierOf(r.Tier, Tier{}).ratesFor(input)
	switch {
	case r.hasLongCache && rates.LongWrite != nil:
		b.CacheWrite = max(input-b.AudioInput, 0)
		b.LongWrite = b.CacheWrite
	case mayWrite && rates.CacheWrite.Cmp(rates.Input) > 0:
		b.CacheWrite = max(input-b.AudioInput, 0)
	}
	return b
}

// Cost returns the cost of a bill, which is exact except that it is rounded up to moneyDecimals
// places. Tokens of a kind that has no price of its own are charged as the plainer kind that they
// are a part of.
func (p *Price) Cost(b Bill) amount.Cost {
	var sum, part, count big.Int
	add := func(price *big.Int, times int64) {
		if price != nil && times > 0 {
			sum.Add(&sum, part.Mul(price, count.SetInt64(times)))
		}
	}
	rates := p.tierOf(b.Asked, b.Served).ratesFor(b.Input)
	fresh := b.Input - b.Cached - b.CacheWrite
	audioInput := min(b.AudioInput, fresh)
	audioOutput := min(b.AudioOutput, b.Output)
	longWrite := min(b.LongWrite, b.CacheWrite)
	add(rates.Input, fresh-audioInput)
	add(cmp.Or(rates.AudioInput, rates.Input), audioInput)
	add(rates.Cached, b.Cached)
	add(rates.CacheWrite, b.CacheWrite-longWrite)
	add(cmp.Or(rates.LongWrite, rates.CacheWrite), longWrite)
	add(rates.Output, b.Output-audioOutput)
	add(cmp.Or(rates.AudioOutput, rates.Output), audioOutput)
	for tool, times := range b.Uses {
		add(p.Fees[tool], times*p.Per)
	}
	divisor := p.Per * int64(math.Pow10(amount.MaxDecimals-moneyDecimals))
	// Adding divisor-1 first makes the division round up.
	sum.Add(&sum, count.SetInt64(divisor-1))
	sum.Div(&sum, part.SetInt64(divisor))
	digits := int64(math.MaxInt64)
	if sum.IsInt64() {
		digits = sum.Int64()
	}
	return amount.Cost{Unit: p.Unit, Amount: amount.Decimal{Digits: digits, Decimals: moneyDecimals}, Rounds: true}
}
