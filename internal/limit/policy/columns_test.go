package policy

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// withRows loads a policy whose lookup by api_key has that file.
func withRows(t *testing.T, source, rows string) (*Policy, error) {
	t.Helper()
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "rows.csv"), []byte(rows), 0o600); err != nil {
		t.Fatal(err)
	}
	return ParseIn(dir, []byte("lookup: {by: api_key, file: rows.csv}\n"+source))
}

func namesBoth(err error, column, attribute string) bool {
	return err != nil && strings.Contains(err.Error(), fmt.Sprintf("column %q", column)) && strings.Contains(err.Error(), fmt.Sprintf("goes by %q", attribute))
}

const byTenant = "limits: [{name: api, per: tenant, rate: 1/s}]"

func TestAColumnThatIsMeantForAnAttributeIsAnError(t *testing.T) {
	for _, column := range []string{"tenant_id", "Tenant ID", "tenantId", "tenant-name", "id_tenant", "tenants", "tennant", "tenatn", "tenant_uuid"} {
		if _, err := withRows(t, byTenant, "api_key,"+column+"\nk1,acme\n"); !namesBoth(err, column, "tenant") {
			t.Errorf("%s: got %v", column, err)
		}
	}
	for _, c := range []struct{ source, column, attribute string }{
		{"limits: [{name: a, per: org_id, rate: 1/s}]", "org", "org_id"},
		{"limits: [{name: a, match: {plan: free}, rate: 1/s}]", "plan_name", "plan"},
		{"limits: [{name: a, rate: 1/s, overrides: [{match: {plan: pro}, rate: 2/s}]}]", "plan_id", "plan"},
		{"limits: [{name: a, rate: 9/s, guarantee: {per: tenant, rates: {acme: 3/s}}}]", "tenant_id", "tenant"},
		{"attributes: {tenant: {lowercase: true}}\n" + byTenant, "tenant_id", "tenant"},
	} {
		if _, err := withRows(t, c.source, "api_key,"+c.column+"\nk1,x\n"); !namesBoth(err, c.column, c.attribute) {
			t.Errorf("%s: got %v", c.source, err)
		}
	}
}

func TestOtherColumnsAreNoError(t *testing.T) {
	for _, c := range []struct{ source, columns, warning string }{
		{byTenant, "tenant,tenant_id", ""},
		{byTenant, "tenant_since,notes", ""},
		{"attributes: {tenant: {header: X-Tenant}}\n" + byTenant, "tenant_id,notes", ""},
		{"attributes: {tenant: {from: caller}}\n" + byTenant, "tenant_id,notes", ""},
		{`limits: [{name: a, match: {path: "/t/{tenant}"}, per: tenant, rate: 1/s}]`, "tenant_id,notes", ""},
		{"limits: [{name: a, per: [api_key, model, team], rate: 1/s}]", "model_name,term", ""},
		{"limits: [{name: a, rate: 1/s}]", "tenant_id,user_id", ""},
		{"limits: [{name: a, per: [tenant, tenant_id], rate: 1/s}]", "tenant_id,notes", `did you mean "tenant_id"?`},
		{"attributes: {api_key: {header: X-Key, secret: true}}\n" + byTenant, "customer,notes", `the column "customer" is not used`},
	} {
		p, err := withRows(t, c.source, "api_key,"+c.columns+"\nk1,x,y\n")
		if err != nil {
			t.Errorf("%s with %s: %v", c.source, c.columns, err)
		} else if got := p.Warnings.Error(); !strings.Contains(got, c.warning) || c.warning == "" && got != "" {
			t.Errorf("%s with %s warns %q", c.source, c.columns, got)
		}
	}
}

func TestAMisnamedColumnIsRefusedWhereverRowsComeFrom(t *testing.T) {
	p, err := withRows(t, byTenant, "api_key,tenant\nk1,acme\n")
	if err != nil {
		t.Fatal(err)
	}
	l := p.Lookup
	misnamed := []byte("api_key,tenant_id\nk1,acme\nk2,globex\n")
	table := Table{"k1": {"tenant_id": "acme"}}
	_, importErr := l.ParseRows(misnamed)
	_, setErr := l.CheckRow(Row{Key: "k1", Cells: table["k1"]})
	for what, err := range map[string]error{"a reload": l.SetRows(misnamed), "an import": importErr, "one row": setErr, "a proposal": l.CheckTable(table)} {
		if !namesBoth(err, "tenant_id", "tenant") {
			t.Errorf("%s: got %v", what, err)
		}
	}
	if l.Len() != 1 {
		t.Errorf("after the reload there are %d rows, and not the old one", l.Len())
	}

	// Stored rows never stand in the way of a version.
	table["k2"] = map[string]string{"tenant_id": "globex"}
	if unused := l.SetTable(table); l.Len() != 2 || len(unused) != 1 || !strings.Contains(unused[0], `"tenant_id"`) {
		t.Errorf("got %d rows, and %q", l.Len(), unused)
	}
}

func TestARateFarAboveItsInheritedBurstDrawsAWarning(t *testing.T) {
	const warning = `the rate 600/min keeps the burst of 10 that limit "api" has for 60/min`
	for _, c := range []struct {
		limit, rate, burst string
		warns              bool
	}{
		{"burst: 10", "600/min", "", true},
		{"burst: 10, algorithm: leaky_bucket", "600/min", "", true},
		{"burst: 10", "600/min", "10", false},
		{"burst: 10", "120/min", "", false},
		{"burst: 500", "600/min", "", false},
		{"burst: 10", "0/min", "", false},
		{"algorithm: token_bucket", "600/min", "", false},
	} {
		limit := "limits: [{name: api, rate: 60/min, " + c.limit
		override := ", overrides: [{match: {api_key: k1}, rate: " + c.rate + textIf(c.burst != "", ", burst: "+c.burst) + "}]"
		rows := "api_key,rate:api,burst:api\nk1," + c.rate + "," + c.burst + "\n"
		for what, given := range map[string][2]string{"an override": {limit + override + "}]", "api_key\nk1\n"}, "a row": {limit + "}]", rows}} {
			p, err := withRows(t, given[0], given[1])
			if err != nil {
				t.Fatal(err)
			}
			if got := p.Warnings.Error(); c.warns != strings.Contains(got, warning) || !c.warns && got != "" {
				t.Errorf("%s, %+v: got %q", what, c, got)
			}
			stored := p.Lookup.WarningsOf([]Row{{Key: "k1", Cells: map[string]string{"rate:api": c.rate, "burst:api": c.burst}}})
			if c.warns != (len(stored) == 1) {
				t.Errorf("a table's row, %+v: got %q", c, stored)
			}
		}
	}
}

func TestTwoSpellingsOfAUnitDrawAWarning(t *testing.T) {
	p, err := Parse([]byte("units: {usd: {decimals: 6}, spare: {}}\nlimits: [{name: a, unit: USD, rate: 5/day}]"))
	if err != nil {
		t.Fatal(err)
	}
	if got := p.Warnings.Error(); !strings.Contains(got, `"USD" and "usd" are different units`) {
		t.Errorf("got %q", got)
	}
	if p.KnowsUnit("usd") || p.UnitMeant("usd") != "USD" || !p.KnowsUnit("spare") {
		t.Error("a cost in usd, which no limit counts, is not taken for one in USD")
	}
}
