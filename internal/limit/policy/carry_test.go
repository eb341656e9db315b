package policy

import (
	"fmt"
	"strings"
	"testing"
)

func TestDiffSaysWhichBudgetsStartAfresh(t *testing.T) {
	budget := func(settings, keys string) string { return settings + oneLimit("per: tenant, "+keys) }
	const month, split = "rate: 9/month", ", regions: {mode: split, shares: {eu: 50%, us: 50%}}"
	plain := budget("", month)
	for _, c := range []struct{ old, next, text, why string }{
		{budget("units: {usd: {decimals: 2}},", month+", unit: usd"), budget("units: {usd: {decimals: 6}},", month+", unit: usd"), "counters kept", ""},
		{plain, budget("", month+", timezone: Asia/Tokyo"), "counters kept", ""},
		{budget("", "rate: 9/day"), budget("", "rate: 9/day, algorithm: sliding_log"), "counters kept", ""},
		{budget("", "rate: 9/day"), plain, "counters kept", ""},
		{budget("", month+split), budget("", "rate: 8/month"+split), "counters kept", ""},
		{plain, "limits: []", "removed", ""},
		{plain, "limits: [{name: b, per: user, rate: 9/min}]", "removed", ""},
		{plain, "limits: [{name: b, per: user, rate: 9/month}]", "removed", "b is added"},
		{budget("", "rate: 9/h"), oneLimit("rate: 9/h"), "counters start afresh", ""},
		{budget("", "rate: 0/month"), oneLimit("rate: 0/month"), "counters start afresh", ""},
		{budget("", month+", if_missing: deny"), budget("ipv6_prefix: 48,", month+", if_missing: deny"), "64 to 48", ""},
		{plain, budget("attributes: {user: {lowercase: true}},", month), "lowercase", ""},
		{budget("lookup: {table: t, by: k},", month), budget("lookup: {table: t, by: k, unknown: deny},", month), "denying", ""},
		{budget("jwt: {secret_env: A},", month), budget("jwt: {secret_env: B},", month), "secret_env B", ""},

		{plain, budget("", "rate: 9/day"), "counters start afresh", "its period gets shorter"},
		{plain, budget("", "rate: 9/30day, algorithm: token_bucket"), "counters start afresh", "it becomes a token_bucket"},
		{plain, oneLimit(month), "counters start afresh", "its per changes"},
		{plain, budget("", month+", unit: tokens"), "counters start afresh", "its unit changes"},
		{plain, budget("", month+", regions: {mode: home, home: eu}"), "counters start afresh", "its home region changes"},
		{budget("", month+split), budget("", month+", timezone: Asia/Tokyo"+split), "counters start afresh", "it is split between regions"},
		{plain, "limits: [{name: b, per: tenant, rate: 9/month}]", "under another name its counters start afresh", "b is added"},
		{budget("", "rate: 0/month, overrides: {match: {plan: pro}, rate: 9/month}"), oneLimit("rate: 0/month"), "counters start afresh", "its per changes"},
		{budget("lookup: {table: t, by: k},", "rate: 0/month"), "lookup: {table: t, by: k}," + oneLimit("rate: 0/month"), "counters start afresh", "its per changes"},
		{plain, budget("attributes: {tenant: {secret: true}},", month), "a: tenant changes whether it is secret, counters start afresh", "secret"},
		{plain, budget("attributes: {tenant: {lowercase: true}},", month), "afresh for values of tenant with a capital letter", "lowercase"},
		{budget("attributes: {tenant: {header: A}},", month), budget("attributes: {tenant: {header: B}},", month), "afresh for callers whose tenant", "another source"},
		{plain, budget("", month+`, match: {path: "/{tenant}"}`), "afresh for callers whose tenant", "another source"},
		{budget("lookup: {table: t, by: k},", month), budget("lookup: {table: u, by: k},", month), "afresh for callers whose tenant", "the lookup"},
		{plain, budget("ipv6_prefix: 48,", month), "afresh for IPv6 callers", "ipv6_prefix"},
		{plain, budget("trusted_proxies: [10.0.0.0/8],", month), "afresh for callers behind a proxy", "trusted_proxies"},
	} {
		old, next := compiled(t, c.old, Extras{}), compiled(t, c.next, Extras{})
		changes, budgets := Diff(old, next), BudgetResets(old, next)
		var flagged string
		for _, change := range changes {
			flagged += change.Budget
		}
		isRight := flagged == "" && budgets == nil
		if c.why != "" {
			isRight = flagged == "a" && len(budgets) == 1 && budgets[0].Limit == "a" && strings.Contains(budgets[0].Why, c.why)
		}
		if !isRight || !strings.Contains(fmt.Sprint(changes), c.text) {
			t.Errorf("%s to %s: got %v and %v, want %q and %q", c.old, c.next, changes, budgets, c.text, c.why)
		}
	}
}
