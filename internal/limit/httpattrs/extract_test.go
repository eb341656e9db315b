package httpattrs

import (
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/limit/policy"
)

func extractor(t *testing.T, source string) *Extractor {
	t.Helper()
	p, err := policy.ParseIn("", []byte("limits: []\n"+source))
	if err != nil {
		t.Fatal(err)
	}
	x, err := New(p.Sources, nil, func(error) {})
	if err != nil {
		t.Fatal(err)
	}
	return x
}

func request(target, body string, headers ...string) *http.Request {
	r := httptest.NewRequest(http.MethodPost, target, strings.NewReader(body))
	for i := 0; i < len(headers); i += 2 {
		r.Header.Add(headers[i], headers[i+1])
	}
	return r
}

// valueOf gives one attribute, or the status of the refusal.
func valueOf(x *Extractor, r *http.Request, name string) (value string) {
	pairs, err := x.Append(nil, r)
	if err != nil {
		status, _ := StatusOf(err)
		return http.StatusText(status)
	}
	for i := 0; i < len(pairs); i += 2 {
		if pairs[i] == name {
			value = pairs[i+1]
		}
	}
	return value
}

func TestClientAddress(t *testing.T) {
	x := extractor(t, "trusted_proxies: [10.0.0.0/8, '::1']\nattributes: {team: {header: X-Team, from: proxy}}")
	for _, c := range []struct {
		peer, want string
		forwarded  []string
	}{
		{"192.0.2.9:1", "192.0.2.9", []string{"198.51.100.1"}},
		{"10.0.0.1:1", "198.51.100.1", []string{"198.51.100.1"}},
		{"[::ffff:10.0.0.1]:1", "198.51.100.2", []string{"6.6.6.6, 198.51.100.2:5000 ,10.0.0.2"}},
		{"[::1]:1", "2001:db8::1", []string{"6.6.6.6", "[2001:db8::1]:443", "10.0.0.2"}},
		{"10.0.0.1:1", "10.0.0.2", []string{"6.6.6.6, unknown, 10.0.0.2"}},
		{"10.0.0.1:1", "10.0.0.3", []string{"10.0.0.3, 10.0.0.2"}},
		{"10.0.0.1:1", "10.0.0.1", nil},
	} {
		r := request("/", "", "X-Team", "red", "X-Real-IP", "6.6.6.6", "Forwarded", "for=6.6.6.6")
		r.RemoteAddr, r.Header["X-Forwarded-For"] = c.peer, c.forwarded
		if got, team := valueOf(x, r, "ip"), valueOf(x, r, "team"); got != c.want || (team == "red") == strings.HasPrefix(c.peer, "192.") {
			t.Errorf("%s with %q: got %s and team %q, want %s", c.peer, c.forwarded, got, team, c.want)
		}
	}
}

func TestFields(t *testing.T) {
	x := extractor(t, "attributes: {h: {header: authorization}, q: {query: q}, c: {cookie: c}, f: {form: user}, j: {json: user.email}}")
	const (
		twice, form = "Bad Request", "application/x-www-form-urlencoded"
		multipart   = "--b\r\nContent-Disposition: form-data; name=\"user\"\r\n\r\nann\r\n--b--\r\n"
	)
	for _, c := range []struct {
		name, want string
		r          *http.Request
	}{
		{"host", "example.com", request("http://example.com.:8443/", "")},
		{"h", "k1", request("/", "", "Authorization", "bearer  k1")},
		{"h", twice, request("/", "", "Authorization", "a", "Authorization", "b")},
		{"h", twice, request("/", "", "Authorization", strings.Repeat("x", 4097))},
		{"h", twice, request("/", "", "Authorization", "\xff")},
		{"q", "a b", request("/?%71=+a+b&q=a%20b", "")},
		{"q", twice, request("/?q=a&q=b;c", "")},
		{"c", "é", request("/", "", "Cookie", "x=1; c=%C3%A9")},
		{"f", "ann", request("/", "user=ann&password=%zz", "Content-Type", form)},
		{"f", "ann", request("/", multipart, "Content-Type", "multipart/form-data; boundary=b")},
		{"f", policy.FieldTwice.Value(), request("/?user=bob", "user=ann", "Content-Type", form)},
		{"c", "a", request("/", "", "Cookie", "c=a"+strings.Repeat(";", 3100))},
		{"h", "k1", request("/", "", "Authorization", "Bearer\tk1")},
		{"f", "ann", request("/?user=ann", "")},
		{"f", policy.BodyTooLarge.Value(), request("/?user=decoy", "user=ann&pad="+strings.Repeat("x", maxBody), "Content-Type", form)},
		{"j", "ann", request("/", `{"a": [{"email": 1}], "user": {"x": {"y": 1}, "\u0045mail": "ann"}}`)},
		{"j", "7", request("/", `{"user.email": 7}`)},
		{"j", policy.FieldTwice.Value(), request("/", `{"user": {"email": "ann"}, "USER": {"email": "bob"}}`)},
		{"j", policy.BodyMalformed.Value(), request("/", strings.Repeat(`{"user":`, 5000))},
	} {
		size := c.r.ContentLength
		if got := valueOf(x, c.r, c.name); got != c.want {
			t.Errorf("%s of %s: got %.40q, want %q", c.name, c.r.URL, got, c.want)
		}
		if body, _ := io.ReadAll(c.r.Body); int64(len(body)) != size {
			t.Errorf("%s: the handler gets %d bytes of %d", c.name, len(body), size)
		}
	}
}

func TestABodyOfNoStatedLengthIsReadUnlessItIsAStream(t *testing.T) {
	x := extractor(t, "attributes: {j: {json: user}}")
	for kind, want := range map[string]string{"application/json ; charset=utf-8": "ann", "text/plain": "ann", "": "ann", "application/grpc+json": policy.BodyType.Value()} {
		r := request("/", `{"user": "ann"}`, "Content-Type", kind)
		r.ContentLength = -1
		if valueOf(x, r, "j") != want {
			t.Errorf("%q does not give %q", kind, want)
		}
	}
}
