package envoyconfig

import (
	"fmt"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/base/filewatch"
)

func parse(descriptors string) (*Config, error) {
	return Parse([]filewatch.File{{Path: "f", Content: []byte("domain: d\ndescriptors: [" + descriptors + "]")}}, false)
}

func TestMatchAndMetricNames(t *testing.T) {
	const limit = "rate_limit: {unit: Second, requests_per_unit: 1_000}"
	config, err := parse(strings.ReplaceAll(`{key: a, value: "x*y*y", #}, {key: a, value: "x*", value_to_metric: true, #}, {key: a, value: x1, descriptors: [{key: b, #}]},
		{key: a, value: null, descriptors: [{key: c, detailed_metric: true, #}]}, {key: s, value: "*", share_threshold: true, detailed_metric: true, #}, {key: n, value: 007, #}`, "#", limit))
	if err != nil {
		t.Fatal(err)
	}
	for pairs, want := range map[string]string{
		"a xyy": "a_x*y*y", "a xy": "a_xy", "a x1": "", "a x1 b 2": "a_x1.b", "a x1 c 2": "", "a z c 2": "a_z.c_2", "a xyy b 2": "", "s 1": "s_*", "n 007": "n_007", "n 7": "",
	} {
		var entries []Entry
		for words := strings.Fields(pairs); len(words) > 0; words = words[2:] {
			entries = append(entries, Entry{words[0], words[1]})
		}
		got := ""
		if l := config.Domains["d"].Match(entries); l != nil && l.PerUnit == 1000 {
			got = l.MetricName(entries)
		}
		if got != want {
			t.Errorf("%s meets %q, want %q", pairs, got, want)
		}
	}
}

func TestFaultsAndWarnings(t *testing.T) {
	for descriptors, want := range map[string]string{
		"{key: a, rate_limit: {unit: fortnight}}":                                  `"fortnight" is not a unit`,
		"{key: a, rate_limit: {unit: day, requests_per_unit: -1}}":                 "from 0 to 4294967295",
		"{key: a, rate_limit: {unit: day, requests_per_unit: 1.5}}":                "from 0 to 4294967295",
		"{key: a, rate_limit: {unit: day, requests_per_unit: 4294967296}}":         "from 0 to 4294967295",
		"{key: a, rate_limit: {unit: day, unlimited: true}}":                       "cannot have a unit",
		"{key: a, ratelimit: {}}":                                                  `did you mean "rate_limit"?`,
		"{key: a}, {key: a}":                                                       "given twice",
		"{value: a}":                                                               "has no key",
		"{key: a, share_threshold: true}":                                          "needs a wildcard",
		"{key: a, rate_limit: {unlimited: true, name: n, replaces: [{name: n}]}}":  "its own limit",
		"{key: a, rate_limit: {unit: day, requests_per_unit: 1, shadow_mode: on}}": "<nil> [f: line 2: shadow_mode has no effect in rate_limit",
		"{key: a, rate_limit: {unit: day}}":                                        "<nil> [f: line 2: with no requests_per_unit",
	} {
		if config, err := parse(descriptors); !strings.Contains(fmt.Sprint(err, config.Warnings), want) {
			t.Errorf("%s: got %v, %q", descriptors, err, config.Warnings)
		}
	}
}
