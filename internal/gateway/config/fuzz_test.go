package config

import (
	"errors"
	"regexp"
	"testing"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

func FuzzFile(f *testing.F) {
	f.Add(`
upstreams:
  a: {url: "http://127.0.0.1:1/x", timeout: 2s, http2: true, headers: {A: "$${B}"}, adaptive: {max_wait: 9ms}, breaker: {error_ratio: 50%, slow_ratio: 5%, slow_after: 1s, probes: 3}}
  b: {url: "http://127.0.0.1:2"}
routes:
  - {name: p, match: {path: "/p/{id}"}, upstream: b, on_limit: fallback, cache: {ttl: 30s, max_body: 1.5MiB}, fallback: {stale: true, static: {status: 200, body: x}}}
  - {name: q, match: {method: POST, path: /q}, upstream: b, queue: {rate: 2k/s, concurrency: 9, deadline: 1h}}
  - {name: m, upstream: a, require: [tenant], llm: {prices: {unit: usd, per: 1M, models: {"s*": {input: 0.15, output: 0.6}}}, fallback: [{for: s, model: s2}]}}
`)
	namesAFile := regexp.MustCompile(`tls|file`)
	f.Fuzz(func(t *testing.T, source string) {
		if namesAFile.MatchString(source) {
			t.Skip("it could be any file")
		}
		config, err := Parse(t.TempDir(), []byte(source))
		if problems, _ := errors.AsType[yamlfile.Problems](err); err != nil && (len(problems) == 0 || problems[0].Line < 1) {
			t.Fatalf("a fault has no line: %#v", err)
		} else if err == nil && len(config.Summaries()) != len(config.Routes) {
			t.Fatal("a route has no summary")
		}
	})
}
