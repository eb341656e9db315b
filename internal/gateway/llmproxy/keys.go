package llmproxy

import (
	"compress/gzip"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"

	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/gateway/rfc9111"
	"github.com/weirhq/weir/internal/gateway/routing"
	"github.com/weirhq/weir/internal/gateway/upstream"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/llm"
)

// KeyFilter keeps callers' credentials from a model provider, and the gateway's account from
// callers, in the requests that are not metered: those for a model route's unmetered endpoints, and
// those of any other route to a provider whose key is the gateway's. It leaves all other requests
// alone. It implements proxy.Filter, and is safe for concurrent use.
type KeyFilter struct {
	Service *Service
}

// FilterRequest removes the headers and parameters that could identify the caller to a provider.
func (f KeyFilter) FilterRequest(r *pipeline.Request, out *http.Request) {
	if r.Route.LLM != nil || r.Route.Origin.HidesKey() {
		f.Service.hideCaller(r, out, r.Route.Origin)
		acceptReadable(out.Header, true)
	}
}

// FilterResponse removes what a provider's response says of the gateway's account, and makes an
// event stream fail before it would spell out the gateway's key.
func (f KeyFilter) FilterResponse(r *pipeline.Request, response *http.Response) {
	var provider *upstream.Upstream
	switch {
	case r.Source == routing.FromOrigin && (r.Route.LLM != nil || r.Route.Origin.HidesKey()):
		provider = r.Route.Origin
	case r.Source == routing.FromBackup && r.Route.BackupUpstream.HidesKey():
		provider = r.Route.BackupUpstream
	default:
		return
	}
	hideAccount(r, response, provider)
	isStream := strings.HasPrefix(strings.ToLower(response.Header.Get("Content-Type")), "text/event-stream")
	if isStream && len(provider.Secrets) > 0 {
		response.Body = &watchedStream{ReadCloser: response.Body, watcher: llm.NewWatcher(provider.Secrets)}
	}
}

// usesCallersKey reports whether a call to u goes under the caller's own API key. That is so if u
// is the route's origin, and has no credentials of its own.
func usesCallersKey(r *pipeline.Request, u *upstream.Upstream) bool {
	return u == r.Route.Origin && !u.HasCredentials
}

// hideCaller removes from out the caller's secrets, and all headers that are not known to be safe,
// unless the call goes under the caller's own key.
func (s *Service) hideCaller(r *pipeline.Request, out *http.Request, to *upstream.Upstream) {
	if usesCallersKey(r, to) {
		return
	}
	p, _ := s.options.Engine.Policy()
	for _, source := range r.Extractor.Sources() {
		if source.Place == policy.Header && (source.FromProxy || p.IsSecret(source.Name)) {
			out.Header.Del(source.Field)
		}
	}
	maps.DeleteFunc(out.Header, func(name string, _ []string) bool {
		return !isSafeForProvider(name) && !slices.Contains(to.PassHeaders, name)
	})
	out.URL.RawQuery = r.WithoutSecrets(out.URL.RawQuery, p)
}

// isSafeForProvider reports whether a request header is known neither to say who calls, nor to
// choose who is billed or whose data is used. Idempotency-Key is not safe: under the gateway's key,
// all callers would share its values.
func isSafeForProvider(name string) bool {
	switch name {
	case "Accept", "Accept-Encoding", "Accept-Language", "User-Agent",
		"Content-Encoding", "Content-Length", "Content-Type",
		"If-Modified-Since", "If-None-Match", "Range",
		"Anthropic-Beta", "Anthropic-Version", "Openai-Beta",
		"Traceparent", "Tracestate", "X-Request-Id", "X-Client-Request-Id", "X-Ms-Client-Request-Id":
		return true
	}
	// The SDKs describe their own version and platform in these.
	return strings.HasPrefix(name, "X-Stainless-")
}

// isAccountHeader reports whether a response header belongs to the account that made the call.
func isAccountHeader(name string) bool {
	switch name {
	case "Set-Cookie", "Openai-Organization", "Openai-Project", "Anthropic-Organization-Id", "Anthropic-Workspace-Id":
		return true
	}
	return false
}

