package gateway

import (
	"compress/gzip"
	"io"
	"maps"
	"net/http"
	"slices"
	"strings"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/gateway/httpcache"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

// keyHeaders are where the SDKs of Anthropic, Azure and OpenAI send a caller's key.
var keyHeaders = [...]string{"X-Api-Key", "Api-Key", "Authorization"}

// withKeyInPlace moves a caller's key to the header that the policy reads, so that one attribute serves every SDK.
func (x *exchange) withKeyInPlace() *http.Request {
	if x.route.LLM == nil || slices.ContainsFunc(keyHeaders[:], x.extractor.NeedsProxy) {
		return x.in
	}
	// Authorization is also where a JWT is looked for.
	to := "Authorization"
	if i := slices.IndexFunc(keyHeaders[:], x.extractor.Reads); i >= 0 {
		to = keyHeaders[i]
	}
	if x.in.Header.Get(to) != "" {
		return x.in
	}
	for _, from := range keyHeaders {
		key := keyIn(x.in.Header, from)
		if key == "" || x.extractor.Reads(from) {
			continue
		}
		if to == "Authorization" {
			key = "Bearer " + key
		}
		shown := *x.in
		shown.Header = maps.Clone(x.in.Header)
		delete(shown.Header, from)
		shown.Header[to] = []string{key}
		return &shown
	}
	return x.in
}

// keyIn takes no JWT in Authorization for a key.
func keyIn(header http.Header, name string) string {
	if name != "Authorization" {
		return header.Get(name)
	}
	token, isBearer := strings.CutPrefix(header.Get(name), "Bearer ")
	if !isBearer || strings.Count(token, ".") == 2 {
		return ""
	}
	return token
}

// isSafeForProvider lists the request headers that are known neither to say who calls, nor to choose
// who is billed or whose data is used. Idempotency-Key is not one: under the gateway's key, all
// callers would share its values.
func isSafeForProvider(name string) bool {
	switch name {
	case "Accept",
		"Accept-Encoding",
		"Accept-Language",
		"Content-Encoding",
		"Content-Length",
		"Content-Type",
		"User-Agent",
		"If-Modified-Since",
		"If-None-Match",
		"Range",
		"Anthropic-Beta",
		"Anthropic-Version",
		"Openai-Beta",
		"Traceparent",
		"Tracestate",
		"X-Request-Id",
		"X-Client-Request-Id",
		"X-Ms-Client-Request-Id":
		return true
	}
	// The SDKs describe their own version and platform in these.
	return strings.HasPrefix(name, "X-Stainless-")
}

// hideCaller leaves only the headers that are safe, unless the call is for the route's own
// upstream and that has no key, so that it goes under the caller's.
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
		return !isSafeForProvider(name) && !slices.Contains(to.PassHeaders, name)
	})
	out.URL.RawQuery = x.withoutSecrets(out.URL.RawQuery)
}

// isAccountHeader is true of those that tell whose bill a call goes on.
func isAccountHeader(name string) bool {
	return name == "Openai-Organization" || name == "Openai-Project" || name == "Anthropic-Organization-Id" ||
		name == "Anthropic-Workspace-Id"
}

// hideAccount keeps the gateway's account from the caller. The whole key is already gone from the
// answer, but providers quote a part of it in a 401.
func (x *exchange) hideAccount(response *http.Response, from *upstream) {
	if from == x.route.origin && !from.HasCredentials {
		return
	}
	if response.StatusCode == http.StatusUnauthorized {
		from.key.Note(statusError(response.StatusCode))
	} else if response.StatusCode < http.StatusBadRequest {
		from.key.Note(nil)
	}
	maps.DeleteFunc(
		response.Header,
		func(name string, _ []string) bool { return name == "Set-Cookie" || isAccountHeader(name) },
	)
	if response.StatusCode < http.StatusBadRequest || x.in.Method == http.MethodHead {
		return
	}
	body, isRead := readError(response)
	if isKeys := response.StatusCode == http.StatusUnauthorized; isKeys || !isRead {
		refusal := httperr.Problem{
			Status: response.StatusCode,
			Detail: "The provider answered with an error that the gateway could not read.",
		}
		if isKeys {
			refusal = refusedKey()
		}
		body = llm.ErrorBody(refusal, x.speaksAnthropic())
		response.Header["Content-Type"] = []string{"application/json"}
	}
	delete(response.Header, "Content-Encoding")
	*response = *httpcache.Whole(response.StatusCode, response.Header, body) //nolint:bodyclose // it is the caller's
}

func readError(response *http.Response) (body []byte, isRead bool) {
	defer response.Body.Close()
	plain := io.Reader(response.Body)
	err := error(nil)
	if coding := strings.ToLower(response.Header.Get("Content-Encoding")); coding != "" && coding != "identity" {
		plain, err = gzip.NewReader(plain)
		if err != nil {
			return nil, false
		}
	}
	body, err = io.ReadAll(io.LimitReader(plain, maxFailure+1))
	return body, err == nil && len(body) <= maxFailure
}
