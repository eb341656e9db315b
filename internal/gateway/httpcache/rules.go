// Package httpcache has the rules of a shared HTTP cache (RFC 9111): what may be
// stored, for how long, and for whom. It stores nothing itself.
package httpcache

import (
	"net/http"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/pquerna/cachecontrol/cacheobject"
)

const (
	// revalidateFor is how long a stale answer with a validator is kept at least.
	revalidateFor = 5 * time.Minute
	longest       = 366 * 24 * time.Hour
)

// Rules are a route's.
type Rules struct {
	// TTL is for an answer that states no lifetime, and NegativeTTL for such a 404 or 410.
	TTL, NegativeTTL time.Duration
	// StaleFor is how long after that it may stand in for a failed call.
	StaleFor time.Duration
	// Public says that the answers are the same for all callers.
	Public bool
	// IgnoreHeaders has the canonical names of further headers that are ordinary on this route.
	IgnoreHeaders []string
}

func seconds(n cacheobject.DeltaSeconds) time.Duration { return time.Duration(max(n, 0)) * time.Second }

// Judge gives the answer as it may be stored, still without its body, or nil. owner stands for the
// caller, as in Answer.IsFor, and took is how long the call did.
func (rules Rules) Judge(
	request http.Header,
	owner string,
	status int,
	header http.Header,
	took time.Duration,
) *Answer {
	control, err := cacheobject.ParseResponseCacheControl(strings.Join(header["Cache-Control"], ", "))
	vary := VariesBy(header)
	if err != nil || slices.Contains(vary, "*") || !isStorable(status, header, control) {
		return nil
	}
	if request["Authorization"] != nil && !rules.Public && !control.Public && !control.MustRevalidate &&
		control.SMaxAge < 0 {
		return nil
	}
	a := &Answer{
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
		a.owner = owner
	}
	switch stated, isStated := lifetimeOf(header, control); {
	case control.NoCachePresent || header["Cache-Control"] == nil && strings.EqualFold(header.Get("Pragma"), "no-cache"):
		a.mustRevalidate = true
		a.staleIfError = 0
		a.staleWhileRevalidate = 0
	case isStated:
		a.lifetime = min(stated, longest)
	default:
		a.lifetime = rules.lifetimeFor(status)
		a.ownLifetime = true
	}
	if a.ownLifetime && a.lifetime == 0 && !a.hasValidator() || !rules.mayKeep(a) {
		return nil
	}
	return a
}

func (rules Rules) mayKeep(a *Answer) bool {
	_, keep := rules.Times(a)
	return keep > 0 && (a.lifetime > 0 || a.Status == http.StatusOK)
}

// isStorable leaves out an answer with a cookie, which is one user's.
func isStorable(status int, header http.Header, control *cacheobject.ResponseCacheDirectives) bool {
	isForbidden := control.NoStore || control.PrivatePresent || len(control.NoCache) > 0
	isStream := strings.HasPrefix(strings.ToLower(header.Get("Content-Type")), "text/event-stream")
	return isAboutResource(status) && !isForbidden && !isStream && header["Set-Cookie"] == nil
}

// isAboutResource has the statuses that are known to describe the resource. Any other may be about
// one call, such as a 400 for a malformed header or a 403 for an address, and must not reach others.
func isAboutResource(status int) bool {
	switch status {
	case http.StatusOK, http.StatusNonAuthoritativeInfo, http.StatusNoContent,
		http.StatusMultipleChoices, http.StatusMovedPermanently, http.StatusFound, http.StatusSeeOther,
		http.StatusTemporaryRedirect, http.StatusPermanentRedirect, http.StatusNotFound, http.StatusGone:
		return true
	}
	return false
}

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

func (rules Rules) lifetimeFor(status int) time.Duration {
	switch status {
	case http.StatusOK,
		http.StatusNonAuthoritativeInfo,
		http.StatusNoContent,
		http.StatusMultipleChoices,
		http.StatusMovedPermanently,
		http.StatusPermanentRedirect:
		return rules.TTL
	case http.StatusNotFound, http.StatusGone:
		return rules.NegativeTTL
	}
	return 0
}

// StillAllow reports whether the answer has no longer a lifetime than it would be given now.
func (rules Rules) StillAllow(a *Answer) bool {
	return !a.ownLifetime || a.lifetime <= rules.lifetimeFor(a.Status)
}

// ageOf trusts Age and not Date, which would make an upstream's clock decide. An Age that is no number is endless.
func ageOf(header http.Header, took time.Duration) time.Duration {
	if header["Age"] == nil {
		return 0
	}
	age, err := strconv.ParseUint(header.Get("Age"), 10, 31)
	if err != nil || len(header["Age"]) > 1 {
		return 2 * longest
	}
	return time.Duration(age)*time.Second + took
}

// Times says how long from its arrival an answer is fresh, and how long it is of any use.
func (rules Rules) Times(a *Answer) (fresh, keep time.Duration) {
	fresh = a.lifetime - a.initialAge
	keep = fresh + max(rules.staleWindow(a), min(a.staleWhileRevalidate, longest))
	fresh = max(fresh, 0)
	if a.hasValidator() {
		keep = max(keep, fresh+revalidateFor)
	}
	return fresh, keep
}

// staleWindow is none for "not found", which is only a guess once it is stale.
func (rules Rules) staleWindow(a *Answer) time.Duration {
	if a.mustRevalidate || a.lifetime == 0 || a.Status >= http.StatusBadRequest {
		return min(a.staleIfError, longest)
	}
	return min(max(rules.StaleFor, a.staleIfError), longest)
}

// StandsIn reports whether an answer that has been held that long may be given when the upstream cannot be asked.
func (rules Rules) StandsIn(a *Answer, held time.Duration) bool {
	return a.Age(held) < a.lifetime+rules.staleWindow(a)
}
