package gateway

import (
	"bytes"
	"compress/gzip"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/httpcache"
	"github.com/weirhq/weir/internal/llm"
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

// hideAccount keeps the gateway's key from the caller. Providers quote it in errors, and in a 401 a part of it.
func (x *exchange) hideAccount(response *http.Response, from *upstream) {
	if from == x.route.origin && !from.HasCredentials {
		return
	}
	if response.StatusCode == http.StatusUnauthorized {
		from.key.Note(statusError(response.StatusCode))
	} else if response.StatusCode < http.StatusBadRequest {
		from.key.Note(nil)
	}
	maps.DeleteFunc(response.Header, func(name string, values []string) bool {
		hasSecret := slices.ContainsFunc(from.Secrets, func(secret string) bool { return strings.Contains(strings.Join(values, ""), secret) })
		return hasSecret || name == "Set-Cookie" || isAccountHeader(name)
	})
	if response.StatusCode < http.StatusBadRequest || x.in.Method == http.MethodHead {
		return
	}
	body, isRead := readError(response)
	for _, secret := range from.Secrets {
		body = bytes.ReplaceAll(body, []byte(secret), []byte("(hidden)"))
	}
	if isKeys := response.StatusCode == http.StatusUnauthorized; isKeys || !isRead {
		refusal := llm.Refusal{Status: response.StatusCode, Message: "The provider answered with an error that the gateway could not read."}
		if isKeys {
			refusal = refusedKey()
		}
		body, response.Header["Content-Type"] = refusal.Body(x.speaksAnthropic()), []string{"application/json"}
	}
	delete(response.Header, "Content-Encoding")
	*response = *httpcache.Whole(response.StatusCode, response.Header, body) //nolint:bodyclose // it is the caller's
}

func readError(response *http.Response) (body []byte, isRead bool) {
	defer response.Body.Close()
	plain, err := io.Reader(response.Body), error(nil)
	if coding := strings.ToLower(response.Header.Get("Content-Encoding")); coding != "" && coding != "identity" {
		if plain, err = gzip.NewReader(plain); err != nil {
			return nil, false
		}
	}
	body, err = io.ReadAll(io.LimitReader(plain, maxFailure+1))
	return body, err == nil && len(body) <= maxFailure
}
