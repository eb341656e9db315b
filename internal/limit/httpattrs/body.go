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

// body is a request's body, as far as it is of a kind that is known to be readable: one
// JSON object, or a form, of at most 64 KiB, in UTF-8 and not compressed. In any other, a
// backend might find a field that Weir does not, so it has a fault and no fields.
type body struct {
	fault   policy.BodyFault
	content []byte
	// A body can be both JSON and URL-encoded, since some backends ignore its Content-Type.
	isJSON, isURLEncoded bool
	parts                []formPart
	// onlyASCII says that the charset agrees with UTF-8 on nothing else.
	onlyASCII bool
}

// readBody leaves in r a body that reads the same. A request that has a length and no
// Body is one whose body a proxy kept to itself.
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
	b := &body{onlyASCII: onlyASCII}
	b.content, b.fault = peekBody(r)
	if b.fault == 0 && len(b.content) > 0 {
		b.fault = b.parse(kind, parameters["boundary"])
	}
	return b
}

// contentType returns an empty kind for a request that states none. It is not ok if
// backends could disagree on what the header says.
func contentType(headers []string) (kind string, parameters map[string]string, ok bool) {
	if len(headers) == 0 || len(headers) == 1 && strings.TrimSpace(headers[0]) == "" {
		return "", nil, true
	}
	kind, parameters, err := mime.ParseMediaType(headers[0])
	return kind, parameters, err == nil && len(headers) == 1 && !hasExtendedParameter(headers[0], "charset", "boundary")
}

// hasExtendedParameter finds one such as name*=VALUE, which only some parsers let
// replace the plain one.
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

func checkCharset(charset string) (isReadable, onlyASCII bool) {
	switch strings.ToLower(strings.TrimSpace(charset)) {
	case "", "utf-8", "utf8":
		return true, false
	case "us-ascii", "iso-8859-1", "windows-1252":
		return true, true
	}
	return false, false
}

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

func isDocumentType(kind string) bool {
	return isJSONType(kind) || kind == "" || kind == "text/plain" || kind == urlEncodedType || kind == multipartType
}

// peekBody reads the body, and puts back what it has read.
func peekBody(r *http.Request) (content []byte, fault policy.BodyFault) {
	content, err := io.ReadAll(io.LimitReader(r.Body, maxBody+1))
	rest := io.Reader(r.Body)
	if err != nil {
		rest = failedReader{err}
		fault = policy.BodyCutShort
	} else if len(content) > maxBody {
		fault = policy.BodyTooLarge
	}
	r.Body = struct {
		io.Reader
		io.Closer
	}{io.MultiReader(bytes.NewReader(content), rest), r.Body}
	return content, fault
}

type failedReader struct{ err error }

func (r failedReader) Read([]byte) (int, error) { return 0, r.err }

// parse finds the ways in which the content can be read.
func (b *body) parse(kind, boundary string) (fault policy.BodyFault) {
	if kind == multipartType {
		b.parts, fault = parseMultipart(b.content, boundary)
		return fault
	}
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

// value returns the field's one value, which is empty if the body is readable and has no
// such field. A backend may take JSON and forms alike, so a field is looked for in either.
// others are values that a backend could take in its place.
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
	switch {
	case err != nil:
		return "", policy.FieldTwice
	case (b.onlyASCII || found.onlyASCII) && strings.ContainsFunc(value, func(r rune) bool { return r >= utf8.RuneSelf }):
		return "", policy.BodyCharset
	case len(value) > policy.MaxValueSize || !utf8.ValidString(value):
		return "", policy.FieldNotText
	}
	return value, 0
}

// field gathers every value that a backend could take for one field.
type field struct {
	name string
	// isSigned says that an issuer wrote it, and not the client, so it is taken as it is spelled.
	isSigned bool
	values   []string
	// isNotPlain says that it is also given as a list or an object, or in an encoding.
	isNotPlain bool
	onlyASCII  bool
}
