package control

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/db"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/decision"
)

func reports(r *rig) {
	ctx, node := r.Context(), Actor{Name: "fleet", Role: Node}
	must(r.Exempt(ctx, ann, exemption("tenant", "a", 86400)))(r)
	r.expect("<nil>", r.promote(r.approved(atRate(5)), "shadow"))
	now := r.sent()
	report := func(instance string, change func(*fleet.Report)) {
		report := fleet.Report{Instance: instance, Status: fleet.Status{Name: instance[:1], Version: 1, Epoch: now.Epoch, Revision: now.Revision, StaleAfter: 60_000}}
		change(&report)
		r.expect("<nil>", r.Report(ctx, node, report))
	}
	counted := func(run string, denied int64) func(*fleet.Report) {
		return func(report *fleet.Report) {
			report.Shadow = &decision.Comparison{Run: run, Compared: 10, NewlyDenied: denied, Keys: []decision.Difference{{Limit: "chat", Key: "user=a", NewlyDenied: denied}}}
			report.Events = []fleet.Event{
				{ID: "1", Node: "a", Kind: "exemption_used", Subject: "exemption 1", Details: []byte(`{"temporary": true, "requests": 7}`)},
				{ID: "2", Node: "a\x00", Kind: "store_failing", Details: []byte("\xff")},
				{ID: "3", Node: "a", Kind: "version_approved", Time: time.Now().AddDate(9000, 0, 0)},
			}
		}
	}
	states := func() (all []string) {
		for _, n := range must(r.Status(ctx))(r).Nodes {
			all = append(all, n.Name+":"+n.State)
		}
		return all
	}
	run := now.Release.Rollout.Run
	report("a1", counted(run, 1))
	report("a1", counted(run, 2))
	report("b1", counted(run, 3))
	report("c1", counted("an earlier run", 100))
	report("c1", func(report *fleet.Report) { report.Status.Revision-- })
	report("d1", func(report *fleet.Report) { report.Status.Refusal = "too old" })
	report("b1", func(report *fleet.Report) { report.Leaving = true })
	shadow := must(r.Status(ctx))(r).Shadow
	r.expect("20 5 [{chat user=a 5 0}] [a:current c:behind d:refusing]", shadow.Compared, shadow.NewlyDenied, shadow.Keys, states())
	r.expect("[exemption_used store_failing node_event] 7 <nil>", r.actions(Filter{Actor: "fleet"}), must(r.Exemptions(ctx, false))(r)[0].Uses, r.verify(r.Plane))
	r.pass(16 * time.Second)
	report("a2", func(*fleet.Report) {})
	r.expect("[a:current c:silent d:silent]", states())
	r.pass(time.Hour)
	r.expect("[a:stale c:stale d:stale]", states())
}

func auditFilters(r *rig) {
	r.apply(atRate(1))
	r.pass(time.Hour)
	edge := r.now()
	r.approved(atRate(2))
	r.expect("[approval_bypassed] [version_approved] []", r.actions(Filter{Action: "Bypass"}), r.actions(Filter{Actor: "bob"}), r.actions(Filter{Action: "%"}))
	r.expect("[version_proposed version_approved] 4", r.actions(Filter{Since: edge}), len(r.actions(Filter{Until: edge})))
	latest := must(r.Entries(r.Context(), Filter{Latest: true, Most: 2}))(r)
	r.expect("7 8 8", latest.Entries[0].Seq, latest.Entries[1].Seq, latest.Head.Seq)
}

