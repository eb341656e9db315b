package config

import (
	"net/http"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/weirhq/weir/internal/gateway/rfc9111"
)

// writeHeaderPattern matches the headers of writes and of SDKs that say nothing about who is
// calling, beyond those that rfc9111.RoleOf knows.
var writeHeaderPattern = regexp.MustCompile(`(?i)^(` +
	`content-(digest|encoding|language|md5)|expect|(x-)?idempotency-key|prefer|proxy-connection|trailer|transfer-encoding|` +
	`upgrade|http2-settings|x-requested-with|postman-token|x-stainless-.+|amz-sdk-(invocation-id|request)` +
	`)$`)

// MayNameCaller reports whether a header could identify the caller, although a repeated request
// need not match it. That holds for every header outside Compared that is not known to be neutral
// or to change with each retry. The name must be in canonical form.
func (q *Queue) MayNameCaller(name string) bool {
	isNeutral := rfc9111.RoleOf(name) != rfc9111.Unknown || writeHeaderPattern.MatchString(name)
	return !isNeutral && !slices.Contains(q.Compared, name) && !perTryPattern.MatchString(name)
}

// isSetByGateway reports whether the gateway controls the header on a queued request, so that the
// client's value cannot be stored. The name must be in canonical form.
func isSetByGateway(name string) bool {
	switch name {
	case "Idempotency-Key", "Host", "Content-Length", "Expect", "Trailer", "Accept-Encoding":
		return true
	}
	probe := http.Header{name: {"x"}}
	rfc9111.DropHopByHop(probe)
	isHopByHop := len(probe) == 0
	return isHopByHop || strings.HasPrefix(name, "Weir-")
}

// parseStoredHeaders returns the sorted, canonical names of the headers that are stored with a job.
func (p *parser) parseStoredHeaders(n *node) []string {
	// These headers are always stored, since a body cannot be interpreted without them.
	names := []string{"Content-Type", "Content-Encoding"}
	for _, item := range p.Items(n) {
		text, _ := p.Text(item, "a header")
		name := http.CanonicalHeaderKey(text)
		switch {
		case !httpguts.ValidHeaderFieldName(name) || strings.Contains(name, "*"):
			p.Fail(
				item,
				"write each name in full, like [Accept-Language, X-Request-Id]",
				"%.64q is not a header's name",
				text,
			)
		case isSetByGateway(name):
			p.Fail(item, "remove it", "%s is the gateway's to set on a queued request", name)
		case credentialPattern.MatchString(name):
			p.Warn(
				item,
				"pass on attributes instead, if the upstream can take them",
				"%s may be a credential, and is stored in the clear with its job, even a dead one",
				name,
			)
		}
		names = append(names, name)
	}
	slices.Sort(names)
	return slices.Compact(names)
}

// perTryPattern matches the headers whose values a client or a proxy may change on each retry.
var perTryPattern = regexp.MustCompile(
	`(?i)request-?id|correlation|trace|baggage|\bb3\b|^forwarded$|forwarded-(for|port|server)$|real-ip|retry|attempt|nonce|signature|timestamp|^(x-(amz-|ms-)?)?date$|user-agent`,
)
