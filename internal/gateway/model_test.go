package gateway

import (
	"bufio"
	"compress/gzip"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/gateway/llmproxy"
	"github.com/weirhq/weir/internal/gateway/pipeline"
	"github.com/weirhq/weir/internal/limit/amount"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/reload"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

const (
	chat, messages = "/v1/chat/completions", "/v1/messages"
	budget         = "{name: budget, unit: tokens, rate: 10000/365day, algorithm: sliding_window}"
	// hello is a prompt of 8 tokens.
	hello  = `"messages":[{"role":"user","content":"hello"}]`
	priced = "prices: {models: {large: {input: 10, cached_input: 1, output: 30}, small*: {input: 1, output: 2}}}"
)

type modelRig struct {
	*rig
	provider, other *testenv.Provider

	mu    sync.Mutex
	usage []fleet.Usage
}

// newModelRig takes settings for the upstream shop, those of the route, and the policy.
func newModelRig(t *testing.T, shop, route, policy string, files ...string) *modelRig {
	r := &modelRig{rig: newRig(t, shop, "{name: models, upstream: shop, "+route+"}", policy, files...), provider: &testenv.Provider{}, other: &testenv.Provider{}}
	r.shop.serve(r.provider.ServeHTTP)
	r.backup.serve(r.other.ServeHTTP)
	r.onUsage = func(u fleet.Usage) {
		r.mu.Lock()
		defer r.mu.Unlock()
		r.usage = append(r.usage, u)
	}
	return r
}

func limits(each ...string) string { return "limits: [" + strings.Join(each, ", ") + "]" }

func body(model string, more ...string) string {
	return "{" + strings.Join(append([]string{`"model":"` + model + `"`, hello}, more...), ",") + "}"
}

func (r *modelRig) call(path, body string, headers ...string) page {
	return r.do(r.request("POST "+path, strings.NewReader(body), headers...))
}

// left is what remains of each limit.
func (r *modelRig) left(attributes ...string) string {
	c := r.Policy.Engine.NewCall()
	c.Attributes, c.Peek = attributes, true
	for _, unit := range []string{"tokens", "input_tokens", "output_tokens", "uncached_tokens", "uncached_input_tokens", "usd"} {
		c.Costs = append(c.Costs, amount.Cost{Unit: unit})
	}
	r.check(r.Policy.Engine.Decide(r.Context(), c))
	var all []string
	for _, l := range c.Decision.Limits {
		all = append(all, l.Remaining.String())
	}
	return strings.Join(all, " ")
}

func (r *modelRig) awaitLeft(want string) {
	r.Helper()
	testenv.Eventually(r, want+" to be left", func() bool { return r.left() == want })
}

func (r *modelRig) recorded() (all []string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, u := range r.usage {
		all = append(all, fmt.Sprint(u.Tenant, "/", u.Model, "@", u.Upstream, u.UsageCounts))
	}
	return all
}

// refusal is the status, the error's type and code, and whether to retry.
func refusal(p page) string {
	var answer struct {
		Type  string
		Error struct{ Type, Code, Message string }
	}
	if json.Unmarshal([]byte(p.body), &answer) != nil || answer.Error.Message == "" {
		return p.String()
	}
	return strings.Join(strings.Fields(fmt.Sprint(p.status, " ", answer.Type, " ", answer.Error.Type, " ", answer.Error.Code, " ", p.Get("X-Should-Retry"))), " ")
}

func label(p page) string {
	return strings.Join(strings.Fields(fmt.Sprint(p.status, " ", p.Get(pipeline.SourceHeader), " ", p.Get(pipeline.CauseHeader), " ", p.Get(llmproxy.ModelHeader))), " ")
}

// begin returns once the stream has said its text, and hangs up when told.
func (r *modelRig) begin(body string) (hangUp func()) {
	response, err := r.open(r.request("POST "+chat, strings.NewReader(body), "X-Then", "hold")) //nolint:bodyclose // hangUp does
	r.check(err)
	for lines := bufio.NewScanner(response.Body); !strings.Contains(lines.Text(), "three"); {
		if !lines.Scan() {
			r.Fatal("the stream ended early, with status ", response.StatusCode)
		}
	}
	return func() { _ = response.Body.Close() }
}

func TestEachAPIPassesUnchangedAndSettles(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget, "{name: in, unit: input_tokens, rate: 10000/365day, algorithm: sliding_window}", "{name: out, unit: output_tokens, rate: 10000/365day, algorithm: sliding_window}"))
	direct, in, out := testenv.StartProvider(t), 10000, 10000
	for _, path := range []string{chat, messages, "/v1/completions", "/v1/responses", "/v1/embeddings"} {
		for _, how := range []string{`"stream":false`, `"stream":true`, `"stream":true,"stream_options":{"include_usage":true}`} {
			for _, coding := range []string{"identity", "br, gzip"} {
				if path == "/v1/embeddings" && how != `"stream":false` {
					continue
				}
				request := r.request("POST "+path, strings.NewReader(body("m", how)), "Accept-Encoding", coding)
				request.URL.Host = strings.TrimPrefix(direct.URL, "http://")
				want, got := r.do(request), r.call(path, body("m", how), "Accept-Encoding", coding)
				in -= 11
				if path != "/v1/embeddings" {
					out -= 7
				}
				r.expect(path+how+coding, fmt.Sprint(label(got), got.body, got.Get("Content-Encoding"), r.left()), fmt.Sprint("200 origin m", want.body, want.Get("Content-Encoding"), fmt.Sprint(in+out-10000, in, out)))
			}
		}
	}
	r.expect("calls that were estimated", slices.ContainsFunc(r.usage, func(u fleet.Usage) bool { return u.Estimated > 0 }), false)
}

