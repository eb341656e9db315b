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
	"github.com/weirhq/weir/internal/limit/engine"
)

// Dialect chooses the headers that describe quotas. The zero value is IETF.
type Dialect string

// The dialects.
const (
	// IETF is RateLimit and RateLimit-Policy, as in draft 10.
	IETF Dialect = "ietf"
	// XRateLimit is X-RateLimit-Limit, -Remaining and -Reset, of the deciding limit.
	XRateLimit Dialect = "x-ratelimit"
	Both       Dialect = "both"
)

// Headers calls set with each header of a decision. Shadow limits are left out,
// since they must not change the answer.
func (d Dialect) Headers(decision *engine.Decision, set func(name, value string)) {
	var scratch [256]byte
	if l := decision.Deciding; l != nil {
		if d != XRateLimit {
			set("RateLimit", string(appendList(scratch[:0], decision, false)))
			set("RateLimit-Policy", string(appendList(scratch[:0], decision, true)))
		}
		if d == XRateLimit || d == Both {
			decimals := decimalsShown(l)
			quota, _ := quotaOf(l, decimals)
			set("X-RateLimit-Limit", strconv.FormatInt(quota, 10))
			set("X-RateLimit-Remaining", strconv.FormatInt(remainingOf(l, decimals), 10))
			set("X-RateLimit-Reset", strconv.FormatInt(SecondsToMore(l), 10))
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

// Seconds rounds a wait up to whole ones.
func Seconds(wait time.Duration) int64 { return roundUp(wait, time.Second) }

// RetryAfter is that header, rounded up.
func RetryAfter(wait time.Duration) string { return strconv.FormatInt(Seconds(wait), 10) }

// IsDecisionHeader reports whether Headers may set one of that name.
func IsDecisionHeader(name string) bool {
	name = strings.ToLower(name)
	return strings.Contains(name, "ratelimit") || strings.HasPrefix(name, "weir-") || name == "retry-after"
}

// SetHeaders keeps each name's usual spelling, which Header.Set would change.
func (d Dialect) SetHeaders(h http.Header, decision *engine.Decision) {
	values := make([]string, 0, 5)
	d.Headers(decision, func(name, value string) {
		values = append(values, value)
		h[name] = values[len(values)-1 : len(values) : len(values)]
	})
}

func appendList(b []byte, d *engine.Decision, policies bool) []byte {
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

func appendRemaining(b []byte, l *engine.LimitResult, decimals int) []byte {
	b = strconv.AppendInt(append(b, ";r="...), remainingOf(l, decimals), 10)
	b = strconv.AppendInt(append(b, ";t="...), SecondsToMore(l), 10)
	if decimals == 0 && isFraction(l.Remaining) {
		// It is a string, since a Structured Field's decimal has only three places.
		b = append(l.Remaining.Append(append(b, `;weir-remaining="`...)), '"')
	}
	return b
}

func appendPolicy(b []byte, l *engine.LimitResult, decimals int) []byte {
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

// SecondsToMore agrees with Retry-After on a denial.
func SecondsToMore(l *engine.LimitResult) int64 { return Seconds(cmp.Or(l.RetryAfter, l.ResetAfter)) }

// appendString percent-encodes what a Structured Field string cannot hold.
func appendString(b []byte, text string) []byte {
	b = append(b, '"')
	for i := range len(text) {
		switch c := text[i]; {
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
