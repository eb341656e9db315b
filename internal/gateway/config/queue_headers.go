package config

import (
	"regexp"
	"slices"

	"github.com/weirhq/weir/internal/gateway/httpcache"
)

// writeHeaderPattern matches the headers of writes and of SDKs that say nothing of who is calling,
// beyond those that the cache knows.
var writeHeaderPattern = regexp.MustCompile(`(?i)^(` +
	`content-(digest|encoding|language|md5)|expect|(x-)?idempotency-key|prefer|proxy-connection|trailer|transfer-encoding|` +
	`upgrade|http2-settings|x-requested-with|postman-token|x-stainless-.+|amz-sdk-(invocation-id|request)` +
	`)$`)

// MayNameCaller reports whether a header that a repeat need not match could still say who is calling.
// That is so of every header that is not known to be neutral, or to change with each try.
func (q *Queue) MayNameCaller(name string) bool {
	isNeutral := httpcache.RoleOf(name) != httpcache.Unknown || writeHeaderPattern.MatchString(name)
	return !isNeutral && !slices.Contains(q.Compared, name) && !perTryPattern.MatchString(name)
}
