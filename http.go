package weir

import (
	"maps"
	"net/http"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/httpattrs"
)

// RequestFrom makes a Request of an end user's HTTP request, by the policy's
// rules for attributes. Package weirhttp has middleware that does all of this.
// If it reads the body, it leaves in r one that reads the same. Answer its
// error with [WriteError].
//
// An attribute that cannot be read from the body gets a placeholder, which starts
// with a zero byte. [Limiter.Allow] then fails if a limit that applies needs that
// attribute, unless the caller has appended a value for it.
func (l *Limiter) RequestFrom(r *http.Request) (request Request, err error) {
	var x *httpattrs.Extractor
	if l.remote == nil {
		x = l.policy.Extractor()
	} else {
		x, err = l.remote.extractor(r.Context())
		if x == nil {
			return Request{origin: withoutRules}, wrap(r.Context(), err)
		}
	}
	request.origin = endUser
	request.Attrs, err = x.Append(make([]string, 0, 16), r)
	return request, err
}

// WriteError answers an end user whose request [Limiter.RequestFrom] or
// [Limiter.Allow] failed on: 401 for an invalid JWT, 413 or 415 for a body that
// a limit needs and that cannot be read, 400 for another fault of the request,
// and else a 5xx that does not give the cause away.
func WriteError(w http.ResponseWriter, err error) {
	httperr.New(httpattrs.StatusOf(err)).Send(w)
}

// httpAnswer is what only a decision on an end user's request keeps.
type httpAnswer struct {
	header   http.Header
	violated []string
}

func newHTTPAnswer(d *engine.Decision, dialect wire.Dialect) *httpAnswer {
	a := &httpAnswer{header: http.Header{}, violated: wire.Violated(d)}
	dialect.Headers(d, a.header.Set)
	return a
}

// SetHeaders adds RateLimit and its kin to a response's headers, if the request
// came from [Limiter.RequestFrom].
func (d Decision) SetHeaders(h http.Header) {
	if d.http != nil {
		maps.Copy(h, d.http.header)
	}
}

// WriteDenial answers an end user whose request was denied: 429, 401 or 503,
// with the headers and a problem in JSON.
func (d Decision) WriteDenial(w http.ResponseWriter) {
	var violated []string
	d.SetHeaders(w.Header())
	if d.http != nil {
		violated = d.http.violated
	}
	if d.RetryAfter > 0 {
		w.Header().Set("Retry-After", wire.RetryAfter(d.RetryAfter))
	}
	wire.Denial(engine.Reason(d.Reason), violated).Send(w)
}
