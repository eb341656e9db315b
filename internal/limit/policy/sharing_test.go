package policy

import (
	"strings"
	"testing"
	"time"
)

func TestFaultySharing(t *testing.T) {
	const acme = "guarantee: {per: tenant, rates: {acme: 2/s}}"
	for keys, want := range map[string]string{
		"on_store_failure: open, emergency_rate: 1/s":                               "no meaning for a limit that fails open",
		"emergency_rate: 5":                                                         "write N/period",
		"max_error: 5%":                                                             "add accuracy: leased",
		"accuracy: lease, max_error: 5%":                                            `did you mean "leased"`,
		"accuracy: leased, max_error: 0.05":                                         "like 5%",
		"accuracy: leased, max_error: 120%":                                         "not a percentage",
		"accuracy: leased, algorithm: fixed_window":                                 "cannot be leased",
		"accuracy: leased, regions: {mode: home, home: eu}":                         "cannot be leased",
		"accuracy: leased, " + acme:                                                 "one exact token bucket",
		"algorithm: sliding_log, " + acme:                                           "one exact token bucket",
		"guarantee: {per: tenant}":                                                  "needs per and rates",
		"guarantee: {per: tenant, rates: {a: 6/s, b: 5/s}}":                         "more than the limit",
		"guarantee: {per: tenant, rates: {a: 1/h}}":                                 "less than one request",
		"guarantee: {per: tenant, rates: {'a*': 2/s}}":                              "one whole value",
		"guarantee: {per: team, rates: {a: 2/s}}":                                   "another's guarantee",
		"reserve: [{match: {team: a}, share: 30%}]":                                 "to use a reserve",
		"reserve: [{match: {plan: a}, share: 0.3}]":                                 "like 30%",
		"reserve: [{share: 30%}]":                                                   "needs a match",
		"regions: {mode: split}":                                                    "go together",
		"regions: {home: eu}":                                                       "go together",
		"regions: {mode: home, home: 'e u'}":                                        "region's name",
		"regions: {mode: split, shares: {eu: 60%, us: 50%}}":                        "add up to 110%",
		"regions: {mode: split, shares: {eu: 99%, us: 1%}}":                         "us could admit nothing",
		"algorithm: sliding_log, regions: {mode: split, shares: {eu: 100%}}":        "cannot be split",
		"reserve: [{match: {plan: a}, share: 60%}, {match: {plan: b}, share: 60%}]": "more than 100%",
	} {
		problems := problemsOf(t, "attributes: {team: {header: X-Team}}\nlimits:\n  - {name: x, rate: 10/s, "+keys+"}\n")
		if len(problems) != 1 || problems[0].Line != 3 || !strings.Contains(problems.Error(), want) {
			t.Errorf("%s: got %q, want one fault on line 3 with %q", keys, problems, want)
		}
	}
}

func TestSharingInWords(t *testing.T) {
	for keys, want := range map[string]string{
		"emergency_rate: 20/s":              "each node admits 20 every",
		"emergency_rate: 2000/s":            "each node admits the limit's whole rate",
		"accuracy: leased":                  "up to 25 more",
		"accuracy: leased, max_error: 40":   "up to 40 more",
		"accuracy: leased, max_error: 2.5%": "up to 12 more",
		"guarantee: {per: [tenant, app], rates: {acme: {web: 12000/min}}}": "acme/web is guaranteed 100 at once",
		"guarantee: {per: tenant, rates: {acme: 200/s, globex: 100/s}}":    "has 350 at once, then 700 every",
		"reserve: {match: {plan: paid}, share: 30%}":                       "must leave 150",
		"regions: {mode: split, shares: {us: 66.6%, eu: 33.3%}}":           "eu 33.3%, us 66.6%",
	} {
		notes := mustParse(t, "limits: [{name: x, rate: 1000/s, burst: 500, "+keys+"}]").Summaries(time.Now())[0].Notes
		if !strings.Contains(strings.Join(notes, "\n"), want) {
			t.Errorf("%s: got %q, want %q", keys, notes, want)
		}
	}
}