func TestACompressedStreamIsMetered(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget))
	r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
		w.Header()["Content-Type"], w.Header()["Content-Encoding"] = []string{"text/event-stream"}, []string{"gzip"}
		packed := gzip.NewWriter(w)
		defer packed.Close()
		fmt.Fprint(packed, "data: {\"choices\":[],\"usage\":{\"prompt_tokens\":30,\"completion_tokens\":3}}\n\ndata: [DONE]\n\n")
	})
	r.expect("the answer, and what is left", r.call(chat, body("m", `"stream":true`)).body+r.left(), "data: [DONE]\n\n9967")
}

func TestWhatACutStreamCosts(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget))
	stream := body("m", `"stream":true,"max_tokens":500`)
	hangUp := r.begin(stream)
	r.expect("while it is open", r.left(), 10000-8-500)
	hangUp()
	testenv.Eventually(t, "the settlement", func() bool { return len(r.recorded()) == 1 })
	r.expect("after its client left", r.left(), 9492)
	r.expect("cut by the provider", strings.HasSuffix(r.call(chat, stream, "X-Then", "cut").body, "(cut)"), true)
	r.expect("after that", r.left(), 9481)
	r.call(messages, stream, "X-Then", "cut", "X-Usage", "100 9")
	r.expect("with the prompt that was reported", r.left(), 9481-103)
	r.expect("the last record", r.recorded()[2], "/m@shop{1 1 100 50 0 3 0}")
}

func TestHangingUpBeforeTheUsageSavesNothing(t *testing.T) {
	r, gone := newModelRig(t, "", "llm: true", limits(budget)), make(chan struct{})
	r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, `data: {"choices":[{"delta":{"content":"three"},"finish_reason":"stop"}]}`+"\n\n")
		w.(http.Flusher).Flush()
		<-gone
		time.Sleep(100 * time.Millisecond)
		fmt.Fprint(w, `data: {"choices":[],"usage":{"prompt_tokens":8,"completion_tokens":992}}`+"\n\n")
	})
	r.begin(body("m", `"stream":true,"max_tokens":5`))()
	close(gone)
	r.awaitLeft("9000")
}

func TestWhatAFailureCosts(t *testing.T) {
	r := newModelRig(t, "timeout: 1s", "llm: true", limits(budget, "{name: calls, rate: 100/365day, algorithm: sliding_window}"))
	for _, status := range []string{"400", "429", "500"} {
		r.expect("a refusal", refusal(r.call(chat, body(status))), status+" error api_error")
	}
	r.shop.serve(hangUp)
	r.expect("a reset", refusal(r.call(messages, body("m"))), "503 error overloaded_error true")
	r.expect("after those", fmt.Sprint(r.left(), r.recorded()), "10000 96[]")
	r.shop.serve(hang)
	r.expect("a timeout", refusal(r.call(chat, body("m")))+" "+r.left(), "503 server_error timeout true 9992 95")

	ctx, leave := context.WithCancel(t.Context())
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) { leave(); hang(w, request) })
	r.do(r.request("POST "+chat, strings.NewReader(body("m", `"max_tokens":84`))).WithContext(ctx))
	testenv.Eventually(t, "the settlement", func() bool { return len(r.recorded()) == 2 })
	r.expect("after a client gave up", r.left(), "9900 94")
}

