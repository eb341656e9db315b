package algorithm

import "math/bits"

// Part returns the rule with the fraction n/of of its rate and of its allowance. It returns the
// whole rule if n is at least of, and a closed rule if n is not positive. It rounds down, so the
// parts of a rule never add up to more than the rule.
func (r *Rule) Part(n, of int64) Rule {
	part := *r
	switch {
	case r.Closed || n >= of:
	case n <= 0:
		part = Rule{Kind: r.Kind, Closed: true, Period: r.Period, Calendar: r.Calendar, Zone: r.Zone}
	case !r.Kind.IsBucket():
		part.Limit, _ = divide(r.Limit, n, 0, of)
	default:
		num, den := product(r.Num, r.Den, n, of)
		part = NewBucket(r.Kind, num, den)
		whole, rest := divide(r.Limit, n, 0, of)
		spare, _ := divide(r.Spare, n, 0, r.Den)
		part.Limit = whole + (rest+spare)/of
		part.Period = r.Period
		part.Spare, _ = divide((rest+spare)%of, part.Den, 0, of)
		if r.Kind == LeakyBucket {
			// A leaky bucket's Limit bounds a single cost, and a Limit of 0 would lift that bound.
			part.Limit = max(part.Limit, min(r.Limit, 1))
			part.Spare = 0
		}
	}
	return part
}

// product returns a/b × c/d as a fraction. It rounds the fraction down if the exact terms would
// exceed MaxAmount.
func product(a, b, c, d int64) (num, den int64) {
	common := gcd(c, d)
	c /= common
	d /= common
	first := gcd(a, d)
	second := gcd(c, b)
	a /= first
	b /= second
	c /= second
	d /= first
	num, _ = divide(a, c, 0, 1)
	den, _ = divide(b, d, 0, 1)
	if max(num, den) <= MaxAmount {
		return num, den
	}
	// The exact terms are too large. Scale a/b up as far as MaxAmount allows, for precision, and
	// round only the numerator. It still fits, because c/d is below 1.
	a *= first
	b *= second
	scale := int64(1) << max(bits.Len64(MaxAmount)-1-bits.Len64(uint64(max(a, b))), 0)
	num, _ = divide(a*scale, c*second, 0, d*first)
	return num, b * scale
}

func gcd(a, b int64) int64 {
	for b != 0 {
		a, b = b, a%b
	}
	return a
}
