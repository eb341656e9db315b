package testenv

import (
	"compress/gzip"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
)

// Provider is an HTTP server that stands in for OpenAI and Anthropic. It responds "one two three",
// and reports 11 input tokens and 7 output tokens. It is safe for concurrent use.
//
// The request header X-Usage, such as "20 5", changes those counts. X-Then says what a stream does
// after its text: "hold" waits for the client to leave, and "cut" breaks the connection. A request
// for a model that is named after a status, such as "503", gets that status.
type Provider struct {
	URL string
	// Calls counts the requests, and Tokens sums the tokens that the responses have reported.
	Calls, Tokens atomic.Int64

	mu   sync.Mutex
	last ProviderCall
}

// ProviderCall is a request as the provider received it. Text is its body.
type ProviderCall struct {
	*http.Request
	Text string
}

// StartProvider starts a Provider, and stops it when the test ends.
func StartProvider(tb testing.TB) *Provider {
	p := &Provider{}
	server := httptest.NewServer(p)
	tb.Cleanup(func() {
		server.CloseClientConnections()
		server.Close()
	})
	p.URL = server.URL
	return p
}

// Last returns the latest request, or the zero value if there has been none.
func (p *Provider) Last() ProviderCall {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.last
}

// ServeHTTP responds in the format of the API that the request's path belongs to.
func (p *Provider) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	var call struct {
		Model   string
		Stream  bool
		Options struct {
			IncludeUsage bool `json:"include_usage"`
		} `json:"stream_options"`
	}
	body, _ := io.ReadAll(r.Body) // A body that is cut short fails as JSON below.
	p.mu.Lock()
	p.last = ProviderCall{r, string(body)}
	p.mu.Unlock()
	p.Calls.Add(1)
	w.Header().Set("Content-Type", "application/json")
	status := http.StatusBadRequest
	in := int64(11)
	out := int64(7)
	err := json.Unmarshal(body, &call)
	_, statusErr := fmt.Sscan(call.Model, &status)
	if err != nil || statusErr == nil {
		const refusal = `{"type":"error","error":{"type":"api_error","message":"the provider says no to %s"}}`
		w.WriteHeader(status)
		fmt.Fprintf(w, refusal, r.Header.Get("Authorization"))
		return
	}
	_, _ = fmt.Sscan(r.Header.Get("X-Usage"), &in, &out) // Without the header, the defaults stay.
	if strings.HasSuffix(r.URL.Path, "/embeddings") {
		out = 0
	}
	p.Tokens.Add(in + out)
	s := scriptFor(r.URL.Path, call.Model, in, out, call.Options.IncludeUsage)
	switch {
	case call.Stream:
		s.stream(w, r)
	case strings.Contains(r.Header.Get("Accept-Encoding"), "gzip"):
		w.Header().Set("Content-Encoding", "gzip")
		packed, _ := gzip.NewWriterLevel(w, gzip.HuffmanOnly) // The level is valid.
		defer packed.Close()
		fmt.Fprint(packed, s.whole)
	default:
		fmt.Fprint(w, s.whole)
	}
}

// script is the JSON of one response. whole is the body if it is not streamed. A stream sends the
// events in before, then word formatted with each word of the text, and then the events in after.
type script struct {
	whole, word   string
	before, after []string
}

// scriptFor returns the response of the API at path, which reports in and out as its token counts.
// A stream of completions reports them only if withUsage is set.
func scriptFor(path, model string, in, out int64, withUsage bool) (s script) {
	usage := fmt.Sprintf(`"usage":{"prompt_tokens":%d,"completion_tokens":%d,"total_tokens":%d}`, in, out, in+out)
	head := fmt.Sprintf(`{"id":"1","created":1,"model":%q,`, model)
	switch {
	case strings.HasSuffix(path, "/embeddings"):
		return script{
			whole: head + `"object":"list","data":[{"object":"embedding","index":0,"embedding":[0.5,-0.25]}],` + usage + "}",
		}
	case strings.HasSuffix(path, "/responses"):
		usage = fmt.Sprintf(`"usage":{"input_tokens":%d,"output_tokens":%d,"total_tokens":%d}`, in, out, in+out)
		s.whole = head + `"object":"response","status":"completed","output":[{"type":"message","role":"assistant",` +
			`"content":[{"type":"output_text","text":"one two three"}]}],` + usage + "}"
		s.before = []string{`{"type":"response.created","response":` + head + `"usage":null}}`}
		s.word = `{"type":"response.output_text.delta","delta":%q}`
		s.after = []string{
			`{"type":"response.output_text.done","text":"one two three"}`,
			`{"type":"response.completed","response":` + s.whole + "}",
		}
		return s
	case strings.HasSuffix(path, "/messages"):
		message := head + `"type":"message","role":"assistant","content":[%s],"usage":{"input_tokens":%d,"cache_read_input_tokens":%d,"output_tokens":%d}}`
		s.whole = fmt.Sprintf(message, `{"type":"text","text":"one two three"}`, in-in/2, in/2, out)
		s.before = []string{
			`{"type":"message_start","message":` + fmt.Sprintf(message, "", in-in/2, in/2, 1) + "}",
			`{"type":"content_block_start","index":0,"content_block":{"type":"text","text":""}}`,
		}
		s.word = `{"type":"content_block_delta","index":0,"delta":{"type":"text_delta","text":%q}}`
		const delta = `{"type":"message_delta","delta":{"stop_reason":"end_turn"},"usage":{"output_tokens":%d}}`
		s.after = []string{
			`{"type":"content_block_stop","index":0}`,
			fmt.Sprintf(delta, out),
			`{"type":"message_stop"}`,
		}
		return s
	case strings.HasSuffix(path, "/chat/completions"):
		s.whole = head + `"choices":[{"index":0,"message":{"role":"assistant","content":"one two three"},"finish_reason":"stop"}],` + usage + "}"
		s.word = head + `"choices":[{"index":0,"delta":{"content":%q},"finish_reason":null}]}`
	default:
		s.whole = head + `"choices":[{"index":0,"text":"one two three","finish_reason":"stop"}],` + usage + "}"
		s.word = head + `"choices":[{"index":0,"text":%q}]}`
	}
	s.after = []string{head + `"choices":[{"index":0,"delta":{},"finish_reason":"stop"}]}`}
	if withUsage {
		s.after = append(s.after, head+`"choices":[],`+usage+"}")
	}
	s.after = append(s.after, "[DONE]")
	return s
}

func (s script) stream(w http.ResponseWriter, r *http.Request) {
	w.Header().Set("Content-Type", "text/event-stream")
	send := func(events ...string) {
		for _, data := range events {
			if rest, isNamed := strings.CutPrefix(data, `{"type":"`); isNamed {
				name, _, _ := strings.Cut(rest, `"`)
				fmt.Fprintf(w, "event: %s\n", name)
			}
			fmt.Fprintf(w, "data: %s\n\n", data)
			w.(http.Flusher).Flush()
		}
	}
	send(s.before...)
	send(fmt.Sprintf(s.word, "one"), fmt.Sprintf(s.word, " two"), fmt.Sprintf(s.word, " three"))
	switch r.Header.Get("X-Then") {
	case "hold":
		<-r.Context().Done()
	case "cut":
		panic(http.ErrAbortHandler)
	default:
		send(s.after...)
	}
}