func TestConcurrentCallsReserveTheirEstimates(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits("{name: b, unit: tokens, rate: 100/365day, algorithm: sliding_window}"))
	forty := body("m", `"stream":true,"max_tokens":32`)
	first, second := r.begin(forty), r.begin(forty)
	r.expect("a third", refusal(r.call(chat, forty)), "429 rate_limit_error rate_limit_exceeded true")
	first()
	second()
	testenv.Eventually(t, "their settlements", func() bool { return len(r.recorded()) == 2 })
	r.expect("one that overruns", r.call(chat, body("m", `"max_tokens":12`), "X-Usage", "120 30").status, 200)
	r.expect("the next", refusal(r.call(messages, body("m", `"max_tokens":1`))), "429 error rate_limit_error false")
}

func TestTheDefaultOutputFitsASmallQuota(t *testing.T) {
	r := newModelRig(t, "", "llm: {"+priced+"}", "units: {usd: {decimals: 6}}\n"+limits(
		"{name: t, match: {model: small}, unit: tokens, rate: 100/min, algorithm: sliding_log}", "{name: d, match: {model: large}, unit: usd, rate: 0.003/hour, algorithm: sliding_log}"))
	r.expect("an explicit cap", refusal(r.call(chat, body("small", `"max_tokens":500`)))+" "+r.left("model", "small"), "429 rate_limit_error cost_too_large false 100")
	defer r.begin(body("small", `"stream":true`))()
	defer r.begin(body("large", `"stream":true`))()
	r.expect("what is left", r.left("model", "small")+" "+r.left("model", "large"), "82 0.00262")
	denied := r.call(chat, body("small", `"max_tokens":90`))
	r.expect("a short wait", fmt.Sprint(refusal(denied), denied.Get("Retry-After-Ms") != "", denied.Get("Weir-Decision-Id") != ""), "429 rate_limit_error rate_limit_exceeded truetrue true")
}

func TestMoney(t *testing.T) {
	r := newModelRig(t, "", "llm: {"+priced+"}", "attributes: {tenant: {header: X-Tenant}}\nunits: {usd: {decimals: 6}}\n"+limits("{name: spend, match: {tenant: acme}, unit: usd, rate: 50/365day, algorithm: sliding_window}"))
	r.call(messages, body("large"), "X-Tenant", "acme", "X-Usage", "1000 100")
	r.expect("left", r.left("tenant", "acme"), "49.9915")
	r.expect("a model with no price", refusal(r.call(chat, body("new"), "X-Tenant", "acme")), "403 permission_error model_not_priced false")
	r.expect("where no such limit applies", r.call(chat, body("new"), "X-Tenant", "globex").status, 200)
	r.call("/openai/deployments/large/chat/completions", body("small"), "X-Tenant", "acme")
	r.expect("the body under a deployment", r.provider.Last().Text, body("large"))
	for _, others := range []string{`"fallbacks":[{"model":"new"}]`, `"models":["new"]`, `"tools":[{"type":"advisor","\u006dodel":"new"}]`} {
		r.expect(others, refusal(r.call(messages, body("small", others), "X-Tenant", "acme")), "403 error permission_error false")
	}
	r.expect("records", r.recorded(), "[acme/large@shop{1 0 1000 500 0 100 8500000} globex/new@shop{1 0 11 0 0 7 0} acme/large@shop{1 0 11 0 0 7 320000}]")
}

