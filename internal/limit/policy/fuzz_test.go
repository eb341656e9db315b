package policy

import (
	"errors"
	"strings"
	"testing"
	"time"
	"unicode"
	"unicode/utf8"

	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/amount"
)

const everyKey = `
version: 1
owner: o
ipv6_prefix: 56
trusted_proxies: [10.0.0.0/8]
units: {usd: {decimals: 6}}
attributes: {key: {header: K, secret: true}, user: {jwt: sub}, team: {header: T, from: proxy}, login: {form: u, lowercase: true}}
jwt: {secret_env: S, issuer: i, audience: a}
lookup: {table: t, by: key, unknown: allow}
limits:
  - &a {name: a, match: {path: "/a/{id}/*", method: [GET, PUT]}, except: {ip: 10.0.0.0/8}, per: [tenant, id], rate: 60/min, burst: 9, overrides: [{match: {plan: pro}, rate: 1k/min}]}
  - {<<: *a, name: b, accuracy: leased, max_error: 5%, emergency_rate: 1/s, if_missing: skip}
  - {name: c, per: ip, concurrency: 3, hold: 1h30m, on_store_failure: closed, not_before: 2020-01-01, expires: 2030-01-15T00:00:00Z}
  - {name: d, per: login, rate: 5/15min, algorithm: sliding_log, count_if: {status: [401, 5xx]}, shadow: true}
  - {name: e, unit: usd, rate: 0.5/month, timezone: Asia/Shanghai, regions: {mode: split, shares: {eu: 60%, us: 40%}}}
  - {name: f, match: {host: "*.test"}, rate: 1000/s, guarantee: {per: [tenant], rates: {acme: 200/s}}, reserve: [{match: {plan: paid}, share: 30%}]}
  - {name: g, match: {path: /g}, rate: 0.2/s, algorithm: leaky_bucket, max_wait: 9s, regions: {mode: home, home: eu}}
exemptions: [{name: x, match: {tenant: acme}, limits: [a], reason: r, expires: 2030-01-15}]
baseline: {per: [ip], rate: 100/s, algorithm: sliding_window}
`

func FuzzPolicy(f *testing.F) {
	for line := range strings.Lines(everyKey) {
		if limit, ok := strings.CutPrefix(line, "  - "); ok {
			f.Add("limits: " + limit)
		}
	}
	f.Add(everyKey)
	f.Add(`{"limits": [{"name": "\ud83d\ude00", "rate": "60 / Minute"}]}`)
	f.Fuzz(func(t *testing.T, source string) {
		p, err := Parse([]byte(source))
		if err != nil {
			if problems, _ := errors.AsType[yamlfile.Problems](err); len(problems) == 0 || problems[0].Line < 1 || problems[0].Suggestion == "" {
				t.Fatalf("a fault has no line or no suggestion: %#v", err)
			}
			return
		}
		again, _ := Parse([]byte(source))
		if changes := Diff(p, again); len(changes) > 0 || len(p.Summaries(time.Unix(0, 0))) < len(p.Limits) {
			t.Fatalf("it differs from itself, or lacks a summary: %v", changes)
		}
		for _, l := range p.AllLimits() {
			var e Evaluation
			_ = p.Evaluate(&e, p.Sample(l, true, func(string) int { return 7 }), []amount.Cost{{Unit: l.Unit}}, 0)
			for _, a := range e.Applied {
				if emergency := a.Limit.EmergencyRule(a.Rule(), 7); !a.Rule().IsValid() || !emergency.IsValid() || p.DescribeKey(a.Limit, a.Key) == "" {
					t.Fatalf("%s has the rules %+v and %+v", a.Limit.Name, a.Rule(), emergency)
				}
			}
		}
	})
}

func everyKeyPolicy(f *testing.F) *Policy {
	p, err := Parse([]byte(everyKey))
	if err != nil {
		f.Fatal(err)
	}
	return p
}

func FuzzAttributes(f *testing.F) {
	p := everyKeyPolicy(f)
	f.Add("/a/%37/./x//y/..;z?q", "[::ffff:192.0.2.1]:80", "Ann")
	f.Add(`http://h/A\7%2Fx`, "2001:db8::1%eth0", "\xff")
	f.Fuzz(func(t *testing.T, path, ip, text string) {
		normal := string(appendNormalPath(nil, path))
		if again := string(appendNormalPath(nil, normal)); again != normal || path != "" && isNormalPath(path) && normal != path {
			t.Fatalf("%q became %q, and then %q", path, normal, again)
		}
		e := Evaluation{LoosePath: true}
		if p.Evaluate(&e, []string{"path", path, "ip", ip, "method", "get", "login", text, "tenant", text, "host", text, "key", text}, nil, 0) != nil {
			return
		}
		for _, a := range e.Applied {
			if key := p.DescribeKey(a.Limit, a.Key); !utf8.ValidString(key) || strings.ContainsFunc(key, unicode.IsControl) {
				t.Fatalf("a key is shown as %q", key)
			}
		}
	})
}

func FuzzRows(f *testing.F) {
	p := everyKeyPolicy(f)
	f.Add("key,tenant,plan,rate:a,burst:a,concurrency:c\nk,acme,pro,90/min,5,2\n\"l\",b,,,,\n")
	f.Add("\ufeffCustomers\r\n\r\nKey;Tenant\r\nk;acme\r\n;\r\n")
	f.Fuzz(func(t *testing.T, csv string) {
		rows, err := p.Lookup.ParseRows([]byte(csv))
		table := Table{}
		for _, row := range rows {
			table[row.Key] = row.Cells
		}
		if unused := p.Lookup.SetTable(table); err == nil && (len(unused) > 0 || p.Lookup.Len() != len(rows)) {
			t.Fatalf("%d rows were taken, and a node has %d: %v", len(rows), p.Lookup.Len(), unused)
		}
	})
}
