package envoyconfig

import (
	"testing"

	"github.com/weirhq/weir/internal/base/filewatch"
)

func FuzzFile(f *testing.F) {
	f.Add(`{domain: d, descriptors: [{key: a, value: "x*y*", share_threshold: true, detailed_metric: true, descriptors: [
  {key: b, shadow_mode: true, value_to_metric: true, metadata: {m: {n: 1}}, rate_limit: {name: n, unit: minute, requests_per_unit: 5, replaces: [{name: o}]}}]},
  {key: b, quota_mode: true, rate_limit: {unlimited: true}}]}`, "xzy")
	f.Fuzz(func(t *testing.T, source, value string) {
		config, err := Parse([]filewatch.File{{Content: []byte(source)}}, false)
		if err != nil {
			return
		}
		config.Summaries()
		for _, domain := range config.Domains {
			for _, entries := range [][]Entry{{{"a", value}}, {{"b", value}}, {{"a", value}, {"b", value}}} {
				if l := domain.Match(entries); l != nil && !l.Unlimited && (!l.Rule.IsValid() || l.AppendKey(nil, entries) == nil || l.MetricName(entries) == "") {
					t.Fatalf("%v meets %+v", entries, l)
				}
			}
		}
	})
}
