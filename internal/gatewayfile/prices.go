package gatewayfile

import (
	"cmp"
	"math/big"
	"slices"

	"github.com/weirhq/weir/internal/amount"
	"github.com/weirhq/weir/internal/llm"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/yamlfile"
)

// countedUnits are those in which every call has a cost.
var countedUnits = []string{amount.Requests, llm.TokensUnit, llm.InputUnit, llm.OutputUnit}

func (p *parser) parsePrices(l *LLM, n *node) {
	if n == nil {
		return
	}
	fields := p.Fields(n, "prices", "unit", "per", "models")
	unit, _ := p.Text(fields["unit"], "unit")
	if l.money = cmp.Or(unit, defaultMoney); !policy.IsRegion(l.money) || slices.Contains(countedUnits, l.money) {
		p.Fail(fields["unit"], "write it like usd", "%.64q cannot be a unit of money", l.money)
	}
	per, err := policy.ReadQuantity(&p.Reader, fields["per"], "per", amount.Decimal{Digits: 1e6}).In(0)
	if err != nil || per < 1 || per > 1e9 {
		p.Fail(fields["per"], "write it like 1M or 1k", "per must be a whole number of tokens, from 1 to 1G")
	}
	l.Prices, p.Money = llm.Models[*llm.Price]{}, append(p.Money, l.money)
	for _, pair := range p.Pairs(fields["models"], "models") {
		price := p.parsePrice(pair)
		price.Unit, price.Per, l.Prices[p.parseModel(pair.Key, true)] = l.money, per, price
	}
	if len(l.Prices) == 0 {
		p.Fail(n, "write it like {models: {small: {input: 0.15, output: 0.6}}}", "prices has no models")
	}
}

func (p *parser) parsePrice(model yamlfile.Pair) *llm.Price {
	fields := p.Fields(model.Value, "a model's prices", "input", "cached_input", "cache_write", "output")
	// One that was left out must not make tokens free.
	if fields["input"] == nil || fields["output"] == nil {
		p.Fail(model.Key, "give both, with output: 0 for embeddings", "%.64q needs a price for input and for output", model.Key.Value)
	}
	input := policy.ReadQuantity(&p.Reader, fields["input"], "input", amount.Decimal{})
	read := func(key string) *big.Int { return finestParts(policy.ReadQuantity(&p.Reader, fields[key], key, input)) }
	return &llm.Price{Input: finestParts(input), Cached: read("cached_input"), CacheWrite: read("cache_write"), Output: read("output")}
}

func finestParts(price amount.Decimal) *big.Int {
	scale := new(big.Int).Exp(big.NewInt(10), big.NewInt(int64(amount.MaxDecimals-price.Decimals)), nil)
	return scale.Mul(scale, big.NewInt(price.Digits))
}
