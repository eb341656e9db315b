package gateway

import (
	"compress/gzip"
	"context"
	"fmt"
	"io"
	"maps"
	"net/http"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/gateway/config"
	"github.com/weirhq/weir/internal/gateway/upstream"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	lentKey       = "sk-lent/0123456789+abcdefghij"
	lendingKey    = "headers: {Authorization: Bearer " + lentKey + "}"
	lookingUpKeys = "attributes: {api_key: {header: Authorization, secret: true}}\nlookup: {by: api_key, file: keys.csv}\nlimits: []"
)

func newLendingRig(t *testing.T, upstream, routes string) *rig {
	return newRig(t, lendingKey+upstream, routes, lookingUpKeys, "keys.csv", "api_key,tenant\nalices,acme\n")
}

func (r *rig) postPrompt(path string, headers ...string) page {
	const prompt = `{"model": "m", "messages": [{"role": "user", "content": "hello"}]}`
	return r.do(r.request("POST "+path, strings.NewReader(prompt), append(headers, "Content-Type", "application/json")...))
}

func TestARouteLendsNoKeyToASecretThatNothingLooksUp(t *testing.T) {
	r := newLendingRig(t, "", "{upstream: shop, require: [api_key]}")
	r.want("200 origin shop1", "GET /", "Authorization", "Bearer alices")
	r.want("401 error", "GET /", "Authorization", "Bearer made-up")

	config := r.table.Load().routes.File
	unchecked, err := policy.ParseIn(r.dir, []byte("attributes: {api_key: {header: Authorization, secret: true}}\nlimits: []"), config.UsedAttributes()...)
	r.check(err)
	if _, err := config.CheckAgainst(unchecked); err == nil || !strings.Contains(err.Error(), "nothing looks up") {
		t.Errorf("against a policy with no lookup: %v", err)
	}
	_, err = r.parse("", "{upstream: shop, require: [api_key]}").CheckAgainst(unchecked)
	r.expect("a route that lends nothing", err, nil)

	r.check(r.Policy.Set(unchecked))
	r.want("401 error", "GET /", "Authorization", "Bearer made-up")
}

func TestNoAnswerQuotesTheProvidersKey(t *testing.T) {
	r := newLendingRig(t, "", `{match: {path: /plain}, upstream: shop, require: [tenant], cache: {ttl: 1h, public: true}},
		{upstream: shop, require: [tenant], llm: {unmetered: [/v1/models]}}`)
	quote := `{"said": "` + lentKey + `", "escaped": "` + strings.ReplaceAll(lentKey, "/", `\/`) + `"}`
	for name, answer := range map[string]http.HandlerFunc{
		"a body": func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, quote) },
		"a stream, a byte at a time": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			for _, c := range []byte("data: " + quote + "\n\n") {
				_, _ = flushingWriter{w}.Write([]byte{c})
			}
		},
		"a compressed body": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Encoding", "gzip")
			packed := gzip.NewWriter(w)
			fmt.Fprint(packed, quote)
			_ = packed.Close()
		},
		"a redirect": func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Location", "/login?key=sk-lent%2F0123456789%2Babcdefghij")
			w.WriteHeader(http.StatusFound)
			fmt.Fprint(w, quote)
		},
		"an error": func(w http.ResponseWriter, _ *http.Request) { http.Error(w, quote, http.StatusBadRequest) },
	} {
		r.shop.serve(answer)
		caller := []string{"Authorization", "Bearer alices", "Accept-Encoding", "gzip"}
		for _, got := range []page{
			r.postPrompt("/v1/chat/completions", caller...), r.send("GET /v1/models", caller...), r.send("GET /plain?"+strings.ReplaceAll(name, " ", ""), caller...),
		} {
			text := fmt.Sprint(got.Header, got.body)
			if strings.Contains(text, "abcdefghij") || strings.Count(got.body, upstream.HiddenMark) != 2 || strings.Contains(got.body, "(cut)") {
				t.Errorf("%s: got %d %s", name, got.status, text)
			}
		}
	}
	r.shop.answer(200, "Content-Encoding", "br")
	r.expect("an answer that cannot be searched", r.postPrompt("/v1/chat/completions", "Authorization", "Bearer alices").status, 503)
}

