package httpattrs

import (
	"bytes"
	"io"
	"mime"
	"net/http"
	"strings"
	"unicode/utf8"

	"github.com/go-json-experiment/json/jsontext"

	"github.com/weirhq/weir/internal/base/utf8text"
	"github.com/weirhq/weir/internal/limit/policy"
)

// maxBody is the largest body in which a field is looked for.
const maxBody = 64 << 10

const (
	urlEncodedType = "application/x-www-form-urlencoded"
	multipartType  = "multipart/form-data"
)

// body is a request's parsed body. Weir reads only one JSON object or a form, of at most 64 KiB, in
// UTF-8 and not compressed. In any other body a backend might find a field that Weir does not, so
// such a body has a fault and no fields.
type body struct {
	fault   policy.BodyFault
	content []byte
	// A body can be both JSON and URL-encoded, since some backends ignore its Content-Type.
	isJSON, isURLEncoded bool
	parts                []formPart
	// onlyASCII says that the body's charset agrees with UTF-8 only on ASCII characters.
	onlyASCII bool
}

// readBody reads and parses the request's body, and replaces r.Body so that the backend can still
// read all of it. A request with a length but a nil Body is one whose body a proxy did not pass on.
func readBody(r *http.Request) *body {
	if r.ContentLength == 0 {
		return &body{}
	}
	kind, parameters, isTyped := contentType(r.Header["Content-Type"])
	isReadable, onlyASCII := checkCharset(parameters["charset"])
	switch {
	case r.Body == nil:
		return &body{fault: policy.BodyNotSent}
	case r.ContentLength > maxBody:
		return &body{fault: policy.BodyTooLarge}
	case isEncoded(r.Header["Content-Encoding"]):
		return &body{fault: policy.BodyCompressed}
	case !isTyped, r.ContentLength < 0 && !isDocumentType(kind):
		// A body of unknown length that is neither JSON nor a form may be an endless stream.
		return &body{fault: policy.BodyType}
	case !isReadable:
		return &body{fault: policy.BodyCharset}
	}
	start := peekBody(r)
	b := &body{content: start.content, fault: start.fault, onlyASCII: onlyASCII}
	switch {
	case b.fault != 0 || len(b.content) == 0:
	case kind == multipartType:
		form := start.asMultipart(parameters["boundary"])
		b.parts = form.parts
		b.fault = form.fault
	default:
		b.fault = b.parse(kind)
	}
	return b
}

// contentType parses the Content-Type headers. kind is empty if the request states no type. ok is
// false if backends could disagree on what the headers say.
func contentType(headers []string) (kind string, parameters map[string]string, ok bool) {
	if len(headers) == 0 || len(headers) == 1 && strings.TrimSpace(headers[0]) == "" {
		return "", nil, true
	}
	kind, parameters, err := mime.ParseMediaType(headers[0])
	return kind, parameters, err == nil && len(headers) == 1 && !hasExtendedParameter(headers[0], "charset", "boundary")
}

// hasExtendedParameter reports whether the header has one of the named parameters in the form
// name*=VALUE. Only some parsers let that form replace the plain parameter.
func hasExtendedParameter(header string, names ...string) bool {
	for parameter := range strings.SplitSeq(strings.ToLower(header), ";") {
		for _, name := range names {
			if strings.HasPrefix(strings.TrimSpace(parameter), name+"*") {
				return true
			}
		}
	}
	return false
}

// checkCharset reports whether text in the charset can be read as UTF-8, and whether that holds
// only for its ASCII characters.
func checkCharset(charset string) (isReadable, onlyASCII bool) {
	switch strings.ToLower(strings.TrimSpace(charset)) {
	case "", "utf-8", "utf8":
		return true, false
	case "us-ascii", "iso-8859-1", "windows-1252":
		return true, true
	}
	return false, false
}

// isEncoded reports whether the Content-Encoding headers name any coding but identity.
func isEncoded(contentEncoding []string) bool {
	for coding := range strings.SplitSeq(strings.Join(contentEncoding, ","), ",") {
		coding = strings.TrimSpace(coding)
		if coding != "" && !strings.EqualFold(coding, "identity") {
			return true
		}
	}
	return false
}

func isJSONType(kind string) bool {
	return strings.HasSuffix(kind, "/json") || strings.HasSuffix(kind, "+json") && !strings.Contains(kind, "/grpc")
}

// isDocumentType reports whether a body of that media type may be JSON or a form.
func isDocumentType(kind string) bool {
	return isJSONType(kind) || kind == "" || kind == "text/plain" || kind == urlEncodedType || kind == multipartType
}

