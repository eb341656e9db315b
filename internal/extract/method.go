package extract

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// overrideHeaders are those by which common frameworks let a client name another method.
var overrideHeaders = [...]string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}

var overridableMethods = []string{
	http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodOptions,
}

// OverridingMethods lists the methods that a request asks to be taken for, in a header or as
// _method in its query. The backend may or may not obey, so each counts as well as the true one.
func OverridingMethods(r *http.Request) (methods []string) {
	var asked []string
	for _, name := range overrideHeaders {
		asked = append(asked, r.Header[name]...)
	}
	if query := r.URL.RawQuery; strings.Contains(query, "_method=") || strings.Contains(query, "%") {
		values, _ := url.ParseQuery(query) // the parts that parse are those that a backend reads
		asked = append(asked, values["_method"]...)
	}
	for _, line := range asked {
		for method := range strings.SplitSeq(strings.ToUpper(line), ",") {
			method = strings.TrimSpace(method)
			if method != r.Method && slices.Contains(overridableMethods, method) && !slices.Contains(methods, method) {
				methods = append(methods, method)
			}
		}
	}
	return methods
}
