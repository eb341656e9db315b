// Package sdk drives the gateway with the providers' own SDKs. They are large, so it is a module of its own.
package sdk

import (
	"errors"
	"fmt"
	"io"
	"net/http"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/anthropics/anthropic-sdk-go"
	anthropicoption "github.com/anthropics/anthropic-sdk-go/option"
	"github.com/openai/openai-go/v3"
	"github.com/openai/openai-go/v3/option"
	"github.com/openai/openai-go/v3/responses"

	"github.com/weirhq/weir/internal/testenv"
)

const (
	said   = "one two three, 11 in, 7 out"
	policy = `
units: {usd: {decimals: 6}}
attributes: {key: {header: Authorization, secret: true}}
lookup: {by: key, file: %q}
limits:
  - {name: all, per: [tenant], unit: tokens, rate: 1000/365day, algorithm: sliding_window}
  - {name: spend, per: [tenant], unit: usd, rate: 1/365day, algorithm: sliding_window}
  - {name: brief, match: {model: brief}, per: [tenant], rate: 1/3s, algorithm: sliding_log}
  - {name: long, match: {model: long}, per: [tenant], rate: 1/hour, algorithm: sliding_log}`
	routes = `
upstreams: {p: {url: %q, headers: {Authorization: Bearer provider-key}}}
routes: [{upstream: p, require: [tenant], llm: {fallback: {for: "503", model: small}, prices: {models: {"*": {input: 1, cache_write: 1, output: 4}}}}}]`
)

type rig struct {
	*testing.T
	node, gateway string
	// statuses has that of each try that the SDK made.
	statuses []int
}

func (r *rig) watch(request *http.Request, next func(*http.Request) (*http.Response, error)) (*http.Response, error) {
	response, err := next(request)
	if err == nil {
		r.statuses = append(r.statuses, response.StatusCode)
	}
	return response, err
}

func (r *rig) openAI(key string) openai.Client {
	return openai.NewClient(option.WithBaseURL(r.gateway+"/v1"), option.WithAPIKey(key), option.WithMiddleware(r.watch))
}

func (r *rig) anthropic(key string) anthropic.Client {
	return anthropic.NewClient(anthropicoption.WithBaseURL(r.gateway), anthropicoption.WithAPIKey(key), anthropicoption.WithMiddleware(r.watch))
}

// expect takes the statuses since it was last called too.
func (r *rig) expect(what, got, want string) {
	r.Helper()
	testenv.Equal(r, what, fmt.Sprint(r.statuses, " ", got), want)
	r.statuses = nil
}

func (r *rig) left(key string) string {
	response, err := http.Post(r.node+"/v1/check", "", strings.NewReader(`{"peek": true, "cost": {"tokens": 0}, "attributes": {"key": "`+key+`"}}`))
	if err != nil {
		r.Fatal(err)
	}
	defer response.Body.Close()
	body, _ := io.ReadAll(response.Body)
	return regexp.MustCompile(`"remaining":\d+`).FindString(string(body))
}

func outcome(text string, in, out int64) string {
	return fmt.Sprintf("%s, %d in, %d out", text, in, out)
}

func failure(err error) string {
	if e, ok := errors.AsType[*openai.Error](err); ok {
		return e.Type
	} else if e, ok := errors.AsType[*anthropic.Error](err); ok {
		return string(e.Type())
	}
	return err.Error()
}

func chatParams(model string, most int64) openai.ChatCompletionNewParams {
	return openai.ChatCompletionNewParams{Model: model, MaxCompletionTokens: openai.Int(most), Messages: []openai.ChatCompletionMessageParamUnion{openai.UserMessage("hello")}}
}

func chat(r *rig, key, model string, most int64) string {
	client := r.openAI(key)
	reply, err := client.Chat.Completions.New(r.Context(), chatParams(model, most))
	if err != nil {
		return failure(err)
	}
	return outcome(reply.Choices[0].Message.Content, reply.Usage.PromptTokens, reply.Usage.CompletionTokens)
}

func streamChat(r *rig, key string, params openai.ChatCompletionNewParams) string {
	client, all := r.openAI(key), openai.ChatCompletionAccumulator{}
	stream := client.Chat.Completions.NewStreaming(r.Context(), params)
	for stream.Next() {
		all.AddChunk(stream.Current())
	}
	if stream.Err() != nil {
		return failure(stream.Err())
	}
	return outcome(all.Choices[0].Message.Content, all.Usage.PromptTokens, all.Usage.CompletionTokens)
}

func chatStream(r *rig, key, model string, most int64) string {
	params := chatParams(model, most)
	params.StreamOptions.IncludeUsage = openai.Bool(true)
	return streamChat(r, key, params)
}

func responseParams(model string, most int64) responses.ResponseNewParams {
	return responses.ResponseNewParams{Model: model, MaxOutputTokens: openai.Int(most), Input: responses.ResponseNewParamsInputUnion{OfString: openai.String("hello")}}
}

func response(r *rig, key, model string, most int64) string {
	client := r.openAI(key)
	reply, err := client.Responses.New(r.Context(), responseParams(model, most))
	if err != nil {
		return failure(err)
	}
	return outcome(reply.OutputText(), reply.Usage.InputTokens, reply.Usage.OutputTokens)
}

