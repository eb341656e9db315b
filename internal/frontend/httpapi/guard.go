package httpapi

import (
	"net"
	"net/http"
	"strconv"

	"github.com/weirhq/weir/internal/base/authtoken"
)

// Guard decides who may call.
type Guard struct {
	// Token is empty to admit every caller but a web page.
	Token string
	// Bearer also takes the token from Authorization.
	Bearer bool
	// Roles, if set, does all the admitting.
	Roles func(http.ResponseWriter, *http.Request) bool
}

// Admit answers a caller that it does not admit.
func (g Guard) Admit(w http.ResponseWriter, r *http.Request) bool {
	if g.Roles != nil {
		return g.Roles(w, r)
	}
	if g.Token == "" {
		// A browser adds Origin to every POST, and no page can remove it.
		if isFromBrowser(r) {
			refuse(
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
		sent = authtoken.OrBearer(r.Header)
	}
	if authtoken.Matches(sent, g.Token) {
		return true
	}
	detail := "the token is wrong"
	if sent == "" {
		detail = "send the token in the " + authtoken.Header + " header"
	}
	w.Header().Set("WWW-Authenticate", authtoken.Header)
	refuse(w, http.StatusUnauthorized, detail)
	return false
}

func isFromBrowser(r *http.Request) bool {
	return r.Header["Origin"] != nil || r.Header["Sec-Fetch-Site"] != nil
}

// AdmitProxy is Admit for a proxy, which passes on a browser's headers. A page
// cannot add X-Forwarded-Uri to a call to another site, and one that has made its
// own name resolve to loopback has that name and this port as its Host.
func (g Guard) AdmitProxy(w http.ResponseWriter, r *http.Request) bool {
	if g.Token != "" || r.Header["X-Forwarded-Uri"] == nil && isFromBrowser(r) {
		return g.Admit(w, r)
	}
	local, _ := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	name, port, _ := net.SplitHostPort(r.Host)
	if local != nil && r.TLS == nil && local.IP.IsLoopback() && port == strconv.Itoa(local.Port) &&
		name != "localhost" &&
		net.ParseIP(name) == nil {
		refuse(
			w,
			http.StatusForbidden,
			"this listener has no API token, so a proxy must call it as localhost or by its address",
		)
		return false
	}
	return true
}
