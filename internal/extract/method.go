package extract

import (
	"net/http"
	"net/url"
	"slices"
	"strings"
)

// overrideHeaders are those by which common frameworks let a client name another method.
var overrideHeaders = [...]string{"X-Http-Method-Override", "X-Http-Method", "X-Method-Override"}

// isOverrideHeader allows for servers that take an underscore for a hyphen.
func isOverrideHeader(name string) bool {
	return len(name) >= len("X-Http-Method") && name[0] == 'X' && slices.ContainsFunc(overrideHeaders[:], func(known string) bool {
		return len(known) == len(name) && strings.EqualFold(known, strings.ReplaceAll(name, "_", "-"))
	})
}

var overridableMethods = []string{
	http.MethodGet, http.MethodHead, http.MethodPost, http.MethodPut, http.MethodPatch, http.MethodDelete, http.MethodOptions,
}

// OverridingMethods lists the methods that a request asks to be taken for, in a header or as
// _method in its query. The backend may or may not obey, so each counts as well as the true one.
func OverridingMethods(r *http.Request) (methods []string) {
	var asked []string
	for name, values := range r.Header {
		if isOverrideHeader(name) {
			asked = append(asked, values...)
		}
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
	// A server answers HEAD with the handler for GET.
	if slices.Contains(methods, http.MethodHead) && r.Method != http.MethodGet && !slices.Contains(methods, http.MethodGet) {
		methods = append(methods, http.MethodGet)
	}
	slices.Sort(methods)
	return methods
}
