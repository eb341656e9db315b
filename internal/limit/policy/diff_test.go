package policy

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"testing"
	"time"
)

func compiled(t *testing.T, source string, extras Extras) *Policy {
	t.Helper()
	p, err := Document{Source: "{baseline: none, " + source + "}"}.Compile(extras)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

func oneLimit(keys string) string { return "limits: [{name: a, " + keys + "}]" }

func TestDiffSpeaksOfLimits(t *testing.T) {
	many := "1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12"
	for _, c := range [][3]string{
		{"rate: 60/min", "rate: 30/min", "60/min to 30/min, counters kept"},
		{"rate: 60/min, per: [a, b], match: {m: [x, y], n: z}", "rate: 60 per minute, burst: 60, per: [b, a], match: {n: z, m: [y, x]}", ""},
		{"rate: 5/15min, burst: 2", "rate: 5/15min", "burst 2 to the default, counters kept"},
		{"rate: 9/s, algorithm: leaky_bucket", "rate: 9/s, algorithm: leaky_bucket, burst: 50", "burst the default to 50, counters kept"},
		{"rate: 9/day", "rate: 9/week", "9/day to 9/week, counters kept"},
		{"rate: 9/day", "rate: 9/24h", "9/day to 9/24h, counters kept"},
		{"rate: 9/month", "rate: 9/month, timezone: Asia/Shanghai", "timezone UTC to Asia/Shanghai, counters kept"},
		{"rate: 9/s", "rate: 9/s, per: user", "per none to [user], counters start afresh"},
		{"rate: 9/s, shadow: true", "rate: 9/s, owner: me", "shadow on to off, owner none to me, counters kept"},
		{"concurrency: 3", "concurrency: 2", "(3 at a time) to (2 at a time), counters kept"},
		{"rate: 1/s, match: {n: [" + many + "]}", "rate: 1/s, match: {n: [" + strings.Replace(many, "5", "55", 1) + "]}", "match (… 3 or 4 or 5 or 6 or 7 …) to (… 3 or 4 or 55 or 6 or 7 …), counters kept"},
	} {
		var got string
		for _, change := range Diff(compiled(t, oneLimit(c[0]), Extras{}), compiled(t, oneLimit(c[1]), Extras{})) {
			got += change.Text
		}
		if got != c[2] {
			t.Errorf("%s to %s: got %q, want %q", c[0], c[1], got, c[2])
		}
	}
}

// An approver reads the diff, so no key may change without a line in it.
func TestEveryKeyShowsInADiff(t *testing.T) {
	const bucket = "rate: 100/s, "
	keys := map[string][2]string{
		"match": {bucket + "match: {a: b}", bucket + "match: {a: c}"}, "except": {bucket, bucket + "except: {a: b}"}, "owner": {bucket, bucket + "owner: x"},
		"description": {bucket, bucket + "description: x"}, "per": {bucket, bucket + "per: a"}, "if_missing": {bucket, bucket + "if_missing: deny"},
		"rate": {bucket, "rate: 100/1500ms"}, "algorithm": {bucket, bucket + "algorithm: fixed_window"}, "burst": {bucket, bucket + "burst: 7"},
		"max_wait": {bucket + "algorithm: leaky_bucket", bucket + "algorithm: leaky_bucket, max_wait: 2s"}, "timezone": {"rate: 1/day", "rate: 1/day, timezone: Asia/Tokyo"},
		"concurrency": {"concurrency: 1", "concurrency: 2"}, "hold": {"concurrency: 1", "concurrency: 1, hold: 5s"}, "unit": {bucket, bucket + "unit: tokens"},
		"count_if": {bucket, bucket + "count_if: {status: 401}"}, "shadow": {bucket, bucket + "shadow: true"},
		"overrides":  {bucket + "overrides: {match: {a: b}, burst: 5}", bucket + "overrides: {match: {a: b}, burst: 6}"},
		"not_before": {bucket, bucket + "not_before: 2030-01-01"}, "expires": {bucket + "expires: 2030-01-02", bucket + "expires: 2030-01-01"},
		"on_store_failure": {bucket, bucket + "on_store_failure: open"}, "emergency_rate": {bucket, bucket + "emergency_rate: 1/s"},
		"accuracy": {bucket, bucket + "accuracy: leased"}, "max_error": {bucket + "accuracy: leased, max_error: 5", bucket + "accuracy: leased, max_error: 6"},
		"guarantee": {bucket + "guarantee: {per: a, rates: {x: 5/s}}", bucket + "guarantee: {per: b, rates: {x: 5/s}}"},
		"reserve":   {bucket, bucket + "reserve: {match: {a: b}, share: 5%}"}, "regions": {bucket, bucket + "regions: {mode: split, shares: {eu: 100%}}"},
	}
	var pairs [][2]string
	for _, key := range append(countingKeys(), "match", "except") {
		pairs = append(pairs, [2]string{oneLimit(keys[key][0]), oneLimit(keys[key][1])})
	}
	for _, c := range [][2]string{
		{"", "ipv6_prefix: 48,"}, {"", "attributes: {a: {from: caller}},"}, {"", "trusted_proxies: [10.0.0.0/8],"}, {"", "units: {requests: {decimals: 1}},"},
		{"attributes: {a: {header: A}},", "attributes: {a: {header: A, secret: true}},"}, {"attributes: {a: {header: A}},", "attributes: {a: {query: A}},"},
		{"jwt: {secret_env: A},", "jwt: {secret_env: A, issuer: i},"}, {"lookup: {table: t, by: k},", "lookup: {table: t, by: k, unknown: deny},"},
		{"exemptions: {name: x, match: {a: b}},", "exemptions: {name: x, match: {a: b}, limits: a},"},
	} {
		pairs = append(pairs, [2]string{c[0] + oneLimit(bucket), c[1] + oneLimit(bucket)})
	}
	for _, pair := range pairs {
		if changes := Diff(compiled(t, pair[0], Extras{}), compiled(t, pair[1], Extras{})); len(changes) != 1 {
			t.Errorf("%v: got %v", pair, changes)
		}
	}
}

func TestCanaryNeedsCountersOnOneSide(t *testing.T) {
	const old = "limits: [{name: a, per: tenant, rate: 9/s}, {name: b, rate: 99/s}]"
	for _, c := range [][3]string{
		{"rate: 9/s", "rate: 5/s", "<nil>"},
		{"99/s}", "99/s}, {name: c, rate: 1/s}", "<nil>"},
		{"99/s", "99/s, owner: x", "<nil>"},
		{"99/s", "50/s", "the rate of b changes"},
		{"99/s", "99/s, burst: 5", "the rate of b changes"},
		{"99/s", "99/s, overrides: {match: {plan: x}, rate: 1/s}", "the rate of b changes"},
		{"per: tenant, rate: 9/s", "per: user, rate: 5/s", "the rate of a changes"},
		{"per: tenant", `per: tenant, match: {path: "/{tenant}"}`, "segment of the path"},
		{"per: tenant", "per: tenant, regions: {mode: home, home: eu}", "changes its regions"},
		{"limits:", "attributes: {tenant: {lowercase: true}}, limits:", "differ in attributes"},
	} {
		err := CheckCanary(compiled(t, old, Extras{}), compiled(t, strings.Replace(old, c[0], c[1], 1), Extras{}), "tenant")
		if !strings.Contains(fmt.Sprint(err), c[2]) {
			t.Errorf("%s: got %v, want %s", c[1], err, c[2])
		}
	}
}

func applies(t *testing.T, p *Policy, now time.Time, attributes ...string) (rates []string) {
	t.Helper()
	var e Evaluation
	if err := p.Evaluate(&e, attributes, nil, now.UnixMicro()); err != nil {
		t.Fatal(err)
	}
	for _, a := range e.Applied {
		rates = append(rates, a.Quota.Rate.String())
	}
	return rates
}

func TestGrantsHoldUnderAnyVersionThatKeepsThemSafe(t *testing.T) {
	now := time.Now()
	extras := Extras{Grants: []Grant{{Name: "1", Match: map[string][]string{"team": {"x"}}, Limits: []string{"a", "gone"}, Expires: now.Add(time.Hour)}}}
	p, unsafe := compiled(t, oneLimit("rate: 1/s"), extras), compiled(t, "attributes: {team: {header: T}}, "+oneLimit("rate: 1/s"), extras)
	got := fmt.Sprint(applies(t, p, now, "team", "x"), applies(t, p, now, "team", "y"), applies(t, p, now.Add(time.Hour), "team", "x"), applies(t, unsafe, now, "team", "x"))
	if got != "[] [1/s] [1/s] [1/s]" || len(p.Voided) != 1 {
		t.Errorf("got %s, %v", got, p.Voided)
	}
}

func TestPatchedTableIsTheWholeOne(t *testing.T) {
	source := "lookup: {table: t, by: key}, " + oneLimit("rate: 5/day, overrides: {match: {plan: pro}, rate: 7/day}")
	patched, whole, table, random := compiled(t, source, Extras{}), compiled(t, source, Extras{}), Table{}, rand.New(rand.NewPCG(1, 1))
	for range 300 {
		key := fmt.Sprint(random.IntN(4))
		table[key] = []map[string]string{nil, {}, {"plan": "pro"}, {"rate:a": "9/day"}}[random.IntN(4)]
		if table[key] == nil {
			delete(table, key)
		}
		patched.Lookup.PatchTable(table, []string{key})
		whole.Lookup.SetTable(table)
		for n := range 5 {
			got, want := applies(t, patched, time.Now(), "key", fmt.Sprint(n), "plan", "pro"), applies(t, whole, time.Now(), "key", fmt.Sprint(n), "plan", "pro")
			if got[0] != want[0] || patched.Lookup.Len() != len(table) {
				t.Fatalf("key %d of %v: got %v, want %v", n, table, got, want)
			}
		}
	}
}

func TestTableRowsNeverBlockAVersion(t *testing.T) {
	p := compiled(t, "lookup: {table: t, by: key}, "+oneLimit("rate: 5/day, overrides: {match: {plan: pro}, rate: 7/day}"), Extras{})
	unused := p.Lookup.SetTable(map[string]map[string]string{
		"own": {"rate:a": "9/day", "rate:gone": "1/s"}, "bad": {"rate:a": "9/s", "plan": "pro"}, "also bad": {"rate:a": "9/s"}, "bare": {},
	})
	var got []string
	for _, key := range []string{"own", "bad", "also bad", "bare"} {
		got = append(got, applies(t, p, time.Now(), "key", key)...)
	}
	if fmt.Sprint(got, len(unused), p.Lookup.Len()) != "[9/day 7/day 5/day 5/day] 2 4" {
		t.Errorf("got %v, %q", got, unused)
	}
}
