package config

import (
	"strings"
	"testing"
)

func TestFaultsInPricesAndLengths(t *testing.T) {
	model := func(more string) string { return "prices: {models: {m: {input: 1, output: 1, " + more + "}}}" }
	for settings, want := range map[string]string{
		model("tiers: {priority: {input: 2}}"):                                          `"priority" needs a price for input and for output`,
		model("tiers: {priority: }"):                                                    `"priority" needs a price for input and for output`,
		model("long_context: {above: 200k}"):                                            `"long_context" needs a price`,
		model("long_context: {above: 0, input: 1, output: 1}"):                          "above must be a whole number of tokens",
		model("long_context: true"):                                                     "long_context must be prices",
		model("long_context: same, tiers: {a: {input: 1, output: 1}}"):                  "",
		"prices: {tools: {web_search: }, models: {m: {input: 1, output: 1}}}":           `"web_search" has no value`,
		"prices: {tools: {web_search_20250305: 1}, models: {m: {input: 1, output: 1}}}": "must have no date",
		"max_output: 1.5":      "max_output must be a whole number of tokens",
		"max_output: {m: }":    `"m" has no value`,
		"max_output: {m*: 8k}": "",
	} {
		_, err := Parse("", []byte(`{upstreams: {u: {url: "http://h"}}, routes: [{upstream: u, llm: {`+settings+`}}]}`))
		if (err == nil) != (want == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, want %q", settings, err, want)
		}
	}
}
