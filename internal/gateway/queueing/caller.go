package queueing

import (
	"fmt"
	"net/http"
	"slices"
	"strings"

	"github.com/golang-jwt/jwt/v5"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/queue/jobs"
)

// This file builds the texts that identify a caller. Idempotency keys in the broker are scoped by
// these texts, so they are a stored format. The texts leave out what may change between a request
// and its retry.

// callerBasis is the kind of information by which a caller is identified.
type callerBasis int

const (
	// byIdentity identifies a caller by a user or a credential.
	byIdentity callerBasis = iota
	// byCookieOrGroup identifies a caller by the Cookie header, the tenant or a required attribute.
	byCookieOrGroup
	// byAddress identifies a caller by its IP address alone.
	byAddress
)

// caller names the sender of a queued request, with texts that are the same in all of its requests.
type caller struct {
	broad []byte
	basis callerBasis
	// narrow is broad, followed by any headers that might be unrecognized credentials if the caller
	// has no user or known credential.
	narrow []byte
	// isNarrowed is true if narrow differs from broad.
	isNarrowed bool
}

func callerOf(r *pipeline.Request, p *policy.Policy) (c caller) {
	c.broad, c.basis = broadCaller(r, p)
	c.narrow = c.broad
	if c.basis != byIdentity {
		c.narrow, c.isNarrowed = appendHeaders(slices.Clip(c.broad), r.In.Header, unknownHeaders(r)...)
	}
	return c
}

// broadCaller returns a text that identifies the caller: its attributes, followed by the first
// available of a JWT's subject, credentials, a cookie and its address.
func broadCaller(r *pipeline.Request, p *policy.Policy) (text []byte, basis callerBasis) {
	var names []string
	// An attribute may name one caller, or a group of callers, or say nothing of who it is.
	var namesOne, namesGroup, hasClaim, claimsUser bool
	for _, source := range r.Extractor.Sources() {
		name := source.Name
		if name == "ip" || name == "priority" || r.Attribute(name) == "" {
			continue
		}
		names = append(names, name)
		namesOne = namesOne || name == "user" || p.IsSecret(name)
		namesGroup = namesGroup || name == "tenant" || slices.Contains(r.Route.Require, name)
		hasClaim = hasClaim || source.Place == policy.Claim
		claimsUser = claimsUser || source.Place == policy.Claim && name == "user"
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		text = appendPair(text, name, r.Attribute(name))
	}
	// An attribute from a claim shows that the JWT was verified. A JWT is renewed, but its subject
	// stays.
	if hasClaim {
		if subject := subjectOf(r.In.Header); subject != "" {
			return appendPair(text, "(subject)", subject), byIdentity
		}
	}
	if claimsUser {
		return text, byIdentity
	}
	text, hasCredentials := appendHeaders(text, r.In.Header, r.Route.Queue.Credentials...)
	if namesOne || hasCredentials {
		return text, byIdentity
	}
	text, hasCookie := appendHeaders(text, r.In.Header, "Cookie")
	if hasCookie || namesGroup {
		return text, byCookieOrGroup
	}
	return appendPair(text, "ip", r.Attribute("ip")), byAddress
}

// subjectOf returns the issuer and the subject of the JWT in the Authorization header, or "" if
// there is no subject. It does not verify the JWT.
func subjectOf(header http.Header) string {
	words := strings.Fields(header.Get("Authorization"))
	if len(words) != 2 {
		return ""
	}
	claims := jwt.MapClaims{}
	_, _, err := jwt.NewParser(jwt.WithJSONNumber()).ParseUnverified(words[1], claims)
	if err != nil || claims["sub"] == nil || claims["sub"] == "" {
		return ""
	}
	return fmt.Sprintf("%q %q", fmt.Sprint(claims["iss"]), fmt.Sprint(claims["sub"]))
}

// unknownHeaders returns the sorted names of the request's headers that could be a credential which
// the gateway was not told of.
func unknownHeaders(r *pipeline.Request) (names []string) {
	for name := range r.In.Header {
		isAttribute := slices.ContainsFunc(r.Extractor.Sources(), func(s policy.Source) bool {
			return s.Place == policy.Header && strings.EqualFold(s.Field, name)
		})
		if name != "Cookie" && !isAttribute && !httpattrs.IsOverrideHeader(name) && r.Route.Queue.MayNameCaller(name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// onceOf returns the request's idempotency key, scoped to its caller, with the content that a
// repeated request must match.
func onceOf(r *pipeline.Request, key string, stored *storedRequest, who caller) *jobs.IdempotencyKey {
	compared := r.Route.Queue.Compared
	content := binenc.Text(nil, stored.method)
	content = binenc.Text(content, stored.path)
	content = binenc.Text(content, stored.query)
	content = binenc.Text(content, stored.body)
	if r.Route.Upstream.PreserveHost {
		content = binenc.Text(content, r.Attribute("host"))
	}
	content, _ = appendHeaders(content, r.In.Header, compared...)
	for _, name := range methodOverrideHeaders(r.In.Header) {
		if !slices.Contains(compared, name) {
			content, _ = appendHeaders(content, r.In.Header, name)
		}
	}
	once := &jobs.IdempotencyKey{Caller: string(who.narrow), Key: key, Content: content}
	if who.isNarrowed {
		once.BroaderCaller = string(who.broad)
	}
	return once
}

// appendHeaders appends each of the named headers that is present, and reports whether any was.
func appendHeaders(text []byte, header http.Header, names ...string) (_ []byte, hasAny bool) {
	for _, name := range names {
		if values := header[name]; values != nil {
			text = appendPair(text, name, strings.Join(values, "\n"))
			hasAny = true
		}
	}
	return text, hasAny
}

func appendPair(text []byte, name, value string) []byte {
	return binenc.Text(binenc.Text(text, name), value)
}
