package e2e

import (
	"crypto/ed25519"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/golang-jwt/jwt/v5"

	"github.com/weirhq/weir/internal/testenv"
)

func wantText(t *testing.T, what, got string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(got, part) {
			t.Errorf("%s lacks %q:\n%s", what, part, got)
		}
	}
}

// wantFailure runs a command that must fail, and checks what it says.
func wantFailure(t *testing.T, dir string, args []string, parts ...string) {
	t.Helper()
	output, err := command(t, dir, args...).CombinedOutput()
	if err == nil {
		t.Errorf("weir %v succeeded", args)
	}
	wantText(t, "weir "+args[0], string(output), parts...)
}

func (p *plane) wantFailure(args []string, parts ...string) {
	p.t.Helper()
	wantFailure(p.t, p.dir, append(args, "--admin", "http://"+p.address, "--token", rootToken), parts...)
}

func writeIn(t *testing.T, dir, name, content string) string {
	t.Helper()
	path := filepath.Join(dir, name)
	testenv.Equal(t, "writing "+name, os.WriteFile(path, []byte(content), 0o600), nil)
	return path
}

const spendPolicy = "units: {usd: {decimals: 6}}\nlimits: [{name: spend, unit: usd, rate: 50/month}]"

func TestEveryFrontendNamesTheUnitMeant(t *testing.T) {
	t.Parallel()
	p := startPlane(t)
	p.apply(spendPolicy)
	testenv.Eventually(t, "the version to be enforced", func() bool { return p.check(`{"cost": {"usd": 0}}`).Limit == "spend" })
	ticket := p.check(`{"cost": {"usd": 1}}`).Ticket
	for path, body := range map[string]string{
		"/v1/check":       `{"cost": {"USD": 5}}`,
		"/v1/check/batch": `{"checks": [{"cost": {"usd": 5}}, {"cost": {"USD": 5}}]}`,
		"/v1/finish":      `{"ticket": "` + ticket + `", "used": {"USD": 5}}`,
		"/json":           `{"domain": "d", "descriptors": [{"entries": [{"key": "weir.unit", "value": "USD"}]}]}`,
	} {
		status, answer := p.send(http.MethodPost, path, body)
		testenv.Equal(t, path, status, http.StatusBadRequest)
		wantText(t, path, answer, `did you mean \"usd\"?`)
	}
	const named = `did you mean "usd"?`
	wantFailure(t, p.dir, []string{"check", "--cost", "USD=5", "--admin", p.url}, named)
	p.wantFailure([]string{"explain", "user=ann", "--cost", "USD=5"}, named)
	log := testenv.File(t, "log.csv", "time,price\n2030-01-01T00:00:00Z,5\n")
	wantFailure(t, p.dir, []string{"replay", "--policy", testenv.File(t, "policy.yaml", spendPolicy), "--cost", "USD=price", log}, named)
	testenv.Equal(t, "what is left", p.check(`{"cost": {"usd": 0}}`).Remaining.String(), "49")

	for range 3 {
		testenv.Equal(t, "a cost in a unit that is merely unknown", p.check(`{"cost": {"credits": 5}}`).Allowed, true)
	}
	p.awaitLog("unit=credits")
	testenv.Equal(t, "lines in the log", strings.Count(p.Output(), "unit=credits"), 1)
	wantText(t, "the status", p.weir(rootToken, "status"), "unknown unit credits: 3 costs")
	wantText(t, "the status in JSON", strings.Join(strings.Fields(p.weir(rootToken, "status", "--json")), ""), `{"unit":"credits","costs":3}`)
	request, _ := http.NewRequestWithContext(t.Context(), http.MethodGet, "http://"+p.address+"/metrics", nil)
	response, err := p.client.Do(request)
	if err != nil {
		t.Fatal(err)
	}
	defer response.Body.Close()
	metrics, _ := io.ReadAll(response.Body)
	wantText(t, "the metrics", string(metrics), `weir_unknown_unit_costs_total{unit="credits"} 3`)
}

const (
	byTenant     = "limits: [{name: api, per: tenant, rate: 60/min, burst: 10}]\n"
	misnamedRows = "key,tenant_id\nk1,acme\n"
)

