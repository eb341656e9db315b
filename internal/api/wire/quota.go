package wire

import (
	"math"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
)

// maxInteger is the largest integer that an HTTP Structured Field can hold.
const maxInteger = 999_999_999_999_999

// decimalsShown returns the scale of a limit's numbers in the headers. It is normally 0, for whole
// units. A quota of less than one unit would show as 0, so for such a limit it returns the unit's
// decimal places.
func decimalsShown(l *decision.LimitResult) int {
	if l.Limit.Decimals == 0 || l.Quota.Rate.Amount.Digits == 0 {
		return 0
	}
	if quota, _ := quotaOf(l, 0); quota > 0 {
		return 0
	}
	return l.Limit.Decimals
}

// quotaOf returns a limit's rate as a whole quota, in units of 10^-decimals, per window of whole
// seconds. For example, 0.2/s is 1 per 5 seconds, and 10/100ms is 100 per second. If no short
// window is exact, it rounds the quota down.
func quotaOf(l *decision.LimitResult, decimals int) (quota, window int64) {
	if l.Quota.Rule.Kind == algorithm.Permits {
		return min(l.Quota.Rule.Limit, maxInteger), 0
	}
	const microsecond = 1e-6
	rate := l.Quota.Rate
	if rate.Period%1e6 == 0 && rate.Amount.Decimals <= decimals {
		return scaleTo(rate.Amount, decimals), rate.Period / 1e6
	}
	perSecond := rate.Amount.Float() * math.Pow10(decimals) / (float64(rate.Period) * microsecond)
	seconds := math.Ceil(float64(rate.Period) / 1e6)
	if perSecond > 0 && l.Limit.Decimals == decimals {
		seconds = max(seconds, math.Ceil(1/perSecond-microsecond))
	}
	return int64(min(perSecond*seconds+microsecond, maxInteger)), int64(min(seconds, maxInteger))
}

// remainingOf returns what is left of a limit, in units of 10^-decimals. It rounds down, but does
// not round a fraction to 0 while the limit still admits, since clients take 0 to mean stop.
func remainingOf(l *decision.LimitResult, decimals int) int64 {
	if decimals == 0 && l.Allowed && isFraction(l.Remaining) {
		return 1
	}
	return scaleTo(l.Remaining, decimals)
}

// PerPeriod returns a limit's quota for its own period, and what remains of that quota, as whole
// numbers. They are in whole units, or in the unit's smallest parts if the quota is below one unit.
func PerPeriod(l *decision.LimitResult) (quota, remaining int64) {
	rate := l.Quota.Rate.Amount
	if l.Limit.Decimals == 0 || !isFraction(rate) {
		return scaleTo(rate, 0), remainingOf(l, 0)
	}
	return max(scaleTo(rate, l.Limit.Decimals), 1), remainingOf(l, l.Limit.Decimals)
}

// isFraction reports whether the amount is above 0 and below 1.
func isFraction(d amount.Decimal) bool {
	return d.Decimals > 0 && d.Digits > 0 && scaleTo(d, 0) == 0
}

// scaleTo returns d in units of 10^-decimals, rounded down and capped at maxInteger.
func scaleTo(d amount.Decimal, decimals int) int64 {
	if d.Decimals > decimals {
		return min(d.Digits/int64(math.Pow10(d.Decimals-decimals)), maxInteger)
	}
	return min(d.Digits*int64(math.Pow10(decimals-d.Decimals)), maxInteger)
}
