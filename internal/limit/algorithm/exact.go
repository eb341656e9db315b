package algorithm

import "math/bits"

// Saturated takes the place of a quotient that is too large for a double to hold exactly.
const Saturated = 1 << 52

// divide returns the quotient and remainder of (a×b + add) / by, without overflow. The quotient is
// at most Saturated. No argument may be negative.
func divide(a, b, add, by int64) (quotient, remainder int64) {
	hi, lo := bits.Mul64(uint64(a), uint64(b))
	lo, carry := bits.Add64(lo, uint64(add), 0)
	hi += carry
	if hi >= uint64(by) {
		return Saturated, 0
	}
	q, r := bits.Div64(hi, lo, uint64(by))
	if q >= Saturated {
		return Saturated, 0
	}
	return int64(q), int64(r)
}

// divideUp returns (a×b + add) / by, rounded up.
func divideUp(a, b, add, by int64) int64 {
	q, r := divide(a, b, add, by)
	if r > 0 {
		q++
	}
	return q
}

// level is a bucket's usage as the exact fraction whole + part/den, where den is the bucket's own.
type level struct{ whole, part int64 }

func (a level) less(b level) bool {
	return a.whole < b.whole || a.whole == b.whole && a.part < b.part
}

// minus returns a − b, or zero if b is larger.
func (a level) minus(b level, den int64) level {
	switch {
	case a.less(b):
		return level{}
	case a.part < b.part:
		return level{a.whole - b.whole - 1, a.part + den - b.part}
	}
	return level{a.whole - b.whole, a.part - b.part}
}
