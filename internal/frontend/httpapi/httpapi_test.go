package httpapi

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/dunglas/httpsfv"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/testenv"
)

func TestDenial(t *testing.T) {
	r := newRig(t, "{name: total, rate: 5000/s}, {name: user, per: user, rate: 60/min, burst: 10}, {name: trial, rate: 1/h, shadow: true}", Options{}, nil)
	r.check(`{"attributes": {"user": "u1"}, "cost": 10}`)
	r.now.Add(150_000)
	got := r.post(wire.CheckPath, `{"attributes": {"user": "u1"}}`, "Content-Type", "application/x-www-form-urlencoded")
	testenv.Equal(t, "status", got.status, 429)
	testenv.Equal(t, "body", got.body, `{"allowed":false,"reason":"limit_exceeded","limit":"user","remaining":0,"retry_after_ms":850,"reset_after_ms":9850,`+
		`"delay_ms":0,"degraded":false,"policy_version":1,"id":"`+got.header.Get("Weir-Decision-Id")+`","limits":[`+
		`{"name":"total","allowed":true,"remaining":5000,"shadow":false},{"name":"user","allowed":false,"remaining":0,"shadow":false},`+
		`{"name":"trial","allowed":true,"remaining":1,"shadow":true}]}`+"\n")
	for name, want := range map[string]string{
		"RateLimit":           `"total";r=5000;t=0, "user";r=0;t=1`,
		"RateLimit-Policy":    `"total";q=5000;w=1, "user";q=60;w=60`,
		"Weir-Policy-Version": "1",
		"Retry-After":         "1",
		"X-RateLimit-Limit":   "",
	} {
		testenv.Equal(t, name, got.header.Get(name), want)
	}
}

func TestRetryAfterRoundsUp(t *testing.T) {
	for limits, want := range map[string]string{
		"{name: a, rate: 1/1500ms}":                        "2",
		"{name: a, rate: 1/200ms}":                         "1",
		"{name: a, rate: 1/2s}, {name: b, rate: 1/6100ms}": "7",
		"{name: a, rate: 0/s}":                             "",
	} {
		r := newRig(t, limits, Options{}, nil)
		r.check("{}")
		got := r.post(wire.CheckPath, "{}")
		testenv.Equal(t, limits, got.status, 429)
		testenv.Equal(t, limits, got.header.Get("Retry-After"), want)
	}
}

func TestQuotaHeadersAreStructuredFields(t *testing.T) {
	for limit, want := range map[string]string{
		"name: a, rate: 0.2/s":                 `"a";q=1;w=5`,
		"name: a, rate: 10/100ms":              `"a";q=100;w=1`,
		"name: a, rate: 1e15/day":              `"a";q=999999999999999;w=86400`,
		"name: a, concurrency: 3":              `"a";q=3;qu="concurrent-requests"`,
		"name: a, rate: 50.5/day, unit: usd":   `"a";q=50;w=86400;weir-unit="usd"`,
		`name: 'é "x", \ 100%', rate: 10k/day`: `"%C3%A9 \"x\", \\ 100%25";q=10000;w=86400`,
	} {
		got := newRig(t, "{"+limit+"}", Options{}, nil).post(wire.CheckPath, `{"cost": {"usd": 0.25}}`)
		decode[wire.Answer](t, got)
		testenv.Equal(t, limit, got.header.Get("RateLimit-Policy"), want)
		for _, name := range []string{"RateLimit", "RateLimit-Policy"} {
			if list, err := httpsfv.UnmarshalList(got.header.Values(name)); err != nil || len(list) != 1 {
				t.Errorf("%s: %s is not a list of one: %v", name, got.header.Get(name), err)
			}
		}
	}
}

