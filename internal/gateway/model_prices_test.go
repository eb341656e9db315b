package gateway

import (
	"fmt"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"
)

// reply has the provider answer so, as a stream if that starts as one.
func (r *modelRig) reply(answer string) {
	r.shop.serve(func(w http.ResponseWriter, _ *http.Request) {
		w.Header().Set("Content-Type", "application/json")
		if strings.HasPrefix(answer, "data:") {
			w.Header().Set("Content-Type", "text/event-stream")
		}
		fmt.Fprint(w, answer)
	})
}

func TestWhatMayCostMoreThanItsPriceIsRefused(t *testing.T) {
	r := newModelRig(t, "", "llm: {"+priced+"}", sixDecimals+limits("{name: spend, match: {model: small}, unit: usd, rate: 50/365day, algorithm: sliding_window}"))
	block := func(content string) string { return `"system":[` + content + `]` }
	for _, c := range []struct{ path, fields, cause string }{
		{chat, `"service_tier":"priority"`, "priority"},
		{chat, `"service_tier":"a-later-one"`, "tiers"},
		{messages, `"speed":"fast"`, "fast"},
		{messages, `"inference_geo":"us"`, "tiers"},
		{chat, `"a_later_field":1`, "a_later_field"},
		{chat, `"Web_Search_Options":{}`, "free_fields"},
		{chat, `"web_search_options":{}`, "web_search"},
		{chat, `"modalities":["text","audio"]`, "audio_output"},
		{chat, `"modalities":["image"]`, "modalities"},
		{chat, block(`{"type":"input_audio","input_audio":{"data":"AAAA"}}`), "audio_input"},
		{chat, `"tools":[{"google_search":{}}]`, "google_search"},
		{responses, `"tools":[{"type":"image_generation"}]`, "image_generation"},
		{responses, `"tools":[{"type":"function","Type":"web_search","type":"function"}]`, "web_search"},
		{responses, `"tools":[{"type":"shell","environment":{"type":"container_auto"}}]`, "shell"},
		{responses, `"tools":[{"type":"namespace","tools":[{"type":"file_search","defer_loading":true}]}]`, "file_search"},
		{responses, `"input":[{"type":"additional_tools","tools":[{"type":"code_interpreter"}]}]`, "code_interpreter"},
		{responses, `"prompt":{"id":"stored"}`, "free_fields"},
		{responses, `"prompt_cache_options":{"ttl":"12h"}`, "long_cache_write"},
		{messages, block(`{"type":"text","text":"a","cache_control":{"type":"ephemeral","ttl":"1h"}}`), "long_cache_write"},
		{messages, block(`{"type":"text","text":"a","cache_control":{"type":"ephemeral"}}`), "cache_write"},
		{messages, block(`{"type":"tool_addition","tool":{"type":"tool_definition","definition":{"type":"advisor_20260301","model":"large"}}}`), "other models"},
		{messages, block(`{"type":"tool_addition","tool":{"type":"tool_definition","definition":{"type":"web_search_20250305"}}}`), "web_search"},
		{messages, `"system":"` + strings.Repeat(" a", 200_001) + `"`, "long_context"},
	} {
		got := r.call(c.path, body("small", c.fields))
		if got.status != http.StatusForbidden || !strings.Contains(got.body, c.cause) {
			t.Errorf("%.100s: got %v, want a 403 that names %s", c.fields, got, c.cause)
		}
		r.expect("where no limit needs the cost", r.call(c.path, body("large", c.fields)).status, 200)
	}
	for _, fields := range []string{
		`"service_tier":"flex","audio":null,"a_later_field":null`, `"service_tier":"auto","modalities":["text"],"temperature":1`,
		`"tools":[{"type":"function","function":{"name":"a","parameters":{"type":"object"}}},{"name":"b","input_schema":{}},{"type":"bash_20250124"}]`,
		`"tools":[{"type":"shell","environment":{"type":"local"}},{"type":"mcp","server_label":"a"}]`,
		block(`{"type":"tool_use","input":{"type":"car","model":"t","tools":[{"type":"saw"}]},"cache_control":{"ttl":"5m"}}`),
	} {
		r.expect(fields, r.call(chat, body("small", fields)).status, 200)
	}
}

