package httpattrs

import (
	"bytes"
	"compress/gzip"
	"io"
	"net/http"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/utf8text"
	"github.com/weirhq/weir/internal/limit/policy"
)

// methodField is the field of a query or a form by which a client names another method.
const methodField = "_method"

// overrideHeaders are the headers by which common frameworks let a client override the method.
var overrideHeaders = [...]string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}

// IsOverrideHeader reports whether a header name, in canonical form, is one that overrides the
// request's method. It allows for servers that read an underscore as a hyphen.
func IsOverrideHeader(name string) bool {
	return len(name) >= len("X-Http-Method") && name[0] == 'X' &&
		slices.ContainsFunc(overrideHeaders[:], func(known string) bool {
			return len(known) == len(name) && strings.EqualFold(known, strings.ReplaceAll(name, "_", "-"))
		})
}

// OverridingMethods returns, sorted, the other methods that a request asks to be treated as, in a
// header or a _method field. The backend may or may not obey, so each counts as well as the real
// method.
//
// If inBody is set, it also looks in the first 64 KiB of a POST's body, and blocks until those have
// arrived. It replaces r.Body so that the body can be read again.
func OverridingMethods(r *http.Request, inBody bool) (methods []string) {
	asked := field{name: methodField}
	for name, values := range r.Header {
		if IsOverrideHeader(name) {
			asked.values = append(asked.values, values...)
		}
	}
	if query := r.URL.RawQuery; strings.Contains(query, "method") || strings.Contains(query, "%") {
		asked.readURLEncoded(query)
	}
	if inBody && r.Method == http.MethodPost {
		asked.readStartOfBody(r)
	}
	for _, line := range asked.values {
		for method := range strings.SplitSeq(strings.ToUpper(line), ",") {
			method = strings.TrimSpace(method)
			if method != r.Method && slices.Contains(policy.OverridableMethods, method) &&
				!slices.Contains(methods, method) {
				methods = append(methods, method)
			}
		}
	}
	// A server answers HEAD with the handler for GET.
	if slices.Contains(methods, http.MethodHead) && r.Method != http.MethodGet &&
		!slices.Contains(methods, http.MethodGet) {
		methods = append(methods, http.MethodGet)
	}
	slices.Sort(methods)
	return methods
}

// readStartOfBody collects whatever values of the field it can find at the start of a form or a
// JSON body, even one that is malformed, gzipped or too long to read whole.
func (f *field) readStartOfBody(r *http.Request) {
	kind, parameters, _ := contentType(r.Header["Content-Type"])
	isMultipart := strings.HasPrefix(kind, "multipart/")
	if r.Body == nil || r.ContentLength == 0 || !isMultipart && !isDocumentType(kind) || kind == "text/plain" {
		return
	}
	start := peekBody(r)
	if unpacked, err := gzip.NewReader(bytes.NewReader(start.content)); err == nil {
		content, _ := io.ReadAll(io.LimitReader(unpacked, maxBody)) // The start of the body is enough.
		start = &bodyStart{content: content}
	}
	switch {
	case isMultipart:
		f.readParts(start.asMultipart(parameters["boundary"]).parts)
	case isJSONType(kind):
		f.readJSON(utf8text.TrimBOM(start.content), strings.EqualFold)
	default:
		f.readURLEncoded(string(start.content))
	}
}
