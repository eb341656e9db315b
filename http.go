package weir

import (
	"maps"
	"net/http"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/httpattrs"
)

// RequestFrom builds a [Request] from an end user's HTTP request, using the policy's rules for
// attributes. Respond to its error with [WriteError]. Most programs use the middleware in package
// weirhttp instead, which calls RequestFrom for them.
//
// If the rules need the body, RequestFrom reads it, and replaces r.Body by a reader of the same
// bytes. An attribute that cannot be read from the body gets a placeholder value, which starts with
// a zero byte. [Limiter.Allow] then fails if a limit that applies needs that attribute, unless the
// caller has appended a value for it.
//
// A limiter made by [Connect] fetches the rules from a node, and blocks for that only while it has
// none. If no node responds, RequestFrom returns a Request that Allow decides by the [FailureMode].
func (l *Limiter) RequestFrom(r *http.Request) (request Request, err error) {
	var x *httpattrs.Extractor
	if l.remote == nil {
		x = l.policy.Extractor()
	} else {
		x, err = l.remote.extractor(r.Context())
		if x == nil {
			return Request{origin: originNoRules}, wrapError(r.Context(), err)
		}
	}
	request.origin = originEndUser
	request.Attrs, err = x.Append(make([]string, 0, 16), r)
	return request, err
}

// WriteError writes the HTTP response for an error from [Limiter.RequestFrom] or [Limiter.Allow].
// The status is 401 for an invalid JWT, 413 or 415 for a body that a limit needs and that cannot be
// read, and 400 for any other fault in the request. Other errors get a 5xx response that does not
// reveal their cause.
func WriteError(w http.ResponseWriter, err error) {
	httperr.New(httpattrs.StatusOf(err)).Send(w)
}

// httpResponse holds what SetHeaders and WriteDenial need to respond to an end user.
type httpResponse struct {
	header http.Header
	// violated names the enforced limits that denied the request.
	violated []string
}

func newHTTPResponse(d *decision.Decision, dialect wire.Dialect) *httpResponse {
	a := &httpResponse{header: http.Header{}, violated: wire.Violated(d)}
	dialect.Headers(d, a.header.Set)
	return a
}

// SetHeaders sets the rate limit headers, such as RateLimit and RateLimit-Policy, in h.
// [Config.Headers] chooses which ones, or the node does for a limiter made by [Connect]. SetHeaders
// does nothing unless the request came from [Limiter.RequestFrom].
func (d Decision) SetHeaders(h http.Header) {
	if d.http != nil {
		maps.Copy(h, d.http.header)
	}
}

// WriteDenial writes the HTTP response for a denied request. The status is 401 for an unknown
// caller, 503 if the store is unavailable or the limiter is overloaded, and otherwise 429. The
// response has the headers of [Decision.SetHeaders], a Retry-After if waiting can help, and an
// application/problem+json body.
func (d Decision) WriteDenial(w http.ResponseWriter) {
	var violated []string
	d.SetHeaders(w.Header())
	if d.http != nil {
		violated = d.http.violated
	}
	if d.RetryAfter > 0 {
		w.Header().Set("Retry-After", wire.RetryAfter(d.RetryAfter))
	}
	wire.Denial(decision.Reason(d.Reason), violated).Send(w)
}
