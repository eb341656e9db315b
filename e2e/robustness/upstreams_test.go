package robustness

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/e2e/robustness/history"
)

// serve runs an upstream until the test ends, and returns its URL.
func (f *fleet) serve(handler http.Handler) string {
	server := httptest.NewServer(handler)
	f.t.Cleanup(server.Close)
	return server.URL
}

// backend is the upstream of the queued route. It records each attempt before it answers.
type backend struct {
	url      string
	recorder *recorder
	// refusal is the status of every answer, or 0 while the backend works.
	refusal atomic.Int64
}

func startBackend(f *fleet) *backend {
	b := &backend{recorder: f.recorder}
	b.url = f.serve(b)
	return b
}

func (b *backend) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	call := history.Call{Op: history.Deliver, Start: b.recorder.now(), Outcome: history.OK}
	var order struct {
		Name    string
		SoldOut bool `json:"sold_out"`
	}
	if err := json.NewDecoder(r.Body).Decode(&order); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	verdict := http.StatusCreated
	if order.SoldOut {
		verdict = http.StatusConflict
	}
	// The work takes a moment, so that faults of nodes meet running jobs.
	time.Sleep(50 * time.Millisecond)
	call.Request = order.Name
	call.Status = cmp.Or(int(b.refusal.Load()), verdict)
	b.recorder.addCall(&call)
	w.WriteHeader(call.Status)
}

// script is what a client tells the provider about its call, in the request's metadata. The API takes
// only strings there.
type script struct {
	Tenant  string `json:"tenant"`
	Request string `json:"request"`
	// Length is the tokens that the answer has unless a cap cuts it.
	Length int `json:"length,string"`
	// PromptError is how many more tokens the provider finds in the prompt than the manual's estimate.
	PromptError int           `json:"prompt_error,string"`
	Takes       time.Duration `json:"takes,string"`
}

// provider serves OpenAI's chat completions. It obeys a cap in either field, and reports a stream's
// usage only on request. Its model reasons first, so the text says little of the bill, and a client
// that leaves is billed in full.
type provider struct {
	url      string
	recorder *recorder
	billed   atomic.Int64
}

func startProvider(f *fleet) *provider {
	p := &provider{recorder: f.recorder}
	p.url = f.serve(p)
	return p
}

type chatRequest struct {
	Messages            []struct{ Content string }
	MaxTokens           int `json:"max_tokens"`
	MaxCompletionTokens int `json:"max_completion_tokens"`
	Stream              bool
	StreamOptions       struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`
	Metadata script
}

// promptTokens follows the manual's estimate, for prompts in which each word is one token.
func (c *chatRequest) promptTokens() int {
	const perCall, perMessage = 3, 3
	tokens := perCall + c.Metadata.PromptError
	for _, message := range c.Messages {
		tokens += perMessage + len(strings.Fields(message.Content))
	}
	return tokens
}

func (p *provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	arrived := p.recorder.now()
	var request chatRequest
	if err := json.NewDecoder(r.Body).Decode(&request); err != nil {
		http.Error(w, err.Error(), http.StatusBadRequest)
		return
	}
	script := request.Metadata
	input := request.promptTokens()
	output := min(script.Length, cmp.Or(request.MaxCompletionTokens, request.MaxTokens, script.Length))
	p.billed.Add(int64(input + output))
	p.recorder.addCall(&history.Call{
		Op: history.Bill, Start: arrived, Outcome: history.OK, Limit: modelBudget, Key: script.Tenant,
		Request: script.Request, Cost: float64(input + output), PromptError: float64(script.PromptError),
	})

	reason := "stop"
	if output < script.Length {
		reason = "length"
	}
	usage := object{
		"prompt_tokens": input, "completion_tokens": output, "total_tokens": input + output,
		"completion_tokens_details": object{"reasoning_tokens": output - 1},
	}
	text := object{"role": "assistant", "content": "hello"}
	if request.Stream {
		w.Header().Set("Content-Type", "text/event-stream")
		sendChunk(w, nil, object{"index": 0, "delta": text, "finish_reason": nil})
	}
	select {
	case <-time.After(script.Takes):
	case <-r.Context().Done():
		return
	}
	if !request.Stream {
		w.Header().Set("Content-Type", "application/json")
		_, _ = w.Write(completion("chat.completion", usage, object{"index": 0, "message": text, "finish_reason": reason}))
		return
	}
	sendChunk(w, nil, object{"index": 0, "delta": object{}, "finish_reason": reason})
	if request.StreamOptions.IncludeUsage {
		sendChunk(w, usage)
	}
	fmt.Fprint(w, "data: [DONE]\n\n")
}

func completion(kind string, usage object, choices ...object) []byte {
	body := object{"id": "chatcmpl-1", "object": kind, "model": "mock", "choices": append([]object{}, choices...), "usage": usage}
	encoded, _ := json.Marshal(body) // It holds only strings and whole numbers.
	return encoded
}

func sendChunk(w http.ResponseWriter, usage object, choices ...object) {
	fmt.Fprintf(w, "data: %s\n\n", completion("chat.completion.chunk", usage, choices...))
	_ = http.NewResponseController(w).Flush() // The gateway may have hung up.
}