func TestOtherDialect(t *testing.T) {
	h := newRig(t, "{name: a, rate: 60/min}", Options{Dialect: wire.XRateLimit}, nil).post(wire.CheckPath, `{"cost": 5}`).header
	testenv.Equal(t, "headers", [4]string{h.Get("X-RateLimit-Limit"), h.Get("X-RateLimit-Remaining"), h.Get("X-RateLimit-Reset"), h.Get("RateLimit")}, [4]string{"60", "55", "5", ""})
}

func TestSpellingsOfOneRequest(t *testing.T) {
	r := newRig(t, "{name: a, match: {beta: true}, per: user, rate: 9/h}", Options{}, nil)
	for i, body := range []string{
		`{"attributes": {"user": "42", "beta": "true"}}`,
		`{"attributes": {"user": 42, "beta": true, "plan": null}, "cost": null, "peek": false}`,
		"\ufeff{\r\n\"cost\": 1.0, \"attributes\": {\"\\u0075ser\": \"\\u00342\", \"beta\": true}}\r\n",
		`{"attributes": {"user": 42, "beta": true}, "cost": {"other": 7}}`,
	} {
		testenv.Equal(t, body, r.check(body).Remaining.String(), fmt.Sprint(8-i))
	}
}

func TestBadInputNamesItsCauseAndChargesNothing(t *testing.T) {
	r := newRig(t, "{name: a, rate: 5/h}", Options{}, nil)
	attributes := func(n int) string {
		pairs := make([]string, n)
		for i := range pairs {
			pairs[i] = fmt.Sprintf(`"a%d": 1`, i)
		}
		return `{"peek": true, "attributes": {` + strings.Join(pairs, ",") + "}}"
	}
	value := func(size int) string {
		return `{"peek": true, "attributes": {"k": "` + strings.Repeat("x", size) + `"}}`
	}
	batch := func(n int) string {
		return `{"checks": [` + strings.Repeat(`{"peek": true},`, n-1) + `{"peek": true}]}`
	}
	for _, c := range []struct {
		path, body string
		status     int
		cause      string
	}{
		{wire.CheckPath, attributes(64), 200, ""},
		{wire.CheckPath, attributes(65), 400, "more than 64 attributes"},
		{wire.CheckPath, value(4096), 200, ""},
		{wire.CheckPath, value(4097), 400, `attribute "k" is longer than 4 KiB`},
		{wire.CheckPath, value(1 << 20), 413, "larger than 1 MiB"},
		{wire.BatchPath, batch(1000), 200, ""},
		{wire.BatchPath, batch(1001), 400, "more than 1000 checks"},
		{wire.CheckPath, `{"cost": -1}`, 400, "is negative"},
		{wire.CheckPath, `{"cost": 1e400}`, 400, "is too large"},
		{wire.CheckPath, `{"cost": {"tokens": 9223372036854775807}}`, 400, "is too large"},
		{wire.CheckPath, `{"cost": 1.5}`, 400, "finer than its unit"},
		{wire.CheckPath, `{"cost": {"usd": 0.0000001}}`, 400, "finer than its unit"},
		{wire.CheckPath, `{"cost": "1"}`, 400, "cost must be a number"},
		{wire.CheckPath, `{"attrs": {}}`, 400, `did you mean "attributes"?`},
		{wire.CheckPath, `{"attributes": {"a": [1]}}`, 400, "must be a string, a number or a boolean"},
		{wire.CheckPath, `{"attributes": {"a": 1, "a": 2}}`, 400, "duplicate"},
		{wire.CheckPath, "{\"attributes\": {\"a\": \"\xff\"}}", 400, "invalid UTF-8"},
		{wire.CheckPath, `{"wait_ms": -1}`, 400, "wait_ms must be from 0 to 600000"},
		{wire.CheckPath, `{"peek": 1}`, 400, "true or false"},
		{wire.CheckPath, ``, 400, "empty"},
		{wire.CheckPath, `[]`, 400, "must be an object"},
		{wire.CheckPath, `{"cost": 1`, 400, "not valid JSON"},
		{wire.CheckPath, `{} {}`, 400, "goes on after"},
		{wire.CheckPath, strings.Repeat("[", 1<<19), 400, "not valid JSON"},
		{wire.BatchPath, `{}`, 400, `no "checks"`},
		{wire.BatchPath, `{"checks": [{}, {"cost": 0.5}]}`, 400, "checks[1]: the cost"},
		{wire.BatchPath, `{"checks": [{}, {"wait_ms": 5}]}`, 400, "checks[1]: wait_ms"},
		{wire.FinishPath, `{}`, 400, `no "ticket"`},
		{wire.FinishPath, `{"ticket": "x"}`, 400, "not one that Weir issued"},
		{wire.FinishPath, `{"ticket": "x", "status": 200.5}`, 400, "whole number"},
		{wire.RenewPath, `{"ticket": "x", "used": 1}`, 400, `unknown key "used"`},
		{"/v1/chek", `{}`, 404, "/v1/check"},
		{"/healthz", `{}`, 405, "takes GET"},
	} {
		got := r.post(c.path, c.body)
		if got.status != c.status || c.cause != "" && !strings.Contains(decode[httperr.Problem](t, got).Detail, c.cause) {
			t.Errorf("%s %.60q: got %d %.200s, want %d %q", c.path, c.body, got.status, got.body, c.status, c.cause)
		}
	}
	unsized, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, r.server.URL+wire.CheckPath, io.MultiReader(strings.NewReader(value(1<<20))))
	testenv.Equal(t, "a large body of no stated length", r.do(unsized).status, 413)
	testenv.Equal(t, "left", r.check(`{"peek": true}`).Remaining.String(), "5")
}

