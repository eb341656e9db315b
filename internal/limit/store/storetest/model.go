package storetest

import (
	"math/big"
	"math/rand/v2"
	"slices"
	"sort"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// spec is what the suite needs in order to test a rate algorithm.
type spec struct {
	// allowing returns a rule that admits n requests at once, and n in each period.
	allowing func(n, period int64) algorithm.Rule
	// random returns a rule for n in each period, with its other parameters drawn at random, and a
	// model of that rule.
	random func(random *rand.Rand, n, period int64) (algorithm.Rule, model)
}

// specs has an entry for every rate algorithm, which puts the algorithm through the whole suite.
var specs = map[algorithm.Kind]spec{
	algorithm.TokenBucket: {
		allowing: func(n, period int64) algorithm.Rule { return tokenBucket(n, period, n) },
		random:   randomTokenBucket,
	},
	algorithm.LeakyBucket: {
		allowing: func(n, period int64) algorithm.Rule { return leakyBucket(n, period, (n-1)*period/n) },
		random:   randomLeakyBucket,
	},
	algorithm.FixedWindow:   windowSpec(algorithm.FixedWindow),
	algorithm.SlidingWindow: windowSpec(algorithm.SlidingWindow),
	algorithm.SlidingLog:    windowSpec(algorithm.SlidingLog),
}

// rateKinds is sorted by number, so that a seed does not depend on the order of a policy's
// messages.
var rateKinds = slices.Sorted(slices.Values(algorithm.RateKinds()))

// specOf returns the spec of a rate algorithm, and panics if it has none.
func specOf(kind algorithm.Kind) spec {
	s, ok := specs[kind]
	if !ok {
		panic("storetest has no spec for " + kind.String())
	}
	return s
}

func randomTokenBucket(random *rand.Rand, n, period int64) (algorithm.Rule, model) {
	rule := tokenBucket(n, period, 1+random.Int64N(n))
	if random.IntN(4) == 0 {
		rule.Spare = random.Int64N(rule.Den)
	}
	return rule, &tokenModel{
		rate:  ratio(n, period),
		burst: add(whole(rule.Limit), ratio(rule.Spare, rule.Den)),
		level: whole(0),
	}
}

func randomLeakyBucket(random *rand.Rand, n, period int64) (algorithm.Rule, model) {
	maxWait := random.Int64N(period)
	rule := leakyBucket(n, period, maxWait)
	rule.Limit = pick(random, n, n, 1+random.Int64N(n), n+1)
	return rule, &leakyModel{interval: ratio(period, n), nextFree: whole(0), maxWait: maxWait, largest: rule.Limit}
}

func windowSpec(kind algorithm.Kind) spec {
	return spec{
		allowing: func(n, period int64) algorithm.Rule { return window(kind, n, period) },
		random: func(_ *rand.Rand, n, period int64) (algorithm.Rule, model) {
			return window(kind, n, period), &windowModel{kind: kind, limit: n, period: period}
		},
	}
}

// model restates an algorithm's definition in exact fractions. It ignores speed and shares no code
// with the real algorithm. Waits and remainders are found by searching, not by formula.
type model interface {
	// fits reports whether the cost would be admitted at that instant.
	fits(now, cost int64) bool
	// take charges the cost, and returns the delay until the caller's turn.
	take(now, cost int64) (delay int64)
}

func ratio(a, b int64) *big.Rat  { return big.NewRat(a, b) }
func whole(n int64) *big.Rat     { return big.NewRat(n, 1) }
func add(a, b *big.Rat) *big.Rat { return new(big.Rat).Add(a, b) }
func sub(a, b *big.Rat) *big.Rat { return new(big.Rat).Sub(a, b) }
func mul(a, b *big.Rat) *big.Rat { return new(big.Rat).Mul(a, b) }
func atMost(a, b *big.Rat) bool  { return a.Cmp(b) <= 0 }

func larger(a, b *big.Rat) *big.Rat {
	if atMost(a, b) {
		return b
	}
	return a
}

func roundUp(r *big.Rat) int64 {
	return -new(big.Int).Div(new(big.Int).Neg(r.Num()), r.Denom()).Int64()
}

// farFuture is further than any wait.
const farFuture = 1 << 51

// modelWait returns the shortest wait after which the model admits the cost, or algorithm.Never.
func modelWait(m model, now, cost int64) int64 {
	if m.fits(now, cost) {
		return 0
	}
	if !m.fits(now+farFuture, cost) {
		return algorithm.Never
	}
	return int64(sort.Search(farFuture, func(wait int) bool { return m.fits(now+int64(wait), cost) }))
}

// modelRemaining returns the largest cost that the model admits now.
func modelRemaining(m model, now, limit int64) int64 {
	return int64(sort.Search(int(limit)+1, func(cost int) bool { return !m.fits(now, int64(cost)+1) }))
}

type tokenModel struct {
	rate, burst, level *big.Rat
	at                 int64
}

func (m *tokenModel) levelAt(now int64) *big.Rat {
	return larger(sub(m.level, mul(m.rate, whole(now-m.at))), whole(0))
}

func (m *tokenModel) fits(now, cost int64) bool {
	return atMost(add(m.levelAt(now), whole(cost)), m.burst)
}

func (m *tokenModel) take(now, cost int64) int64 {
	m.level = add(m.levelAt(now), whole(cost))
	m.at = now
	return 0
}

type leakyModel struct {
	interval, nextFree *big.Rat
	maxWait, largest   int64
}

func (m *leakyModel) fits(now, cost int64) bool {
	return cost <= m.largest && atMost(m.nextFree, whole(now+m.maxWait))
}

func (m *leakyModel) take(now, cost int64) int64 {
	turn := larger(m.nextFree, whole(now))
	m.nextFree = add(turn, mul(m.interval, whole(cost)))
	return roundUp(turn) - now
}

type admission struct{ at, cost int64 }

// windowModel keeps every admission, and weighs each one as its kind of window prescribes.
type windowModel struct {
	kind          algorithm.Kind
	limit, period int64
	admissions    []admission
}

func (m *windowModel) fits(now, cost int64) bool {
	var full, fading int64
	for _, a := range m.admissions {
		windowsAgo := now/m.period - a.at/m.period
		switch m.kind {
		case algorithm.FixedWindow:
			if windowsAgo == 0 {
				full += a.cost
			}
		case algorithm.SlidingWindow:
			switch windowsAgo {
			case 0:
				full += a.cost
			case 1:
				fading += a.cost
			}
		case algorithm.SlidingLog:
			if a.at > now-m.period {
				full += a.cost
			}
		default:
			panic(m.kind.Unhandled())
		}
	}
	weight := sub(whole(1), ratio(now%m.period, m.period))
	return atMost(add(whole(full+cost), mul(whole(fading), weight)), whole(m.limit))
}

func (m *windowModel) take(now, cost int64) int64 {
	m.admissions = append(m.admissions, admission{now, cost})
	return 0
}
