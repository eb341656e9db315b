package upstream

import (
	"fmt"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/gateway/rfc9111"
)

// address returns a copy of the call's request with this upstream's URL, host and headers.
func (u *Upstream) address(c *Call) *http.Request {
	r := *c.Request
	r.URL = &url.URL{
		Scheme:     u.URL.Scheme,
		Host:       u.URL.Host,
		RawPath:    u.BasePath + c.Path,
		RawQuery:   u.query(r.URL.RawQuery),
		ForceQuery: r.URL.ForceQuery,
	}
	r.URL.Path, _ = url.PathUnescape(r.URL.RawPath) // The escapes of both parts have been checked.
	r.RequestURI = ""
	if !u.PreserveHost {
		r.Host = u.Headers.Get("Host")
	}
	if len(u.Headers) > 0 || !rfc9111.IsSafe(r.Method) {
		r.Header = maps.Clone(r.Header)
		maps.Copy(r.Header, u.Headers)
		// Under their canonical spelling, these headers make net/http retry a write.
		for _, name := range []string{"Idempotency-Key", "X-Idempotency-Key"} {
			if values := r.Header[name]; values != nil {
				r.Header[strings.ToLower(name)] = values
				delete(r.Header, name)
			}
		}
	}
	if r.GetBody != nil {
		r.Body, _ = r.GetBody() // The body is in memory, so this cannot fail.
	}
	return &r
}

// query returns the client's query as it was spelled, with the upstream's configured parameters in
// place of any that have the same names.
func (u *Upstream) query(clientQuery string) string {
	if len(u.Query) == 0 {
		return clientQuery
	}
	kept := WithoutParameters(clientQuery, func(name string) bool {
		for own := range u.Query {
			if strings.EqualFold(own, name) {
				return true
			}
		}
		return false
	})
	return strings.TrimPrefix(kept+"&"+u.Query.Encode(), "&")
}

// WithoutParameters returns a raw query without the parameters whose names isDropped picks. The
// other parameters keep their order and spelling.
func WithoutParameters(query string, isDropped func(name string) bool) string {
	kept := slices.DeleteFunc(strings.Split(query, "&"), func(pair string) bool {
		spelled, _, _ := strings.Cut(pair, "=")
		name, _ := url.QueryUnescape(spelled) // A name with a faulty escape counts as empty.
		return isDropped(name)
	})
	return strings.Join(kept, "&")
}

// Escape percent-encodes each byte of text that is a space, is not printable ASCII, or is listed
// in also.
func Escape(text, also string) string {
	var escaped strings.Builder
	for _, c := range []byte(text) {
		if c > '~' || c <= ' ' || strings.IndexByte(also, c) >= 0 {
			fmt.Fprintf(&escaped, "%%%02X", c)
		} else {
			escaped.WriteByte(c)
		}
	}
	return escaped.String()
}