func tampering(r *rig) {
	r.apply(atRate(1))
	for _, query := range []string{`UPDATE audit SET actor = 'x'`, `DELETE FROM audit`, `UPDATE versions SET author = 'x'`, `DELETE FROM versions`} {
		if _, err := r.db.Exec(query); err == nil || !strings.Contains(err.Error(), "append-only") {
			r.Errorf("%s: %v", query, err)
		}
	}
	r.expect("<nil>", r.verify(r.Plane))
	unlock := `DROP TRIGGER audit_no_update; DROP TRIGGER audit_no_delete`
	if !r.db.IsSQLite() {
		unlock = `DROP TRIGGER append_only ON audit`
	}
	must(r.db.Exec(unlock))(r)
	for _, c := range [][2]string{
		{`DELETE FROM audit WHERE seq = 6`, "end at 5"},
		{`UPDATE audit SET details = 'no JSON' WHERE seq = 5`, "entry 5 was altered"},
		{`UPDATE audit SET actor = 'bob' WHERE seq = 4`, "entry 4 was altered"},
		{`DELETE FROM audit WHERE seq = 2`, "entry 2 is missing"},
	} {
		must(r.db.Exec(c[0]))(r)
		if err := r.verify(r.Plane); !strings.Contains(fmt.Sprint(err), c[1]) {
			r.Errorf("%s: %v", c[0], err)
		}
	}
}

func refusalFlood(r *rig) {
	call := RefusedCall{Route: "GET /\x00\xff", Status: 401}
	for range audit.RefusalsInSpan + 25 {
		r.Refused(r.Context(), access.Anonymous, call)
	}
	r.Refused(r.Context(), ann, call)
	r.pass(audit.RefusalSpan)
	r.sumUpRefusals(r.Context(), false)
	var summary AuditPage
	for len(summary.Entries) == 0 { // the upkeep may be the one that writes it
		summary = must(r.Entries(r.Context(), Filter{Action: "calls_refused", Most: 9}))(r)
	}
	r.expect("61 true", len(r.actions(Filter{Action: "call_refused"})), bytes.Contains(summary.Entries[0].Details, []byte(`"more":25`)))
}

func testBackup(r *rig) {
	ctx := r.Context()
	r.apply(source(withTable))
	must(r.EditTable(ctx, ann, "customers", row("k", "tenant", "<é>")))(r)
	must(r.Exempt(ctx, root, ExemptionRequest{Terms: exemption("tenant", "a", 0).Terms, Seconds: 600, SelfApprove: true}))(r)
	r.expect("<nil>", r.promote(r.approved(atRate(5)), "shadow"))
	secret := must(r.CreateToken(ctx, root, "ann", Editor))(r).Secret
	var file strings.Builder
	r.expect("<nil>", r.Backup(ctx, root, &file))
	whole, before := file.String(), r.sent()

	for _, target := range []Options{r.newDatabase(r.T), {DataDir: r.TempDir()}} {
		for want, text := range map[string]string{
			"cut short": whole[:len(whole)/2], "last line is missing": whole[:strings.LastIndex(whole, `{"sha256"`)], "does not match": strings.Replace(whole, "60/min", "61/min", 1),
			"not a backup": "limits: []", "later release": strings.Replace(whole, `backup":1`, `backup":2`, 1),
		} {
			if _, err := Restore(ctx, target, strings.NewReader(text)); !strings.Contains(fmt.Sprint(err), want) {
				r.Errorf("got %v, want %s", err, want)
			}
		}
		must(Restore(ctx, target, strings.NewReader("\ufeff"+strings.ReplaceAll(whole, "\n", "\r\n"))))(r)
		r.expect("true", strings.Contains(fmt.Sprint(failure(Restore(ctx, target, strings.NewReader(whole)))), "already used"))
		p := r.open(target)
		after := must(p.Watch(ctx, fleet.Cursor{Epoch: before.Epoch, Revision: before.Revision}))(r)
		r.expect("true <nil> ann", after.Whole, r.verify(p), must(p.Authenticate(ctx, secret))(r).Name)
		r.expect(db.ToJSON(with(before.Release, before.Rows, must(r.History(ctx, 0, 9))(r))), db.ToJSON(with(after.Release, after.Rows, must(p.History(ctx, 0, 9))(r))))
		r.expect("4", must(p.Propose(ctx, ann, atRate(6)))(r).Number)
	}
}

func newerSchema(r *rig) {
	r.states()
	must(r.db.Exec(`INSERT INTO weir_migrations (version_id, is_applied) VALUES (99, true)`))(r)
	r.expect("true", errors.Is(r.open(r.options).Prepare(r.Context()), ErrNewerSchema))
}
