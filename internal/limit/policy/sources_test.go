package policy

import (
	"fmt"
	"strings"
	"testing"
	"time"
)

func TestAClientCannotChooseItsQuota(t *testing.T) {
	const rules = "trusted_proxies: 10.0.0.0/8\nattributes: {plan: %s}\n"
	for _, use := range []string{
		"limits: [{name: a, rate: 1/s, overrides: [{match: {plan: pro}, rate: 9/s}]}]",
		"limits: []\nexemptions: [{name: a, match: {plan: pro}}]",
		"limits: []\nlookup: {by: plan, file: rows.csv}",
	} {
		for _, source := range []string{"{header: X-Plan}", "{query: plan}", "{cookie: plan}", "{form: plan}", "{json: plan}"} {
			if got := problemsOf(t, fmt.Sprintf(rules, source)+use).Error(); !strings.Contains(got, "plan is supplied by the client") {
				t.Errorf("%s in %s: got %s", source, use, got)
			}
		}
		for _, source := range []string{"{header: X-Plan, from: proxy}", "{header: X-Plan, secret: true}", "{jwt: plan}"} {
			mustParse(t, fmt.Sprintf(rules, source)+use)
		}
	}
	for keys, want := range map[string]string{
		"attributes: {priority: {header: X}}":                                                "could choose a priority",
		"attributes: {ip: {header: X-Real-IP}}":                                              "is built in",
		"attributes: {a: {query: a, from: proxy}}":                                           "needs a header",
		"attributes: {a: {query: a, header: b}}":                                             "a second source",
		"attributes: {plan: {jwt: plan}}\nexemptions: [{name: a, match: {path: '/{plan}'}}]": "could then choose that attribute",
		"jwt: {jwks: a.json, key: b.pem}":                                                    "exactly one source",
		"trusted_proxies: [localhost]":                                                       "not an address",
		"attributes: {k: {secret: true}}\nexemptions: [{name: a, match: {k: 'sk-*'}}]":       "a part of it cannot be matched",
	} {
		if got := problemsOf(t, "limits: []\n"+keys).Error(); !strings.Contains(got, want) {
			t.Errorf("%s: got %s", keys, got)
		}
	}
}

const (
	lookupPolicy = `
attributes: {api_key: {header: X-API-Key, secret: true}}
lookup: {by: api_key, file: rows.csv, unknown: deny}
limits: [{name: chat, per: tenant, rate: 5/s, overrides: [{match: {plan: pro}, rate: 50/s}]}]`
	// The digest of "secret".
	digest = "sha256:2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b"
	table  = "api_key,tenant,plan,rate:chat\nk1,acme,pro,\n" + digest + ",globex,pro,7/s\nk3,é,,\n"
)

func TestLookup(t *testing.T) {
	p := mustParse(t, lookupPolicy)
	for _, text := range []string{
		table, strings.ReplaceAll(table, "\n", "\r"), "\ufeff" + strings.ReplaceAll(table, "\n", "\r\n"), "Customers\n\n" + strings.ReplaceAll(table, ",", " ; ") + ";;;\n",
		strings.Replace(table, "api_key,tenant", "API Key,Tenant", 1),
	} {
		if err := p.Lookup.SetRows([]byte(text)); err != nil {
			t.Fatal(err)
		}
		for key, want := range map[string]string{"k1": "chat[tenant=acme]50", "secret": "chat[tenant=globex]7", "k3": "chat[tenant=é]5", digest: "", "": ""} {
			if got := applied(t, p, 0, "api_key", key, "plan", "pro", "tenant", "forged"); got != want {
				t.Errorf("%s in %q: got %q, want %q", key, text, got, want)
			}
		}
	}
	for text, want := range map[string]string{
		"":                              `no header with the column "api_key"`,
		table + "k1,x,,\n":              "line 5: its api_key is also on line 2",
		table + "k4,x\n":                "line 5: it has 2 cells",
		table + ",x,,\n":                "line 5: its api_key is empty",
		table + "k4,x,,fast\n":          `line 5: for limit "chat", rate: "fast" is not a rate`,
		table + "k4,\"x,,\n":            "line 5: extraneous or missing",
		table + "k4,\xe9,,\n":           "not UTF-8",
		"api_key,rate:cht\n":            `did you mean "chat"?`,
		"api_key,ip\n":                  "built-in",
		"api_key,concurrency:chat\nk,3": "has no meaning",
	} {
		if err := p.Lookup.SetRows([]byte(text)); err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "k1") || p.Lookup.Len() != 3 {
			t.Errorf("%q: got %v and %d rows, want %q", text, err, p.Lookup.Len(), want)
		}
	}
}

