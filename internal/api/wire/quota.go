package wire

import (
	"math"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
)

// maxInteger is the largest that a Structured Field holds.
const maxInteger = 999_999_999_999_999

// decimalsShown returns 0 for a limit that headers describe in whole units. One whose quota is
// less than a unit is described in the unit's smallest parts, and it returns their decimals.
func decimalsShown(l *engine.LimitResult) int {
	if l.Limit.Decimals == 0 || l.Quota.Rate.Amount.Digits == 0 {
		return 0
	}
	if quota, _ := quotaOf(l, 0); quota > 0 {
		return 0
	}
	return l.Limit.Decimals
}

// quotaOf restates a rate in whole numbers of 10^-decimals and of seconds: 0.2/s is 1 in 5, and
// 10/100ms is 100 in 1. Where no short window is exact, it rounds the quota down.
func quotaOf(l *engine.LimitResult, decimals int) (quota, window int64) {
	if l.Quota.Rule.Kind == algorithm.Permits {
		return min(l.Quota.Rule.Limit, maxInteger), 0
	}
	const microsecond = 1e-6
	rate := l.Quota.Rate
	if rate.Period%1e6 == 0 && rate.Amount.Decimals <= decimals {
		return inParts(rate.Amount, decimals), rate.Period / 1e6
	}
	perSecond := rate.Amount.Float() * math.Pow10(decimals) / (float64(rate.Period) * microsecond)
	seconds := math.Ceil(float64(rate.Period) / 1e6)
	if perSecond > 0 && l.Limit.Decimals == decimals {
		seconds = max(seconds, math.Ceil(1/perSecond-microsecond))
	}
	return int64(min(perSecond*seconds+microsecond, maxInteger)), int64(min(seconds, maxInteger))
}

// remainingOf rounds down, but never to 0 while the limit still admits, since clients take that
// to mean that they must stop.
func remainingOf(l *engine.LimitResult, decimals int) int64 {
	if decimals == 0 && l.Allowed && isFraction(l.Remaining) {
		return 1
	}
	return inParts(l.Remaining, decimals)
}

// PerPeriod returns a limit's rate in its own period, and what remains of it, as whole numbers on
// the scale of the headers.
func PerPeriod(l *engine.LimitResult) (quota, remaining int64) {
	rate := l.Quota.Rate.Amount
	if l.Limit.Decimals == 0 || !isFraction(rate) {
		return inParts(rate, 0), remainingOf(l, 0)
	}
	return max(inParts(rate, l.Limit.Decimals), 1), remainingOf(l, l.Limit.Decimals)
}

// isFraction reports whether the amount is above 0 and below 1.
func isFraction(d amount.Decimal) bool {
	return d.Decimals > 0 && d.Digits > 0 && inParts(d, 0) == 0
}

// inParts rounds an amount down to a whole number of 10^-decimals.
func inParts(d amount.Decimal, decimals int) int64 {
	if d.Decimals > decimals {
		return min(d.Digits/int64(math.Pow10(d.Decimals-decimals)), maxInteger)
	}
	return min(d.Digits*int64(math.Pow10(decimals-d.Decimals)), maxInteger)
}
