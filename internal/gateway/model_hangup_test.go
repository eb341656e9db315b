package gateway

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/gateway/llmproxy"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/reload"
	"github.com/weirhq/weir/internal/limit/store"
	"github.com/weirhq/weir/internal/testenv"
)

const responses = "/v1/responses"

// leaveAfterText hangs up once the stream has said "three".
func (r *modelRig) leaveAfterText(path, body string, headers ...string) {
	response, err := r.open(r.request("POST "+path, strings.NewReader(body), headers...))
	r.check(err)
	defer response.Body.Close()
	for lines := bufio.NewScanner(response.Body); !strings.Contains(lines.Text(), "three"); {
		if !lines.Scan() {
			r.Fatal("the stream ended early, with status ", response.StatusCode)
		}
	}
}

func (r *modelRig) awaitRecords(count int) {
	r.Helper()
	testenv.Eventually(r, "the settlement", func() bool { return len(r.recorded()) >= count })
}

// reportLate has the provider pause between its text and its usage.
func (r *modelRig) reportLate(pause time.Duration) {
	r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, `data: {"type":"response.output_text.delta","delta":"three"}`+"\n\n")
		w.(http.Flusher).Flush()
		time.Sleep(pause)
		fmt.Fprint(w, `data: {"type":"response.completed","response":{"usage":{"input_tokens":120000,"output_tokens":3}}}`+"\n\n")
	})
}

func TestLeavingOnTheLastWordSavesNothing(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(yearly("b", "tokens", "200k")))
	r.reportLate(100 * time.Millisecond)
	r.leaveAfterText(responses, body("m", `"stream":true,"max_output_tokens":50`))
	r.awaitRecords(1)
	r.expect("what is left", r.left(), 79997)
}

func TestUsageIsAwaitedWhereTheInputIsUnknown(t *testing.T) {
	for name, field := range map[string]string{
		"history": `"previous_response_id":"elsewhere"`, "conversation": `"conversation":"c"`, "search": `"tools":[{"type":"web_search"}]`,
		"file": `"input":[{"role":"user","content":[{"type":"input_file","file_id":"f"}]}]`, "item": `"input":[{"type":"item_reference","id":"i"}]`,
	} {
		t.Run(name, func(t *testing.T) {
			r := newModelRig(t, "", "llm: true", limits(yearly("b", "tokens", "200k")))
			r.reportLate(2500 * time.Millisecond)
			r.leaveAfterText(responses, body("m", `"stream":true,"max_output_tokens":50`, field))
			r.awaitRecords(1)
			r.expect("what is left", r.left(), 79997)
		})
	}
}

func TestHistoryIsEstimatedFromItsUsage(t *testing.T) {
	for _, stream := range []string{`"stream":false`, `"stream":true`} {
		t.Run(stream, func(t *testing.T) {
			r := newModelRig(t, "", "llm: true", limits(yearly("b", "tokens", "200k")))
			r.call(responses, body("m", stream), "X-Usage", "70000 1000")
			next := body("m", `"stream":true,"max_output_tokens":92,"previous_response_id":"1"`)
			r.leaveAfterText(responses, next, "X-Then", "hold")
			r.awaitRecords(2)
			r.expect("what is left", r.left(), 200_000-71_000-71_100)
			r.expect("one more", r.call(responses, next).status, 429)
		})
	}
}

func TestLeavingAStreamWithNoCapDoesNotCostTheLongestAnswer(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(yearly("b", "output_tokens", "10M"), "{name: hour, unit: output_tokens, rate: 100k/hour, algorithm: sliding_log}"))
	began := time.Now()
	r.begin(body("m", `"stream":true`))()
	r.awaitRecords(1)
	charged := r.usage[0].Output
	if charged < 16384 || charged > max(16384, 3+time.Since(began).Milliseconds()) {
		t.Errorf("it was charged %d tokens", charged)
	}
	r.expect("what is left", r.left(), fmt.Sprint(10_000_000-charged, 100_000-1024))
}

func TestAnAnswerThatIsNotUnderstoodKeepsItsReservation(t *testing.T) {
	r, left := newModelRig(t, "", "llm: true", limits(budget)), 10000
	for answer, kind := range map[string]string{
		`data: {"content":"one","stop":false}` + "\n\n" + `data: {"content":"","stop":true}` + "\n\n": "text/event-stream",
		`data: {"choices":[{"delta":{"words":"one"}}]}` + "\n\ndata: [DONE]\n\n":                      "text/event-stream",
		`{"token":"one"}` + "\n": "application/x-ndjson",
		`{"generated":"one"}`:    "application/json",
	} {
		r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Type", kind)
			fmt.Fprint(w, answer)
		})
		left -= 501
		got := r.call("/completions", `{"model":"m","prompt":"hello","stream":true,"max_tokens":500}`)
		r.expect("the answer, and what is left", got.body+r.left(), fmt.Sprint(answer, left))
	}
}

func TestUsageAfterAnErrorIsCharged(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget))
	r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(w, `data: {"type":"error"}`+"\n\n:"+strings.Repeat(" ", 4*llmproxy.StreamBuffer)+"\n\n")
		fmt.Fprint(w, `data: {"type":"response.failed","response":{"usage":{"input_tokens":90,"output_tokens":10}}}`+"\n\n")
	})
	r.call(responses, body("m", `"stream":true`))
	r.expect("what is left, and the record", fmt.Sprint(r.left(), r.recorded()), "9900[/m@shop{1 0 90 0 0 10 0}]")
}

