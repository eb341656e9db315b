package gateway

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/gateway/httpcache"
)

// A body of a stated length up to this is read before the call, so that it can go to a backup.
const smallBody = 64 << 10

// forwardedPath is the path as the client spelled it, but with no way to climb out of its route.
func forwardedPath(r *http.Request) (string, error) {
	path := r.URL.EscapedPath()
	if raw := r.URL.RawPath; raw != "" && raw != path {
		// Its escapes stay, where net/url would turn a %2F into a slash.
		path = escape(raw, "\"<>\\^`{|}")
	}
	path = cmp.Or(path, "/")
	if r.Method == http.MethodConnect || path[0] != '/' || r.URL.Opaque != "" || strings.Contains(r.RequestURI, "#") {
		return "", httperr.New(http.StatusBadRequest, "The request's target must be a path.")
	}
	if !strings.Contains(r.URL.Path, "/.") && !strings.Contains(r.URL.Path, `\.`) {
		return path, nil
	}
	var kept []string
	segments := strings.Split(path[1:], "/")
	for i, segment := range segments {
		plain, _ := url.PathUnescape(segment) // the server has checked its escapes
		switch {
		case plain == "..":
			kept = kept[:max(len(kept)-1, 0)]
		case plain == ".":
		case slices.ContainsFunc(strings.FieldsFunc(plain, func(r rune) bool { return r == '/' || r == '\\' }), isDots):
			return "", httperr.New(http.StatusBadRequest, "The path hides a .. that some servers would follow.")
		default:
			kept = append(kept, segment)
			continue
		}
		if i == len(segments)-1 {
			kept = append(kept, "")
		}
	}
	return "/" + strings.Join(kept, "/"), nil
}

func isDots(segment string) bool { return segment == ".." || strings.HasPrefix(segment, "..;") }

// escape percent-encodes all but printable ASCII, and of that the strays.
func escape(text, strays string) string {
	var escaped strings.Builder
	for _, c := range []byte(text) {
		if c > '~' || c <= ' ' || strings.IndexByte(strays, c) >= 0 {
			fmt.Fprintf(&escaped, "%%%02X", c)
		} else {
			escaped.WriteByte(c)
		}
	}
	return escaped.String()
}

// rewrite makes the request that any upstream would get, but for its address.
func (x *exchange) rewrite(r *httputil.ProxyRequest) {
	r.Out.URL.RawQuery = r.In.URL.RawQuery
	if prior := r.In.Header["X-Forwarded-For"]; prior != nil {
		r.Out.Header["X-Forwarded-For"] = prior
	}
	// What is left of these is a trusted proxy's.
	r.SetXForwarded()
	for _, name := range []string{"X-Forwarded-Host", "X-Forwarded-Proto", "Forwarded"} {
		if prior := r.In.Header[name]; prior != nil {
			r.Out.Header[name] = prior
		}
	}
	if x.route.LLM != nil || x.route.origin.hidesKey() {
		x.hideCaller(r.Out, x.route.origin)
		acceptReadable(r.Out.Header, true)
	}
}

// takeBody reads a small one, and leaves any other to stream for as long as it takes.
func (x *exchange) takeBody(r *http.Request) error {
	if r.Body == nil {
		return nil
	}
	connection := http.NewResponseController(x.w)
	if r.ContentLength > 0 && r.ContentLength <= smallBody {
		body := make([]byte, r.ContentLength)
		if _, err := io.ReadFull(x.impatient(r.Body), body); err != nil {
			return clientError{err}
		}
		r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
		delete(r.Header, "Expect")
	} else {
		// Or the server would take the rest of the body for itself once the answer begins.
		_ = connection.EnableFullDuplex()
		x.streamed = &streamedBody{ReadCloser: r.Body, client: x.w}
		r.Body = x.streamed
	}
	_ = connection.SetReadDeadline(time.Time{}) // both protocols have these
	return nil
}

// isStillArriving reports whether the connection is in the middle of the request, and so cannot carry another.
func (x *exchange) isStillArriving() bool {
	return x.streamed != nil && !x.streamed.ended.Load() && x.in.ProtoMajor == 1
}

// address gives a copy of the request that is for this upstream.
func (u *upstream) address(c *call) *http.Request {
	r := *c.request
	r.URL = &url.URL{
		Scheme:     u.URL.Scheme,
		Host:       u.URL.Host,
		RawPath:    u.basePath + c.path,
		RawQuery:   u.query(r.URL.RawQuery),
		ForceQuery: r.URL.ForceQuery,
	}
	r.URL.Path, _ = url.PathUnescape(r.URL.RawPath) // both parts have been checked
	r.RequestURI = ""
	if !u.PreserveHost {
		r.Host = u.Headers.Get("Host")
	}
	if len(u.Headers) > 0 || !httpcache.IsSafe(r.Method) {
		r.Header = maps.Clone(r.Header)
		maps.Copy(r.Header, u.Headers)
		// Under their usual spelling, these make net/http send a write again.
		for _, name := range []string{"Idempotency-Key", "X-Idempotency-Key"} {
			if values := r.Header[name]; values != nil {
				r.Header[strings.ToLower(name)] = values
				delete(r.Header, name)
			}
		}
	}
	if r.GetBody != nil {
		r.Body, _ = r.GetBody() // it is takeBody's
	}
	return &r
}

// query is the client's as it was spelled, with the upstream's own parameters in place of any of their names.
func (u *upstream) query(clients string) string {
	if len(u.Query) == 0 {
		return clients
	}
	kept := withoutParameters(clients, func(name string) bool {
		for own := range u.Query {
			if strings.EqualFold(own, name) {
				return true
			}
		}
		return false
	})
	return strings.TrimPrefix(kept+"&"+u.Query.Encode(), "&")
}

// withoutParameters drops those of a query whose names are picked, and leaves the rest as it was spelled.
func withoutParameters(query string, isDropped func(name string) bool) string {
	return strings.Join(slices.DeleteFunc(strings.Split(query, "&"), func(pair string) bool {
		spelled, _, _ := strings.Cut(pair, "=")
		name, _ := url.QueryUnescape(spelled) // one with a faulty escape has no name
		return isDropped(name)
	}), "&")
}
