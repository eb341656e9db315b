package httpapi_test

import (
	"fmt"
	"io"
	"net/http"
	"regexp"
	"strings"
	"testing"

	"github.com/weirhq/weir/internal/api/wire"
	"github.com/weirhq/weir/internal/base/httperr"
	"github.com/weirhq/weir/internal/frontend/httpapi"
	"github.com/weirhq/weir/internal/testenv"
	"github.com/weirhq/weir/internal/testenv/httpapitest"
)

func TestDenial(t *testing.T) {
	r := httpapitest.NewRig(t, "{name: total, rate: 5000/s}, {name: user, per: user, rate: 60/min, burst: 10}, {name: trial, rate: 1/h, shadow: true}", httpapi.Options{}, nil)
	r.Check(`{"attributes": {"user": "u1"}, "cost": 10}`)
	r.Now.Add(150_000)
	got := r.Post(wire.CheckPath, `{"attributes": {"user": "u1"}}`, "Content-Type", "application/x-www-form-urlencoded")
	testenv.Equal(t, "status", got.Status, 429)
	testenv.Equal(t, "body", got.Body, `{"allowed":false,"reason":"limit_exceeded","limit":"user","remaining":0,"retry_after_ms":850,"reset_after_ms":9850,`+
		`"delay_ms":0,"degraded":false,"policy_version":1,"id":"`+got.Header.Get("Weir-Decision-Id")+`","limits":[`+
		`{"name":"total","allowed":true,"remaining":5000,"shadow":false},{"name":"user","allowed":false,"remaining":0,"shadow":false},`+
		`{"name":"trial","allowed":true,"remaining":1,"shadow":true}]}`+"\n")
	for name, want := range map[string]string{
		"RateLimit":           `"total";r=5000;t=0, "user";r=0;t=1`,
		"RateLimit-Policy":    `"total";q=5000;w=1, "user";q=60;w=60`,
		"Weir-Policy-Version": "1",
		"Retry-After":         "1",
		"X-RateLimit-Limit":   "",
	} {
		testenv.Equal(t, name, got.Header.Get(name), want)
	}
}

func TestRetryAfterRoundsUp(t *testing.T) {
	for limits, want := range map[string]string{
		"{name: a, rate: 1/1500ms}":                        "2",
		"{name: a, rate: 1/200ms}":                         "1",
		"{name: a, rate: 1/2s}, {name: b, rate: 1/6100ms}": "7",
		"{name: a, rate: 0/s}":                             "",
	} {
		r := httpapitest.NewRig(t, limits, httpapi.Options{}, nil)
		r.Check("{}")
		got := r.Post(wire.CheckPath, "{}")
		testenv.Equal(t, limits, got.Status, 429)
		testenv.Equal(t, limits, got.Header.Get("Retry-After"), want)
	}
}

func TestOtherDialect(t *testing.T) {
	h := httpapitest.NewRig(t, "{name: a, rate: 60/min}", httpapi.Options{Dialect: wire.XRateLimit}, nil).Post(wire.CheckPath, `{"cost": 5}`).Header
	testenv.Equal(t, "headers", [4]string{h.Get("X-RateLimit-Limit"), h.Get("X-RateLimit-Remaining"), h.Get("X-RateLimit-Reset"), h.Get("RateLimit")}, [4]string{"60", "55", "5", ""})
}

func TestSpellingsOfOneRequest(t *testing.T) {
	r := httpapitest.NewRig(t, "{name: a, match: {beta: true}, per: user, rate: 9/h}", httpapi.Options{}, nil)
	for i, body := range []string{
		`{"attributes": {"user": "42", "beta": "true"}}`,
		`{"attributes": {"user": 42, "beta": true, "plan": null}, "cost": null, "peek": false}`,
		"\ufeff{\r\n\"cost\": 1.0, \"attributes\": {\"\\u0075ser\": \"\\u00342\", \"beta\": true}}\r\n",
		`{"attributes": {"user": 42, "beta": true}, "cost": {"other": 7}}`,
	} {
		testenv.Equal(t, body, r.Check(body).Remaining.String(), fmt.Sprint(8-i))
	}
}

func TestBadInputNamesItsCauseAndChargesNothing(t *testing.T) {
	r := httpapitest.NewRig(t, "{name: a, rate: 5/h}", httpapi.Options{}, nil)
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
		got := r.Post(c.path, c.body)
		if got.Status != c.status || c.cause != "" && !strings.Contains(httpapitest.Decode[httperr.Problem](t, got).Detail, c.cause) {
			t.Errorf("%s %.60q: got %d %.200s, want %d %q", c.path, c.body, got.Status, got.Body, c.status, c.cause)
		}
	}
	unsized, _ := http.NewRequestWithContext(t.Context(), http.MethodPost, r.URL+wire.CheckPath, io.MultiReader(strings.NewReader(value(1<<20))))
	testenv.Equal(t, "a large body of no stated length", r.Do(unsized).Status, 413)
	testenv.Equal(t, "left", r.Check(`{"peek": true}`).Remaining.String(), "5")
}

func TestBatchDecidesEachInOrder(t *testing.T) {
	r := httpapitest.NewRig(t, "{name: a, rate: 3/h}", httpapi.Options{}, nil)
	got := r.Post(wire.BatchPath, `{"checks": [{"cost": 2}, {"cost": 2}, {"peek": true}, {}, {}]}`)
	testenv.Equal(t, "status", got.Status, 200)
	verdicts := regexp.MustCompile(`"reason":"(\w+)"`).FindAllStringSubmatch(got.Body, -1)
	testenv.Equal(t, "results", len(httpapitest.Decode[struct{ Results []wire.CheckResponse }](t, got).Results), 5)
	for i, want := range []string{"ok", "limit_exceeded", "ok", "ok", "limit_exceeded"} {
		testenv.Equal(t, fmt.Sprint("check ", i), verdicts[i][1], want)
	}
	testenv.Equal(t, "an empty batch", r.Post(wire.BatchPath, `{"checks": []}`).Body, "{\"results\":[]}\n")
}

func TestGuard(t *testing.T) {
	for _, c := range []struct {
		guard   httpapi.Guard
		headers []string
		want    int
	}{
		{httpapi.Guard{}, nil, 200},
		{httpapi.Guard{}, []string{"Origin", "https://example.com"}, 403},
		{httpapi.Guard{}, []string{"Origin", "null"}, 403},
		{httpapi.Guard{}, []string{"Sec-Fetch-Site", "same-origin"}, 403},
		{httpapi.Guard{Token: "s"}, nil, 401},
		{httpapi.Guard{Token: "s"}, []string{"Weir-Token", "ss"}, 401},
		{httpapi.Guard{Token: "s"}, []string{"Authorization", "Bearer s"}, 401},
		{httpapi.Guard{Token: "s"}, []string{"Weir-Token", "s", "Origin", "https://example.com"}, 200},
		{httpapi.Guard{Token: "s", Bearer: true}, []string{"Authorization", "Bearer s"}, 200},
	} {
		r := httpapitest.NewRig(t, "{name: a, rate: 1/h}", httpapi.Options{Guard: c.guard}, nil)
		testenv.Equal(t, fmt.Sprint(c.guard, c.headers), r.Post(wire.CheckPath, "{}", c.headers...).Status, c.want)
		testenv.Equal(t, "charged", r.Post(wire.CheckPath, "{}", "Weir-Token", "s").Status == 429, c.want == 200)
		testenv.Equal(t, "health", r.Send(http.MethodGet, "/healthz", "").Status, 200)
	}
}
