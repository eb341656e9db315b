package gateway

import (
	"fmt"
	"slices"
	"strings"

	"github.com/golang-jwt/jwt/v5"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/limit/httpattrs"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/queue/jobs"
)

// once says whose key it is, and what a repeat must have too. Both leave out what may change before a retry. Stored keys depend on them.
func (x *exchange) once(key string, s *storedRequest, caller []byte, basis callerBasis) *jobs.Once {
	content := binenc.Text(binenc.Text(binenc.Text(binenc.Text(nil, s.method), s.path), s.query), s.body)
	if x.route.Upstream.PreserveHost {
		content = binenc.Text(content, x.attribute("host"))
	}
	content, _ = x.appendHeaders(content, x.route.Queue.Compared...)
	for _, name := range x.methodOverrideHeaders() {
		if !slices.Contains(x.route.Queue.Compared, name) {
			content, _ = x.appendHeaders(content, name)
		}
	}
	once := &jobs.Once{Caller: string(caller), Key: key, Content: content}
	if narrower, isNarrower := x.narrowCaller(caller, basis); isNarrower {
		once.Caller, once.BroaderCaller = string(narrower), once.Caller
	}
	return once
}

// narrowCaller adds the unknown headers to a caller that has no identity, and reports whether there were any.
func (x *exchange) narrowCaller(caller []byte, basis callerBasis) (_ []byte, isNarrower bool) {
	if basis == byIdentity {
		return caller, false
	}
	return x.appendHeaders(slices.Clip(caller), x.unknownHeaders()...)
}

// unknownHeaders returns, in order, the names of those that could be a credential which the gateway was not told of.
func (x *exchange) unknownHeaders() (names []string) {
	for name := range x.in.Header {
		isAttribute := slices.ContainsFunc(x.extractor.Sources(), func(s policy.Source) bool {
			return s.Place == policy.Header && strings.EqualFold(s.Field, name)
		})
		if name != "Cookie" && !isAttribute && !httpattrs.IsOverrideHeader(name) && x.route.Queue.MayNameCaller(name) {
			names = append(names, name)
		}
	}
	slices.Sort(names)
	return names
}

// callerBasis says what tells a caller from others.
type callerBasis int

const (
	// byIdentity is a user or a credential.
	byIdentity callerBasis = iota
	// byCookieOrGroup is the Cookie header, the tenant or a required attribute.
	byCookieOrGroup
	byAddress
)

// caller returns a text that is the same in every request of one caller.
func (x *exchange) caller() (text []byte, basis callerBasis) {
	p, _ := x.Policy.Engine.Policy()
	var names []string
	// An attribute may name one caller, or a group of them, or say nothing of who it is.
	var isOne, isGroup, hasClaim, claimsUser bool
	for _, source := range x.extractor.Sources() {
		if name := source.Name; name != "ip" && name != "priority" && x.attribute(name) != "" {
			names = append(names, name)
			isOne, isGroup = isOne || name == "user" ||
				p.IsSecret(name), isGroup || name == "tenant" ||
				slices.Contains(x.route.Require, name)
			hasClaim = hasClaim || source.Place == policy.Claim
			claimsUser = claimsUser || source.Place == policy.Claim && name == "user"
		}
	}
	slices.Sort(names)
	for _, name := range slices.Compact(names) {
		text = binenc.Text(binenc.Text(text, name), x.attribute(name))
	}
	// A JWT is renewed, and its subject stays.
	if subject := x.subject(hasClaim); subject != "" {
		return binenc.Text(binenc.Text(text, "(subject)"), subject), byIdentity
	} else if claimsUser {
		return text, byIdentity
	}
	text, hasCredentials := x.appendHeaders(text, x.route.Queue.Credentials...)
	if isOne || hasCredentials {
		return text, byIdentity
	}
	text, hasCookie := x.appendHeaders(text, "Cookie")
	if hasCookie || isGroup {
		return text, byCookieOrGroup
	}
	return binenc.Text(binenc.Text(text, "ip"), x.attribute("ip")), byAddress
}

// subject is that of a JWT which has been verified, or empty.
func (x *exchange) subject(hasClaim bool) string {
	words := strings.Fields(x.in.Header.Get("Authorization"))
	claims := jwt.MapClaims{}
	if !hasClaim || len(words) != 2 {
		return ""
	}
	if _, _, err := jwt.NewParser(
		jwt.WithJSONNumber(),
	).ParseUnverified(
		words[1],
		claims,
	); err != nil || claims["sub"] == nil ||
		claims["sub"] == "" {
		return ""
	}
	return fmt.Sprintf("%q %q", fmt.Sprint(claims["iss"]), fmt.Sprint(claims["sub"]))
}

func (x *exchange) appendHeaders(text []byte, names ...string) (_ []byte, hasAny bool) {
	for _, name := range names {
		if values := x.in.Header[name]; values != nil {
			text = binenc.Text(binenc.Text(text, name), strings.Join(values, "\n"))
			hasAny = true
		}
	}
	return text, hasAny
}

func (x *exchange) attribute(name string) (value string) {
	for pair := range slices.Chunk(x.call.Attributes, 2) {
		if pair[0] == name && policy.FaultOf(pair[1]) == 0 {
			value = pair[1]
		}
	}
	return value
}
