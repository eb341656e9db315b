package storetest

import (
	"math/big"
	"sort"

	"github.com/weirhq/weir/internal/limit/algorithm"
)

// The models restate each algorithm's definition in exact fractions, with no
// thought for speed and no code shared with the real thing. Waits and remainders
// are found by searching, not by formula.
type model interface {
	fits(now, cost int64) bool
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

func modelWait(m model, now, cost int64) int64 {
	if m.fits(now, cost) {
		return 0
	}
	if !m.fits(now+farFuture, cost) {
		return algorithm.Never
	}
	return int64(sort.Search(farFuture, func(wait int) bool { return m.fits(now+int64(wait), cost) }))
}

// modelRemaining is the largest cost that fits.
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

// windowModel keeps every admission, and weighs each by its algorithm's rule.
type windowModel struct {
	kind          algorithm.Kind
	limit, period int64
	admissions    []admission
}

func (m *windowModel) fits(now, cost int64) bool {
	var full, fading int64
	for _, a := range m.admissions {
		switch age := now/m.period - a.at/m.period; {
		case m.kind == algorithm.SlidingLog:
			if a.at > now-m.period {
				full += a.cost
			}
		case age == 0:
			full += a.cost
		case age == 1 && m.kind == algorithm.SlidingWindow:
			fading += a.cost
		}
	}
	weight := sub(whole(1), ratio(now%m.period, m.period))
	return atMost(add(whole(full+cost), mul(whole(fading), weight)), whole(m.limit))
}

func (m *windowModel) take(now, cost int64) int64 {
	m.admissions = append(m.admissions, admission{now, cost})
	return 0
}
