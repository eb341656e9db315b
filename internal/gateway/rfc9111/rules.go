// Package rfc9111 implements the rules of a shared HTTP cache (RFC 9111): which responses may be
// stored, for how long, and for whom. It stores nothing itself.
//
// rules.go decides whether a response becomes a cache entry, and entry.go has the entry and its
// stored format. request.go and headers.go interpret a request, serve.go builds a response from an
// entry, and downstream.go sets the headers for CDNs and other caches in front of the gateway.
package rfc9111

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pquerna/cachecontrol/cacheobject"
)

const (
	// revalidateFor is the least time for which a stale entry with a validator is kept, so that it
	// can be revalidated.
	revalidateFor = 5 * time.Minute
	maxLifetime   = 366 * 24 * time.Hour
)

// Rules are a route's caching rules. Their methods do no I/O, and are safe for concurrent use.
type Rules struct {
	// TTL is the lifetime of a response that states none.
	TTL time.Duration
	// NegativeTTL is the lifetime of a 404 or 410 response that states none.
	NegativeTTL time.Duration
	// StaleFor is how long after its lifetime an entry may be served if the upstream fails.
	StaleFor time.Duration
	// Public declares that the route's responses are the same for all callers.
	Public bool
	// IgnoreHeaders lists the canonical names of further headers that separate this route's entries
	// only if the upstream names them in Vary.
	IgnoreHeaders []string
}

func seconds(n cacheobject.DeltaSeconds) time.Duration { return time.Duration(max(n, 0)) * time.Second }

// NewEntry returns the cache entry for a response, or nil if the response must not be cached. The
// entry keeps header, and the caller must still set its Body. owner identifies the caller, as in
// Entry.IsFor, and took is the latency of the call to the upstream.
func (rules Rules) NewEntry(
	request http.Header,
	owner string,
	status int,
	header http.Header,
	took time.Duration,
) *Entry {
	control, err := cacheobject.ParseResponseCacheControl(strings.Join(header["Cache-Control"], ", "))
	vary := VariesBy(header)
	if err != nil || slices.Contains(vary, "*") || !isStorable(status, header, control) {
		return nil
	}
	if request["Authorization"] != nil && !rules.Public && !control.Public && !control.MustRevalidate &&
		control.SMaxAge < 0 {
		return nil
	}
	e := &Entry{
		Status:               status,
		Header:               header,
		vary:                 vary,
		selector:             selectorOf(vary, request),
		initialAge:           ageOf(header, took),
		mustRevalidate:       control.MustRevalidate || control.ProxyRevalidate || control.SMaxAge >= 0,
		staleIfError:         seconds(control.StaleIfError),
		staleWhileRevalidate: seconds(control.StaleWhileRevalidate),
	}
	if !control.Public {
		e.owner = owner
	}
	stated, isStated := lifetimeOf(header, control)
	hasPragmaNoCache := header["Cache-Control"] == nil && strings.EqualFold(header.Get("Pragma"), "no-cache")
	switch {
	case control.NoCachePresent || hasPragmaNoCache:
		e.mustRevalidate = true
		e.staleIfError = 0
		e.staleWhileRevalidate = 0
	case isStated:
		e.lifetime = min(stated, maxLifetime)
	default:
		e.lifetime = rules.lifetimeFor(status)
		e.ownLifetime = true
	}
	if e.ownLifetime && e.lifetime == 0 && !e.hasValidator() || !rules.mayKeep(e) {
		return nil
	}
	return e
}

// mayKeep reports whether the entry would be of any use if it were stored.
func (rules Rules) mayKeep(e *Entry) bool {
	_, keep := rules.Times(e)
	return keep > 0 && (e.lifetime > 0 || e.Status == http.StatusOK)
}

// isStorable reports whether a response's status and header allow it to be cached. A response that
// sets a cookie never is, since it belongs to one user.
func isStorable(status int, header http.Header, control *cacheobject.ResponseCacheDirectives) bool {
	isForbidden := control.NoStore || control.PrivatePresent || len(control.NoCache) > 0
	isStream := strings.HasPrefix(strings.ToLower(header.Get("Content-Type")), "text/event-stream")
	return isAboutResource(status) && !isForbidden && !isStream && header["Set-Cookie"] == nil
}