func responseStream(r *rig, key, model string, most int64) string {
	client, text, usage := r.openAI(key), "", responses.ResponseUsage{}
	stream := client.Responses.NewStreaming(r.Context(), responseParams(model, most))
	for stream.Next() {
		text, usage = text+stream.Current().Delta, stream.Current().Response.Usage
	}
	if stream.Err() != nil {
		return failure(stream.Err())
	}
	return outcome(text, usage.InputTokens, usage.OutputTokens)
}

func messageParams(model string, most int64) anthropic.MessageNewParams {
	return anthropic.MessageNewParams{Model: model, MaxTokens: most, Messages: []anthropic.MessageParam{anthropic.NewUserMessage(anthropic.NewTextBlock("hello"))}}
}

func messageOutcome(m *anthropic.Message, err error) string {
	if err != nil {
		return failure(err)
	}
	return outcome(m.Content[0].Text, m.Usage.InputTokens+m.Usage.CacheReadInputTokens, m.Usage.OutputTokens)
}

func message(r *rig, key, model string, most int64) string {
	client := r.anthropic(key)
	return messageOutcome(client.Messages.New(r.Context(), messageParams(model, most)))
}

func messageStream(r *rig, key, model string, most int64) string {
	client, all := r.anthropic(key), &anthropic.Message{}
	stream := client.Messages.NewStreaming(r.Context(), messageParams(model, most))
	for stream.Next() {
		if err := all.Accumulate(stream.Current()); err != nil {
			return failure(err)
		}
	}
	return messageOutcome(all, stream.Err())
}

func start(t *testing.T, keys string) (node, gateway string) {
	program := filepath.Join(t.TempDir(), "weir")
	if output, err := exec.Command("go", "build", "-C", "../..", "-o", program, "./cmd/weir").CombinedOutput(); err != nil {
		t.Fatal(err, string(output))
	}
	process := testenv.Start(t, exec.Command(program, "serve", "--data-dir", t.TempDir(), "--listen", "127.0.0.1:0", "--gateway-listen", "127.0.0.1:0", "--grpc-listen", "off", "--admin-listen", "off",
		"--policy", testenv.File(t, "weir.yaml", fmt.Sprintf(policy, testenv.File(t, "keys.csv", keys))),
		"--gateway", testenv.File(t, "gateway.yaml", fmt.Sprintf(routes, testenv.StartProvider(t).URL))))
	url := func(purpose string) string {
		pattern := regexp.MustCompile("for=" + purpose + ` url=(\S+)\n`)
		testenv.Eventually(t, "the node to listen", func() bool { return pattern.MatchString(process.Output()) })
		return pattern.FindStringSubmatch(process.Output())[1]
	}
	return url("decisions"), url("gateway")
}

func TestSDKs(t *testing.T) {
	calls := map[string]func(r *rig, key, model string, most int64) string{
		"chat": chat, "chat-stream": chatStream, "response": response, "response-stream": responseStream, "message": message, "message-stream": messageStream,
	}
	keys := "key,tenant\nothers,others\ntools,tools\n"
	for name := range calls {
		keys += name + "," + name + "\n"
	}
	node, gateway := start(t, keys)
	for key, call := range calls {
		t.Run(key, func(t *testing.T) {
			t.Parallel()
			r := &rig{T: t, node: node, gateway: gateway}
			r.expect("a call", call(r, key, "long", 100), "[200] "+said)
			r.expect("a long wait", call(r, key, "long", 100), "[429] rate_limit_error")
			r.expect("one that can never fit", call(r, key, "m", 2000), "[429] rate_limit_error")
			r.expect("a stranger", call(r, "guess", "m", 100), "[401] authentication_error")
			r.expect("a failing model", call(r, key, "503", 100), "[200] "+said)
			r.expect("a first", call(r, key, "brief", 100), "[200] "+said)
			// The SDKs' own pauses add up to less than this wait, so they must have read the gateway's.
			r.expect("a short wait", call(r, key, "brief", 100), "[429 200] "+said)
			r.expect("the budget", r.left(key), `[] "remaining":928`)
		})
	}
	t.Run("tools", func(t *testing.T) {
		callWithTools(&rig{T: t, node: node, gateway: gateway})
	})
	t.Run("others", func(t *testing.T) {
		r := &rig{T: t, node: node, gateway: gateway}
		r.expect("a stream that asks for no usage", streamChat(r, "others", chatParams("m", 100)), "[200] one two three, 0 in, 0 out")
		client := r.openAI("others")
		completion, err := client.Completions.New(t.Context(), openai.CompletionNewParams{Model: "m", Prompt: openai.CompletionNewParamsPromptUnion{OfString: openai.String("hello")}})
		if err != nil {
			t.Fatal(err)
		}
		vectors, err := client.Embeddings.New(t.Context(), openai.EmbeddingNewParams{Model: "m", Input: openai.EmbeddingNewParamsInputUnion{OfString: openai.String("hello")}})
		if err != nil {
			t.Fatal(err)
		}
		r.expect("a completion and an embedding", fmt.Sprint(completion.Choices[0].Text, vectors.Data[0].Embedding, r.left("others")), `[200 200] one two three[0.5 -0.25]"remaining":953`)
	})
}
