package httpattrs

import (
	"bytes"
	"cmp"
	"errors"
	"io"
	"mime/multipart"
	"mime/quotedprintable"
	"net/url"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/limit/policy"
)

// looksURLEncoded reports whether content could be a URL-encoded form. It is false for binary
// content, such as UTF-16, and for content that starts as JSON or XML does.
func looksURLEncoded(content []byte) bool {
	isControl := func(c byte) bool { return c < ' ' && c != '\t' && c != '\r' && c != '\n' }
	isBinary := slices.ContainsFunc(content, isControl)
	content = bytes.TrimSpace(content)
	return !isBinary && (len(content) == 0 || !bytes.ContainsAny(content[:1], `{["<`))
}

// brackets turns a name such as user[email] into user.email, and user[] into "user.".
var brackets = strings.NewReplacer("[", ".", "]", "")

// underscores replaces dots and spaces in a name with underscores, as PHP does.
var underscores = strings.NewReplacer(".", "_", " ", "_")

// isNamed reports whether a name in a form refers to the field, in any letter case and with nesting
// written as dots or brackets. It sets isNotPlain if the name makes the field a list or an object.
// An item of a list, as in name[], also refers to the field, since some frameworks take the item
// for the field's value.
func (f *field) isNamed(name string) bool {
	name = strings.TrimSpace(name)
	if f.isSpelled(name) {
		return true
	}
	if list, isItem := strings.CutSuffix(name, "[]"); isItem && f.isSpelled(list) {
		f.isNotPlain = true
		return true
	}
	name = brackets.Replace(name)
	own := brackets.Replace(f.name)
	if len(name) > len(own) && name[len(own)] == '.' && strings.EqualFold(name[:len(own)], own) {
		f.isNotPlain = true
	}
	return false
}

// isSpelled reports whether name is a spelling of the field's own name.
func (f *field) isSpelled(name string) bool {
	return strings.EqualFold(underscores.Replace(name), underscores.Replace(f.name)) ||
		strings.EqualFold(brackets.Replace(name), brackets.Replace(f.name))
}

// readURLEncoded collects the field's values from a URL-encoded form. It includes the pairs that
// url.ParseQuery drops but other parsers accept.
func (f *field) readURLEncoded(form string) {
	for pair := range strings.SplitSeq(form, "&") {
		// Only some parsers end a pair at a semicolon.
		hasSemicolon := strings.Contains(pair, ";")
		for piece := range strings.SplitSeq(pair, ";") {
			name, value, _ := strings.Cut(piece, "=")
			if f.isNamed(unescape(name, url.QueryUnescape)) {
				f.values = append(f.values, unescape(value, url.QueryUnescape))
				f.isNotPlain = f.isNotPlain || hasSemicolon
			}
		}
	}
}

// formPart is one part of a multipart form.
type formPart struct {
	name, value string
	// isPlain is false for a part with a transfer encoding, or in a charset that cannot be read.
	isPlain, onlyASCII bool
}

// multipartForm is a parsed multipart form.
type multipartForm struct {
	boundary string
	// parts holds every part that could be found, even if the form has a fault.
	parts []formPart
	// fault is set unless every parser would divide the form into the same parts, with the same
	// names.
	fault policy.BodyFault
}

// parseMultipart divides a multipart form into its parts, up to the first that is malformed or cut
// short. The result has the first fault that was found.
func parseMultipart(content []byte, boundary string) *multipartForm {
	form := &multipartForm{boundary: boundary}
	delimiter := []byte("--" + boundary)
	if !bytes.HasPrefix(bytes.TrimLeft(content, "\r\n"), delimiter) {
		form.fault = policy.BodyMalformed
	}
	reader := multipart.NewReader(bytes.NewReader(content), boundary)
	for {
		raw, err := reader.NextRawPart()
		if errors.Is(err, io.EOF) && bytes.Count(content, delimiter) == len(form.parts)+1 &&
			bytes.Contains(content, append(delimiter, "--"...)) {
			return form
		}
		if err != nil {
			form.fault = cmp.Or(form.fault, policy.BodyMalformed)
			return form
		}
		part, ok := readPart(raw)
		if !ok {
			form.fault = cmp.Or(form.fault, policy.BodyMalformed)
		}
		// A field named _charset_ sets the charset of the other fields.
		if part.name == "_charset_" && (!part.isPlain || !strings.EqualFold(part.value, "utf-8")) {
			form.fault = cmp.Or(form.fault, policy.BodyCharset)
		}
		form.parts = append(form.parts, part)
	}
}

// readPart reads as much as it can of one part of a multipart form. ok is false if the part is cut
// short or nested, or its name is missing or ambiguous.
func readPart(raw *multipart.Part) (part formPart, ok bool) {
	value, err := io.ReadAll(raw)
	if strings.EqualFold(raw.Header.Get("Content-Transfer-Encoding"), "quoted-printable") {
		// Some parsers decode this encoding. After an error, the text so far stands.
		value, _ = io.ReadAll(quotedprintable.NewReader(bytes.NewReader(value)))
	}
	dispositions := raw.Header["Content-Disposition"]
	kind, parameters, isTyped := contentType(raw.Header["Content-Type"])
	ok = err == nil && raw.FormName() != "" && len(dispositions) == 1 &&
		!hasExtendedParameter(dispositions[0], "name") && !strings.HasPrefix(kind, "multipart/")
	isReadable, onlyASCII := checkCharset(parameters["charset"])
	encoding := strings.ToLower(strings.Join(raw.Header["Content-Transfer-Encoding"], ","))
	isVerbatim := slices.Contains([]string{"", "7bit", "8bit", "binary"}, encoding) &&
		!isEncoded(raw.Header["Content-Encoding"])
	return formPart{
		name:      raw.FormName(),
		value:     string(value),
		isPlain:   isTyped && isReadable && isVerbatim,
		onlyASCII: onlyASCII,
	}, ok
}

// readParts collects the field's values from the parts of a multipart form.
func (f *field) readParts(parts []formPart) {
	for _, part := range parts {
		if f.isNamed(unescape(part.name, url.PathUnescape)) {
			f.values = append(f.values, part.value)
			f.isNotPlain = f.isNotPlain || !part.isPlain
			f.onlyASCII = f.onlyASCII || part.onlyASCII
		}
	}
}
