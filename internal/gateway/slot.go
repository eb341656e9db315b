package gateway

import (
	"crypto/sha256"
	"net"
	"net/http"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/httpcache"
	"github.com/weirhq/weir/internal/pack"
	"github.com/weirhq/weir/internal/policy"
	"github.com/weirhq/weir/internal/tiers"
)

// findSlot gives the request its place in the cache, unless it must pass that by. The key is
// the path, so that a write or a purge takes all of its answers; the variant tells them apart.
func (x *exchange) findSlot() {
	r := x.out.request
	if r.Method != http.MethodGet && r.Method != http.MethodHead {
		return
	}
	var scratch [512]byte
	text := pack.Text(pack.Text(append(scratch[:0], x.route.keyBase[:]...), x.path), r.URL.RawQuery)
	text = pack.Text(strconv.AppendBool(text, r.URL.ForceQuery), x.withoutOwnPort(r.Host))
	for _, name := range []string{"X-Forwarded-Host", "X-Forwarded-Proto", "X-Forwarded-Port", "X-Forwarded-Prefix"} {
		text = pack.Text(text, x.withoutOwnPort(strings.Join(r.Header[name], "\n")))
	}
	hasCookie, isKnown := r.Header["Cookie"] != nil && !x.route.Cache.Public, false
	if !x.route.Cache.Public {
		text, isKnown = x.appendIdentity(text)
	}
	x.personal = x.personal || hasCookie || isKnown
	// Only the origin can judge the last two.
	if hasCookie || r.Body != nil || r.Header["Upgrade"] != nil || httpcache.WishOf(r.Header).NoStore || r.Header["If-Match"] != nil || r.Header["If-Unmodified-Since"] != nil {
		return
	}
	x.slot = tiers.Slot{Key: policy.NormalPath(x.path), Variant: digest(text)}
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
	credentials, pairs := x.out.request.Header["Authorization"], x.call.Attributes
	text, isKnown = pack.Text(text, strings.Join(credentials, "\n")), credentials != nil
	for _, source := range x.extractor.Sources() {
		value := ""
		for i := 0; i < len(pairs) && source.Name != "ip"; i += 2 {
			if pairs[i] == source.Name && policy.FaultOf(pairs[i+1]) == 0 {
				value, isKnown = pairs[i+1], true
			}
		}
		text = pack.Text(pack.Text(pack.Text(text, string(source.Place)), source.Field), value)
	}
	return text, isKnown
}

// identityHeaders are those whose presence would have given the caller an answer of its own.
func (x *exchange) identityHeaders(ownLifetime bool) (names []string) {
	if x.route.Cache.Public || x.personal {
		return nil
	}
	for _, source := range x.extractor.Sources() {
		if source.Place == policy.Header && source.Name != "ip" {
			names = append(names, source.Field)
		}
		ownLifetime = ownLifetime || source.Place == policy.Cookie || source.Place == policy.Claim
	}
	// An upstream that states a lifetime answers for these itself.
	if ownLifetime {
		names = append(names, "Authorization", "Cookie")
	}
	return names
}
