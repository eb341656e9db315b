package rfc9111

import (
	"net/http"
	"slices"
	"strings"
)

// Role says how a request header affects which requests can share a cache entry.
type Role uint8

const (
	// Unknown headers may identify a caller, so requests that differ in them share only public
	// entries.
	Unknown Role = iota
	// Ordinary headers separate entries only if the upstream names them in Vary.
	Ordinary
	// Target headers change which resource is requested, so they separate even public entries.
	Target
)

// RoleOf returns the role of a header, whose name must be in canonical form. It matches whole names
// and no prefixes, since a family such as Cf-* or X-Forwarded-* also includes credentials.
func RoleOf(name string) Role {
	switch name {
	// HTTP itself.
	case "Accept", "Accept-Charset", "Accept-Encoding", "Accept-Language", "Cache-Control", "Connection",
		"Content-Length", "Content-Type", "Date", "Host", "If-Match", "If-Modified-Since", "If-None-Match",
		"If-Range", "If-Unmodified-Since", "Keep-Alive", "Max-Forwards", "Pragma", "Priority", "Range",
		"Referer", "Te", "User-Agent":
		return Ordinary
		// Browsers.
	case "Alt-Used", "Device-Memory", "Dnt", "Downlink", "Dpr", "Origin", "Purpose", "Rtt", "Save-Data",
		"Ect", //nolint:misspell // ECT is a client hint
		"Sec-Ch-Device-Memory", "Sec-Ch-Dpr", "Sec-Ch-Prefers-Color-Scheme", "Sec-Ch-Prefers-Reduced-Motion",
		"Sec-Ch-Prefers-Reduced-Transparency", "Sec-Ch-Ua", "Sec-Ch-Ua-Arch", "Sec-Ch-Ua-Bitness",
		"Sec-Ch-Ua-Form-Factors", "Sec-Ch-Ua-Full-Version", "Sec-Ch-Ua-Full-Version-List", "Sec-Ch-Ua-Mobile",
		"Sec-Ch-Ua-Model", "Sec-Ch-Ua-Platform", "Sec-Ch-Ua-Platform-Version", "Sec-Ch-Ua-Wow64",
		"Sec-Ch-Viewport-Height", "Sec-Ch-Viewport-Width", "Sec-Ch-Width", "Sec-Fetch-Dest", "Sec-Fetch-Mode",
		"Sec-Fetch-Site", "Sec-Fetch-Storage-Access", "Sec-Fetch-User", "Sec-Gpc", "Sec-Purpose",
		"Upgrade-Insecure-Requests", "Viewport-Width", "Width":
		return Ordinary
	// Proxies and load balancers.
	case "Cdn-Loop", "Early-Data", "Surrogate-Capability", "True-Client-Ip", "Via", "X-Client-Ip",
		"X-Envoy-Attempt-Count", "X-Envoy-Decorator-Operation", "X-Envoy-Expected-Rq-Timeout-Ms",
		"X-Envoy-External-Address", "X-Envoy-Internal", "X-Forwarded-For", "X-Original-Forwarded-For",
		"X-Queue-Start", "X-Real-Ip", "X-Request-Start", "X-Varnish":
		return Ordinary
	// CDNs.
	case "Akamai-Origin-Hop", "Cf-Connecting-Ip", "Cf-Connecting-Ipv6", "Cf-Ew-Via", "Cf-Ipcountry",
		"Cf-Pseudo-Ipv4", "Cf-Ray", "Cf-Request-Id", "Cloudfront-Is-Android-Viewer",
		"Cloudfront-Is-Desktop-Viewer", "Cloudfront-Is-Ios-Viewer", "Cloudfront-Is-Mobile-Viewer",
		"Cloudfront-Is-Smarttv-Viewer", "Cloudfront-Is-Tablet-Viewer", "Cloudfront-Viewer-Address",
		"Cloudfront-Viewer-Asn", "Cloudfront-Viewer-Country", "Cloudfront-Viewer-Http-Version",
		"Cloudfront-Viewer-Tls", "Fastly-Client", "Fastly-Client-Ip", "Fastly-Ff", "Fly-Client-Ip", "Fly-Region",
		"Fly-Request-Id", "X-Akamai-Config-Log-Detail", "X-Amz-Cf-Id", "X-Appgw-Trace-Id", "X-Azure-Clientip",
		"X-Azure-Ref", "X-Azure-Requestchain", "X-Azure-Socketip", "X-Timer", "X-Vercel-Id":
		return Ordinary
	// Tracing.
	case "B3", "Baggage", "Correlation-Context", "Correlation-Id", "Elastic-Apm-Traceparent", "Grpc-Trace-Bin",
		"Newrelic", "Ot-Tracer-Sampled", "Ot-Tracer-Spanid", "Ot-Tracer-Traceid", "Request-Context",
		"Request-Id", "Sentry-Trace", "Sw8", "Traceparent", "Tracestate", "Uber-Trace-Id", "X-Amzn-Trace-Id",
		"X-B3-Flags", "X-B3-Parentspanid", "X-B3-Sampled", "X-B3-Spanid", "X-B3-Traceid",
		"X-Cloud-Trace-Context", "X-Correlation-Id", "X-Datadog-Origin", "X-Datadog-Parent-Id",
		"X-Datadog-Sampling-Priority", "X-Datadog-Tags", "X-Datadog-Trace-Id", "X-Dynatrace", "X-Instana-L",
		"X-Instana-S", "X-Instana-T", "X-Ms-Client-Request-Id", "X-Ot-Span-Context", "X-Request-Id",
		"X-Span-Id", "X-Trace-Id":
		return Ordinary
	// Servers take these in place of the request's own host, scheme, path or method.
	case "Cf-Visitor", "Cloudfront-Forwarded-Proto", "Fastly-Ssl", "Forwarded", "Front-End-Https",
		"X-Envoy-Original-Path", "X-Forwarded-Host", "X-Forwarded-Method", "X-Forwarded-Path",
		"X-Forwarded-Port", "X-Forwarded-Prefix", "X-Forwarded-Proto", "X-Forwarded-Protocol",
		"X-Forwarded-Scheme", "X-Forwarded-Server", "X-Forwarded-Ssl", "X-Forwarded-Uri", "X-Host",
		"X-Http-Method", "X-Http-Method-Override", "X-Method-Override", "X-Original-Host", "X-Original-Uri",
		"X-Original-Url", "X-Rewrite-Url", "X-Scheme", "X-Url-Scheme":
		return Target
	}
	return Unknown
}

