package rfc9111

import (
	"net/http"
	"strings"
	"time"

	"github.com/pquerna/cachecontrol/cacheobject"
)

// RequestDirectives is what a request's Cache-Control header asks of the cache.
type RequestDirectives struct {
	// These hold the directives of the same names. NoCache is also set by max-age=0.
	NoStore, NoCache, OnlyIfCached bool

	// maxAge is the greatest age that the client accepts, or 0 for any age.
	maxAge time.Duration
	// minFresh is how much longer the client needs the response to stay fresh.
	minFresh time.Duration
}

// ParseRequestDirectives reads a request's Cache-Control. A header that cannot be parsed counts as
// no-store.
func ParseRequestDirectives(request http.Header) RequestDirectives {
	if request["Cache-Control"] == nil {
		return RequestDirectives{}
	}
	control, err := cacheobject.ParseRequestCacheControl(strings.Join(request["Cache-Control"], ", "))
	if err != nil {
		return RequestDirectives{NoStore: true}
	}
	return RequestDirectives{
		NoStore:      control.NoStore,
		NoCache:      control.NoCache || control.MaxAge == 0,
		OnlyIfCached: control.OnlyIfCached,
		maxAge:       seconds(control.MaxAge),
		minFresh:     seconds(control.MinFresh),
	}
}

// Accepts reports whether the directives allow an entry that was stored held ago. It does not check
// whether the entry is fresh.
func (w RequestDirectives) Accepts(e *Entry, held time.Duration) bool {
	return !w.NoCache && (w.maxAge == 0 || e.Age(held) <= w.maxAge) &&
		(w.minFresh == 0 || e.FreshFor(held) >= w.minFresh)
}

// IsSafe reports whether an HTTP method is safe, which means that it asks for no change on the
// server.
func IsSafe(method string) bool {
	return method == http.MethodGet || method == http.MethodHead || method == http.MethodOptions ||
		method == http.MethodTrace
}
