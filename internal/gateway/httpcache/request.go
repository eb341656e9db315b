package httpcache

import (
	"net/http"
	"strings"
	"time"

	"github.com/pquerna/cachecontrol/cacheobject"
)

// Wish is what a request's own Cache-Control asks for.
type Wish struct {
	NoStore, NoCache, OnlyIfCached bool

	// maxAge is 0 for any.
	maxAge, minFresh time.Duration
}

// WishOf takes directives that it cannot read as no-store.
func WishOf(request http.Header) Wish {
	if request["Cache-Control"] == nil {
		return Wish{}
	}
	control, err := cacheobject.ParseRequestCacheControl(strings.Join(request["Cache-Control"], ", "))
	if err != nil {
		return Wish{NoStore: true}
	}
	return Wish{
		control.NoStore,
		control.NoCache || control.MaxAge == 0,
		control.OnlyIfCached,
		seconds(control.MaxAge),
		seconds(control.MinFresh),
	}
}

// Takes reports whether the request would have an answer that has been held that long, if the cache would give it.
func (w Wish) Takes(a *Answer, held time.Duration) bool {
	return !w.NoCache && (w.maxAge == 0 || a.Age(held) <= w.maxAge) && (w.minFresh == 0 || a.Left(held) >= w.minFresh)
}

// IsSafe reports whether a method asks for no effect.
func IsSafe(method string) bool {
	return method == http.MethodGet || method == http.MethodHead || method == http.MethodOptions ||
		method == http.MethodTrace
}
