package caching

import (
	"net/http"
	"slices"
	"sync/atomic"

	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	// sharedVarySize bounds the Vary of a shareable response. nginx stores none with a longer one.
	sharedVarySize = 128
	// privateVarySize keeps a request with many headers from getting a response that a proxy
	// refuses.
	privateVarySize = 1024
	// maxRecentHeaders is about as many names as fit in sharedVarySize.
	maxRecentHeaders = 8
)

// recentHeaders lists the latest names of unrecognized headers that a route's callers have sent,
// newest first. Vary cannot say "any other header", so the response to an anonymous caller names
// these.
type recentHeaders struct{ names atomic.Pointer[[]string] }

func (r *recentHeaders) list() []string {
	if names := r.names.Load(); names != nil {
		return *names
	}
	return nil
}

// note adds names to the list. A concurrent call may overwrite a name, which the next request with
// that header brings back.
func (r *recentHeaders) note(names []string) {
	for _, name := range names {
		known := r.list()
		if len(name) < sharedVarySize && !slices.Contains(known, name) {
			updated := append([]string{name}, known[:min(len(known), maxRecentHeaders-1)]...)
			r.names.Store(&updated)
		}
	}
}

// setVary sets a response's Vary header, so that caches in front of the gateway keep apart the same
// responses as this cache does. variesBy names the headers that the origin says the response
// depends on. isPublic is true if the response is the same for all callers.
func (l *lookup) setVary(header http.Header, variesBy []string, isPublic bool) {
	isPublicRoute := l.cache.route.Cache.Public
	if !isPublic && len(l.key.unknownHeaders) > 0 {
		l.request.IsPersonal = true
	}
	if isPublicRoute && len(variesBy) == 0 && len(l.key.targetHeaders) == 0 {
		return
	}
	vary := rfc9111.VaryOf(header)
	vary.Add(variesBy...)
	for _, name := range l.key.targetHeaders {
		if !isPublicRoute || !restatesURL(l.request, name) {
			vary.Add(name)
		}
	}
	if !isPublicRoute {
		l.addIdentityHeaders(&vary, isPublic)
	}
	vary.Set(header)
}

// restatesURL reports whether a header such as X-Forwarded-Host only repeats the host or scheme,
// which a CDN already has in its own cache key. Some CDNs store nothing that has such a header in
// its Vary, and a public route must work behind them.
func restatesURL(r *pipeline.Request, name string) bool {
	switch rfc9111.TargetValue(r.Out.Request.Header, name) {
	case "", r.In.Host, "https", "443", "on", `{"scheme":"https"}`:
		return true
	}
	return false
}

// addIdentityHeaders adds to vary the headers by which a caller gets an entry of its own.
func (l *lookup) addIdentityHeaders(vary *rfc9111.Vary, isPublic bool) {
	for _, source := range l.request.Extractor.Sources() {
		if source.Place == policy.Header && source.Name != "ip" {
			vary.Add(source.Field)
		}
	}
	vary.Add("Authorization", "Cookie")
	switch {
	case isPublic:
	case l.request.IsPersonal:
		vary.AddWithin(privateVarySize, l.key.unknownHeaders...)
	default:
		// X-Api-Key is so common that it is named before any caller has sent it.
		vary.AddWithin(sharedVarySize, "X-Api-Key")
		vary.AddWithin(sharedVarySize, l.cache.recent.list()...)
	}
}
