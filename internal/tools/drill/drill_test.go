package drill

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
)

func parse(t *testing.T, source string) *policy.Policy {
	t.Helper()
	p, err := policy.Parse([]byte(source))
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// Real nodes keep their bounds, so these answers are made up: A is admitted by the
// store and a without it, D and d are denied likewise, s is slow and - is none.
func TestBrokenPromisesFail(t *testing.T) {
	for _, c := range []struct{ keys, answers, want string }{
		{"", "AAAAAADD", "pass 0 0 []"},
		{"", "AAAAAAAD", "fail 1 0 [the store admitted 1 more"},
		{", accuracy: leased, max_error: 2", "AAAAAAAA", "pass 2 0 []"},
		{", accuracy: leased, max_error: 2", "AAAAAAAAA", "fail 3 0 [the store admitted 3 more"},
		{"", "AAAAADDD", "fail 0 1 [1 requests were denied while"},
		{"", "aaaaaadAAAAAA", "pass 6 0 []"},
		{"", "aaaaaaad", "fail 1 0 [7 were admitted without the store, and the failure modes allow 6"},
		{", on_store_failure: closed", "dda", "fail 0 2 [1 were admitted without"},
		{", on_store_failure: closed", "ddd", "warn 0 3 [a fails closed"},
		{", on_store_failure: open", "aaaaaaaa", "warn 2 0 [it fails open"},
		{"", "AAAAAAs", "fail 0 0 [1% of answers took longer"},
		{"", "AAAAAA-", "fail 0 0 [1 requests got no answer"},
	} {
		p := parse(t, "limits: [{name: a, rate: 6/h"+c.keys+"}]")
		r := &run{Options: &Options{Policy: p, Nodes: 3, StoreTimeout: time.Millisecond}, script: script{fault: partition}, recovered: true}
		r.traffic, _ = planTraffic(p, p.Limits[0], r.script)
		for i, answer := range c.answers {
			is := func(letters string) bool { return strings.ContainsRune(letters, answer) }
			made := &call{request: r.traffic.request(i, false), at: int64(i + 1), answered: !is("-"), admitted: is("Aa"), degraded: is("ad")}
			r.calls = append(r.calls, made)
			if is("s") {
				made.took = time.Second
			}
		}
		result := r.judge(t.Context(), 0)
		if got := fmt.Sprint(result.Verdict, result.OverAdmitted, result.FalseDenials, result.Findings); !strings.HasPrefix(got, c.want) {
			t.Errorf("%+v: got %s", c, got)
		}
	}
}

func TestRequestsAreMadeUpForEachKindOfMatch(t *testing.T) {
	p := parse(t, `
attributes: {key: {header: X-Key, secret: true}}
limits:
  - {name: segment, match: {path: "/a/{id}/*.csv", method: [put, post]}, per: [id], rate: 5/s}
  - {name: four, match: {ip: 10.0.0.0/30}, per: [ip], rate: 5/s}
  - {name: six, match: {ip: "2001:db8::/32", host: "*.example.com"}, per: [ip, host], rate: 5/s}
  - {name: one-network, match: {ip: "2001:db8::/96"}, rate: 5/s}
  - {name: any-key, match: {key: "*"}, per: [key], rate: 5/s}
  - {name: no-pool, match: {path: /p}, rate: 10/s, guarantee: {per: [tenant], rates: {a: 5/s, b: 5/s}}}
  - {name: secret, match: {key: abc}, rate: 5/s}
  - {name: ended, match: {path: /e}, rate: 5/s, expires: 2020-01-01T00:00:00Z}
  - {name: nothing, match: {path: /n}, rate: 0/s}
  - {name: shadow, rate: 5/s, shadow: true}
baseline: {per: [ip], rate: 5/s}`)
	var report Report
	chosen, err := (&Options{Policy: p}).chooseLimits(&report)
	var names []string
	for _, l := range chosen {
		names = append(names, l.Name)
	}
	if got := fmt.Sprint(names, len(report.Skipped), err); got != "[segment four six one-network any-key no-pool] 5 <nil>" {
		t.Errorf("got %s, and skipped %v", got, report.Skipped)
	}
}

func TestLimitsLeftOverDrawAWarning(t *testing.T) {
	limits := ""
	for n := range maxLimits + 1 {
		limits += fmt.Sprintf("{name: a%d, rate: 5/s},", n)
		var report Report
		if _, err := (&Options{Policy: parse(t, "limits: ["+limits+"]")}).chooseLimits(&report); err != nil || (report.Verdict == Warn) != (n == maxLimits) {
			t.Errorf("%d limits got %v, %v", n+1, report.Verdict, err)
		}
	}
}

func TestDrillThatCannotBeHeldSaysWhy(t *testing.T) {
	for want, o := range map[string]Options{
		"no limit named":      {Limits: []string{"b"}},
		"--redis-server":      {RedisServer: "no-such-redis"},
		"false did not start": {RedisServer: testenv.Program(t, "false")},
	} {
		o.Policy = parse(t, "limits: [{name: a, rate: 5/s}]")
		if _, err := Run(t.Context(), o); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}
