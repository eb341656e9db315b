package gatewayfile

import (
	"regexp"
	"slices"
)

// neutralHeaderPattern matches the headers that are known to say nothing of who is calling: those of
// HTTP itself and of browsers, and those that proxies, CDNs and SDKs add.
var neutralHeaderPattern = regexp.MustCompile(`(?i)^(` +
	`accept(-charset|-encoding|-language)?|cache-control|connection|content-(digest|encoding|language|length|md5|type)|` +
	`dnt|early-data|expect|idempotency-key|if-(match|modified-since|none-match|range|unmodified-since)|keep-alive|` +
	`origin|pragma|prefer|priority|proxy-connection|range|referer|save-data|te|trailer|transfer-encoding|` +
	`upgrade(-insecure-requests)?|http2-settings|via|x-requested-with|sec-(ch-.+|fetch-.+|gpc|purpose)|` +
	`x-forwarded-(host|prefix|proto|scheme|ssl)|x-scheme|(true|x|fastly)-client-ip|cdn-loop|x-(queue|request)-start|` +
	`cf-(connecting-ip|ipcountry|ray|visitor)|cloudfront-.+|x-amz-cf-id|x-azure-(clientip|ref|socketip)|x-timer|x-varnish|` +
	`x-envoy-(expected-rq-timeout-ms|external-address|internal|original-path)|x-datadog-.+|newrelic|postman-token|` +
	`x-stainless-.+|amz-sdk-(invocation-id|request)|x-idempotency-key` +
	`)$`)

// MayNameCaller reports whether a header that a repeat need not match could still say who is calling.
// That is so of every header that is not known to be neutral, or to change with each try.
func (q *Queue) MayNameCaller(name string) bool {
	return !slices.Contains(q.Compared, name) && !neutralHeaderPattern.MatchString(name) && !perTryPattern.MatchString(name)
}