func TestWhatCannotBeMeteredIsRefused(t *testing.T) {
	r := newModelRig(t, "", `llm: {max_body: 100KiB, models: [m*], unmetered: [/v1/models*, {method: POST, path: "/v1/c*"}]}`, limits(budget, "{name: calls, rate: 100/365day, algorithm: sliding_window}"))
	large := body("m", `"x":"`+strings.Repeat("x", 100<<10)+`"`)
	for _, c := range [][3]string{
		{chat, "hello", "400 invalid_request_error false"}, {messages, "{", "400 error invalid_request_error false"}, {chat, "{}", "400 invalid_request_error false"},
		{chat, large, "413 invalid_request_error request_too_large false"}, {messages, large, "413 error request_too_large false"},
		{chat, body("other"), "403 permission_error model_not_allowed false"},
		{"/v1/images/generations", body("m"), "404 invalid_request_error unmetered_endpoint false"}, {"/v1/models", "{}", "404 invalid_request_error unmetered_endpoint false"},
		{"/v1/chat/%63ompletions", body("m"), "404 invalid_request_error unmetered_endpoint false"}, {"/v1/chat/Completions", body("m"), "404 invalid_request_error unmetered_endpoint false"},
	} {
		r.expect(c[0], refusal(r.call(c[0], c[1])), c[2])
	}
	r.expect("of no stated length", r.do(r.request("POST "+chat, io.MultiReader(strings.NewReader(large)))).status, 413)
	r.expect("compressed", r.call(chat, body("m"), "Content-Encoding", "gzip").status, 415)
	r.expect("with other models", refusal(r.call(chat, body("m", `"fallbacks":"default"`))), "403 permission_error model_not_allowed false")
	r.expect("a method in lower case", r.do(r.request("post "+chat, strings.NewReader(body("m")))).status, 404)
	r.expect("a WebSocket", r.send("GET /v1/models", "Connection", "Upgrade", "Upgrade", "websocket").status, 404)
	r.expect("what is left, and the provider's calls", fmt.Sprint(r.left(), " ", r.provider.Calls.Load()), "10000 85 0")
	r.send("GET /v1/models/m")
	r.call("/v1/count", "{}")
	r.expect("those that are listed", r.provider.Calls.Load(), 2)
	r.expect("a tool with a parameter named model", r.call(chat, body("m", `"tools":[{"function":{"parameters":{"model":"x"}}}]`)).status, 200)
}

func TestKeysStayWhereTheyBelong(t *testing.T) {
	for _, header := range []string{"Authorization", "X-API-Key"} {
		t.Run(header, func(t *testing.T) {
			r := newModelRig(t, "headers: {Authorization: Bearer provider-key}", "require: [tenant], llm: {unmetered: /v1/models}",
				"attributes: {key: {header: "+header+", secret: true}, user: {json: user}}\nlookup: {by: key, file: keys.csv}\n"+limits("{name: b, per: [user], unit: tokens, rate: 100/365day, algorithm: sliding_window}"),
				"keys.csv", "key,tenant\nmine,acme\n")
			r.expect("a stranger", refusal(r.call(messages, body("m"), "X-Api-Key", "guess")), "401 error authentication_error false")
			for _, key := range [][]string{{"X-Api-Key", "mine"}, {"Authorization", "Bearer mine"}} {
				key = append(key, "Cookie", "mine", "Openai-Organization", "mine")
				r.expect("a call", r.call(chat, body("m", `"user":"ann","x":"`+strings.Repeat("x", 70_000)+`"`), key...).status, 200)
				seen := fmt.Sprint(r.provider.Last().Header)
				r.send("GET /v1/models", key...)
				seen += fmt.Sprint(r.provider.Last().Header)
				if strings.Contains(seen, "mine") || strings.Count(seen, "provider-key") != 2 {
					t.Errorf("the provider saw %s", seen)
				}
			}
			r.expect("left for the user in a large body", r.left("user", "ann"), 64)
			r.do(r.request("POST "+chat, io.MultiReader(strings.NewReader(body("m", `"user":"bo"`))), "X-Api-Key", "mine", "Content-Type", "application/octet-stream"))
			r.expect("in one of no stated length", r.left("user", "bo"), 82)
			refused := r.call(chat, body("401"), "X-Api-Key", "mine")
			r.expect("the provider's 401", fmt.Sprint(refusal(refused), " ", strings.Contains(refused.body, "provider-key")), "401 authentication_error provider_key_refused false")
			r.awaitEvent("provider_key_refused[upstream=shop")
		})
	}
}

