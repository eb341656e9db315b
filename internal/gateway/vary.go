package gateway

import (
	"net/http"
	"slices"
	"sync/atomic"

	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// nginx stores no answer whose Vary is longer than sharedVarySize.
	sharedVarySize = 128
	// privateVarySize keeps a request with many headers from getting an answer that a proxy refuses.
	privateVarySize = 1024
	// maxRecentHeaders is about as many names as fit in sharedVarySize.
	maxRecentHeaders = 8
)

// recentHeaders has the latest names of unknown headers that a route's callers have sent, newest
// first. Vary cannot say "any other header", so an anonymous caller's answer names these.
type recentHeaders struct{ names atomic.Pointer[[]string] }

func (r *recentHeaders) list() []string {
	if names := r.names.Load(); names != nil {
		return *names
	}
	return nil
}

// note may lose a name to a concurrent call. The next request that has it brings it back.
func (r *recentHeaders) note(names []string) {
	for _, name := range names {
		known := r.list()
		if len(name) < sharedVarySize && !slices.Contains(known, name) {
			updated := append([]string{name}, known[:min(len(known), maxRecentHeaders-1)]...)
			r.names.Store(&updated)
		}
	}
}

// guardUnstored is guardAnswer for an answer that comes straight from the upstream.
func (x *exchange) guardUnstored(header http.Header) {
	x.route.recent.note(x.key.unknown)
	x.guardAnswer(header, httpcache.VariesBy(header), httpcache.SaysPublic(header))
}

// guardAnswer makes the caches in front keep apart what this one does. variesBy has the headers
// that the answer itself depends on, and isPublic says that no unknown header matters to it.
func (x *exchange) guardAnswer(header http.Header, variesBy []string, isPublic bool) {
	if !isPublic && len(x.key.unknown) > 0 {
		x.personal = true
	}
	if x.route.Cache.Public && len(variesBy) == 0 && len(x.key.target) == 0 {
		return
	}
	vary := httpcache.VaryOf(header)
	vary.Add(variesBy...)
	for _, name := range x.key.target {
		if !x.route.Cache.Public || !x.restatesURL(name) {
			vary.Add(name)
		}
	}
	if !x.route.Cache.Public {
		x.addIdentityHeaders(&vary, isPublic)
	}
	vary.Set(header)
}

// restatesURL reports whether a target header says only what a CDN has in its own key. Some CDNs
// store nothing that has such a header in its Vary, and a public route must work behind those.
func (x *exchange) restatesURL(name string) bool {
	switch httpcache.TargetValue(x.out.request.Header, name) {
	case "", x.in.Host, "https", "443", "on", `{"scheme":"https"}`:
		return true
	}
	return false
}

// addIdentityHeaders adds those that give a caller an answer of its own.
func (x *exchange) addIdentityHeaders(vary *httpcache.Vary, isPublic bool) {
	for _, source := range x.extractor.Sources() {
		if source.Place == policy.Header && source.Name != "ip" {
			vary.Add(source.Field)
		}
	}
	vary.Add("Authorization", "Cookie")
	switch {
	case isPublic:
	case x.personal:
		vary.AddWithin(privateVarySize, x.key.unknown...)
	default:
		// This one is so common that it is named before any caller has sent it.
		vary.AddWithin(sharedVarySize, "X-Api-Key")
		vary.AddWithin(sharedVarySize, x.route.recent.list()...)
	}
}
