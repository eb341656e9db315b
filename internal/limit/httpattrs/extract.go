// Package httpattrs turns an end user's HTTP request into the attributes that limits match on, in
// the same way for every frontend.
//
// A backend may parse a request differently from Weir, and a client could use that to escape a
// limit. So this package looks for every value that a backend could take for a field, and refuses a
// field whose value is ambiguous.
//
// extract.go has the Extractor, and parts.go finds a field in a request. body.go, form.go and
// json.go read bodies, and method.go finds method overrides. Package jwtauth verifies JWTs.
package httpattrs

import (
	"cmp"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/jwtauth"
	"github.com/weirhq/weir/internal/limit/policy"
)

func badRequest(format string, args ...any) error {
	return httperr.New(http.StatusBadRequest, fmt.Sprintf(format, args...))
}

// Extractor reads attributes from HTTP requests, as one policy declares them. It is immutable and
// safe for concurrent use.
type Extractor struct {
	sources policy.Sources
	// verifier is nil if no attribute comes from a JWT.
	verifier *jwtauth.Verifier
	// bearerIsKey says that an attribute is read from the Authorization header itself, so a bearer
	// token may be an API key and not a JWT.
	bearerIsKey bool
}

// New returns an Extractor for a policy's sources. It reuses the keys that previous, which may be
// nil, has fetched, if the JWT settings are unchanged. onFetchError is called from another
// goroutine when a JWKS cannot be fetched or has no usable key. New does no network I/O, and fails
// if the policy's JWKS is invalid or its JWT secret is not set.
func New(sources policy.Sources, previous *Extractor, onFetchError func(error)) (x *Extractor, err error) {
	x = &Extractor{sources: sources}
	for _, s := range sources.Attributes {
		x.bearerIsKey = x.bearerIsKey || s.Place == policy.Header && strings.EqualFold(s.Field, "Authorization")
		if s.Place != policy.Claim || x.verifier != nil {
			continue
		}
		var config policy.JWT
		if sources.JWT != nil {
			config = *sources.JWT
		}
		if previous != nil && previous.verifier != nil && previous.verifier.Config() == config {
			x.verifier = previous.verifier
			continue
		}
		x.verifier, err = jwtauth.NewVerifier(config, onFetchError)
		if err != nil {
			return nil, err
		}
	}
	return x, nil
}

// Append appends the request's attributes to pairs, as alternating names and values. An attribute
// that cannot be read from the body gets the Value of a policy.BodyFault. The error is an
// httperr.Problem.
//
// Append may block to read the body or to fetch a JWKS. If it reads the body, it replaces r.Body so
// that the body can be read again.
func (x *Extractor) Append(pairs []string, r *http.Request) ([]string, error) {
	return x.AppendWithMethods(pairs, r, OverridingMethods(r, x.sources.MethodInBody))
}

// AppendWithMethods is like Append, for a caller that has already called OverridingMethods on the
// request.
func (x *Extractor) AppendWithMethods(pairs []string, r *http.Request, methods []string) ([]string, error) {
	peer := policy.ParseAddress(r.RemoteAddr)
	fromProxy := x.Trusts(peer)
	pairs = append(pairs, "method", r.Method, "host", HostName(r.Host), "path", pathOf(r))
	if client := x.client(peer, r.Header["X-Forwarded-For"]); client.IsValid() {
		pairs = append(pairs, "ip", client.String())
	}
	if methods != nil {
		pairs = append(pairs, policy.OtherMethods, strings.Join(methods, ","))
	}
	parts := requestParts{Request: r}
	if x.verifier != nil {
		var err error
		parts.claims, err = x.claims(r)
		if err != nil {
			return pairs, err
		}
	}
	return x.appendDeclared(pairs, &parts, func(s policy.Source) bool { return fromProxy || !s.FromProxy })
}

// claims verifies the request's bearer token, and returns its claims as JSON. It returns nil if the
// request has no token, or if the token may be an API key and does not look like a JWT. It may
// block to fetch a JWKS.
func (x *Extractor) claims(r *http.Request) ([]byte, error) {
	header, err := singleValue(policy.Source{Place: policy.Header, Field: "Authorization"}, r.Header["Authorization"])
	token, isBearer := cutBearer(header)
	if err != nil || !isBearer || x.bearerIsKey && strings.Count(token, ".") != 2 {
		return nil, err
	}
	return x.verifier.Claims(token)
}

// ReadJSON reads again the attributes that Append could not read from the body, now that the caller
// has the whole body as JSON in content. It returns the updated pairs, which reuse the given slice,
// and reports whether there were any such attributes.
func (x *Extractor) ReadJSON(pairs []string, r *http.Request, content []byte) (_ []string, changed bool, err error) {
	var unread []string
	kept := pairs[:0]
	for pair := range slices.Chunk(pairs, 2) {
		if policy.FaultOf(pair[1]) != 0 {
			unread = append(unread, pair[0])
		} else {
			kept = append(kept, pair...)
		}
	}
	if unread == nil {
		return pairs, false, nil
	}
	whole := &body{content: content}
	whole.fault = whole.parse("application/json")
	wasUnread := func(s policy.Source) bool { return slices.Contains(unread, s.Name) }
	kept, err = x.appendDeclared(kept, &requestParts{Request: r, body: whole}, wasUnread)
	return kept, true, err
}

