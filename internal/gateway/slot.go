package gateway

import (
	"crypto/sha256"
	"net"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/base/binenc"
	"github.com/weirhq/weir/internal/cache/tiers"
	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/limit/policy"
)

// cacheKey is what a request's headers mean to the cache, besides its slot.
type cacheKey struct {
	// target and unknown are the names of the headers with those roles that the client has sent.
	target, unknown []string
	// owner is a digest of the slot and the unknown headers, and empty on a public route.
	owner string
}

// findSlot gives the request its place in the cache, unless it must pass that by. The key is
// the path, so that a write or a purge takes all of its answers; the variant tells them apart.
//
// Requests that differ only in unknown headers have one slot in common, so that they can share a
// public answer. Whoever finds another caller's answer there goes on to ownSlot.
func (x *exchange) findSlot() {
	r := x.out.request
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		return
	}
	x.key.target, x.key.unknown = x.route.Cache.SplitHeaders(x.in.Header)
	x.key.unknown = slices.DeleteFunc(x.key.unknown, x.saysNothingOfCaller)

	var scratch [512]byte
	text := x.appendTarget(append(scratch[:0], x.route.keyBase[:]...))
	hasCookie := r.Header["Cookie"] != nil && !x.route.Cache.Public
	isKnown := false
	if !x.route.Cache.Public {
		text, isKnown = x.appendIdentity(text)
	}
	x.personal = x.personal || hasCookie || isKnown
	onlyOriginCanJudge := r.Header["If-Match"] != nil || r.Header["If-Unmodified-Since"] != nil
	if hasCookie || onlyOriginCanJudge || r.Body != nil || r.Header["Upgrade"] != nil ||
		httpcache.WishOf(r.Header).NoStore {
		return
	}
	x.slot = tiers.Slot{Key: policy.PlainPath(x.path), Variant: digest(text)}
	if x.route.Cache.Public {
		return
	}
	text = append(scratch[:0], x.slot.Variant...)
	for _, name := range x.key.unknown {
		text = binenc.Text(binenc.Text(text, name), strings.Join(r.Header[name], "\n"))
	}
	x.key.owner = digest(text)
}

// ownSlot is for this caller's answers alone. A public route has none.
func (x *exchange) ownSlot() tiers.Slot {
	return tiers.Slot{Key: x.slot.Key, Variant: x.key.owner}
}

// saysNothingOfCaller is true of a header that the upstream does not get, and of the one that the
// policy takes the address from.
func (x *exchange) saysNothingOfCaller(name string) bool {
	if x.out.request.Header[name] == nil {
		return true
	}
	return slices.ContainsFunc(x.extractor.Sources(), func(source policy.Source) bool {
		return source.Name == "ip" && source.Place == policy.Header && strings.EqualFold(source.Field, name)
	})
}

// appendTarget appends all that says what is asked for.
func (x *exchange) appendTarget(text []byte) []byte {
	r := x.out.request
	text = binenc.Text(binenc.Text(text, x.path), r.URL.RawQuery)
	text = binenc.Text(strconv.AppendBool(text, r.URL.ForceQuery), x.withoutOwnPort(r.Host))
	usual := []string{"X-Forwarded-Host", "X-Forwarded-Proto", "X-Forwarded-Port", "X-Forwarded-Prefix"}
	for _, name := range usual {
		text = binenc.Text(text, x.withoutOwnPort(strings.Join(r.Header[name], "\n")))
	}
	for _, name := range x.key.target {
		if slices.Contains(usual, name) {
			continue
		}
		value := httpcache.TargetValue(r.Header, name)
		if value != "" || name != "Forwarded" {
			// The negative number cannot be taken for the length that starts an identity.
			text = binenc.Text(binenc.Text(binenc.Ints(text, -1), name), value)
		}
	}
	return text
}

func digest(text []byte) string {
	sum := sha256.Sum256(text)
	return string(sum[:20])
}

// withoutOwnPort lets nodes on different ports share answers. Any other port is the client's choice, and could poison them.
func (x *exchange) withoutOwnPort(host string) string {
	if local, ok := x.in.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr); ok {
		if colon := strings.LastIndexByte(host, ':'); colon >= 0 && host[colon+1:] == strconv.Itoa(local.Port) {
			return host[:colon+1]
		}
	}
	return host
}

// appendIdentity names the absent attributes too, since an answer from before one was declared may be anyone's.
func (x *exchange) appendIdentity(text []byte) (_ []byte, isKnown bool) {
	credentials := x.out.request.Header["Authorization"]
	pairs := x.call.Attributes
	text = binenc.Text(text, strings.Join(credentials, "\n"))
	isKnown = credentials != nil
	for _, source := range x.extractor.Sources() {
		value := ""
		for i := 0; i < len(pairs) && source.Name != "ip"; i += 2 {
			if pairs[i] == source.Name && policy.FaultOf(pairs[i+1]) == 0 {
				value = pairs[i+1]
				isKnown = true
			}
		}
		text = binenc.Text(binenc.Text(binenc.Text(text, string(source.Place)), source.Field), value)
	}
	return text, isKnown
}
