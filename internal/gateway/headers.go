package gateway

import (
	"net/http"
	"strings"

	"golang.org/x/net/http/httpguts"

	"github.com/weirhq/weir/internal/base/httperr"
)

// cleanHeaders leaves those that the upstream will get, so that attributes are read from no other.
func (x *exchange) cleanHeaders() error {
	header := x.in.Header
	for name := range x.in.Trailer {
		if !httpguts.ValidHeaderFieldName(name) {
			return httperr.New(http.StatusBadRequest, "The request announces a trailer whose name is not valid.")
		}
	}
	// Through a tunnel of any other protocol, such as h2c, requests would meet no route or limit.
	if header["Upgrade"] != nil && !strings.EqualFold(header.Get("Upgrade"), "websocket") {
		delete(header, "Upgrade")
	}
	for name := range header {
		// Some servers take an underscore for a hyphen.
		spelled := strings.ReplaceAll(name, "_", "-")
		isProxys := hasPrefixFold(spelled, "X-Forwarded-") || strings.EqualFold(spelled, "X-Real-Ip") ||
			name == "Forwarded" ||
			x.extractor.NeedsProxy(spelled)
		isForged := isProxys && (!x.fromProxy || spelled != name && !x.extractor.Reads(name))
		if isForged || hasPrefixFold(spelled, "Weir-") {
			delete(header, name)
		}
	}
	for _, line := range header["Connection"] {
		for name := range strings.SplitSeq(line, ",") {
			name = http.CanonicalHeaderKey(strings.TrimSpace(name))
			if name != "Upgrade" && name != "Te" && name != "Connection" && !hasPrefixFold(name, "X-Forwarded-") {
				delete(header, name)
			}
		}
	}
	return nil
}

func hasPrefixFold(text, prefix string) bool {
	return len(text) >= len(prefix) && strings.EqualFold(text[:len(prefix)], prefix)
}