func TestBatchDecidesEachInOrder(t *testing.T) {
	r := newRig(t, "{name: a, rate: 3/h}", Options{}, nil)
	got := r.post(wire.BatchPath, `{"checks": [{"cost": 2}, {"cost": 2}, {"peek": true}, {}, {}]}`)
	testenv.Equal(t, "status", got.status, 200)
	verdicts := regexp.MustCompile(`"reason":"(\w+)"`).FindAllStringSubmatch(got.body, -1)
	testenv.Equal(t, "results", len(decode[struct{ Results []wire.Answer }](t, got).Results), 5)
	for i, want := range []string{"ok", "limit_exceeded", "ok", "ok", "limit_exceeded"} {
		testenv.Equal(t, fmt.Sprint("check ", i), verdicts[i][1], want)
	}
	testenv.Equal(t, "an empty batch", r.post(wire.BatchPath, `{"checks": []}`).body, "{\"results\":[]}\n")
}

func TestGuard(t *testing.T) {
	for _, c := range []struct {
		guard   Guard
		headers []string
		want    int
	}{
		{Guard{}, nil, 200},
		{Guard{}, []string{"Origin", "https://example.com"}, 403},
		{Guard{}, []string{"Origin", "null"}, 403},
		{Guard{}, []string{"Sec-Fetch-Site", "same-origin"}, 403},
		{Guard{Token: "s"}, nil, 401},
		{Guard{Token: "s"}, []string{"Weir-Token", "ss"}, 401},
		{Guard{Token: "s"}, []string{"Authorization", "Bearer s"}, 401},
		{Guard{Token: "s"}, []string{"Weir-Token", "s", "Origin", "https://example.com"}, 200},
		{Guard{Token: "s", Bearer: true}, []string{"Authorization", "Bearer s"}, 200},
	} {
		r := newRig(t, "{name: a, rate: 1/h}", Options{Guard: c.guard}, nil)
		testenv.Equal(t, fmt.Sprint(c.guard, c.headers), r.post(wire.CheckPath, "{}", c.headers...).status, c.want)
		testenv.Equal(t, "charged", r.post(wire.CheckPath, "{}", "Weir-Token", "s").status == 429, c.want == 200)
		testenv.Equal(t, "health", r.send(http.MethodGet, "/healthz", "").status, 200)
	}
}
