package gateway

import (
	"bytes"
	"io"
	"maps"
	"net/http"
	"strings"

	"github.com/weirhq/weir/internal/httpcache"
	"github.com/weirhq/weir/internal/policy"
)

const apiKeyHeader = "X-Api-Key"

// withKeyInPlace lets one attribute serve OpenAI's SDKs, which send a key as a bearer token, and Anthropic's, which have a header for it.
func (x *exchange) withKeyInPlace() *http.Request {
	if x.route.LLM == nil || x.extractor.NeedsProxy(apiKeyHeader) || x.extractor.NeedsProxy("Authorization") {
		return x.in
	}
	key, authorization := x.in.Header.Get(apiKeyHeader), x.in.Header.Get("Authorization")
	token, isBearer := strings.CutPrefix(authorization, "Bearer ")
	readsKey, isJWT := x.extractor.Reads(apiKeyHeader), strings.Count(token, ".") == 2
	from, to, value := apiKeyHeader, "Authorization", "Bearer "+key
	if readsKey && key == "" && isBearer && !isJWT && !x.extractor.Reads("Authorization") {
		from, to, value = to, from, token
	} else if readsKey || key == "" || authorization != "" {
		return x.in
	}
	shown := *x.in
	shown.Header = maps.Clone(x.in.Header)
	delete(shown.Header, from)
	shown.Header[to] = []string{value}
	return &shown
}

// hideCaller leaves a caller's own key only for the route's upstream, and only if that has none.
func (x *exchange) hideCaller(out *http.Request, to *upstream) {
	if to == x.route.origin && !to.HasCredentials {
		return
	}
	p, _ := x.Policy.Engine.Policy()
	for _, source := range x.extractor.Sources() {
		if source.Place == policy.Header && (source.FromProxy || p.IsSecret(source.Name)) {
			out.Header.Del(source.Field)
		}
	}
	maps.DeleteFunc(out.Header, func(name string, _ []string) bool {
		switch name {
		case "Authorization", apiKeyHeader, "Api-Key", "Cookie", "Forwarded", "X-Real-Ip":
			return true
		}
		return isAccountHeader(name) || strings.HasPrefix(name, "X-Forwarded-")
	})
	out.URL.RawQuery = x.withoutSecrets(out.URL.RawQuery)
}

// isAccountHeader is true of those that choose, or tell, whose bill a call goes on.
func isAccountHeader(name string) bool {
	return name == "Openai-Organization" || name == "Openai-Project" || name == "Anthropic-Organization-Id" || name == "Anthropic-Workspace-Id"
}

// hideAccount also drops the text of a 401, in which providers quote the key.
func (x *exchange) hideAccount(response *http.Response) {
	if !x.route.origin.HasCredentials && x.source == fromOrigin {
		return
	}
	maps.DeleteFunc(response.Header, func(name string, _ []string) bool { return name == "Set-Cookie" || isAccountHeader(name) })
	if response.StatusCode != http.StatusUnauthorized {
		return
	}
	_ = response.Body.Close() // it is of no use
	body := refusedKey().Body(x.speaksAnthropic())
	response.Header = httpcache.Whole(response.StatusCode, http.Header{"Content-Type": {"application/json"}}, body).Header
	response.Body, response.ContentLength = io.NopCloser(bytes.NewReader(body)), int64(len(body))
}
