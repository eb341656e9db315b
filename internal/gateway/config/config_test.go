package config

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/limit/policy"
)

func file(upstream, route string) []byte {
	return fmt.Appendf(nil, "upstreams:\n  u: {url: \"http://h\", %s}\nroutes:\n  - {upstream: u, %s}", upstream, route)
}

func TestFaults(t *testing.T) {
	t.Setenv("HUSH", "hunter2")
	t.Setenv("LINES", "hunter2\nX-Other: 1")
	for want, source := range map[string][]byte{
		`line 2: unknown key "timout" in an upstream; did you mean "timeout"?`: file("timout: 1s", ""),
		`line 4: unknown key "price" in llm`:                                   file("", "llm: {price: {}}"),
		"needs a price for input and for output":                               file("", "llm: {prices: {models: {m: {input: 1}}}}"),
		`input: "$1"`:                                                          file("", "llm: {prices: {models: {m: {input: $1, output: 1}}}}"),
		"prices has no models":                                                 file("", "llm: {prices: {unit: eur}}"),
		`"tokens" cannot be a unit of money`:                                   file("", "llm: {prices: {unit: tokens}}"),
		`"a*b" cannot name a model`:                                            file("", "llm: {models: [a*b]}"),
		"would make the same call again":                                       file("", "llm: {fallback: [{for: large}]}"),
		"an unmetered endpoint needs a path":                                   file("", "llm: {unmetered: [{method: POST}]}"),
		"a route with llm cannot have a cache":                                 file("", "llm: true, cache: true"),
		`max_body cannot be "33MiB"`:                                           file("", "llm: {max_body: 33MiB}"),
		"a route with a queue needs a name":                                    file("", "queue: {rate: 1/s}"),
		"a queue needs the pace":                                               file("", "name: q, queue: true"),
		`rate: "2000" is not a rate`:                                           file("", "name: q, queue: {rate: 2000}"),
		"a rate of zero would deliver nothing":                                 file("", "name: q, queue: {rate: 0/s}"),
		"keep is too short":                                                    file("", "name: q, queue: {rate: 1/s, keep: 0}"),
		"max_backoff is shorter than backoff":                                  file("", "name: q, queue: {rate: 1/s, backoff: 2s, max_backoff: 1s}"),
		"up to 768KiB":                                                         file("", "name: q, queue: {rate: 1/s, max_body: 1MiB}"),
		`"X-*" is not a header's name`:                                         file("", "name: q, queue: {rate: 1/s, headers: [X-*]}"),
		"Connection is the gateway's to set":                                   file("", "name: q, queue: {rate: 1/s, headers: connection}"),
		"would queue the same requests that it caches":                         file("", "name: q, match: {method: get}, cache: true, queue: {rate: 1/s}"),
		`line 4: unknown key "user" in match`:                                  file("", "match: {user: a}"),
		`timeout: "2" is not a length of time`:                                 file("timeout: 2", ""),
		"timeout is too short":                                                 file("timeout: 0s", ""),
		`error_ratio: "0.5" is not a percentage`:                               file("breaker: {error_ratio: 0.5}", ""),
		"must be given together":                                               file("breaker: {slow_ratio: 50%}", ""),
		"the environment variable UNSET is not set":                            file(`headers: {A: "${UNSET}"}`, ""),
		`"${A:-b}" is not a variable`:                                          file(`headers: {A: "${A:-b}"}`, ""),
		"a character that the header cannot carry":                             file(`headers: {A: "${LINES}"}`, "allow_anonymous: true"),
		`line 4: upstream "u" adds credentials`:                                file(`headers: {A: "${HUSH}"}`, ""),
		`which route "r" would lend to anyone`:                                 file("headers: {x-api-key: k}", "name: r"),
		`"ip" says nothing of who is calling`:                                  file("", "require: ip"),
		"both require and allow_anonymous":                                     file("", "require: user, allow_anonymous: true"),
		`no upstream named "v"; did you mean "u"?`:                             file("", "fallback: {backup: v}"),
		"its own upstream as its backup":                                       file("", "fallback: {backup: u}"),
		`max_body cannot be "1GiB"`:                                            file("", "cache: {max_body: 1GiB}"),
		"has no segment {id}":                                                  file("", "cache: {valid_ids: {file: f}}"),
		`"../x" cannot be the name of a route`:                                 file("", "name: ../x"),
		"cannot have a user or a password":                                     []byte(`{upstreams: {u: {url: "http://a:${HUSH}@h"}}, routes: [{upstream: u}]}`),
		"url is not an http:// or https:// address":                            []byte(`{upstreams: {u: {url: "${HUSH}:9000"}}, routes: [{upstream: u}]}`),
		`two routes are named "a"`:                                             []byte(`{upstreams: {u: {url: "http://h"}}, routes: [{name: a, upstream: u}, {name: b, upstream: u}, {name: a, upstream: u}]}`),
		`"v" adds credentials, which route "route-1" w`:                        []byte(`{upstreams: {u: {url: "http://h"}, v: {url: "http://h", headers: {Cookie: c}}}, routes: [{upstream: u, fallback: {backup: v}}]}`),
		"needs from 1 to 1000 routes":                                          []byte("routes: []"),
	} {
		if _, err := Parse("", source); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("got %v, want %s", err, want)
		}
	}
}