func TestNoErrorQuotesTheKey(t *testing.T) {
	r := newModelRig(t, "headers: {Authorization: Bearer provider-key}", "allow_anonymous: true, llm: {unmetered: /v1/models}", "")
	for _, status := range []string{"403", "429", "500"} {
		r.expect(status, r.call(chat, body(status)).body, `{"type":"error","error":{"type":"api_error","message":"the provider says no to Bearer (hidden)"}}`)
	}
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		w.Header()["X-Error"], w.Header()["Content-Encoding"] = request.Header["Authorization"], request.Header["Accept-Encoding"]
		w.WriteHeader(http.StatusForbidden)
		packed := gzip.NewWriter(w)
		defer packed.Close()
		fmt.Fprint(packed, "key:provider-key is suspended", request.URL.RawQuery, strings.Repeat(request.URL.RawQuery, llmproxy.MaxErrorBody))
	})
	got := r.send("GET /v1/models", "Accept-Encoding", "br, gzip")
	r.expect("compressed, and in a header", got.String()+got.Get("X-Error")+got.Get("Content-Encoding"), "403 origin key:(hidden) is suspended")
	r.expect("too long to read", refusal(r.send("GET /v1/models?x", "Accept-Encoding", "gzip")), "403 permission_error")
}

func TestAnErrorIsThatOfWhoeverGaveIt(t *testing.T) {
	r := newModelRig(t, "", `llm: {fallback: [{for: "500", model: "401"}, {for: m, model: "429", upstream: backup}]}`, "")
	r.expect("a caller's own key", refusal(r.call(chat, body("500"), "Authorization", "Bearer own-key")), "401 error api_error")
	r.shop.serve(hangUp)
	r.expect("a standby's", label(r.call(chat, body("m"))), "429 backup unreachable")
}

func TestAServerThatRefusesStreamOptions(t *testing.T) {
	r, stream := newModelRig(t, "", "llm: {ask_for_usage: false}", limits(budget)), body("m", `"stream":true,"max_tokens":50`)
	r.call(chat, stream)
	r.expect("what it got, and what is left", r.provider.Last().Text+r.left(), stream+"9989")
}

func TestAClientThatStopsReadingIsCutOff(t *testing.T) {
	r := newModelRig(t, "timeout: 1s, idle_timeout: 1s", "llm: {unmetered: /files}", limits("{name: two, concurrency: 2}"))
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		for line := strings.Repeat(":\n", 16<<10) + "\n"; request.Context().Err() == nil; {
			fmt.Fprint(w, line)
		}
	})
	for _, request := range []*http.Request{r.request("GET /files", nil), r.request("POST "+chat, strings.NewReader(body("m", `"stream":true`)))} {
		response, err := r.open(request)
		r.check(err)
		defer response.Body.Close()
		r.expect("the answer", response.StatusCode, 200)
	}
	r.awaitLeft("2")
}

func TestAFallbackIsChargedAsWhatRan(t *testing.T) {
	r := newModelRig(t, "breaker: {error_count: 2}", `llm: {fallback: [{for: ["5*", "429"], model: small}]}, fallback: {backup: backup}`, limits(
		"{name: t, per: [model], unit: tokens, rate: 100/365day, algorithm: sliding_window}", "{name: calls, rate: 100/365day, algorithm: sliding_window}", "{name: one, concurrency: 1}"))
	for _, c := range [][2]string{{"500", "upstream_error"}, {"529", "upstream_error"}, {"503", "upstream_error"}, {"429", "rate_limited"}} {
		r.expect(c[0], label(r.call(chat, body(c[0], `"stream":true`))), "200 backup "+c[1]+" small")
	}
	r.expect("what is left", r.left("model", "500")+", "+r.left("model", "small"), "100 96 1, 28 96 1")
	r.expect("the client's own fault", label(r.call(chat, body("400"))), "400 origin 400")
	r.expect("when all fail", refusal(r.call(chat, body("429", `"max_tokens":50`)))+" "+r.left("model", "429"), "429 error api_error 100 94 1")

	r.shop.serve(hangUp)
	got := r.call(chat, body("m"), "Authorization", "Bearer own-key")
	r.expect("another upstream", label(got)+" "+got.Get("Cache-Control"), "200 backup unreachable m no-store")
	r.expect("the key that it saw", r.other.Last().Header.Get("Authorization"), "")
	r.expect("the last record", r.recorded()[4:], "[/m@backup{1 0 11 0 0 7 0}]")
	r.awaitEvent("route_degraded")
}