// isAboutResource reports whether a status is known to describe the resource. Any other status may
// be about a single request, such as a 400 for a malformed header or a 403 for an address, and must
// not be served to others.
func isAboutResource(status int) bool {
	switch status {
	case http.StatusOK, http.StatusNonAuthoritativeInfo, http.StatusNoContent,
		http.StatusMultipleChoices, http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther,
		http.StatusTemporaryRedirect, http.StatusPermanentRedirect, http.StatusNotFound, http.StatusGone:
		return true
	}
	return false
}

// lifetimeOf returns the lifetime that a response states, and whether it states one. An invalid
// Expires means a lifetime of zero.
func lifetimeOf(
	header http.Header,
	control *cacheobject.ResponseCacheDirectives,
) (lifetime time.Duration, stated bool) {
	switch {
	case control.SMaxAge >= 0:
		return seconds(control.SMaxAge), true
	case control.MaxAge >= 0:
		return seconds(control.MaxAge), true
	case header["Expires"] == nil:
		return 0, false
	}
	expires, err := http.ParseTime(header.Get("Expires"))
	if err != nil || len(header["Expires"]) > 1 {
		return 0, true
	}
	date, err := http.ParseTime(header.Get("Date"))
	if err != nil {
		date = time.Now()
	}
	return max(expires.Sub(date), 0), true
}

// lifetimeFor returns the route's lifetime for a response with the given status that states none.
func (rules Rules) lifetimeFor(status int) time.Duration {
	switch status {
	case http.StatusOK, http.StatusNonAuthoritativeInfo, http.StatusNoContent,
		http.StatusMultipleChoices, http.StatusMovedPermanently, http.StatusPermanentRedirect:
		return rules.TTL
	case http.StatusNotFound, http.StatusGone:
		return rules.NegativeTTL
	}
	return 0
}

// StillAllows reports whether the entry is valid under these rules. It is not if its lifetime came
// from earlier rules, and is longer than these rules would give it.
func (rules Rules) StillAllows(e *Entry) bool {
	return !e.ownLifetime || e.lifetime <= rules.lifetimeFor(e.Status)
}

// ageOf returns a response's age on arrival. It trusts Age but not Date, which would let the
// upstream's clock decide. An invalid Age counts as older than any lifetime.
func ageOf(header http.Header, took time.Duration) time.Duration {
	if header["Age"] == nil {
		return 0
	}
	age, err := strconv.ParseUint(header.Get("Age"), 10, 31)
	if err != nil || len(header["Age"]) > 1 {
		return 2 * maxLifetime
	}
	return time.Duration(age)*time.Second + took
}

// Times returns how long from its arrival an entry is fresh, and how long it is worth keeping, to
// be served stale or revalidated.
func (rules Rules) Times(e *Entry) (fresh, keep time.Duration) {
	fresh = e.lifetime - e.initialAge
	keep = fresh + max(rules.staleWindow(e), min(e.staleWhileRevalidate, maxLifetime))
	fresh = max(fresh, 0)
	if e.hasValidator() {
		keep = max(keep, fresh+revalidateFor)
	}
	return fresh, keep
}

// staleWindow returns how long past its lifetime an entry may be served if the upstream fails.
// StaleFor does not apply to an entry that must be revalidated, or to a "not found", which cannot
// be trusted once it is stale.
func (rules Rules) staleWindow(e *Entry) time.Duration {
	if e.mustRevalidate || e.lifetime == 0 || e.Status >= http.StatusBadRequest {
		return min(e.staleIfError, maxLifetime)
	}
	return min(max(rules.StaleFor, e.staleIfError), maxLifetime)
}

// MayServeStale reports whether an entry that was stored held ago may be served when the upstream
// fails or cannot be called.
func (rules Rules) MayServeStale(e *Entry, held time.Duration) bool {
	return e.Age(held) < e.lifetime+rules.staleWindow(e)
}
