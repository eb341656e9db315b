package config

import (
	"cmp"
	"math"
	"math/big"
	"slices"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

// countedUnits are the units in which a call to a model has a cost even without prices.
var countedUnits = []string{
	amount.Requests,
	llm.TokensUnit,
	llm.InputUnit,
	llm.OutputUnit,
	llm.UncachedUnit,
	llm.UncachedInputUnit,
}

func (p *parser) parsePrices(l *LLM, n *node) {
	if n == nil {
		return
	}
	fields := p.Fields(n, "prices", "unit", "per", "models", "tools", "free_fields")
	unit, _ := p.Text(fields["unit"], "unit")
	l.money = cmp.Or(unit, defaultMoney)
	if !policy.IsRegion(l.money) || slices.Contains(countedUnits, l.money) {
		p.Fail(fields["unit"], "write it like usd", "%.64q cannot be a unit of money", l.money)
	}
	per, err := policy.ReadQuantity(&p.Reader, fields["per"], "per", amount.Decimal{Digits: 1e6}).In(0)
	if err != nil || per < 1 || per > 1e9 {
		p.Fail(fields["per"], "write it like 1M or 1k", "per must be a whole number of tokens, from 1 to 1G")
	}
	l.Prices = llm.Models[*llm.Price]{}
	p.Money = append(p.Money, l.money)
	fees := p.parseFees(fields["tools"])
	var freeFields []string
	for _, item := range p.Items(fields["free_fields"]) {
		name, _ := p.Text(item, "a field")
		freeFields = append(freeFields, name)
	}
	for _, pair := range p.Pairs(fields["models"], "models") {
		price := p.parsePrice(pair)
		price.Fees = fees
		price.FreeFields = freeFields
		price.Unit = l.money
		price.Per = per
		l.Prices[p.parseModel(pair.Key, true)] = price
	}
	if len(l.Prices) == 0 {
		p.Fail(n, "write it like {models: {small: {input: 0.15, output: 0.6}}}", "prices has no models")
	}
}

func (p *parser) parseFees(n *node) map[string]*big.Int {
	fees := map[string]*big.Int{}
	for _, tool := range p.Pairs(n, "tools") {
		if name := llm.ToolName(tool.Key.Value); name != tool.Key.Value {
			p.Fail(
				tool.Key,
				"write "+name,
				"a tool's fee is for all of its versions, so %.64q must have no date",
				tool.Key.Value,
			)
		}
		p.needValue(tool, "write the fee for one use, or 0")
		fees[tool.Key.Value] = finestParts(policy.ReadQuantity(&p.Reader, tool.Value, "a tool's fee", amount.Decimal{}))
	}
	return fees
}

// needValue reports an entry that was left empty, which must not be mistaken for zero.
func (p *parser) needValue(entry yamlfile.Pair, suggestion string) {
	if entry.Value == nil || yamlfile.IsNull(entry.Value) {
		p.Fail(entry.Key, suggestion, "%.64q has no value", entry.Key.Value)
	}
}

// rateKeys returns the keys of a set of rates, followed by others.
func rateKeys(others ...string) []string {
	keys := []string{
		"input",
		"cached_input",
		"cache_write",
		"output",
		"long_cache_write",
		"audio_input",
		"audio_output",
	}
	return append(keys, others...)
}

func (p *parser) parsePrice(model yamlfile.Pair) *llm.Price {
	fields := p.Fields(model.Value, "a model's prices", rateKeys("long_context", "tiers")...)
	price := &llm.Price{TierPrice: p.parseTier(model.Key, fields, llm.LongContext), Tiers: map[string]*llm.TierPrice{}}
	for _, tier := range p.Pairs(fields["tiers"], "tiers") {
		tierFields := p.Fields(tier.Value, "a tier's prices", rateKeys("long_context")...)
		price.Tiers[tier.Key.Value] = new(p.parseTier(tier.Key, tierFields, price.LongAbove))
	}
	return price
}

// parseTier reads the prices of one service tier. longAbove is the threshold for a long context,
// unless the tier gives its own.
func (p *parser) parseTier(name *node, fields yamlfile.Fields, longAbove int64) llm.TierPrice {
	tier := llm.TierPrice{Rates: p.parseRates(name, name.Value, fields), LongAbove: longAbove}
	long := fields["long_context"]
	switch {
	case long == nil:
	case yamlfile.IsMap(long):
		longFields := p.Fields(long, "long_context", rateKeys("above")...)
		tier.LongContext = new(p.parseRates(long, "long_context", longFields))
		tier.LongAbove = p.tokens(longFields["above"], "above", longAbove)
	case long.Value == "same":
		tier.LongAbove = math.MaxInt64
	default:
		p.Fail(
			long,
			"write it like {above: 200k, input: 6, output: 22.5}, or same",
			"long_context must be prices, or say that they are the same",
		)
	}
	return tier
}

func (p *parser) parseRates(at *node, name string, fields yamlfile.Fields) llm.Rates {
	// Both prices are required, so that forgetting one cannot make tokens free.
	if fields["input"] == nil || fields["output"] == nil {
		p.Fail(at, "give both, with output: 0 for embeddings", "%.64q needs a price for input and for output", name)
	}
	read := func(key string) *big.Int {
		if fields[key] == nil {
			return nil
		}
		return finestParts(policy.ReadQuantity(&p.Reader, fields[key], key, amount.Decimal{}))
	}
	input := read("input")
	return llm.Rates{
		Input:            input,
		Cached:           cmp.Or(read("cached_input"), input),
		CacheWrite:       cmp.Or(read("cache_write"), input),
		Output:           read("output"),
		LongWrite:        read("long_cache_write"),
		AudioInput:       read("audio_input"),
		AudioOutput:      read("audio_output"),
		StatesCacheWrite: fields["cache_write"] != nil,
	}
}

// tokens reads a number of tokens, such as 16384 or 200k, and returns fallback if n is absent.
func (p *parser) tokens(n *node, what string, fallback int64) int64 {
	if n == nil {
		return fallback
	}
	count, err := policy.ReadQuantity(&p.Reader, n, what, amount.Decimal{Digits: 1}).In(0)
	if err != nil || count < 1 || count > 1e9 {
		p.Fail(n, "write it like 16384 or 200k", "%s must be a whole number of tokens, from 1 to 1G", what)
	}
	return count
}

// finestParts converts a price to the scale of llm.Rates.
func finestParts(price amount.Decimal) *big.Int {
	scale := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(amount.MaxDecimals-price.Decimals)), nil)
	return scale.Mul(scale, big.NewInt(price.Digits))
}
