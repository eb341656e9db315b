package httpapi

import (
	"net"
	"net/http"
	"strconv"

	"github.com/weirhq/weir/internal/base/authtoken"
)

// Guard authenticates the callers of a listener. The zero value admits every caller except web
// pages. It is safe for concurrent use.
type Guard struct {
	// Token is the secret that callers must send in the Weir-Token header. If it is empty, every
	// caller is admitted except web pages.
	Token string
	// Bearer also accepts the token as a bearer token in the Authorization header.
	Bearer bool
	// Roles, if not nil, replaces the checks of Admit, and has the same contract as Admit.
	Roles func(http.ResponseWriter, *http.Request) bool
}

// Admit reports whether the caller may use the API. If not, Admit has written the error response:
// 401 for a missing or wrong token, or 403 for a web page that calls a listener without a token.
func (g Guard) Admit(w http.ResponseWriter, r *http.Request) bool {
	if g.Roles != nil {
		return g.Roles(w, r)
	}
	if g.Token == "" {
		// A browser adds Origin to every POST, and no page can remove it.
		if isFromBrowser(r) {
			sendProblem(
				w,
				http.StatusForbidden,
				"this listener has no API token, so it refuses calls with an Origin or Sec-Fetch-Site header, which web pages send",
			)
			return false
		}
		return true
	}
	sent := r.Header.Get(authtoken.Header)
	if g.Bearer {
		sent = authtoken.FromHeaders(r.Header)
	}
	if authtoken.Matches(sent, g.Token) {
		return true
	}
	detail := "the token is wrong"
	if sent == "" {
		detail = "send the token in the " + authtoken.Header + " header"
	}
	w.Header().Set("WWW-Authenticate", authtoken.Header)
	sendProblem(w, http.StatusUnauthorized, detail)
	return false
}

// isFromBrowser reports whether r has a header that browsers add to the requests of web pages.
func isFromBrowser(r *http.Request) bool {
	return r.Header["Origin"] != nil || r.Header["Sec-Fetch-Site"] != nil
}

// AdmitProxy is Admit for a proxy's forward-auth subrequest, which carries the headers of the end
// user's browser.
//
// Without a token, it tells a proxy from a web page by X-Forwarded-Uri, which a page cannot add to
// a cross-site request. A page could avoid being cross-site by DNS rebinding, so AdmitProxy refuses
// requests that look like that too.
func (g Guard) AdmitProxy(w http.ResponseWriter, r *http.Request) bool {
	if g.Token != "" || r.Header["X-Forwarded-Uri"] == nil && isFromBrowser(r) {
		return g.Admit(w, r)
	}
	if mayBeDNSRebinding(r) {
		sendProblem(
			w,
			http.StatusForbidden,
			"this listener has no API token, so a proxy must call it as localhost or by its address",
		)
		return false
	}
	return true
}

// mayBeDNSRebinding reports whether r reached a loopback listener without TLS, under a Host that has
// the listener's port but is neither localhost nor an IP address. A web page that has made its own
// domain resolve to loopback sends such a Host.
func mayBeDNSRebinding(r *http.Request) bool {
	local, _ := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	if local == nil || r.TLS != nil || !local.IP.IsLoopback() {
		return false
	}
	name, port, _ := net.SplitHostPort(r.Host)
	return port == strconv.Itoa(local.Port) && name != "localhost" && net.ParseIP(name) == nil
}