// appendDeclared appends the declared attributes for which takes reports true, and then checks that
// all the pairs are within bounds and valid UTF-8.
func (x *Extractor) appendDeclared(
	pairs []string,
	parts *requestParts,
	takes func(policy.Source) bool,
) ([]string, error) {
	for _, source := range x.sources.Attributes {
		if !takes(source) {
			continue
		}
		value, err := parts.value(source)
		if err != nil {
			return pairs, err
		}
		if value != "" {
			pairs = append(pairs, source.Name, value)
		}
	}
	if err := policy.CheckAttributes(pairs); err != nil {
		return pairs, badRequest("%v", err)
	}
	if slices.ContainsFunc(pairs, func(text string) bool { return !utf8.ValidString(text) }) {
		return pairs, badRequest("a part of the request that is limited on is not valid UTF-8")
	}
	return pairs, nil
}

// singleValue returns the value that all the values share, without surrounding space. It refuses
// values that differ, since the backend might act on one while another is counted.
func singleValue(source policy.Source, values []string) (one string, err error) {
	for i, value := range values {
		value = strings.TrimSpace(value)
		if i > 0 && value != one {
			return "", badRequest(
				"the %s field %.64q is given twice, with different values",
				source.Place,
				source.Field,
			)
		}
		one = value
	}
	return one, nil
}

// Trusts reports whether the address is that of a trusted proxy.
func (x *Extractor) Trusts(address netip.Addr) bool {
	return slices.ContainsFunc(x.sources.TrustedProxies, func(p netip.Prefix) bool { return p.Contains(address) })
}

// Sources returns the source of each declared attribute. The caller must not modify the slice.
func (x *Extractor) Sources() []policy.Source { return x.sources.Attributes }

// ReadsMethodInBody reports whether a _method field in a POST's body could make another limit
// apply, so that Append looks for one.
func (x *Extractor) ReadsMethodInBody() bool { return x.sources.MethodInBody }

// ReadsBody reports whether Append may read a request's body.
func (x *Extractor) ReadsBody() bool {
	return x.sources.MethodInBody || slices.ContainsFunc(x.sources.Attributes, policy.Source.IsInBody)
}

// NeedsProxy reports whether an attribute is read from the header only when a trusted proxy sends
// it. The header is given with hyphens, and also matches a source written with underscores.
func (x *Extractor) NeedsProxy(header string) bool {
	return slices.ContainsFunc(x.sources.Attributes, func(s policy.Source) bool {
		return s.FromProxy && strings.EqualFold(strings.ReplaceAll(s.Field, "_", "-"), header)
	})
}

// Reads reports whether an attribute is read from the header. Letter case is ignored, but a hyphen
// does not match an underscore.
func (x *Extractor) Reads(header string) bool {
	return slices.ContainsFunc(x.sources.Attributes, func(s policy.Source) bool {
		return s.Place == policy.Header && strings.EqualFold(s.Field, header)
	})
}

// client returns the client's address. It follows X-Forwarded-For from right to left for as long as
// each hop is a trusted proxy. Entries further left could have been made up by the client.
func (x *Extractor) client(peer netip.Addr, forwardedFor []string) netip.Addr {
	for _, line := range slices.Backward(forwardedFor) {
		for line != "" {
			comma := strings.LastIndexByte(line, ',')
			hop := policy.ParseAddress(line[comma+1:])
			if !x.Trusts(peer) || !hop.IsValid() {
				return peer
			}
			peer = hop
			line = line[:max(comma, 0)]
		}
	}
	return peer
}

// HostName returns host without its port and its final dot, so that one host has one spelling.
func HostName(host string) string {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	return strings.TrimSuffix(host, ".")
}

// pathOf returns the path as the client sent it, before any handler stripped a prefix. If the path
// is not valid UTF-8, its non-ASCII bytes are percent-encoded.
func pathOf(r *http.Request) string {
	path, _, _ := strings.Cut(r.RequestURI, "?")
	if path == "" {
		return cmp.Or(r.URL.EscapedPath(), "/")
	}
	if utf8.ValidString(path) {
		return path
	}
	var escaped strings.Builder
	for _, c := range []byte(path) {
		if c < utf8.RuneSelf {
			escaped.WriteByte(c)
		} else {
			fmt.Fprintf(&escaped, "%%%02X", c)
		}
	}
	return escaped.String()
}

// StatusOf returns the HTTP status and the detail to send an end user for an error from extracting
// or deciding a request. An unexpected error gives 500, and its text is not revealed.
func StatusOf(err error) (status int, detail string) {
	if problem, ok := errors.AsType[httperr.Problem](err); ok {
		return problem.Status, problem.Detail
	}
	if invalid, ok := errors.AsType[decision.InvalidError](err); ok {
		return http.StatusBadRequest, invalid.Error()
	}
	return http.StatusInternalServerError, "the rate limiter could not decide the request"
}
