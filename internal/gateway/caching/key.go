package caching

import (
	"crypto/sha256"
	"fmt"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/limit/policy"
)

// requestKey says where a request's response is cached. Entries in Redis are named by these
// digests, so what goes into them is a stored format.
//
// A slot's Key is the path, so that a write or a purge deletes all of the path's entries, and its
// Variant tells those apart. Requests that differ only in unknown headers, which might identify the
// caller, have one common slot, so that they can share a public response. A caller that finds
// another caller's response there goes on to its own slot.
type requestKey struct {
	// common is the slot shared by requests that differ only in unknownHeaders. It is zero if the
	// request bypasses the cache.
	common tiers.Slot
	// owner identifies the caller, as a digest of common and the values of unknownHeaders. It is
	// empty on a public route.
	owner string
	// targetHeaders names the request's headers that change which resource is requested, such as
	// X-Forwarded-Host.
	targetHeaders []string
	// unknownHeaders names the request's headers that might say who the caller is.
	unknownHeaders []string
}

func (k *requestKey) isCacheable() bool { return k.common.Key != "" }

// own returns the slot for this caller's responses alone. A public route does not use it.
func (k *requestKey) own() tiers.Slot { return tiers.Slot{Key: k.common.Key, Variant: k.owner} }

// keyBaseOf returns a digest of the route's settings that affect what its origin responds.
func keyBaseOf(route *config.Route) [sha256.Size]byte {
	u := route.Upstream
	settings := fmt.Append(nil, u.URL, u.Query.Encode(), u.Headers, u.PreserveHost, route.Cache.Public)
	for _, name := range route.Cache.IgnoreHeaders {
		settings = binenc.Text(settings, name)
	}
	return sha256.Sum256(settings)
}

// keyOf returns the request's key. It also sets r.IsPersonal if a read on a private route has a
// cookie or an identity.
func (c *Cache) keyOf(r *pipeline.Request) (k requestKey) {
	out := r.Out.Request
	settings := c.route.Cache
	if out.Method != http.MethodGet && out.Method != http.MethodHead {
		return k
	}
	k.targetHeaders, k.unknownHeaders = settings.SplitHeaders(r.In.Header)
	k.unknownHeaders = slices.DeleteFunc(k.unknownHeaders, func(name string) bool {
		return saysNothingOfCaller(r, name)
	})

	var scratch [512]byte
	text := appendTarget(append(scratch[:0], c.keyBase[:]...), r, k.targetHeaders)
	hasCookie := out.Header["Cookie"] != nil && !settings.Public
	hasIdentity := false
	if !settings.Public {
		text, hasIdentity = appendIdentity(text, r)
	}
	r.IsPersonal = r.IsPersonal || hasCookie || hasIdentity
	onlyOriginCanJudge := out.Header["If-Match"] != nil || out.Header["If-Unmodified-Since"] != nil
	if hasCookie || onlyOriginCanJudge || out.Body != nil || out.Header["Upgrade"] != nil ||
		rfc9111.ParseRequestDirectives(out.Header).NoStore {
		return k
	}
	k.common = tiers.Slot{Key: policy.PlainPath(r.Path), Variant: digest(text)}
	if settings.Public {
		return k
	}
	text = append(scratch[:0], k.common.Variant...)
	for _, name := range k.unknownHeaders {
		text = binenc.Text(text, name)
		text = binenc.Text(text, strings.Join(out.Header[name], "\n"))
	}
	k.owner = digest(text)
	return k
}

// saysNothingOfCaller reports whether the upstream does not get the named header, or the policy
// takes the client's address from it.
func saysNothingOfCaller(r *pipeline.Request, name string) bool {
	if r.Out.Request.Header[name] == nil {
		return true
	}
	return slices.ContainsFunc(r.Extractor.Sources(), func(source policy.Source) bool {
		return source.Name == "ip" && source.Place == policy.Header && strings.EqualFold(source.Field, name)
	})
}

// appendTarget appends everything that identifies the requested resource: the path, the query, the
// host and the target headers.
func appendTarget(text []byte, r *pipeline.Request, targetHeaders []string) []byte {
	out := r.Out.Request
	text = binenc.Text(text, r.Path)
	text = binenc.Text(text, out.URL.RawQuery)
	text = strconv.AppendBool(text, out.URL.ForceQuery)
	text = binenc.Text(text, withoutOwnPort(r.In, out.Host))
	usual := []string{"X-Forwarded-Host", "X-Forwarded-Proto", "X-Forwarded-Port", "X-Forwarded-Prefix"}
	for _, name := range usual {
		text = binenc.Text(text, withoutOwnPort(r.In, strings.Join(out.Header[name], "\n")))
	}
	for _, name := range targetHeaders {
		if slices.Contains(usual, name) {
			continue
		}
		value := rfc9111.TargetValue(out.Header, name)
		if value != "" || name != "Forwarded" {
			// This marker is negative, so that it cannot be mistaken for the length that starts
			// appendIdentity's text.
			text = binenc.Ints(text, -1)
			text = binenc.Text(text, name)
			text = binenc.Text(text, value)
		}
	}
	return text
}

// withoutOwnPort drops a host's port if the request came in on that port, so that nodes on
// different ports share entries. Any other port stays, since a client chose it and could poison
// entries with it.
func withoutOwnPort(in *http.Request, host string) string {
	local, ok := in.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	colon := strings.LastIndexByte(host, ':')
	if ok && colon >= 0 && host[colon+1:] == strconv.Itoa(local.Port) {
		return host[:colon+1]
	}
	return host
}

// appendIdentity appends the Authorization header and every attribute but the address, and reports
// whether the request has any of them. It names the absent attributes too, since an entry from
// before an attribute was declared may be any caller's.
func appendIdentity(text []byte, r *pipeline.Request) (_ []byte, hasIdentity bool) {
	credentials := r.Out.Request.Header["Authorization"]
	pairs := r.Limits.Attributes
	text = binenc.Text(text, strings.Join(credentials, "\n"))
	hasIdentity = credentials != nil
	for _, source := range r.Extractor.Sources() {
		value := ""
		for i := 0; i < len(pairs) && source.Name != "ip"; i += 2 {
			if pairs[i] == source.Name && policy.FaultOf(pairs[i+1]) == 0 {
				value = pairs[i+1]
				hasIdentity = true
			}
		}
		text = binenc.Text(text, string(source.Place))
		text = binenc.Text(text, source.Field)
		text = binenc.Text(text, value)
	}
	return text, hasIdentity
}

// varySlot returns the slot to try when e, the entry in slot, varies by headers in which the
// request differs.
func varySlot(slot tiers.Slot, e *entry, request http.Header) tiers.Slot {
	return tiers.Slot{Key: slot.Key, Variant: digest([]byte(slot.Variant + e.Value.Selector(request)))}
}

func digest(text []byte) string {
	sum := sha256.Sum256(text)
	return string(sum[:20])
}
