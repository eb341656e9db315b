package policy

import (
	"errors"
	"fmt"
	"reflect"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir/internal/base/yamlfile"
)

func mustParse(t testing.TB, source string) *Policy {
	t.Helper()
	p, err := Parse([]byte(source))
	if err != nil {
		t.Fatalf("%v\nin %.2000s", err, source)
	}
	return p
}

func problemsOf(t *testing.T, source string) yamlfile.Problems {
	t.Helper()
	_, err := Parse([]byte(source))
	problems, ok := errors.AsType[yamlfile.Problems](err)
	if !ok {
		t.Fatalf("got %v for %.200s", err, source)
	}
	return problems
}

func TestFaultyLimits(t *testing.T) {
	for keys, want := range map[string]string{
		"rate: 5/s, brust: 3":                                  `did you mean "burst"?`,
		"rate: 5":                                              "write N/period",
		"rate: 5/fortnight":                                    `unknown unit of time "fortnight"`,
		"rate: 5/M":                                            "minute or month",
		"rate: -5/s":                                           "negative",
		"rate: 5/0s":                                           "shorter than a millisecond",
		"rate: 5/400day":                                       "up to 366 days",
		"rate: 1e30/s":                                         "too large",
		"rate: 5/s, burst: 0":                                  "more than zero",
		"rate: 5/s, algorithm: sliding_logs":                   `did you mean "sliding_log"?`,
		"rate: 10001/s, algorithm: sliding_log":                "use algorithm: sliding_window",
		"rate: 0.2/s, algorithm: fixed_window":                 "1/5s",
		"rate: 5/day, burst: 3":                                "burst has no meaning",
		"rate: 5/h, timezone: UTC":                             "timezone has no meaning",
		"rate: 5/day, timezone: Mars/Base":                     "IANA",
		"rate: 5/day, timezone: Local":                         "IANA",
		"rate: 5/s, concurrency: 3":                            "not both",
		"rate: 5/s, hold: 3s":                                  "hold has no meaning",
		"concurrency: 3, hold: 0s":                             "cannot be zero",
		"per: [ip]":                                            "neither a rate nor a concurrency",
		"rate: 5/s, rate: 6/s":                                 "given twice",
		"rate: 5/s, per: 'tenant, user'":                       "[tenant, user]",
		"rate: 5/s, per: ' ip'":                                "outer space",
		"rate: 5/s, match: {ip: 10.0.0.0/33}":                  "CIDR",
		"rate: 5/s, match: {path: api}":                        "start it with /",
		"rate: 5/s, match: {path: '/a?b=1'}":                   "has a query",
		"rate: 5/s, match: {path: '/a{b}'}":                    "whole segment",
		"rate: 5/s, match: {plan: []}":                         "could never match",
		"rate: 5/s, count_if: {status: [4011]}":                "not an HTTP status",
		"rate: 5/s, expires: soon":                             "is not a time",
		"rate: 5/s, on_store_failure: allow":                   "local, open, closed",
		"rate: 5/s, shadow: maybe":                             "true or false",
		"rate: 5/s, if_missing: allow":                         "ip, skip, deny",
		"rate: 5/s, overrides: [{rate: 6/s}]":                  "needs a match",
		"rate: 5/day, overrides: [{match: {a: b}, rate: 5/h}]": "cannot change a window's period",
	} {
		problems := problemsOf(t, "limits:\n  - {name: ok, rate: 1/s}\n  - {name: x, "+keys+"}\n")
		if len(problems) != 1 || problems[0].Line != 3 || problems[0].Suggestion == "" || !strings.Contains(problems.Error(), want) {
			t.Errorf("%s: got %q, want one fault on line 3 with %q", keys, problems, want)
		}
	}
}

func TestEveryFaultIsReported(t *testing.T) {
	problems := problemsOf(t, `version: 2
limits:
  - name: a
    rate: fast
  - name: a
    rate: 1/s
    mach: {path: /x}
  - {name: baseline, rate: 1/s}
exemptions:
  - {name: e, limits: [b], match: {user: u}}
baseline: off
`)
	var lines []int
	for _, p := range problems {
		lines = append(lines, p.Line)
	}
	if want := []int{1, 4, 5, 7, 8, 10, 11}; !reflect.DeepEqual(lines, want) {
		t.Fatalf("faults on lines %v, want %v:\n%v", lines, want, problems)
	}
}

