package httpattrs

import (
	"io"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/weirhq/weir/internal/limit/policy"
)

func FuzzRequest(f *testing.F) {
	f.Add("q=a+b&u=x;y", "c=%C3%A9; d=1", "198.51.100.2:5000, [::1]", "application/json", `{"user": {"email": "ann"}}`)
	f.Add("", "", "", "multipart/form-data; boundary=b", "--b\r\nContent-Disposition: form-data; name=\"u\"\r\n\r\nann\r\n--b--\r\n")
	f.Fuzz(func(t *testing.T, query, cookie, forwarded, kind, body string) {
		x := extractor(t, "trusted_proxies: [192.0.2.0/24]\nattributes: {h: {header: authorization}, q: {query: q}, c: {cookie: c}, f: {form: u}, j: {json: user.email}}")
		r := request("/", body, "Cookie", cookie, "Authorization", cookie, "X-Forwarded-For", forwarded, "Content-Type", kind)
		r.URL.RawQuery = query
		pairs, err := x.Append(nil, r)
		if err == nil && (policy.CheckAttributes(pairs) != nil || !utf8.ValidString(strings.Join(pairs, " "))) {
			t.Fatalf("got %q", pairs)
		}
		if passed, _ := io.ReadAll(r.Body); string(passed) != body {
			t.Fatalf("the handler gets %q", passed)
		}
	})
}