// bodyStart is the start of a request's body, which is at most one byte more than maxBody.
type bodyStart struct {
	content []byte
	// fault is set if the body is too large or cannot be read.
	fault policy.BodyFault
	// form is nil until the content has been parsed as a multipart form.
	form *multipartForm
}

// asMultipart returns the content as a multipart form, which it parses only once.
func (s *bodyStart) asMultipart(boundary string) *multipartForm {
	if s.form == nil || s.form.boundary != boundary {
		s.form = parseMultipart(s.content, boundary)
	}
	return s.form
}

// peekedBody is a request's whole body, after its start has been read into memory.
type peekedBody struct {
	io.Closer
	whole io.Reader
	// start is nil once the body has been read from.
	start *bodyStart
}

func (b *peekedBody) Read(into []byte) (int, error) {
	b.start = nil
	return b.whole.Read(into)
}

// peekBody reads the start of the body, and replaces r.Body so that all of it can still be read.
// Until r.Body is read from or replaced, a further call reads nothing and has the same result.
func peekBody(r *http.Request) *bodyStart {
	if peeked, ok := r.Body.(*peekedBody); ok && peeked.start != nil {
		return peeked.start
	}
	content, err := io.ReadAll(io.LimitReader(r.Body, maxBody+1))
	start := &bodyStart{content: content}
	rest := io.Reader(r.Body)
	if err != nil {
		rest = failedReader{err}
		start.fault = policy.BodyCutShort
	} else if len(content) > maxBody {
		start.fault = policy.BodyTooLarge
	}
	r.Body = &peekedBody{Closer: r.Body, whole: io.MultiReader(bytes.NewReader(content), rest), start: start}
	return start
}

// failedReader repeats the error that ended the reading of a body.
type failedReader struct{ err error }

func (r failedReader) Read([]byte) (int, error) { return 0, r.err }

// parse works out whether the content is JSON, URL-encoded or both, and returns a fault if it is
// neither.
func (b *body) parse(kind string) policy.BodyFault {
	b.content = utf8text.TrimBOM(b.content)
	document := jsontext.Value(b.content)
	b.isJSON = document.Kind() == '{' &&
		document.IsValid(jsontext.AllowDuplicateNames(true), jsontext.AllowInvalidUTF8(true))
	switch {
	case b.isJSON:
		b.isURLEncoded = kind == urlEncodedType
	case !isDocumentType(kind):
		return policy.BodyType
	case isJSONType(kind) || !looksURLEncoded(b.content):
		return policy.BodyMalformed
	default:
		b.isURLEncoded = true
	}
	return 0
}

// value returns the field's single value, which is empty if the body is readable and lacks the
// field. A backend may accept JSON and forms alike, so the field is looked for in both. others are
// values from outside the body that a backend could take instead, and must agree with it.
func (b *body) value(source policy.Source, others []string) (string, policy.BodyFault) {
	if b.fault != 0 {
		return "", b.fault
	}
	found := field{name: source.Field}
	if b.isJSON {
		found.readJSON(b.content, strings.EqualFold)
	} else if source.Place == policy.JSON && b.isURLEncoded && bytes.ContainsRune(b.content, '{') {
		// A real form has its braces escaped. A lax parser may find JSON in this body.
		return "", policy.BodyMalformed
	}
	if b.isURLEncoded {
		found.readURLEncoded(string(b.content))
	}
	found.readParts(b.parts)
	if found.isNotPlain {
		return "", policy.FieldNotPlain
	}
	value, err := singleValue(source, append(found.values, others...))
	isNotASCII := func(r rune) bool { return r >= utf8.RuneSelf }
	switch {
	case err != nil:
		return "", policy.FieldTwice
	case (b.onlyASCII || found.onlyASCII) && strings.ContainsFunc(value, isNotASCII):
		return "", policy.BodyCharset
	case len(value) > policy.MaxValueSize || !utf8.ValidString(value):
		return "", policy.FieldNotText
	}
	return value, 0
}

// field gathers every value that a backend could take for one field.
type field struct {
	name string
	// isSigned says that the field comes from a verified token and not from the client, so its
	// numbers are kept as they are written.
	isSigned bool
	values   []string
	// isNotPlain says that the field also occurs as a list or an object, or in an encoding.
	isNotPlain bool
	// onlyASCII says that a value came in a charset that agrees with UTF-8 only on ASCII.
	onlyASCII bool
}