func TestPricesStateTiersLongContextAndFees(t *testing.T) {
	// Prices are for one token, so that each cost can be read off its usage.
	r := newModelRig(t, "", `llm: {prices: {per: 1, tools: {web_search: 1000, image_generation: 5000, other: 70}, free_fields: [guided_json], models: {m: {
		input: 1, output: 2, cache_write: 3, long_cache_write: 5, audio_input: 7, audio_output: 11, long_context: {above: 1k, input: 2, output: 3},
		tiers: {priority: {input: 10, output: 20}, fast+us: {input: 30, output: 40}}}}}}`, sixDecimals+limits(yearly("spend", "usd", "1M")))
	const usage = `"usage":{"input_tokens":100,"output_tokens":10}`
	for _, c := range []struct {
		path, fields, answer string
		cost                 int
	}{
		{chat, `"guided_json":{}`, `{` + usage + `}`, 120},
		{chat, `"service_tier":"priority"`, `{` + usage + `}`, 1200},
		{chat, `"service_tier":"priority"`, `{"service_tier":"default",` + usage + `}`, 120},
		{chat, `"service_tier":"auto"`, `data: {"service_tier":"priority",` + usage + "}\n\n", 1200},
		{messages, `"speed":"fast","inference_geo":"us"`, `{"usage":{"input_tokens":100,"output_tokens":10,"service_tier":"standard","speed":"fast"}}`, 3400},
		{chat, `"seed":1`, `{"usage":{"input_tokens":1001,"output_tokens":10}}`, 2032},
		{messages, `"cache_control":{"ttl":"1h"}`, `{"usage":{"input_tokens":1,"cache_creation_input_tokens":30,"cache_creation":{"ephemeral_1h_input_tokens":20}}}`, 131},
		{chat, `"audio":{}`, `{"usage":{"prompt_tokens":10,"completion_tokens":10,"prompt_tokens_details":{"audio_tokens":4},"completion_tokens_details":{"audio_tokens":8}}}`, 126},
		{chat, `"web_search_options":{}`, `{` + usage + `}`, 1120},
		{responses, `"tools":[{"type":"web_search"},{"type":"other"}]`, `{` + usage + `}`, 190},
		{responses, `"tools":[{"type":"image_generation"}]`, `{"output":[{"type":"image_generation_call"},{"type":"image_generation_call"}],` + usage + `}`, 10120},
		{responses, `"tools":[{"type":"web_search"}]`, `data: {"type":"response.output_item.added","item":{"type":"web_search_call"}}` + "\n\n" +
			`data: {"type":"response.output_item.done","item":{"type":"web_search_call"}}` + "\n\n" +
			`data: {"type":"response.completed","response":{"output":[{"type":"web_search_call"}],` + usage + "}}\n\n", 1120},
		{messages, `"tools":[{"type":"web_search_20250305"}]`, `{"usage":{"input_tokens":100,"output_tokens":10,"server_tool_use":{"web_search_requests":3}}}`, 3120},
	} {
		before, _ := strconv.Atoi(r.left())
		r.reply(c.answer)
		got := r.call(c.path, body("m", c.fields, `"max_tokens":10`))
		r.expect(c.fields+c.answer, fmt.Sprint(got.status, " ", r.left()), fmt.Sprint("200 ", before-c.cost))
	}
	long := `"system":"` + strings.Repeat(" a", 1001) + `"`
	r.expect("a long prompt in a tier with no price for one", r.call(chat, body("m", long, `"service_tier":"priority"`)).status, 403)

	before, _ := strconv.Atoi(r.left())
	r.shop.serve(r.provider.ServeHTTP)
	defer r.begin(body("m", `"stream":true,"max_tokens":10,"service_tier":"priority","web_search_options":{}`))()
	r.expect("a reservation", r.left(), before-80-200-1000)
	r.shop.CloseClientConnections() // or its usage would be awaited
}

func TestCachedInputCanBeLeftOut(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(yearly("a", "uncached_input_tokens", "10k"), yearly("b", "uncached_tokens", "10k")))
	r.reply(`{"usage":{"prompt_tokens":1000,"completion_tokens":5,"cached_tokens":900}}`)
	r.call(chat, body("m"))
	r.expect("what is left, and the record", fmt.Sprint(r.left(), r.recorded()), "9900 9895[/m@shop{1 0 1000 900 0 5 0}]")
}

func TestACompactionIsMetered(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget))
	r.reply(`{"object":"response.compaction","output":[{"type":"compaction"}],"usage":{"input_tokens":900,"output_tokens":100}}`)
	r.expect("the status, and what is left", fmt.Sprint(r.call("/v1/responses/compact", body("m")).status, " ", r.left()), "200 9000")
}

func TestADeferredToolIsNotInTheEstimate(t *testing.T) {
	r := newModelRig(t, "", "llm: true", limits(budget))
	defer r.begin(body("m", `"stream":true,"max_tokens":2,"tools":[{"name":"a","description":"`+strings.Repeat(" a", 500)+`","defer_loading":true}]`))()
	r.expect("what is left", r.left(), 9990)
}

func TestGzipIsAskedForByItsOwnWeight(t *testing.T) {
	r := newModelRig(t, "", "llm: true", "")
	for accepted, want := range map[string]string{
		"gzip, br;q=0.8": "gzip", "GZIP ; q=0.5": "gzip", "br;q=0, gzip": "gzip", "*": "gzip",
		"gzip;q=0.000, *": "identity", "br": "identity", "notgzip": "identity", "*;q=0": "identity",
	} {
		r.call(chat, body("m"), "Accept-Encoding", accepted)
		r.expect(accepted, r.provider.Last().Header.Get("Accept-Encoding"), want)
	}
}

func TestHeadersShowAFractionOfAUnit(t *testing.T) {
	r := newModelRig(t, "", "llm: {"+priced+"}", sixDecimals+limits(yearly("cents", "usd", "0.5"), yearly("one", "usd", "1")))
	got := r.call(chat, body("small", `"max_tokens":46`))
	r.expect("the quotas", got.Get("RateLimit-Policy"), `"cents";q=500000;w=31536000;weir-unit="usd";weir-decimals=6, "one";q=1;w=31536000;weir-unit="usd"`)
	r.expect("what is left", regexp.MustCompile(`;t=\d+`).ReplaceAllString(got.Get("RateLimit"), ""), `"cents";r=499900;weir-decimals=6, "one";r=1;weir-remaining="0.9999"`)
}
