package llm

import (
	"math"
	"math/big"
	"strings"

	"github.com/weirhq/weir/internal/amount"
)

// moneyDecimals is how finely a call's cost is worked out.
const moneyDecimals = 9

// Models has a value for each name, or for each start of a name that is followed by *.
type Models[V any] map[string]V

// Find takes the name itself, and else the longest start.
func (m Models[V]) Find(model string) (value V, ok bool) {
	if value, ok = m[model]; ok {
		return value, true
	}
	longest := -1
	for pattern, v := range m {
		if start, isStart := strings.CutSuffix(pattern, "*"); isStart && len(start) > longest && strings.HasPrefix(model, start) {
			value, longest = v, len(start)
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

// Price is of Per tokens, in parts of 10^-amount.MaxDecimals of its Unit.
type Price struct {
	Unit                              string
	Per                               int64
	Input, Cached, CacheWrite, Output *big.Int
}

// Of is exact, but that it is rounded up to moneyDecimals.
func (p *Price) Of(u Usage) amount.Cost {
	var sum, part, count big.Int
	prices := [...]*big.Int{p.Input, p.Cached, p.CacheWrite, p.Output}
	for i, tokens := range [...]int64{u.Input - u.Cached - u.CacheWrite, u.Cached, u.CacheWrite, u.Output} {
		sum.Add(&sum, part.Mul(prices[i], count.SetInt64(tokens)))
	}
	divisor := p.Per * int64(math.Pow10(amount.MaxDecimals-moneyDecimals))
	sum.Div(sum.Add(&sum, count.SetInt64(divisor-1)), part.SetInt64(divisor))
	digits := int64(math.MaxInt64)
	if sum.IsInt64() {
		digits = sum.Int64()
	}
	return amount.Cost{Unit: p.Unit, Amount: amount.Decimal{Digits: digits, Decimals: moneyDecimals}, Rounds: true}
}
