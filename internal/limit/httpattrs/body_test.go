package httpattrs

import (
	"io"
	"net/http"
	"strings"
	"testing"
	"testing/iotest"

	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
)

func multipartOf(parts ...string) string {
	return "--b\r\n" + strings.Join(parts, "\r\n--b\r\n") + "\r\n--b--\r\n"
}

func TestOnlyABodyThatIsKnownToBeReadableHasFields(t *testing.T) {
	x := extractor(t, "attributes: {j: {json: user.name}, f: {form: user.name}}")
	const (
		json, form, parts = "application/json", urlEncodedType, multipartType + "; boundary=b"
		ann               = `{"user": {"name": "ann"}}`
		disposition       = `Content-Disposition: form-data; name="user.name"`
		annPart           = disposition + "\r\n\r\nann"
	)
	padded := func(size int) string { return ann + strings.Repeat(" ", size-len(ann)) }
	malformed, notPlain := policy.BodyMalformed.Value(), policy.FieldNotPlain.Value()
	for _, c := range []struct {
		what, kind, body, want string
		headers                []string
	}{
		{what: "JSON", kind: json, body: ann, want: "ann"},
		{what: "a byte order mark", kind: json + "; charset=UTF-8", body: "\ufeff" + ann, want: "ann"},
		{what: "JSON under a form's type", kind: form, body: ann, want: "ann"},
		{what: "no such field", kind: json, body: `{"user": "ann", "other": {"name": 1}}`},
		{what: "null", kind: json, body: `{"user": {"name": null}}`},
		{what: "no body", kind: "image/png"},
		{what: "a whole number", kind: json, body: `{"user": {"name": 70.0e-1}}`, want: "7"},
		{what: "a form", kind: form, body: "USER%5Bname%5D=ann&x=1", want: "ann"},
		{what: "a form with no type", body: "user.name=ann", want: "ann"},
		{what: "a name as PHP reads it", kind: form, body: "user_name=ann", want: "ann"},
		{what: "multipart", kind: parts, body: multipartOf(`Content-Disposition: form-data; name="a"; filename*=utf-8''a`+"\r\n\r\n\x00", annPart), want: "ann"},
		{what: "ASCII in Latin-1", kind: form + "; charset=ISO-8859-1", body: "user.name=ann", want: "ann"},
		{what: "identity", kind: json, body: ann, headers: []string{"Content-Encoding", "identity"}, want: "ann"},
		{what: "the largest body", kind: json, body: padded(maxBody), want: "ann"},

		{what: "one byte more", kind: json, body: padded(maxBody + 1), want: policy.BodyTooLarge.Value()},
		{what: "gzip", kind: json, body: ann, headers: []string{"Content-Encoding", "identity", "Content-Encoding", "gzip"}, want: policy.BodyCompressed.Value()},
		{what: "UTF-7", kind: json + "; charset=utf-7", body: ann, want: policy.BodyCharset.Value()},
		{what: "more than ASCII in Latin-1", kind: form + "; charset=iso-8859-1", body: "user.name=%C3%A9", want: policy.BodyCharset.Value()},
		{what: "two charsets", kind: json + "; charset=utf-8; charset=utf-16", body: ann, want: policy.BodyType.Value()},
		{what: "two types", kind: json, body: ann, headers: []string{"Content-Type", form}, want: policy.BodyType.Value()},
		{what: "XML", kind: "application/xml", body: "<user><name>ann</name></user>", want: policy.BodyType.Value()},
		{what: "UTF-16 that does not say so", kind: json, body: strings.Join(strings.Split(ann, ""), "\x00") + "\x00", want: malformed},
		{what: "that as a form", kind: form, body: "\x00" + strings.Join(strings.Split(ann, ""), "\x00"), want: malformed},
		{what: "trailing data", kind: json, body: ann + "x", want: malformed},
		{what: "trailing data as a form", kind: form, body: ann + "x", want: malformed},
		{what: "NaN", kind: json, body: `{"a": NaN, "user": {"name": "ann"}}`, want: malformed},
		{what: "a list of objects", kind: json, body: "[" + ann + "]", want: malformed},
		{what: "a list", kind: json, body: `{"user": {"name": ["ann"]}}`, want: notPlain},
		{what: "an object", kind: json, body: `{"user": {"name": {"$eq": "ann"}}}`, want: notPlain},
		{what: "a list on the way", kind: json, body: `{"user": [{"name": "ann"}]}`, want: notPlain},
		{what: "a form's list", kind: form, body: "user[name][]=ann", want: notPlain},
		{what: "a semicolon", kind: form, body: "a=1;user.name=ann", want: notPlain},
		{what: "JSON that is a form too", kind: form, body: `{"user": {"name": "decoy"}, "a": "&user.name=ann&"}`, want: policy.FieldTwice.Value()},
		{what: "a long value", kind: form, body: "user.name=" + strings.Repeat("a", 4097), want: policy.FieldNotText.Value()},
		{what: "a part in base64", kind: parts, body: multipartOf(disposition + "\r\nContent-Transfer-Encoding: base64\r\n\r\nYW5u"), want: notPlain},
		{what: "a part in UTF-16", kind: parts, body: multipartOf(disposition + "\r\nContent-Type: text/plain; charset=utf-16le\r\n\r\na\x00"), want: notPlain},
		{what: "a part with two names", kind: parts, body: multipartOf(disposition + "; name*=utf-8''other\r\n\r\nann"), want: malformed},
		{what: "a preamble", kind: parts, body: ann + "\r\n" + multipartOf(annPart), want: malformed},
		{what: "a part after the end", kind: parts, body: multipartOf(`Content-Disposition: form-data; name="a"`+"\r\n\r\n1") + multipartOf(annPart), want: malformed},
		{what: "no end", kind: parts, body: "--b\r\n" + annPart, want: malformed},
	} {
		for _, name := range []string{"j", "f"} {
			for _, length := range []int64{int64(len(c.body)), -1} {
				if length < 0 && c.body == "" {
					continue
				}
				r := request("/", c.body, append([]string{"Content-Type", c.kind}, c.headers...)...)
				r.ContentLength = length
				if got := valueOf(x, r, name); got != c.want {
					t.Errorf("%s, of length %d: %s is %.40q, want %q", c.what, length, name, got, c.want)
				}
				if passed, _ := io.ReadAll(r.Body); string(passed) != c.body {
					t.Errorf("%s: the handler gets %.40q", c.what, passed)
				}
			}
		}
	}

	cut := request("/", ann)
	cut.Body = io.NopCloser(iotest.ErrReader(io.ErrUnexpectedEOF))
	if got := valueOf(x, cut, "j"); got != policy.BodyCutShort.Value() {
		t.Errorf("a body that is cut short gives %q", got)
	}
	if got := valueOf(x, request("/", "/*=*/"+ann, "Content-Type", form), "j"); got != malformed {
		t.Errorf("JSON behind a comment gives %q", got)
	}
}