func TestAStreamEndsBeforeItHasSpelledOutTheProvidersKey(t *testing.T) {
	r := newLendingRig(t, "", "{match: {path: /v1/*}, upstream: shop, require: [tenant], llm: true}, {upstream: shop, require: [tenant]}")
	for _, event := range []string{
		`{"choices": [{"delta": {"content": %q}}]}`,
		`{"choices": [{"delta": {"content": %q}, "index": 1}]}` + "\n\ndata: " + `{"choices": [{"index": 0, "delta": {"content": "other"}}]}`,
		`{"content": %q, "stop": false}`,
		`{"token": {"id": 1, "text": %q}}`,
	} {
		r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", "text/event-stream")
			for piece := range slices.Chunk([]byte(lentKey), 5) {
				fmt.Fprintf(flushingWriter{w}, "data: "+event+"\n\n", piece)
			}
			fmt.Fprint(w, "data: [DONE]\n\n")
		})
		for _, path := range []string{"/v1/chat/completions", "/unmetered"} {
			got := r.postPrompt(path, "Authorization", "Bearer alices").body
			isCut := strings.HasSuffix(got, "(cut)") || got == "no answer"
			if strings.Contains(got, strconv.Quote(lentKey[(len(lentKey)-1)/5*5:])) || !isCut {
				t.Errorf("%s of %s: got %s", path, event, got)
			}
		}
	}
}

func TestOnlyKnownHeadersGoAlongWithTheProvidersKey(t *testing.T) {
	r := newLendingRig(t, ", pass_headers: [helicone-session-id]", "{upstream: shop, require: [tenant], llm: {unmetered: [/v1/models]}}")
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		delete(request.Header, "Content-Length")
		fmt.Fprint(w, slices.Sorted(maps.Keys(request.Header)))
	})
	headers := []string{"Authorization", "Bearer alices"}
	for _, name := range []string{
		"Anthropic-User-Profile-Id", "Openai-Project", "X-Goog-User-Project", "Idempotency-Key", "X-Made-Up",
		"Anthropic-Version", "X-Stainless-Lang", "Helicone-Session-Id",
	} {
		headers = append(headers, name, "x")
	}
	const want = "[Accept-Encoding Anthropic-Version Authorization Content-Type Helicone-Session-Id User-Agent X-Stainless-Lang]"
	r.expect("a metered call", r.postPrompt("/v1/messages", headers...).body, want)
	r.expect("an unmetered one", r.send("GET /v1/models", append(headers, "Content-Type", "x")...).body, want)
}

func TestAzuresKeyAndVersionAreUnderstood(t *testing.T) {
	r := newLendingRig(t, "", "{upstream: shop, require: [tenant], llm: true}")
	source := fmt.Sprintf("upstreams: {azure: {url: \"%s/openai?api-version=2024-10-21\", headers: {Api-Key: %s}}}\nroutes: [{upstream: azure, require: [tenant], llm: true}]", r.shop.URL, lentKey)
	config, err := config.Parse(r.dir, []byte(source))
	r.check(err)
	r.check(r.Load(config))
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		fmt.Fprint(w, request.URL, " ", request.Header.Get("Api-Key") == lentKey)
	})
	const path = "/deployments/m/chat/completions"
	r.expect("with no query", r.postPrompt(path, "Api-Key", "alices").body, "/openai"+path+"?api-version=2024-10-21 true")
	r.expect("with one", r.postPrompt(path+"?api-version=old&a=%2f", "Api-Key", "alices").body, "/openai"+path+"?a=%2f&api-version=2024-10-21 true")
	r.expect("with an unknown key", r.postPrompt(path, "Api-Key", "made-up").status, 401)
}

func TestAKeyInAnUpstreamsQueryIsACredential(t *testing.T) {
	_, err := config.Parse("", []byte("upstreams: {u: {url: \"http://127.0.0.1:1?key=0123456789\"}}\nroutes: [{upstream: u}]"))
	if err == nil || !strings.Contains(err.Error(), "adds credentials") || strings.Contains(err.Error(), "0123456789") {
		t.Errorf("got %v", err)
	}
}

func TestAnUnmeteredStreamIsNotHeldBackIfThereIsNoKeyToHide(t *testing.T) {
	r := newRig(t, "", "{upstream: shop, llm: {unmetered: [/v1/events]}}", "")
	const start = "data: an event without its end"
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(flushingWriter{w}, start)
		<-request.Context().Done()
	})
	ctx, cancel := context.WithTimeout(t.Context(), 10*time.Second)
	defer cancel()
	response, err := r.open(r.request("GET /v1/events", nil).WithContext(ctx))
	r.check(err)
	defer response.Body.Close()
	got, _ := io.ReadAll(io.LimitReader(response.Body, int64(len(start))))
	r.expect("what has arrived", string(got), start)
}
