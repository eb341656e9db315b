package wire

import (
	"cmp"
	"fmt"
	"net/http"
	"strconv"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/limit/algorithm"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/decision"
)

// Dialect chooses which rate limit headers a response gets. The zero value means IETF.
type Dialect string

// These are the supported dialects.
const (
	// IETF sends RateLimit and RateLimit-Policy, as in draft 10 of the IETF specification.
	IETF Dialect = "ietf"
	// XRateLimit sends X-RateLimit-Limit, -Remaining and -Reset, for the deciding limit only.
	XRateLimit Dialect = "x-ratelimit"
	// Both sends the headers of IETF and of XRateLimit.
	Both Dialect = "both"
)

// Headers calls set for each response header that describes the decision. It leaves out shadow
// limits, since they must not affect the response.
func (d Dialect) Headers(decision *decision.Decision, set func(name, value string)) {
	var scratch [256]byte
	if l := decision.Deciding; l != nil {
		if d != XRateLimit {
			set("RateLimit", string(appendLimitList(scratch[:0], decision, false)))
			set("RateLimit-Policy", string(appendLimitList(scratch[:0], decision, true)))
		}
		if d == XRateLimit || d == Both {
			decimals := decimalsShown(l)
			quota, _ := quotaOf(l, decimals)
			set("X-RateLimit-Limit", strconv.FormatInt(quota, 10))
			set("X-RateLimit-Remaining", strconv.FormatInt(remainingOf(l, decimals), 10))
			set("X-RateLimit-Reset", strconv.FormatInt(SecondsToReset(l), 10))
		}
	}
	set("Weir-Policy-Version", strconv.FormatInt(decision.PolicyVersion, 10))
	if decision.Degraded {
		set("Weir-Degraded", "true")
	}
	if !decision.Allowed {
		set("Weir-Decision-Id", decision.ID.String())
	}
	if decision.RetryAfter > 0 {
		set("Retry-After", RetryAfter(decision.RetryAfter))
	}
}

// Seconds returns wait in whole seconds, rounded up.
func Seconds(wait time.Duration) int64 { return roundUp(wait, time.Second) }

// RetryAfter returns the value of a Retry-After header for wait, rounded up to whole seconds.
func RetryAfter(wait time.Duration) string { return strconv.FormatInt(Seconds(wait), 10) }

// IsDecisionHeader reports whether name, in any letter case, may be one of the headers that
// Dialect.Headers sets.
func IsDecisionHeader(name string) bool {
	name = strings.ToLower(name)
	return strings.Contains(name, "ratelimit") || strings.HasPrefix(name, "weir-") || name == "retry-after"
}

// SetHeaders sets the decision's headers in h. It keeps spellings such as "RateLimit", which
// Header.Set would change to "Ratelimit".
func (d Dialect) SetHeaders(h http.Header, decision *decision.Decision) {
	// All the headers share one backing array, which saves an allocation for each.
	values := make([]string, 0, 5)
	d.Headers(decision, func(name, value string) {
		values = append(values, value)
		h[name] = values[len(values)-1 : len(values) : len(values)]
	})
}

// appendLimitList appends the value of the RateLimit-Policy header if policies is true, and
// otherwise the value of the RateLimit header.
func appendLimitList(b []byte, d *decision.Decision, policies bool) []byte {
	for i := range d.Limits {
		l := &d.Limits[i]
		if l.Limit.Shadow {
			continue
		}
		if len(b) > 0 {
			b = append(b, ", "...)
		}
		b = appendString(b, l.Limit.Name)
		decimals := decimalsShown(l)
		if policies {
			b = appendPolicy(b, l, decimals)
		} else {
			b = appendRemaining(b, l, decimals)
		}
		if decimals > 0 {
			b = strconv.AppendInt(append(b, ";weir-decimals="...), int64(decimals), 10)
		}
	}
	return b
}

// appendRemaining appends one limit's parameters for the RateLimit header.
func appendRemaining(b []byte, l *decision.LimitResult, decimals int) []byte {
	b = strconv.AppendInt(append(b, ";r="...), remainingOf(l, decimals), 10)
	b = strconv.AppendInt(append(b, ";t="...), SecondsToReset(l), 10)
	if decimals == 0 && isFraction(l.Remaining) {
		// The exact amount is a string, since a Structured Field decimal has only three places.
		b = append(l.Remaining.Append(append(b, `;weir-remaining="`...)), '"')
	}
	return b
}

// appendPolicy appends one limit's parameters for the RateLimit-Policy header.
func appendPolicy(b []byte, l *decision.LimitResult, decimals int) []byte {
	quota, window := quotaOf(l, decimals)
	b = strconv.AppendInt(append(b, ";q="...), quota, 10)
	if l.Quota.Rule.Kind == algorithm.Permits {
		return append(b, `;qu="concurrent-requests"`...)
	}
	b = strconv.AppendInt(append(b, ";w="...), window, 10)
	if l.Limit.Unit != amount.Requests {
		b = appendString(append(b, ";weir-unit="...), l.Limit.Unit)
	}
	return b
}

// SecondsToReset returns the reset time that headers give for a limit, in seconds. If the limit
// denied the request, that is the time until a retry, so that it agrees with Retry-After.
func SecondsToReset(l *decision.LimitResult) int64 {
	return Seconds(cmp.Or(l.RetryAfter, l.ResetAfter))
}

// appendString appends text as a Structured Field string. It percent-encodes the bytes that such a
// string cannot hold.
func appendString(b []byte, text string) []byte {
	b = append(b, '"')
	for i := range len(text) {
		c := text[i]
		switch {
		case c == '"' || c == '\\':
			b = append(b, '\\', c)
		case c < ' ' || c > '~' || c == '%':
			b = fmt.Appendf(b, "%%%02X", c)
		default:
			b = append(b, c)
		}
	}
	return append(b, '"')
}
