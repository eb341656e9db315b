package config

import (
	"fmt"
	"strings"
	"testing"
)

func TestIgnoredHeadersAreCheckedAndDescribed(t *testing.T) {
	for cache, want := range map[string]string{
		"{ttl: 30s}":                        "apart for each caller by every header but the ordinary ones",
		"{ignore_headers: [x-b, X-A, X-B]}": "tracing, and X-A, X-B; if the upstream says public",
		"{ignore_headers: [authorization]}": "Authorization identifies callers",
		"{ignore_headers: X-Original-URL}":  "X-Original-Url changes what is asked for",
		"{ignore_headers: [X-Trace-*]}":     `"X-Trace-*" is not the name of a header`,
		"{ignore_headers: 'X-A, X-B'}":      `"X-A, X-B" is not the name of a header`,
	} {
		config, err := Parse("", []byte("{upstreams: {u: {url: 'http://u'}}, routes: [{upstream: u, cache: "+cache+"}]}"))
		got := fmt.Sprint(err)
		if err == nil {
			got = fmt.Sprint(config.Summaries())
		}
		if !strings.Contains(got, want) {
			t.Errorf("%s: got %s, want %s", cache, got, want)
		}
	}
}