func TestVariablesAreValuesAndNothingMore(t *testing.T) {
	t.Setenv("ODD", `"}, routes: [] # ${ODD}`)
	c, err := Parse("", append(file(`headers: {A: "${ODD} $${ODD} $5", X-Env: prod}`, "allow_anonymous: true"), " # ${UNSET}"...))
	if err != nil || c.Upstreams[0].Headers.Get("A") != `"}, routes: [] # ${ODD} ${ODD} $5` {
		t.Fatal(c, err)
	}
}

func TestWarnings(t *testing.T) {
	c, err := Parse("", []byte(`{upstreams: {u: {url: "http://h"}}, routes: [
  {name: wide, match: {path: /a/*}, upstream: u, require: [user, key, tenant, team]},
  {name: narrow, match: {path: /a/b, method: GET}, upstream: u},
  {name: other, match: {path: /b}, upstream: u, on_limit: fallback}]}`))
	if err != nil {
		t.Fatal(err)
	}
	p, _ := policy.Parse([]byte("limits: []\nattributes: {user: {header: U}, key: {header: K, secret: true}, team: {jwt: team}}"))
	warnings, err := c.CheckAgainst(p)
	got := fmt.Sprint(c.Warnings, "\n", warnings, "\n", err)
	for _, want := range []string{`line 3: route "narrow" is never reached`, `"other" has nothing to answer with`, "key is a secret that nothing looks up", "no source for tenant", "user is supplied by the client"} {
		if !strings.Contains(got, want) || strings.Count(got, "line ") != 5 {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestAQueueStoresNoSecretUnwarned(t *testing.T) {
	c, err := Parse("", file("", "name: q, queue: {rate: 2000/s, headers: [authorization], attributes: [key, user, team]}"))
	if err != nil {
		t.Fatal(err)
	}
	p, _ := policy.Parse([]byte("limits: []\nattributes: {user: {header: U}, key: {header: K, secret: true}}"))
	warnings, err := c.CheckAgainst(p)
	got := fmt.Sprint(c.Warnings, warnings, err, c.Summaries())
	for _, want := range []string{"Authorization may be a credential", "key is a secret", "user is supplied by the client", "no source for team", "answers within 32ms"} {
		if !strings.Contains(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestMoneyThatWouldGoWrong(t *testing.T) {
	c, err := Parse("", []byte(`{upstreams: {u: {url: "http://h"}}, routes: [
  {match: {path: /v1/*}, upstream: u, llm: {prices: {unit: eur, models: {m: {input: 1, output: 1}}}, fallback: {model: small}}},
  {name: open, upstream: u}]}`))
	if err != nil {
		t.Fatal(err)
	}
	for want, source := range map[string]string{
		`"small" has no price`:                      "limits: []",
		`route "open" reaches "u" without metering`: "limits: []",
		"counts whole eur":                          "limits: [{name: a, unit: eur, rate: 5/day}]",
		"rounded up to 0.01 eur":                    "units: {eur: {decimals: 2}}\nlimits: [{name: a, unit: eur, rate: 5/day}]",
		"no model here has a price in usd":          "limits: [{name: a, unit: usd, rate: 5/day}]",
		`a cost in EUR; did you mean "eur"?`:        "limits: [{name: a, unit: EUR, rate: 5/day}]",
		`in token; did you mean "tokens"?`:          "limits: [{name: a, unit: token, rate: 5/day}]",
	} {
		p, _ := policy.Parse([]byte(source))
		warnings, err := c.CheckAgainst(p)
		if got := fmt.Sprint(c.Warnings, warnings, err); !strings.Contains(got, want) {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func TestSlipsAroundModels(t *testing.T) {
	const sound = `{upstreams: {u: {url: "http://h/ai", headers: {A: b}}}, routes: [{upstream: u, llm: {tenant: team, unmetered: [/v1/responses, {method: POST, path: /x}],
  prices: {models: {large*: {input: 1, output: 1}, small: {input: 2, output: 2}}}, fallback: {for: [large-1, sm*], model: small}}}]}
---
{attributes: {team: {header: T}}, limits: [{name: a, per: [team, model, upstream], unit: output_tokens, rate: 5/day}]}`
	for _, c := range []struct{ from, to, want string }{
		{"", "", ""},
		{"tenant: team", "tenant: org", "no source for org, so usage"},
		{"per: [team", "per: [taem", `limit "a" needs taem`},
		{"output_tokens", "completion_tokens", "no call has a cost in completion_tokens"},
		{"/ai", "/v1/", "as /v1/v1/"},
		{"A: b", "A: Bearer $KEY", "a variable needs braces"},
		{"large-1", "lrage-1", `is for "lrage-1", which has no price`},
		{"path: /x", "path: /v1/chat/completions", "always metered"},
		{"input: 2", "input: $2", `input: "$2"`},
		{"model: small", "upstream: v", `no upstream named "v"`},
	} {
		routes, limits, _ := strings.Cut(strings.Replace(sound, c.from, c.to, 1), "---")
		config, err := Parse("", []byte(routes))
		got := fmt.Sprint(err)
		if err == nil {
			p, _ := policy.Parse([]byte(limits))
			warnings, _ := config.CheckAgainst(p)
			got = append(warnings, config.Warnings...).Error()
		}
		if !strings.Contains(got, c.want) || strings.Count(got, "line ") != min(len(c.want), 1) {
			t.Errorf("with %s: got %s, want only %s", c.to, got, c.want)
		}
	}
}

func TestTheDocsFirstFilesAreTheExamples(t *testing.T) {
	t.Setenv("OPENAI_API_KEY", "k")
	for dir, doc := range map[string]string{"gateway": "gateway.md", "llm": "gateway-llm.md"} {
		example, _ := os.ReadFile("../../../examples/" + dir + "/gateway.yaml")
		page, _ := os.ReadFile("../../../docs/gateway/" + doc)
		c, err := Parse("", example)
		if err != nil || len(c.Warnings) > 0 || !strings.Contains(string(page), string(example)) {
			t.Fatal(dir, c, err)
		} else if dir == "llm" {
			source, _ := os.ReadFile("../../../examples/llm/weir.yaml")
			p, err := policy.ParseIn("../../../examples/llm", source)
			if err != nil || !strings.Contains(string(page), string(source)) {
				t.Fatal(err)
			} else if warnings, err := c.CheckAgainst(p); len(warnings) > 0 || err != nil {
				t.Fatal(warnings, err)
			}
		}
	}
}

func TestListsOfIDs(t *testing.T) {
	for content, want := range map[string]string{
		"1\n2": "[1 2]", "\ufeff 1 \r\n\r\n\"2\",,\r\n": "[1 2]", "\xff\xfe1\x00\n\x002\x00": "[1 2]",
		"1\r2": "line 1 is not one id", "1\n2;tea": "line 2 is not one id", `["1"]`: "line 1 is not one id", "<html>": "line 1 is not one id",
		"caf\xe9": "line 1 is not one id", strings.Repeat("1", 5000): "line 1 is longer than 4 KiB", "": "the URL answers 404",
	} {
		server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) {
			if content == "" {
				w.WriteHeader(http.StatusNotFound)
			}
			fmt.Fprint(w, content)
		}))
		var ids []string
		err := IDs{URL: server.URL}.List(t.Context(), func(id string) { ids = append(ids, id) })
		server.Close()
		if err == nil && fmt.Sprint(ids) != want || err != nil && !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%.20q: got %v, %v", content, ids, err)
		}
	}
}

func TestAnAbsentNameFindsNoUpstream(t *testing.T) {
	_, err := Parse("", []byte("upstreams: {'': {url: 'http://127.0.0.1:1'}}\nroutes: [{name: a}]"))
	if got := fmt.Sprint(err); !strings.Contains(got, "has no upstream") || strings.Contains(got, "backup") {
		t.Error(got)
	}
}
