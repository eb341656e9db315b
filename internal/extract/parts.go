package extract

import (
	"bytes"
	"io"
	"mime"
	"mime/multipart"
	"net/http"
	"net/url"
	"strings"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weirhq/weir/internal/policy"
)

// maxBody is the largest body in which a field is looked for.
const maxBody = 64 << 10

// parts finds fields in one request, and reads its body at most once.
type parts struct {
	*http.Request
	claims   []byte
	body     []byte
	bodyRead bool
}

// values gives every value that a backend could take for the field.
func (p *parts) values(s policy.Source) (values []string) {
	switch s.Place {
	case policy.Header:
		for _, value := range p.Header.Values(s.Field) {
			if token, ok := cutBearer(value); ok && strings.EqualFold(s.Field, "Authorization") {
				value = token
			}
			values = append(values, value)
		}
	case policy.Cookie:
		// net/http drops cookies that other servers take.
		for pair := range strings.SplitSeq(strings.Join(p.Header["Cookie"], ";"), ";") {
			if name, value, _ := strings.Cut(pair, "="); strings.TrimSpace(name) == s.Field {
				values = append(values, unescape(strings.Trim(value, "\" \t"), url.PathUnescape))
			}
		}
	case policy.Query:
		return queryValues(p.URL.RawQuery, s.Field)
	case policy.Form:
		// Most frameworks take a form's field from the query too, but a body that
		// is not here, or was not read, could overrule that.
		if p.Body == nil || p.readBody() == nil && p.ContentLength != 0 {
			return nil
		}
		return append(p.formValues(s.Field), queryValues(p.URL.RawQuery, s.Field)...)
	case policy.JSON:
		return jsonValues(p.readBody(), s.Field, strings.EqualFold)
	case policy.Claim:
		return jsonValues(p.claims, s.Field, func(a, b string) bool { return a == b })
	}
	return values
}

func cutBearer(header string) (token string, ok bool) {
	scheme, token, _ := strings.Cut(strings.TrimSpace(strings.ReplaceAll(header, "\t", " ")), " ")
	return strings.TrimSpace(token), strings.EqualFold(scheme, "Bearer")
}

// queryValues keeps the pairs that url.ParseQuery drops and other parsers take:
// those with a semicolon or a faulty escape.
func queryValues(query, field string) (values []string) {
	for pair := range strings.SplitSeq(query, "&") {
		if name, value, _ := strings.Cut(pair, "="); unescape(name, url.QueryUnescape) == field {
			values = append(values, unescape(value, url.QueryUnescape))
		}
	}
	return values
}

func unescape(text string, with func(string) (string, error)) string {
	if plain, err := with(text); err == nil {
		return plain
	}
	return text
}

// readBody gives nothing for a large body, or for a stream that may not end.
func (p *parts) readBody() []byte {
	if p.bodyRead || p.Body == nil {
		return p.body
	}
	p.bodyRead = true
	kind, _, _ := strings.Cut(strings.ToLower(p.Header.Get("Content-Type")), ";")
	kind = strings.TrimSpace(kind)
	isDocument := kind == "" || kind == "text/plain" || strings.HasSuffix(kind, "/json") || strings.HasSuffix(kind, "+json") && !strings.Contains(kind, "/grpc") || strings.Contains(kind, "form-")
	if p.ContentLength == 0 || p.ContentLength > maxBody || p.ContentLength < 0 && !isDocument {
		return nil
	}
	body, err := io.ReadAll(io.LimitReader(p.Body, maxBody+1))
	rest := io.Reader(p.Body)
	if err != nil {
		rest = failedReader{err}
	} else if len(body) <= maxBody {
		p.body = body
	}
	p.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(body), rest), p.Body}
	return p.body
}

type failedReader struct{ err error }

func (r failedReader) Read([]byte) (int, error) { return 0, r.err }

func (p *parts) formValues(field string) (values []string) {
	kind, parameters, _ := mime.ParseMediaType(p.Header.Get("Content-Type"))
	if kind != "multipart/form-data" {
		return queryValues(string(p.readBody()), field)
	}
	form := multipart.NewReader(bytes.NewReader(p.readBody()), parameters["boundary"])
	for part, err := form.NextPart(); err == nil; part, err = form.NextPart() {
		if part.FormName() == field {
			value, _ := io.ReadAll(part) // a part that is cut short counts as far as it goes
			values = append(values, string(value))
		}
	}
	return values
}

// jsonValues finds a field such as user.email, whether the dot is nesting or part
// of a name. It keeps what it found before any syntax error, as a lax backend might.
func jsonValues(document []byte, field string, same func(a, b string) bool) (values []string) {
	decoder := jsontext.NewDecoder(bytes.NewBuffer(bytes.TrimPrefix(document, []byte("\ufeff"))), jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	var walk func(path string) error
	walk = func(path string) error {
		kind := decoder.PeekKind()
		isField := same(path, "."+field)
		if kind == '[' || kind == 'n' || !isField && kind != '{' || kind == '{' && len(path) > len(field) {
			return decoder.SkipValue()
		}
		token, err := decoder.ReadToken()
		if err != nil || kind != '{' {
			if err == nil {
				values = append(values, token.String())
			}
			return err
		}
		for err == nil {
			if token, err = decoder.ReadToken(); err != nil || token.Kind() == '}' {
				break
			}
			err = walk(path + "." + token.String())
		}
		return err
	}
	_ = walk("")
	return values
}