func TestAMethodInListBracketsIsFoundWhereverAFormCanBe(t *testing.T) {
	part := multipartOf(`Content-Disposition: form-data; name="_method[]"` + "\r\n\r\nPUT")
	for what, r := range map[string]*http.Request{
		"a query":          request("/?_method[]=PUT", ""),
		"an escaped query": request("/?_method%5B%5d=PUT", ""),
		"a form":           request("/", "_method[]=PUT"),
		"a name for PHP":   request("/", ".method[]=PUT"),
		"a part":           request("/", part, "Content-Type", multipartType+"; boundary=b"),
	} {
		testenv.EqualText(t, what, OverridingMethods(r, true), "[PUT]")
	}
}

func TestAMethodIsFoundInAFormThatHasNoReadableFields(t *testing.T) {
	const method = `Content-Disposition: form-data; name="_method"`
	const plain = method + "\r\n\r\nPUT"
	for what, content := range map[string]string{
		"a preamble":       "hello\r\n" + multipartOf(plain),
		"no end":           "--b\r\n" + plain,
		"a nameless part":  multipartOf("Content-Type: text/plain\r\n\r\n1", plain),
		"another charset":  multipartOf(`Content-Disposition: form-data; name="_charset_"`+"\r\n\r\nlatin1", plain),
		"two dispositions": multipartOf(method + "\r\n" + plain),
		"quoted-printable": multipartOf(method + "\r\nContent-Transfer-Encoding: Quoted-Printable\r\n\r\n=50UT"),
	} {
		r := request("/", content, "Content-Type", multipartType+"; boundary=b")
		testenv.EqualText(t, what, OverridingMethods(r, true), "[PUT]")
		if got := valueOf(extractor(t, "attributes: {m: {form: _method}}"), r, "m"); policy.FaultOf(got) == 0 {
			t.Errorf("%s: the field is read as %q", what, got)
		}
	}
}

func TestABodyIsPeekedAtOnceForItsMethodAndItsFields(t *testing.T) {
	content := multipartOf(`Content-Disposition: form-data; name="user"` + "\r\n\r\nann")
	r := request("/", content, "Content-Type", multipartType+"; boundary=b")
	OverridingMethods(r, true)
	peeked := r.Body
	x := extractor(t, "attributes: {user: {form: user}}")
	testenv.Equal(t, "the field", valueOf(x, r, "user"), "ann")
	if r.Body != peeked {
		t.Error("the body was peeked at again")
	}
	// A body that has been read from no longer starts with what was peeked at.
	_, _ = r.Body.Read(make([]byte, 1))
	testenv.Equal(t, "the field of the rest", valueOf(x, r, "user"), policy.BodyMalformed.Value())
	rest, _ := io.ReadAll(r.Body)
	testenv.Equal(t, "the rest", string(rest), content[1:])
}
