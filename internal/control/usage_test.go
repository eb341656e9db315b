package control

import (
	"fmt"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/usage"

	"github.com/weirhq/weir/internal/api/fleet"
)

func testUsage(r *rig) {
	ctx, day := r.Context(), time.Now().UTC().Truncate(24*time.Hour).AddDate(0, 0, -2)
	row := func(hour int64, tenant, model string) fleet.Usage {
		u := fleet.Usage{UsageKey: fleet.UsageKey{Hour: usage.HourOf(day) + hour, Tenant: tenant, Model: model}, UsageCounts: fleet.UsageCounts{Calls: 1, Input: 10, Output: 5}}
		if model == "priced" {
			u.Unit, u.Money = "usd", 1_500_000
		}
		return u
	}
	report := func(source string, number int64, rows ...fleet.Usage) {
		batch := fleet.UsageBatch{Source: source, Number: number, Rows: rows}
		r.expect("<nil>", r.Report(ctx, Actor{Name: "fleet", Role: Node}, fleet.Report{Instance: "i", Status: fleet.Status{Name: "n"}, Usage: []fleet.UsageBatch{batch, batch}}))
	}
	sums := func(p *Plane, q UsageQuery) (all []string) {
		if q.Since.IsZero() {
			q.Since = day.AddDate(-2, 0, 0)
		}
		for _, u := range must(p.Usage(ctx, q))(r).Rows {
			keys := strings.NewReplacer("null,", "", ",null", "", `"`, "").Replace(db.ToJSON(with(u.Tenant, u.Model)))
			if !u.Time.IsZero() {
				keys = u.Time.Sub(day).String()
			}
			all = append(all, strings.TrimSuffix(fmt.Sprint(keys, " ", u.Tokens, " ", u.Cost), " <nil>"))
		}
		return all
	}
	report("a", 1, row(0, "acme", "priced"), row(1, "acme", "priced"), row(1, "acme", "free"), row(-usage.KeptHours, "old", "free"))
	report("a", 2, row(25, "globex'", "priced"))
	report("a", 1, row(0, "acme", "priced"))
	report("b", 1, row(0, "acme", "priced"))
	const all = "[[acme,free] 15 [acme,priced] 45 0.0045 [globex',priced] 15 0.0015]"
	r.expect(all, sums(r.Plane, UsageQuery{}))
	r.expect("[0s 45 0.0045 24h0m0s 15 0.0015]", sums(r.Plane, UsageQuery{By: " Day", Model: "priced"}))
	r.expect("[25h0m0s 15 0.0015]", sums(r.Plane, UsageQuery{By: "hour", Tenant: "globex'"}))
	r.expect("[[free] 15 [priced] 15 0.0015]", sums(r.Plane, UsageQuery{By: "model", Since: day.Add(70 * time.Minute), Until: day.Add(25 * time.Hour)}))
	r.refuses(refusal.Invalid, `did you mean "tenant"`, failure(r.Usage(ctx, UsageQuery{By: "tenants"})))
	r.refuses(refusal.Invalid, "since must be before until", failure(r.Usage(ctx, UsageQuery{Since: day, Until: day.Add(-time.Hour)})))

	var file strings.Builder
	r.expect("<nil>", r.Backup(ctx, root, &file))
	target := r.newDatabase(r.T)
	must(Restore(ctx, target, strings.NewReader(file.String())))(r)
	r.Plane = r.open(target)
	report("b", 1, row(0, "acme", "priced"))
	r.expect(all, sums(r.Plane, UsageQuery{}))

	report("c", 1, row(0, "\x00\xff", strings.Repeat("m", 9000)))
	r.expect("4", len(sums(r.Plane, UsageQuery{})))
}
