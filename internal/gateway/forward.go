package gateway

import (
	"bytes"
	"cmp"
	"fmt"
	"io"
	"net/http"
	"net/http/httputil"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/extract"
)

// A body of a stated length up to this is read before the call, so that it can go to a backup.
const smallBody = 64 << 10

// forwardedPath is the path as the client spelled it, but with no way to climb out of its route.
func forwardedPath(r *http.Request) (string, error) {
	path := r.URL.EscapedPath()
	if raw := r.URL.RawPath; raw != "" && raw != path {
		path = escapeStrays(raw)
	}
	if path = cmp.Or(path, "/"); r.Method == http.MethodConnect || path[0] != '/' || r.URL.Opaque != "" || strings.Contains(r.RequestURI, "#") {
		return "", &extract.Error{Status: http.StatusBadRequest, Detail: "The request's target must be a path."}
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
			return "", &extract.Error{Status: http.StatusBadRequest, Detail: "The path hides a .. that some servers would follow."}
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

// escapeStrays leaves alone the escapes that are there, where net/url would turn a %2F into a slash.
func escapeStrays(path string) string {
	var escaped strings.Builder
	for _, c := range []byte(path) {
		if c > '~' || c <= ' ' || strings.IndexByte("\"<>\\^`{|}", c) >= 0 {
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
}

// takeBody reads a small one, and leaves any other to stream for as long as it takes.
func takeBody(w http.ResponseWriter, r *http.Request) error {
	if r.Body == nil {
		return nil
	}
	if r.ContentLength > 0 && r.ContentLength <= smallBody {
		body := make([]byte, r.ContentLength)
		if _, err := io.ReadFull(r.Body, body); err != nil {
			return clientError{err}
		}
		r.GetBody = func() (io.ReadCloser, error) { return io.NopCloser(bytes.NewReader(body)), nil }
		delete(r.Header, "Expect")
	}
	_ = http.NewResponseController(w).SetReadDeadline(time.Time{}) // both protocols have one
	return nil
}

// address gives a copy of the request that is for this upstream.
func (u *upstream) address(c *call) *http.Request {
	r := *c.request
	r.URL = &url.URL{Scheme: u.URL.Scheme, Host: u.URL.Host, RawPath: u.basePath + c.path, RawQuery: r.URL.RawQuery, ForceQuery: r.URL.ForceQuery}
	r.URL.Path, _ = url.PathUnescape(r.URL.RawPath) // both parts have been checked
	if r.RequestURI = ""; !u.PreserveHost {
		r.Host = u.Headers.Get("Host")
	}
	if len(u.Headers) > 0 {
		r.Header = r.Header.Clone()
		for name, values := range u.Headers {
			r.Header[name] = values
		}
	}
	if r.GetBody != nil {
		r.Body, _ = r.GetBody() // it is takeBody's
	}
	return &r
}
