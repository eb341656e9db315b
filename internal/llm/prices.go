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

// moneyDecimals is how finely a call's cost is worked out.
const moneyDecimals = 9

// LongContext is the input, in tokens, above which providers begin to charge more for each.
const LongContext = 200_000

// Models has a value for each name, or for each start of a name that is followed by *.
type Models[V any] map[string]V

// Find takes the name itself, and else the longest start.
func (m Models[V]) Find(model string) (value V, ok bool) {
	value, ok = m[model]
	if ok {
		return value, true
	}
	longest := -1
	for pattern, v := range m {
		if start, isStart := strings.CutSuffix(
			pattern,
			"*",
		); isStart && len(start) > longest &&
			strings.HasPrefix(model, start) {
			value = v
			longest = len(start)
		}
	}
	return value, longest >= 0
}

// Overlaps reports whether a name, which may end in *, can mean a model that is here.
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

// Rates are the prices of Per tokens, in parts of 10^-amount.MaxDecimals of a unit of money.
type Rates struct {
	Input, Cached, CacheWrite, Output *big.Int
	// StatesCacheWrite is false if CacheWrite is only taken to be Input.
	StatesCacheWrite bool
	// These are nil unless they are stated.
	LongWrite, AudioInput, AudioOutput *big.Int
}

// TierPrice is what a model costs in one tier.
type TierPrice struct {
	Rates
	// LongContext replaces Rates for a call whose input is above LongAbove. Where it is nil, the
	// price of such a call is not known.
	LongContext *Rates
	LongAbove   int64
}

func (t *TierPrice) ratesFor(input int64) *Rates {
	if t.LongContext != nil && input > t.LongAbove {
		return t.LongContext
	}
	return &t.Rates
}

// Price is what a model costs.
type Price struct {
	Unit string
	Per  int64
	// TierPrice is that of the standard tier, and Tiers has the others by their names.
	TierPrice
	Tiers map[string]*TierPrice
	// Fees has the price of one use of each tool, in the same parts as Rates.
	Fees map[string]*big.Int
	// FreeFields are the fields of a request that cost nothing, besides those known to.
	FreeFields []string
}

// Lacks returns what the request asks for that may cost more than is stated, with the key of the
// prices that would state it. Both are empty if the price covers a call with that much input.
func (p *Price) Lacks(r *Request, input int64) (what, key string) {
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
	// The input of these is a batch, and not one context.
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

// tierOf takes the tier that served the call, and where that has no price, the one asked for.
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

// Estimate returns the bill of a request with that input and output, before it is known which of
// those tokens are of a dearer kind. The price may be nil.
func (p *Price) Estimate(r *Request, input, output int64) Bill {
	b := Bill{Usage: Usage{Input: input, Output: output}, Asked: r.Tier, AudioInput: r.audioInput}
	if r.hasAudioOutput {
		b.AudioOutput = output
	}
	b.Uses = r.eachUse(r.expectedUses)
	if p == nil {
		return b
	}
	// Anthropic writes to its cache only when it is asked to, and OpenAI by itself.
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

// Of is exact, but that it is rounded up to moneyDecimals. What has no price of its own is
// charged as the plain tokens that it is a part of.
func (p *Price) Of(b Bill) amount.Cost {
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
	sum.Div(sum.Add(&sum, count.SetInt64(divisor-1)), part.SetInt64(divisor))
	digits := int64(math.MaxInt64)
	if sum.IsInt64() {
		digits = sum.Int64()
	}
	return amount.Cost{Unit: p.Unit, Amount: amount.Decimal{Digits: digits, Decimals: moneyDecimals}, Rounds: true}
}
