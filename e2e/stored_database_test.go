package e2e

import (
	"bytes"
	"fmt"
	"log/slog"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control"
	"github.com/weirhq/weir/internal/limit/decision"
	"github.com/weirhq/weir/internal/limit/policy"
	"github.com/weirhq/weir/internal/testenv"
)

const storedVersion = "owner: ops\nattributes: {key: {secret: true}}\nlookup: {table: customers, by: key}\nlimits: [{name: api, per: tenant, rate: %d/min}]"

var storedDenial = decision.ID{Time: storedAt.UnixMicro(), Node: 5, Cause: 1}

func openPlane(t *testing.T, options control.Options, after time.Duration) *control.Plane {
	options.RootToken, options.Clock = rootToken, func() time.Time { return storedAt.Add(after) }
	p := must(control.Open(options))(t)
	t.Cleanup(func() { _ = p.Close() })
	return p
}

// fillPlane gives each table a row, and leaves a canary in progress. It returns a token.
func fillPlane(t *testing.T, p *control.Plane) string {
	ctx, ann, bob := t.Context(), control.Actor{Name: "ann", Role: control.Admin}, control.Actor{Name: "bob", Role: control.Approver}
	proposal := func(rate int) control.Proposal {
		return control.Proposal{Document: policy.Document{Source: fmt.Sprintf(storedVersion, rate)}, Reason: "为什么"}
	}
	old, next := must(p.Apply(ctx, ann, proposal(60)))(t).Number, must(p.Propose(ctx, ann, proposal(30)))(t).Number
	must(p.Approve(ctx, bob, next, control.Verdict{Reason: "fine"}))(t)
	must(p.Promote(ctx, ann, next, control.Promotion{To: "canary", By: "tenant", Percent: new(10.0), Include: []string{"acme"}, ErrorBudget: new(1.0)}))(t)
	must(p.ImportTable(ctx, ann, "customers", control.Import{CSV: []byte("key,tenant,rate:api\nk,acme,90/min\n")}))(t)
	must(p.Exempt(ctx, ann, control.ExemptionRequest{Terms: control.Terms{Match: map[string][]string{"tenant": {"globex"}}, Reason: "import"}, Seconds: 3600, SelfApprove: true}))(t)
	must(p.Force(ctx, ann, control.ForceRequest{Route: "r", State: fleet.Degraded, Seconds: 3600, Reason: "deploy"}, fleet.GatewayNames{Routes: []string{"r"}}))(t)
	row := fleet.Row{RowKey: fleet.RowKey{Labels: decision.Labels{Version: old, Canary: next, Tenant: "acme"}}, Counts: fleet.Counts{Requests: 2000, Denied: 20, Responses: 1980, Errors: 3}}
	row.AddLatency(40 * time.Millisecond)
	row.AddOutcome("paid", 7)
	testenv.Equal(t, "a node's report", p.Report(ctx, ann, fleet.Report{
		Instance: "i", Status: fleet.Status{Name: "node", Version: old}, Sent: storedAt,
		Events: []fleet.Event{{ID: "e", Time: storedAt, Node: "node", Kind: "store_failing", Details: []byte(`{"error":"down"}`)}},
		Usage:  []fleet.UsageBatch{{Source: "s", Number: 1, Rows: []fleet.Usage{{UsageKey: fleet.UsageKey{Hour: storedAt.Unix() / 3600, Tenant: "acme", Model: "m", Unit: "usd"}, UsageCounts: fleet.UsageCounts{Calls: 1, Input: 9, Money: 5}}}}},
		Slice: &fleet.Slice{Number: 1, At: storedAt, Points: []fleet.Point{{At: storedAt.Unix(), Requests: 2000, Denied: 20}}, Period: fleet.Period{Rows: []fleet.Row{row}}, Denials: []fleet.Denial{{
			Explanation: decision.Explanation{Time: storedAt, ID: storedDenial, PolicyVersion: old, Canary: next, Limit: "api", Key: "tenant=acme", Attributes: map[string]string{"tenant": "acme"}},
		}}},
	}), nil)
	must(p.MarkDenial(ctx, ann, storedDenial, control.MarkRequest{Reason: "a customer"}))(t)
	return must(p.CreateToken(ctx, ann, "ci", control.Editor))(t).Secret
}

