package gateway

import (
	"fmt"
	"io"
	"net/http"
	"strings"
	"sync"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

func yearly(name, unit, amount string) string {
	return fmt.Sprintf("{name: %s, unit: %s, rate: %s/365day, algorithm: sliding_window}", name, unit, amount)
}

const sixDecimals = "units: {usd: {decimals: 6}}\n"

// sentAfterPrompt is the end of the body that the provider last got.
func (r *modelRig) sentAfterPrompt() string {
	_, rest, _ := strings.Cut(r.provider.Last().Text, hello)
	return rest
}

func TestABudgetHoldsTheLongestAnswerAndAMinuteTheDefault(t *testing.T) {
	r := newModelRig(t, "", "llm: {max_output: {small: 4k}}", limits(yearly("b", "tokens", "10M"), "{name: minute, unit: tokens, rate: 100k/hour, algorithm: sliding_log}"))
	defer r.begin(body("m", `"stream":true,"n":2`))()
	r.expect("what is left", r.left(), fmt.Sprint(10_000_000-8-2*131072, 100_000-8-2*1024))
	defer r.begin(body("small", `"stream":true`))()
	r.expect("with a stated length", r.left(), fmt.Sprint(10_000_000-16-2*131072-4000, 100_000-16-3*1024))
	got := r.call(chat, body("small"), "X-Usage", "8 5000")
	r.expect("a cap", r.sentAfterPrompt()+got.Get("Weir-Output-Cap"), "}")
	defer r.begin(body("small", `"stream":true`))()
	r.expect("after a longer answer", r.left(), fmt.Sprint(10_000_000-32-2*131072-14000, 100_000-32-4*1024-5000))
}

func TestNearItsEndABudgetCapsEachAPI(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits("{name: b, per: [model], unit: output_tokens, rate: 40k/365day, algorithm: sliding_window}"))
	for i, c := range []struct{ path, fields, sent, header string }{
		{chat, `"n":2`, `,"n":2,"max_tokens":5000}`, "5000"},
		{chat, `"max_tokens":null`, `,"max_tokens":10000}`, "10000"},
		{chat, `"max_completion_tokens":0`, `,"max_completion_tokens":null,"max_tokens":10000}`, "10000"},
		{chat, `"max_output_tokens":5`, `,"max_output_tokens":null,"max_tokens":5}`, "5"},
		{chat, `"max_tokens":5,"n_predict":-1`, `,"max_tokens":5,"n_predict":5}`, "5"},
		{chat, `"max_completion_tokens":30000`, `,"max_completion_tokens":30000}`, ""},
		{"/v1/completions", `"seed":1`, `,"seed":1,"max_tokens":1024}`, "1024"},
		{"/v1/responses", `"stream":true`, `,"stream":true,"max_output_tokens":10000}`, "10000"},
		{messages, `"top_k":1`, `,"top_k":1,"max_tokens":10000}`, "10000"},
		{messages, `"max_tokens":0`, `,"max_tokens":0}`, ""},
	} {
		got := r.call(c.path, body(fmt.Sprint("m", i), c.fields))
		r.expect(c.path+c.fields, fmt.Sprint(got.status, r.sentAfterPrompt(), got.Get("Weir-Output-Cap")), "200"+c.sent+c.header)
	}
}

func TestACapThatTheProviderRefusesIsMended(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(yearly("b", "tokens", "100k")))
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		text, _ := io.ReadAll(request.Body)
		refusal := ""
		switch sent := string(text); {
		case strings.Contains(sent, "faulty"):
			refusal = "messages is wrong"
		case strings.Contains(sent, `"max_tokens"`):
			refusal = "this model takes max_completion_tokens in place of max_tokens"
		case !strings.Contains(sent, `"max_completion_tokens":16384`):
			refusal = "max_tokens is above this model's 16384: it is 24998"
		default:
			request.Body = io.NopCloser(strings.NewReader(sent))
			r.provider.ServeHTTP(w, request)
			return
		}
		http.Error(w, refusal, http.StatusBadRequest)
	})
	got := r.call(chat, body("m"))
	r.expect("the status, the cap and what is left", fmt.Sprint(got.status, " ", got.Get("Weir-Output-Cap"), " ", r.left()), "200 16384 99982")
	r.expect("another fault", r.call(chat, body("faulty")), "400 origin messages is wrong")
	r.expect("the provider's calls", r.shop.calls.Load(), 4)
}

func TestACapThatDoesNotFitTheContextIsLeftOut(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(yearly("b", "tokens", "100k")))
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		text, _ := io.ReadAll(request.Body)
		if strings.Contains(string(text), "max_") {
			http.Error(w, "max_tokens is too large: the context has 8192 tokens, of which the prompt takes 7400", http.StatusBadRequest)
			return
		}
		request.Body = io.NopCloser(strings.NewReader(string(text)))
		r.provider.ServeHTTP(w, request)
	})
	got := r.call(chat, body("m"))
	r.expect("the status and the cap", fmt.Sprint(got.status, got.Get("Weir-Output-Cap")), "200")
}

func TestABudgetThatIsOnlyHeldAsksForARetry(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget))
	defer r.begin(body("m", `"stream":true`))()
	denied := r.call(chat, body("m", `"max_tokens":8500`))
	r.expect("the denial", refusal(denied)+" "+denied.Get("Retry-After"), "429 rate_limit_error rate_limit_exceeded true 5")
}

func TestABudgetThatACappedCallHoldsAsksForARetry(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget))
	hangUp := r.begin(body("m", `"stream":true,"max_tokens":8000`))
	r.expect("while it is held", refusal(r.call(chat, body("m", `"max_tokens":8000`))), "429 rate_limit_error rate_limit_exceeded true")
	hangUp()
	testenv.Eventually(t, "the settlement", func() bool { return len(r.recorded()) == 1 })
	r.expect("once it is spent", refusal(r.call(chat, body("m", `"max_tokens":8000`))), "429 rate_limit_error insufficient_quota false")
}

func TestParallelCallsShareTheEndOfABudget(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(yearly("b", "tokens", "100k")))
	var calls sync.WaitGroup
	for range 25 {
		calls.Go(func() {
			response, err := r.open(r.request("POST "+chat, strings.NewReader(body("m", `"stream":true`)), "X-Then", "hold"))
			if err != nil {
				t.Error(err)
				return
			}
			t.Cleanup(func() { _ = response.Body.Close() })
			r.expect("a call, and whether it is capped", fmt.Sprint(response.StatusCode, response.Header.Get("Weir-Output-Cap") != ""), "200 true")
		})
	}
	calls.Wait()
}