// SplitHeaders returns the sorted names of the request's headers that change which resource is
// requested, and of those that may identify the caller, leaving out IgnoreHeaders. On a public
// route it returns none of the second kind.
func (rules Rules) SplitHeaders(request http.Header) (target, unknown []string) {
	for name := range request {
		role := RoleOf(name)
		if role == Unknown && strings.Contains(name, "_") {
			// Some servers take an underscore for a hyphen.
			if RoleOf(http.CanonicalHeaderKey(strings.ReplaceAll(name, "_", "-"))) == Target {
				role = Target
			}
		}
		switch {
		case role == Ordinary || slices.Contains(rules.IgnoreHeaders, name):
		case role == Target:
			target = append(target, name)
		case !rules.Public:
			unknown = append(unknown, name)
		}
	}
	slices.Sort(target)
	slices.Sort(unknown)
	return target, unknown
}

// TargetValue returns the part of a Target header's value that affects which resource is requested,
// which may be empty. From Forwarded it leaves out the addresses, and any host or scheme that
// repeats X-Forwarded-Host or X-Forwarded-Proto.
func TargetValue(request http.Header, name string) string {
	value := strings.Join(request[name], "\n")
	if name != "Forwarded" {
		return value
	}
	var kept []string
	for pair := range strings.FieldsFuncSeq(value, func(r rune) bool { return r == ',' || r == ';' || r == '\n' }) {
		key, text, _ := strings.Cut(strings.TrimSpace(pair), "=")
		key = strings.ToLower(key)
		text = strings.Trim(text, `"`)
		switch {
		case (key == "for" || key == "by") && !strings.Contains(text, "="):
		case key == "host" && text == request.Get("X-Forwarded-Host"):
		case key == "proto" && text == request.Get("X-Forwarded-Proto"):
		default:
			kept = append(kept, pair)
		}
	}
	return strings.Join(kept, ";")
}