func TestFaultyFiles(t *testing.T) {
	bomb := "a0: &a0 [x, x, x, x, x, x, x, x, x, x]\n"
	for i := range 30 {
		bomb += fmt.Sprintf("a%d: &a%[1]d [%s]\n", i+1, strings.Repeat(fmt.Sprintf("*a%d, ", i), 10))
	}
	for source, want := range map[string]string{
		"":                                     "empty",
		"version: 1\n":                         "no limits",
		"limits:\n":                            "has no value",
		"- a\n":                                "must be a map",
		"limits:\n- name:\u00a0a\n  rate: 1/s": "line 2: this is not valid YAML: it has a no-break space",
		"limits:\n\t- name: a\n":               "line 2: this is not valid YAML",
		"limits: []\n---\nlimits: []\n":        "second document",
		"limits: &l [*l]\n":                    "refer to themselves",
		bomb:                                   "aliases blow the file up",
		strings.Repeat("[", 1<<20):             "not valid YAML",
		"limits: []\n#" + strings.Repeat("x", yamlfile.MaxSize): "larger than 8 MiB",
	} {
		if got := problemsOf(t, source).Error(); !strings.Contains(got, want) {
			t.Errorf("%.60q: got %.300q, want %q", source, got, want)
		}
	}
}

func TestSpellingsOfOnePolicy(t *testing.T) {
	const clean = "limits:\n  - name: a😀\n    match: {path: /x}\n    per: [tenant, user]\n    rate: 60/min\n"
	want := mustParse(t, clean).Limits[0]
	for _, source := range []string{
		"\ufeff" + strings.ReplaceAll(clean, "\n", "\r\n"),
		"---\n" + clean + "...\n",
		strings.Replace(clean, "60/min", "60 per minute", 1),
		strings.Replace(clean, "60/min", "0.06k / 60s", 1),
		strings.Replace(clean, "tenant, user", "user, tenant", 1),
		"{\n\t\"limits\": [{\"name\": \"a\\ud83d\\ude00\", \"match\": {\"path\": \"\\/x\"},\n\t\t\"per\": [\"tenant\", \"user\"], \"rate\": \"60/min\"}]\n}",
	} {
		got := mustParse(t, source).Limits[0]
		if got.Name != want.Name || got.Table.ID != want.Table.ID || got.Quota.Rule != want.Quota.Rule || got.match.String() != want.match.String() {
			t.Errorf("%q reads as %+v, want %+v", source, got, want)
		}
	}
}

func TestWorstCases(t *testing.T) {
	for keys, want := range map[string]string{
		"rate: 17/30s":                            "17 at once, then 17 requests every 30 seconds: up to 34 in any 30 seconds",
		"rate: 17/30s, algorithm: sliding_log":    "at most 17 requests in any 30 seconds",
		"rate: 17/30s, algorithm: sliding_window": "just under 34",
		"rate: 10/s, algorithm: leaky_bucket":     "up to 11 admitted at once, each told to wait at most 1 second",
		"rate: 5M/month, timezone: Asia/Shanghai": "every calendar month in Asia/Shanghai: up to 10000000",
		"rate: 1/day":                             "1 request every",
		"rate: 0/s":                               "denies everything",
		"concurrency: 3":                          "3 requests at a time; a permit lapses after 1 minute",
	} {
		summaries := mustParse(t, "limits: [{name: a, "+keys+"}]").Summaries(time.Now())
		if !strings.Contains(summaries[0].WorstCase, want) || summaries[1].Name != BaselineName {
			t.Errorf("%s: got %+v, want %q and the baseline", keys, summaries, want)
		}
	}
}

func TestLeakyBucketsThatCanMeetAreWarnedOf(t *testing.T) {
	for path, want := range map[string]int{"/a/b": 1, "/b": 0} {
		p := mustParse(t, `limits:
  - {name: a, rate: 1/s, algorithm: leaky_bucket, match: {path: /a/*}}
  - {name: b, rate: 1/s, algorithm: leaky_bucket, match: {path: `+path+`}}`)
		if len(p.Warnings) != want {
			t.Errorf("%s: got warnings %q, want %d", path, p.Warnings, want)
		}
	}
}

func TestStarterIsValidWithItsExamplesTurnedOn(t *testing.T) {
	examples := regexp.MustCompile(`(?m)^( *)# (- |  |exemptions:|baseline:)`)
	p := mustParse(t, examples.ReplaceAllString(string(Starter()), "$1$2"))
	if len(p.Limits) != 5 || len(p.Exemptions) != 1 || p.Baseline.implied || len(p.Warnings) > 0 {
		t.Fatalf("got %d limits, %d exemptions and warnings %q", len(p.Limits), len(p.Exemptions), p.Warnings)
	}
}
