package llm

import (
	"bytes"
	"encoding/json"
	"fmt"
	"math/big"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/testenv"
)

func TestEstimates(t *testing.T) {
	image := strings.Repeat("QUJD", 100_000)
	user := func(content string) string { return `"messages":[{"role":"user","content":` + content + `}]` }
	for _, c := range []struct {
		api            API
		fields         string
		prompt, output int64
	}{
		// OpenAI reports 8 for this one.
		{Chat, user(`"hello"`), 8, 100},
		{Chat, user(`"\u0068ello"`) + `,"max_tokens":5,"n":3,"user":"not a part of the prompt"`, 8, 15},
		{Chat, user(`"hello"`) + `,"max_tokens":null,"max_completion_tokens":1e2,"n":2.0`, 8, 200},
		{Chat, user(`"hello"`) + `,"max_tokens":-1`, 8, 100},
		{Chat, user(`"hello"`) + `,"max_tokens":1e400,"n":1e400`, 8, maxTokens},
		{Chat, user(`"` + chinese + `"`), 7 + tokenizer().Count([]byte(chinese)), 100},
		{Chat, user(`[{"type":"text","text":"hello"},{"type":"image_url","image_url":{"url":"data:image/png;base64,` + image + `","detail":"high"}}]`), 1008, 100},
		{Chat, user(`[{"input_audio":{"data":"` + image + `","format":"wav"}},{"file":{"file_data":"` + image + `"}}]`), 2007, 100},
		{Chat, user(`"hello"`) + `,"tools":[ { "a" : 1 }, {"a":1}]`, 8 + 2*(20+5), 100},
		{Messages, user(`[{"source":{"data":"`+image+`","media_type":"image/png","type":"base64"},"type":"image"}]`) + `,"system":"hello"`, 1008, 100},
		{Messages, user(`[{"type":"document","source":{"data":"hello world","media_type":"text/plain","type":"text"}}]`), 9, 100},
		{Messages, user(`[{"type":"thinking","thinking":"hello","signature":"` + image + `"},{"data":"` + image + `","type":"redacted_thinking"}]`), 8, 100},
		{Messages, user(`[{"type":"tool_use","id":"x","name":"get","input":{"url":1}}]`), 7 + 1 + 5, 100},
		{Responses, `"input":"hello","instructions":"hello","max_output_tokens":9`, 8, 9},
		{Responses, `"input":[{"role":"user","content":[{"type":"input_image","image_url":"` + image + `"}]},{"type":"reasoning","encrypted_content":"` + image + `"}]`, 1010, 100},
		{Completions, `"prompt":["hello","hello world"],"max_tokens":4,"best_of":3`, 3, 24},
		{Responses, `"input":"hello","tools":[{"mask":"data:image/png;base64,` + image + `"}]`, 7 + 20 + 1000 + tokenizer().Count([]byte(`{"mask":"data:image/png`)) + 1, 100},
		{Completions, `"prompt":[1,2,3],"max_tokens":4`, 3, 4},
		{Embeddings, `"input":[[1,2],[3]]`, 3, 0},
	} {
		r, err := tokenizer().Parse(c.api, []byte(`{"model":"m",`+c.fields+"}"), DefaultMedia)
		if err != nil {
			t.Fatal(c.fields, err)
		}
		testenv.EqualText(t, c.fields, fmt.Sprint(r.Prompt, r.Output(100)), fmt.Sprint(c.prompt, c.output))
	}
}

func TestTextPastTheExactSizeCountsAtTheSameRate(t *testing.T) {
	sum := tally{tokenizer: tokenizer(), counted: exactSize - 6, tokens: exactSize/4 - 1}
	sum.addWhole([]byte(" hello" + strings.Repeat("x", 4000)))
	testenv.EqualText(t, "tokens", sum.total(), exactSize/4+1000)
}