func TestAMisnamedColumnIsRefused(t *testing.T) {
	t.Parallel()
	both := []string{`column "tenant_id"`, `goes by "tenant"`}
	dir := t.TempDir()
	policy := writeIn(t, dir, "policy.yaml", byTenant+"lookup: {by: key, file: rows.csv}")
	writeIn(t, dir, "rows.csv", misnamedRows)
	wantFailure(t, dir, []string{"validate", policy}, both...)

	writeIn(t, dir, "rows.csv", "key,tenant\nk1,acme\n")
	n := startNode(t, dir, "--policy", policy)
	writeIn(t, dir, "rows.csv", misnamedRows)
	n.awaitLog("rows_rejected")
	wantText(t, "the log", n.Output(), "tenant_id")

	p := startPlane(t)
	p.apply(byTenant + "lookup: {by: key, table: customers}")
	p.wantFailure([]string{"table", "import", "customers", filepath.Join(dir, "rows.csv")}, both...)
	p.wantFailure([]string{"table", "set", "customers", "k1", "tenant_id=acme"}, both...)
	p.weir(rootToken, "table", "set", "customers", "k1", "tenant=acme", "tenant_id=7")
}

func TestAProposalIsHeldAgainstTheRows(t *testing.T) {
	t.Parallel()
	const lookup, burst = "lookup: {by: key, table: customers}", "keeps the burst of 10"
	p := startPlane(t)
	p.apply("limits: [{name: api, per: tenant_id, rate: 60/min, burst: 10}]\n" + lookup)
	p.weir(rootToken, "table", "import", "customers", testenv.File(t, "rows.csv", misnamedRows))
	proposal := testenv.File(t, "policy.yaml", "owner: ops\n"+byTenant+lookup)
	p.wantFailure([]string{"policy", "propose", proposal, "--reason", "a test"}, `column "tenant_id"`, `goes by "tenant"`)

	wantText(t, "the edit", p.weir(rootToken, "table", "set", "customers", "k1", "tenant=acme", "rate:api=600/min", "--json"), burst)
	wantText(t, "the proposal", p.weir(rootToken, "policy", "propose", proposal, "--reason", "a test", "--json"), burst)

	const leaky = "limits: [{name: api, rate: 60/min, algorithm: leaky_bucket"
	p.apply(leaky + "}]")
	wantText(t, "the diff", p.weir(rootToken, "policy", "diff", testenv.File(t, "policy.yaml", "owner: ops\n"+leaky+", burst: 500}]")), "burst", "500")
}

func TestANodeFollowsItsKeyFileAndWarnsOfItsRows(t *testing.T) {
	t.Parallel()
	public, private, _ := ed25519.GenerateKey(nil)
	token, err := jwt.NewWithClaims(jwt.SigningMethodEdDSA, jwt.MapClaims{"sub": "ann"}).SignedString(private)
	testenv.Equal(t, "signing", err, nil)
	dir := t.TempDir()
	writeIn(t, dir, "jwks.json", fmt.Sprintf(`{"keys": [{"kty": "OKP", "crv": "Ed25519", "x": %q}]}`, base64.RawURLEncoding.EncodeToString(public)))
	writeIn(t, dir, "rows.csv", "user,tenant,rate:api\nann,acme,6000/min\n")
	policy := writeIn(t, dir, "policy.yaml", byTenant+"attributes: {user: {jwt: sub}}\njwt: {jwks: jwks.json}\nlookup: {by: user, file: rows.csv}")
	n := startNode(t, dir, "--policy", policy)
	n.awaitLog("keeps the burst of 10")
	status := func() int {
		return visit(t, "127.0.0.1", http.MethodGet, strings.TrimPrefix(n.url, "http://"), "/v1/auth", "X-Forwarded-Uri", "/", "Authorization", "Bearer "+token).status
	}
	testenv.Equal(t, "with the key", status(), http.StatusOK)
	writeIn(t, dir, "jwks.json", `{"keys": [{"kty": "OKP", "crv": "Ed448", "x": "AA"}]}`)
	testenv.Eventually(t, "the key to be withdrawn", func() bool { return status() == http.StatusUnauthorized })
}