// readPlane leaves out what a backup lacks or a restore changes, unless the database is the one that was filled.
func readPlane(t *testing.T, options control.Options, token string, isSame bool) any {
	p, ctx := openPlane(t, options, time.Minute), t.Context()
	status := must(p.Status(ctx))(t)
	found := map[string]any{
		"versions": must(p.History(ctx, 0, 100))(t), "enforced": must(p.Show(ctx, status.Version))(t).Source, "rollout": status.Rollout,
		"exemptions": must(p.Exemptions(ctx, true))(t), "rows": must(p.Rows(ctx, "customers", "", 100))(t), "forces": must(p.Forced(ctx))(t),
		"token": must(p.Authenticate(ctx, token))(t), "usage": must(p.Usage(ctx, control.UsageQuery{By: "tenant,model"}))(t).Rows,
		"audit": must(p.Entries(ctx, control.Filter{Until: storedAt.Add(time.Second), Since: storedAt, Most: 100}))(t).Entries,
	}
	if isSame {
		found["denial"], found["report"] = must(p.Explain(ctx, storedDenial))(t), must(p.Evidence(ctx, 0, 0))(t).Comparisons[0].All
	}
	found["next version"] = must(p.Propose(ctx, control.Actor{Name: "ann", Role: control.Admin}, control.Proposal{Document: policy.Document{Source: fmt.Sprintf(storedVersion, 1)}, Reason: "r"}))(t).Number
	return found
}

func postgresTool(t *testing.T, server *testenv.Postgres, input, name string, args ...string) []byte {
	cmd := exec.CommandContext(t.Context(), server.Tool(name), args...)
	cmd.Stdin = strings.NewReader(input)
	return must(cmd.Output())(t)
}

func followCopy(t *testing.T, dir, address string) *weir.Limiter {
	limiter := must(weir.New(weir.Config{
		Control: &weir.Control{URLs: []string{"http://" + address}, Token: rootToken, StartTimeout: time.Minute}, DataDir: filepath.Join(dir, "node"), Logger: slog.New(slog.DiscardHandler),
	}))(t)
	t.Cleanup(func() { _ = limiter.Close() })
	return limiter
}

func storedDatabase() storedKind {
	token := func(t *testing.T, dir, name string) string { return readText(t, filepath.Join(dir, name+".token")) }
	return storedKind{
		write: func(t *testing.T, dir string) {
			p, backup := openPlane(t, control.Options{DataDir: dir}, 0), &bytes.Buffer{}
			writeBytes(t, filepath.Join(dir, "sqlite.token"), []byte(fillPlane(t, p)))
			testenv.Equal(t, "the backup", p.Backup(t.Context(), control.Actor{Name: "ann"}, backup), nil)
			writeBytes(t, filepath.Join(dir, "backup"), backup.Bytes())

			server := testenv.StartPostgres(t)
			url := server.NewDatabase(t)
			writeBytes(t, filepath.Join(dir, "postgres.token"), []byte(fillPlane(t, openPlane(t, control.Options{Database: url}, 0))))
			// Only some versions of psql know these two commands.
			dump := regexp.MustCompile(`(?m)^\\(un)?restrict.*`).ReplaceAll(postgresTool(t, server, "", "pg_dump", "--no-owner", url), nil)
			writeBytes(t, filepath.Join(dir, "postgres.sql"), dump)

			live := startPlane(t)
			live.apply(strings.TrimPrefix(fmt.Sprintf(storedVersion, 60), "owner: ops\n"))
			live.weir(rootToken, "table", "set", "customers", "k", "tenant=acme", "rate:api=90/min")
			followCopy(t, dir, live.address)
		},
		reads: map[string]func(*testing.T, string) any{
			"sqlite": func(t *testing.T, dir string) any {
				return readPlane(t, control.Options{DataDir: dir}, token(t, dir, "sqlite"), true)
			},
			"postgres": func(t *testing.T, dir string) any {
				server := testenv.StartPostgres(t)
				url := server.NewDatabase(t)
				postgresTool(t, server, readText(t, filepath.Join(dir, "postgres.sql")), "psql", "--set", "ON_ERROR_STOP=1", url)
				return readPlane(t, control.Options{Database: url}, token(t, dir, "postgres"), true)
			},
			"backup": func(t *testing.T, dir string) any {
				options := control.Options{DataDir: t.TempDir()}
				must(control.Restore(t.Context(), options, strings.NewReader(readText(t, filepath.Join(dir, "backup")))))(t)
				return readPlane(t, options, token(t, dir, "sqlite"), false)
			},
			"last-good-policy": func(t *testing.T, dir string) any {
				d := must(followCopy(t, dir, "127.0.0.1:0").Allow(t.Context(), weir.Request{Attrs: weir.Attrs{"key", "k"}}))(t)
				return []any{d.PolicyVersion, d.Limit, d.Remaining}
			},
		},
	}
}