func TestUsageIsRecordedBeforeTheClientHasTheEnd(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget))
	const text = `data: {"choices":[{"delta":{"content":"one"}}]}` + "\n\n"
	for _, c := range []struct{ kind, coding, start, end, rest string }{
		{"text/event-stream", "", text, "data: [DONE]\n", "\n"},
		{"text/event-stream", "", text, "data: [DONE]", ""},
		{"text/event-stream", "", text, `data: {"error":{}}` + "\n\n", ""},
		{"text/event-stream", "", `data: {"content":"one"}` + "\n\n", `data: {"stop":true}` + "\n\n", ""},
		{"application/json", "", `{"usage":{"total_tokens":5},`, `"last":1}`, "\n"},
		{"application/json", "br", "packed", "the end", ""},
	} {
		r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
			w.Header()["Content-Type"], w.Header()["Content-Encoding"] = []string{c.kind}, []string{c.coding}
			for _, part := range []string{c.start, c.end, c.rest} {
				fmt.Fprint(w, part)
				w.(http.Flusher).Flush()
				time.Sleep(10 * time.Millisecond) // the test passes in any case, but shows more if they come apart
			}
		})
		client, atRecord := httptest.NewRecorder(), []string{}
		r.onUsage = func(fleet.Usage) { atRecord = append(atRecord, client.Body.String()) }
		r.ServeHTTP(client, httptest.NewRequestWithContext(t.Context(), http.MethodPost, chat, strings.NewReader(body("m", `"stream":true,"stream_options":{"include_usage":true}`))))
		if len(atRecord) != 1 || strings.Contains(atRecord[0], c.end) || client.Body.String() != c.start+c.end+c.rest {
			t.Errorf("the client had %q when usage was recorded, and %q in the end", atRecord, client.Body)
		}
	}
}

func TestPromptsCountUntilTheirAnswersBegin(t *testing.T) {
	r, large := newModelRig(t, "", "llm: true", limits(budget)), body("large", `"stream":true`)+strings.Repeat(" ", 100<<10)
	r.models.PromptBytes.Store(llmproxy.MaxPromptBytes - 150<<10)
	arrived, answer := make(chan struct{}, 2), make(chan struct{})
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		if r.shop.calls.Load() == 1 {
			arrived <- struct{}{}
			<-answer
		}
		r.provider.ServeHTTP(w, request)
	})
	begun := make(chan io.Closer)
	go func() {
		response, err := r.open(r.request("POST "+chat, strings.NewReader(large), "X-Then", "hold")) //nolint:bodyclose // the test does
		r.expect("the first", err, nil)
		begun <- response.Body
	}()
	<-arrived
	r.expect("a second, while the first waits", refusal(r.call(chat, large)), "503 server_error overloaded true")
	close(answer)
	defer (<-begun).Close()
	r.expect("while it streams", r.call(chat, large).status, 200)
}

func TestUseAboveTheEstimateOutlivesItsTicket(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget))
	p, _ := r.Policy.Engine.Policy()
	inForce, err := reload.Start(engine.Options{Store: forgetfulStore{r.Queues.Store}, Policy: p})
	r.check(err)
	t.Cleanup(inForce.Close)
	r.usePolicy(inForce)
	r.call(chat, body("m", `"max_tokens":50`), "X-Usage", "4000 50")
	r.expect("what is left", r.left(), 5950)
}

// forgetfulStore has lost each ticket by the time of its finish, as after a long outage.
type forgetfulStore struct{ store.Store }

func (s forgetfulStore) Apply(ctx context.Context, step *store.Step) error {
	if step.Ticket.Action == store.Finish {
		step.Ticket.Found = store.TicketGone
		return nil
	}
	return s.Store.Apply(ctx, step)
}

func TestAbandonedCallsOfUnknownInputDoNotPileUp(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(yearly("b", "tokens", "100k")))
	r.reportLate(time.Second)
	request := body("m", `"stream":true,"max_output_tokens":50,"previous_response_id":"elsewhere"`)
	r.leaveAfterText(responses, request)
	time.Sleep(200 * time.Millisecond)
	r.expect("the next call", r.call(responses, request).status, 429)
	r.expect("calls to the provider", r.shop.calls.Load(), 1)
}

func TestAProvidersFaultDoesNotCostTheLongestAnswer(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(yearly("b", "tokens", "10M")))
	r.reply(`{"choices": [`)
	began := time.Now()
	r.call(chat, body("m", `"stream":false`))
	r.awaitRecords(1)
	if charged := r.usage[0].Output; charged < 1024 || charged > max(1024, time.Since(began).Milliseconds()) {
		t.Errorf("it was charged %d tokens", charged)
	}
}

func TestUsageSoFarDoesNotSettleAStreamThatIsLeft(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(yearly("b", "output_tokens", "10k")))
	r.shop.serve(func(w http.ResponseWriter, request *http.Request) {
		w.Header().Set("Content-Type", "text/event-stream")
		fmt.Fprint(flushingWriter{w}, `data: {"choices":[{"delta":{"content":"three"}}],"usage":{"prompt_tokens":8,"completion_tokens":1}}`+"\n\n")
		hang(w, request)
	})
	r.leaveAfterText(chat, body("m", `"stream":true,"max_tokens":4000`))
	r.awaitRecords(1)
	r.expect("what is left", r.left(), 6000)
}

func TestAModelsTimeoutIsNoSuccess(t *testing.T) {
	r := newModelRig(t, "timeout: 100ms", "llm: true", limits("{name: paid, rate: 1/day, count_if: {status: [2xx]}}"))
	r.shop.serve(hang)
	for range 2 {
		r.expect("the answer", r.call(chat, body("m", `"stream":false`)).status, 503)
	}
}

// flushingWriter sends each write to the client at once.
type flushingWriter struct{ w http.ResponseWriter }

func (f flushingWriter) Write(b []byte) (int, error) {
	n, err := f.w.Write(b)
	if err == nil {
		err = http.NewResponseController(f.w).Flush()
	}
	return n, err
}