// hideAccount keeps the gateway's account from the caller, unless the call went under the caller's
// own key. It reads an error's body into memory. The upstream has already redacted the whole key,
// but providers quote a part of it in a 401, so that body is replaced.
func hideAccount(r *pipeline.Request, response *http.Response, from *upstream.Upstream) {
	if usesCallersKey(r, from) {
		return
	}
	status := response.StatusCode
	if status == http.StatusUnauthorized {
		from.KeyHealth.Note(upstream.StatusError(status))
	} else if status < http.StatusBadRequest {
		from.KeyHealth.Note(nil)
	}
	maps.DeleteFunc(response.Header, func(name string, _ []string) bool { return isAccountHeader(name) })
	if status < http.StatusBadRequest || r.In.Method == http.MethodHead {
		return
	}
	body, isRead := readErrorBody(response)
	if status == http.StatusUnauthorized || !isRead {
		problem := httperr.Problem{
			Status: status,
			Detail: "The provider answered with an error that the gateway could not read.",
		}
		if status == http.StatusUnauthorized {
			problem.Code = "provider_key_refused"
			problem.Detail = "The provider refused the gateway's key. " +
				"Yours is not at fault; tell the gateway's operator."
		}
		body = llm.ErrorBody(problem, speaksAnthropic(r))
		response.Header["Content-Type"] = []string{"application/json"}
	}
	delete(response.Header, "Content-Encoding")
	*response = *rfc9111.NewResponse(status, response.Header, body) //nolint:bodyclose // The caller closes it.
}

// readErrorBody reads, decompresses and closes a response's body. isRead is false if that fails, or
// if the body is larger than MaxErrorBody.
func readErrorBody(response *http.Response) (body []byte, isRead bool) {
	defer response.Body.Close()
	plain := io.Reader(response.Body)
	if coding := strings.ToLower(response.Header.Get("Content-Encoding")); coding != "" && coding != "identity" {
		unpacked, err := gzip.NewReader(plain)
		if err != nil {
			return nil, false
		}
		plain = unpacked
	}
	body, err := io.ReadAll(io.LimitReader(plain, MaxErrorBody+1))
	return body, err == nil && len(body) <= MaxErrorBody
}

// acceptReadable sets Accept-Encoding to a coding that both the client and the gateway can read.
func acceptReadable(header http.Header, mayCompress bool) {
	coding := "identity"
	if mayCompress && acceptsGzip(header) {
		coding = "gzip"
	}
	header["Accept-Encoding"] = []string{coding}
}

// acceptsGzip reports whether Accept-Encoding gives gzip a weight above 0, by name or else by *.
func acceptsGzip(header http.Header) (accepts bool) {
	for item := range strings.SplitSeq(strings.ToLower(strings.Join(header["Accept-Encoding"], ",")), ",") {
		coding, parameter, hasWeight := strings.Cut(item, ";")
		// A weight that cannot be parsed counts as 0.
		weight, _ := strconv.ParseFloat(strings.TrimPrefix(strings.TrimSpace(parameter), "q="), 64)
		switch strings.TrimSpace(coding) {
		case "gzip":
			return !hasWeight || weight > 0
		case "*":
			accepts = !hasWeight || weight > 0
		}
	}
	return accepts
}

// watchedStream is the body of an event stream that is not metered. A model may spell out a secret
// over several events, so a read fails before the event that would complete one.
type watchedStream struct {
	io.ReadCloser
	watcher *llm.Watcher
	// ready holds the bytes that have been scanned for secrets, and that Read may return.
	ready []byte
	err   error
}

func (w *watchedStream) Read(into []byte) (int, error) {
	for len(w.ready) == 0 && w.err == nil && len(into) > 0 {
		var n int
		n, w.err = w.ReadCloser.Read(into)
		w.ready = slices.Clone(w.watcher.Pass(into[:n]))
		if w.err != nil {
			w.ready = append(w.ready, w.watcher.End()...)
		}
		if w.watcher.HasLeakedSecret() {
			w.ready = nil
			w.err = upstream.ErrBadResponse
		}
	}
	if len(w.ready) == 0 {
		return 0, w.err
	}
	n := copy(into, w.ready)
	w.ready = w.ready[n:]
	return n, nil
}
