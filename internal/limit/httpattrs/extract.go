// Package httpattrs turns an end user's HTTP request into attributes, in the same
// way for every way in.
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
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

func badRequest(format string, args ...any) error {
	return httperr.New(http.StatusBadRequest, fmt.Sprintf(format, args...))
}

// Extractor is immutable, and safe for concurrent use.
type Extractor struct {
	sources policy.Sources
	// verifier is nil if no attribute comes from a JWT.
	verifier *verifier
	// bearerIsKey says that an attribute is the Authorization header itself.
	bearerIsKey bool
}

// New keeps the keys that the previous extractor, if any, has fetched.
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
		if previous != nil && previous.verifier != nil && previous.verifier.config == config {
			x.verifier = previous.verifier
			continue
		}
		x.verifier, err = newVerifier(config, onFetchError)
		if err != nil {
			return nil, err
		}
	}
	return x, nil
}

// Append adds the request's attributes, as names and values in turn. If it reads
// the body, it leaves one that reads the same. An attribute that it cannot read from
// the body gets the value of a policy.BodyFault. Its error is an httperr.Problem.
func (x *Extractor) Append(pairs []string, r *http.Request) ([]string, error) {
	return x.AppendWithMethods(pairs, r, OverridingMethods(r, x.sources.MethodInBody))
}

// AppendWithMethods is Append for a caller that already has the request's OverridingMethods.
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
		parts.claims, err = x.verifier.claims(r, x.bearerIsKey)
		if err != nil {
			return pairs, err
		}
	}
	return x.appendDeclared(pairs, &parts, func(s policy.Source) bool { return fromProxy || !s.FromProxy })
}

// ReadJSON gives their values to the attributes that Append could not read from the body,
// now that the caller has read all of it as JSON. It reports whether there were any.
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
	whole.fault = whole.parse("application/json", "")
	wasUnread := func(s policy.Source) bool { return slices.Contains(unread, s.Name) }
	kept, err = x.appendDeclared(kept, &requestParts{Request: r, body: whole}, wasUnread)
	return kept, true, err
}

func (x *Extractor) appendDeclared(pairs []string, parts *requestParts, takes func(policy.Source) bool) ([]string, error) {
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

// singleValue refuses values that differ, since the backend might act on one while
// the other is counted.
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

// Sources are those of the declared attributes.
func (x *Extractor) Sources() []policy.Source { return x.sources.Attributes }

// ReadsMethodInBody reports whether a limit could apply to a POST because of a _method in its body.
func (x *Extractor) ReadsMethodInBody() bool { return x.sources.MethodInBody }

// ReadsBody reports whether Append may read a request's body.
func (x *Extractor) ReadsBody() bool {
	return x.sources.MethodInBody || slices.ContainsFunc(x.sources.Attributes, policy.Source.IsInBody)
}

// NeedsProxy reports whether a header, however its hyphens are spelled, counts only from a trusted proxy.
func (x *Extractor) NeedsProxy(header string) bool {
	return slices.ContainsFunc(x.sources.Attributes, func(s policy.Source) bool {
		return s.FromProxy && strings.EqualFold(strings.ReplaceAll(s.Field, "_", "-"), header)
	})
}

// Reads reports whether an attribute comes from the header, as it is spelled.
func (x *Extractor) Reads(header string) bool {
	return slices.ContainsFunc(x.sources.Attributes, func(s policy.Source) bool {
		return s.Place == policy.Header && strings.EqualFold(s.Field, header)
	})
}

// client follows the hops back from the peer for as long as a trusted proxy
// vouches for the next. Whatever lies further left is the client's own word.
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

// HostName drops a port and a final dot, which would each respell one host.
func HostName(host string) string {
	if name, _, err := net.SplitHostPort(host); err == nil {
		host = name
	}
	return strings.TrimSuffix(host, ".")
}

// pathOf is the path as it was sent, before any handler stripped a prefix.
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

// StatusOf is the HTTP status for an error from deciding an end user's request.
func StatusOf(err error) (status int, detail string) {
	if problem, ok := errors.AsType[httperr.Problem](err); ok {
		return problem.Status, problem.Detail
	}
	if invalid, ok := errors.AsType[engine.InvalidError](err); ok {
		return http.StatusBadRequest, invalid.Error()
	}
	return http.StatusInternalServerError, "the rate limiter could not decide the request"
}
