package policy

import (
	"fmt"
	"strings"
	"testing"
)

func TestOnlyKnownChangesWeakenNothing(t *testing.T) {
	const (
		none      = "limits: []"
		needsUser = "per: user, if_missing: deny, "
		denyAll   = "baseline: {rate: 0/s}, "
		lifted    = "exemptions: {name: x, match: {a: b}}, "
	)
	rate := oneLimit("rate: 9/s")
	ban := func(whom, rate string) string {
		return oneLimit("rate: " + rate + ", overrides: {match: {user: " + whom + "}, rate: 0/s}")
	}
	for _, c := range [][3]string{
		{rate, oneLimit("rate: 900/h, per: user, on_store_failure: open"), ""},
		{rate, none, ""},
		{none, oneLimit("rate: 0/s"), ""},
		{rate, lifted + rate, ""},
		{rate, "ipv6_prefix: 48, " + rate, ""},
		{oneLimit(needsUser + "rate: 1/s"), oneLimit(needsUser + "rate: 9/s, burst: 50, owner: me"), ""},
		{oneLimit("rate: 0/s, shadow: true"), none, ""},
		{ban("eve", "1/s"), ban("eve", "9/s"), ""},
		{lifted + oneLimit("rate: 0/s"), oneLimit("rate: 0/s"), ""},
		{"lookup: {table: t, by: k}, " + rate, "lookup: {table: t, by: k, unknown: deny}, " + none, ""},
		{denyAll + rate, denyAll + oneLimit("rate: 90/s"), ""},
		{denyAll + rate, denyAll + none, ""},

		{"lookup: {table: t, by: k, unknown: deny}, " + none, "lookup: {table: t, by: k}, " + none, "lookup changes"},
		{"lookup: {table: t, by: k, unknown: deny}, " + none, "lookup: {table: u, by: k, unknown: deny}, " + none, "lookup changes"},
		{"lookup: {table: t, by: k, unknown: deny}, " + none, none, "lookup changes"},
		{"jwt: {secret_env: NEW}, " + none, "jwt: {secret_env: LEAKED}, " + none, "jwt changes"},
		{"attributes: {a: {header: A, secret: true}}, " + none, "attributes: {a: {header: A}}, " + none, "attribute a changes"},
		{none, "trusted_proxies: [10.0.0.0/8], " + none, "trusted_proxies changes"},
		{oneLimit(needsUser + "rate: 9/s"), oneLimit("per: user, rate: 9/s"), "limit a"},
		{oneLimit(needsUser + "rate: 9/s"), oneLimit(needsUser + "rate: 9/s, except: {path: /x}"), "limit a"},
		{oneLimit(needsUser + "rate: 9/s"), oneLimit(needsUser + "rate: 9/s, shadow: true"), "limit a"},
		{oneLimit(needsUser + "rate: 9/s"), none, "is removed"},
		{oneLimit("rate: 0/s"), rate, "limit a"},
		{oneLimit("concurrency: 0"), oneLimit("concurrency: 1"), "limit a"},
		{oneLimit("rate: 0/s"), oneLimit("rate: 0/s, expires: 2020-01-01"), "limit a"},
		{oneLimit("rate: 0/s"), oneLimit("rate: 0/s, overrides: {match: {a: b}, rate: 1/s}"), "limit a"},
		{oneLimit("rate: 0/s"), lifted + oneLimit("rate: 0/s"), "exemption x"},
		{ban("eve", "9/s"), ban("mallory", "9/s"), "limit a"},
		{oneLimit("rate: 9/s, guarantee: {per: t, rates: {x: 9/s}}"), oneLimit("rate: 18/s, guarantee: {per: t, rates: {x: 9/s}}"), "limit a"},
		{denyAll + none, denyAll + rate, "from the baseline"},
		{denyAll + oneLimit("rate: 9/s, match: {a: b}"), denyAll + rate, "from the baseline"},
		{denyAll + rate, rate, "limit baseline"},
		{"lookup: {table: bans, by: k}, " + rate, "lookup: {table: bans, by: k}, " + none, "is removed"},
		{"lookup: {table: bans, by: k}, " + rate, "lookup: {table: bans, by: k}, " + oneLimit("concurrency: 9"), "limit a"},
	} {
		var both [2]*Policy
		for i := range both {
			var err error
			both[i], err = Parse([]byte("{" + c[i] + "}"))
			if err != nil {
				t.Fatal(c[i], err)
			}
		}
		got := Weakenings(both[0], both[1], func(limit string) bool { return limit == "a" && both[0].Lookup.Table == "bans" })
		if (got == nil) != (c[2] == "") || !strings.Contains(fmt.Sprint(got), c[2]) {
			t.Errorf("%s to %s: got %q, want %q", c[0], c[1], got, c[2])
		}
	}
}