func TestWhatServersCouldReadDifferentlyIsRefused(t *testing.T) {
	for body, want := range map[string]string{
		"": "not one JSON", "[]": "not one JSON", `{"model":"m"} {}`: "not one JSON", `{"model":"m","messages":[{"content":"secret`: "after byte", `{"messages":` + strings.Repeat("[", 100_000): "not one JSON",
		`{"model":"a","model":"b"}`: "model is given twice", `{"Max_Tokens":1}`: "max_tokens is given twice", `{"ſtream":true}`: "stream is given twice",
		`{"stream":"true"}`: "true or false", `{"max_tokens":"5"}`: "must be a number", `{"background":true}`: "background is not allowed",
		`{"model":1}`: "must be a name", `{"model":"a\nb"}`: "must be a name", `{"model":"a "}`: "must be a name", `{"stream_options":[]}`: "small object",
	} {
		if _, err := tokenizer().Parse(Chat, []byte(body), 0); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "secret") {
			t.Errorf("%.50s: got %v, want %s", body, err, want)
		}
	}
}

func TestABodyChangesOnlyWhereItMust(t *testing.T) {
	for _, c := range [][3]string{
		{"a", `{ "model": "a", "x": 1.50 }`, `{ "model": "a", "x": 1.50 }`},
		{"b", `{"stream":true, "model" : "a" } `, `{"stream":true, "model" : "b" ,"stream_options":{"include_usage":true}} `},
		{"b", `{"stream_options": null,"stream":true,"model":"a"}`, `{"stream_options": {"include_usage":true},"stream":true,"model":"b"}`},
		{"a", `{"model":"a","stream":true,"stream_options":{"x":1,"include_usage":false}}`, `{"model":"a","stream":true,"stream_options":{"include_usage":true,"x":1}}`},
		{"a", `{"model":"a","stream":true,"stream_options":{ "include_usage":true }}`, `{"model":"a","stream":true,"stream_options":{ "include_usage":true }}`},
	} {
		r, _ := tokenizer().Parse(Chat, []byte(c[1]), 0)
		testenv.EqualText(t, c[1], string(bytes.Join(r.Body(c[0], OutputCap{}), nil)), c[2])
	}
}

func FuzzRequest(f *testing.F) {
	f.Add(`{"model":"a","stream":true,"messages":[{"content":[{"source":{"data":"x","type":"text"}}]}],"tools":[{}],"stream_options":{}}`)
	f.Fuzz(func(t *testing.T, body string) {
		r, err := tokenizer().Parse(Chat, []byte(body), 1)
		if err != nil {
			return
		}
		sent := bytes.Join(r.Body("other", OutputCap{}), nil)
		again, err := tokenizer().Parse(Chat, sent, 1)
		if err != nil || !json.Valid(sent) || again.LacksUsage || again.Prompt != r.Prompt || r.Model != "" && again.Model != "other" {
			t.Errorf("%q became %q: %v", body, sent, err)
		}
	})
}

func TestPaths(t *testing.T) {
	for path, want := range map[string]API{
		"/v1/chat/completions/": Chat, "/openai/deployments/d/completions": Completions, "/v1/embeddings": Embeddings, "/v1/responses": Responses, "/anthropic/v1/messages": Messages,
		"/v1/threads/1/messages": Unknown, "/v1/messages/batches": Unknown, "/v1/images/generations;/chat/completions": Unknown, "/v1/files%3F/responses": Unknown,
	} {
		testenv.EqualText(t, path, APIOf(path), want)
	}
}

func TestPrices(t *testing.T) {
	price := &Price{Unit: "usd", Per: 1e6}
	price.Rates = Rates{Input: big.NewInt(0.15e12), Cached: big.NewInt(0.0375e12), CacheWrite: big.NewInt(0.2e12), Output: big.NewInt(0.6e12)}
	cost := price.Cost(Bill{Usage: Usage{Input: 1001, Cached: 101, CacheWrite: 100, Output: 10}})
	micros, _ := cost.In(6)
	testenv.EqualText(t, "a cost, and that in millionths", fmt.Sprint(cost.Amount, micros), "0.000149788 150")
	models := Models[int]{"gpt*": 1, "gpt-4o*": 2, "gpt-4o-mini": 3}
	for model, want := range map[string]string{"gpt-5": "1 true", "gpt-4o-x": "2 true", "gpt-4o-mini": "3 true", "GPT": "0 false"} {
		testenv.EqualText(t, model, fmt.Sprint(models.Find(model)), want)
	}
}