func TestALimitOnAModelFallsBack(t *testing.T) {
	r := newModelRig(t, "", "on_limit: fallback, llm: {fallback: {model: small}}", limits("{name: t, per: [model], rate: 1/365day, algorithm: sliding_window}"))
	r.expect("the first", label(r.call(chat, body("500"))), "200 backup upstream_error small")
	r.expect("with its standby spent", label(r.call(chat, body("500")))+" "+r.left("model", "500"), "500 origin 0")

	r.check(r.Load(r.parse("", "{name: models, upstream: shop, on_limit: fallback, llm: {fallback: {model: tiny}}}")))
	r.expect("over the limit", label(r.call(chat, body("small"))), "200 backup limit tiny")
	denied := r.call(chat, body("small"))
	r.expect("over both", refusal(denied)+" "+denied.Get("Ratelimit")[:7], `429 rate_limit_error insufficient_quota false "t";r=0`)
}

func TestCallsArePacedToAProvidersQuota(t *testing.T) {
	r := newModelRig(t, "", "llm: {max_wait: 1min}", limits("{name: quota, match: {upstream: shop}, unit: tokens, rate: 180/s, burst: 18}"))
	began := time.Now()
	var calls sync.WaitGroup
	for range 6 {
		calls.Go(func() { r.expect("a call", r.call(chat, body("m", `"max_tokens":10`)).status, 200) })
	}
	calls.Wait()
	if time.Since(began) < 490*time.Millisecond {
		t.Errorf("108 tokens went out in %v", time.Since(began))
	}
}

func TestALongStreamKeepsItsPermit(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget, "{name: one, concurrency: 1, hold: 2s}"))
	hangUp := r.begin(body("m", `"stream":true,"max_tokens":3`))
	time.Sleep(2500 * time.Millisecond)
	denied := r.call(chat, body("m"))
	r.expect("a second call", refusal(denied)+" "+denied.Get("Retry-After"), "429 rate_limit_error rate_limit_exceeded true 1")
	hangUp()
	r.awaitLeft("9989 1")
}

// downStore fails while it is told to, and counts those failures.
type downStore struct {
	store.Store
	isDown atomic.Bool
	failed atomic.Int64
}

func (s *downStore) Apply(ctx context.Context, step *store.Step) error {
	if s.isDown.Load() {
		s.failed.Add(1)
		return store.ErrNotApplied
	}
	return s.Store.Apply(ctx, step)
}

func TestASettlementWaitsForTheStore(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget))
	p, _ := r.Policy.Engine.Policy()
	counters := &downStore{Store: r.Queues.Store}
	inForce, err := reload.Start(engine.Options{Store: counters, Policy: p})
	r.check(err)
	t.Cleanup(inForce.Close)
	r.usePolicy(inForce)
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		counters.isDown.Store(true)
		r.provider.ServeHTTP(w, request)
	})
	r.expect("the call", r.call(chat, body("m", `"max_tokens":500`)).status, 200)
	testenv.Eventually(t, "a second try", func() bool { return counters.failed.Load() > 1 })
	counters.isDown.Store(false)
	r.awaitLeft("9982")
}

func TestLargePromptsThatArriveTogetherAreBounded(t *testing.T) {
	r, large := newModelRig(t, "", "llm: true", limits(budget)), body("large")+strings.Repeat(" ", 100<<10)
	r.models.PromptBytes.Store(llmproxy.MaxPromptBytes - 150<<10)
	slow, sending := io.Pipe()
	var first sync.WaitGroup
	first.Go(func() { r.expect("the first", r.do(r.request("POST "+chat, slow)).status, 200) })
	_, _ = io.WriteString(sending, large)
	testenv.Eventually(r, "the first to be read", func() bool { return r.models.PromptBytes.Load() > llmproxy.MaxPromptBytes-50<<10 })
	r.expect("a second", refusal(r.call(chat, large)), "503 server_error overloaded true")
	r.expect("a small one", r.call(chat, body("large")).status, 200)
	r.check(sending.Close())
	first.Wait()
	r.expect("afterwards", r.call(chat, large).status, 200)
	r.expect("the room", llmproxy.MaxPromptBytes-r.models.PromptBytes.Load(), 150<<10)
}