func TestSecretsAreHashedBeforeAnyUse(t *testing.T) {
	p := mustParse(t, "attributes: {k: {secret: true, lowercase: true}}\nlimits: [{name: a, per: k, rate: 1/s, overrides: [{match: {k: Secret}, rate: 2/s}]}]")
	if got := applied(t, p, 0, "k", "SECRET"); got != "a[k="+digest+"]2" {
		t.Errorf("got %s", got)
	}
	if words := fmt.Sprint(p.Summaries(time.Now())); strings.Contains(strings.ToLower(words), "secret") {
		t.Errorf("got %s", words)
	}
}

func TestEveryReadingOfAnEndUsersPathIsLimited(t *testing.T) {
	p := mustParse(t, `
baseline: none
limits:
  - {name: chat, match: {path: /api/chat}, rate: 1/s}
  - {name: export, match: {path: "/r/{id}/export"}, per: id, rate: 1/s}
  - {name: user, match: {path: "/r/getUser/{userID}"}, rate: 1/s}
  - {name: tier, match: {path: /r/v/*}, rate: 2/h, algorithm: fixed_window, overrides: [{match: {path: /r/v/cheap/*}, rate: 9/h}]}
  - {name: rest, except: {path: [/Open/*, /api/chat, /r/*]}, rate: 1/s}`)
	for path, want := range map[string]string{
		"/api/chat": "chat", "/API/Chat": "rest chat", "/api%2fchat": "rest chat", `/api\chat`: "rest chat", "/api;a/chat;b": "rest chat",
		"/r/a%2Fb/export": "export", "/Open/x": "", "/Open/..%2Fapi/chat": "chat", "/Open/..;/x": "rest",
		"/r/a;1/export": "export export", "/r/A/export": "export", "/r/getuser/1": "user", "/R/GETUSER/1": "rest user", "/r/getUser/1": "user",
		"/r/v/cheap/a": "tier9", "/r/v/cheap/..%2Fdear": "tier2", "/r/v/x/%2e%2e/%2e%2e/y": "tier2",
	} {
		e := Evaluation{LoosePath: true}
		if err := p.Evaluate(&e, []string{"path", path}, nil, 0); err != nil {
			t.Fatal(err)
		}
		var names []string
		for _, a := range e.Applied {
			names = append(names, strings.TrimSuffix(fmt.Sprint(a.Limit.Name, a.Quota.Rule.Limit), "1"))
		}
		if got := strings.Join(names, " "); got != want {
			t.Errorf("%s meets %q, want %q", path, got, want)
		}
	}
}

func TestLimitsThatAProxyCannotServeAreNamed(t *testing.T) {
	for keys, want := range map[string]string{
		"concurrency: 1": "take no permit", "rate: 1/s, count_if: {status: 401}": "every request counts", "rate: 1/s, unit: tokens": "no cost in tokens",
		"rate: 1/s, per: login": "gets no body", "rate: 1/s, per: tenant": "never has tenant", "rate: 1/s, algorithm: leaky_bucket": "its delay", "rate: 1/s, per: ip": "[]",
	} {
		p := mustParse(t, "attributes: {login: {form: user}}\nlimits: [{name: a, "+keys+"}]")
		if got := fmt.Sprint(p.FrontendGaps(p.Limits[0])); !strings.Contains(got, want) {
			t.Errorf("%s: got %s", keys, got)
		}
	}
}
