package control

import (
	"bytes"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/control/refusal"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/authtoken"
	"github.com/weirhq/weir/internal/limit/policy"
)

const withTable = `
attributes: {key: {header: X-Key, secret: true}, team: {header: X-Team}}
lookup: {table: customers, by: key}
limits: [{name: chat, per: [tenant], rate: 60/min, overrides: [{match: {plan: pro}, rate: 99/min}]}]`

func exemption(name, value string, seconds int64) ExemptionRequest {
	return ExemptionRequest{Terms: Terms{Match: map[string][]string{name: {value}}, Reason: "import"}, Seconds: seconds}
}

func testExemptions(r *rig) {
	ctx := r.Context()
	r.apply(source(withTable))
	misspelled, dated := exemption("tenant", "a", 60), exemption("tenant", "a", 0)
	misspelled.Limits, dated.Expires = []string{"chta"}, time.Now().Add(31*24*time.Hour)
	for want, request := range map[string]ExemptionRequest{
		"needs one expiry": exemption("tenant", "a", 0), "has passed": exemption("tenant", "a", -5), "at most 30 days": exemption("tenant", "a", 1<<62),
		"lasts at most": dated, "supplied by the client": exemption("team", "a", 60), `did you mean "chat"`: misspelled, "not an address": exemption("ip", "nowhere", 60),
		"for everyone": {Terms: Terms{Reason: "all"}, Seconds: 60}, "give a reason": {Seconds: 60}, "is empty": exemption("tenant", "", 60), `did you mean "tenant"`: exemption("tennant", "a", 60), "names a segment": exemption("path", "/{tenant}", 60),
	} {
		r.refuses(refusal.Invalid, want, failure(r.Exempt(ctx, ann, request)))
	}
	bypass := exemption("tenant", "b", 7200)
	bypass.SelfApprove = true
	r.refuses(refusal.Forbidden, "only an admin", failure(r.Exempt(ctx, ann, bypass)))

	x := must(r.Exempt(ctx, ann, exemption("tenant", "a", 3600)))(r)
	r.expect("1 proposed ann 0", x.ID, x.State, x.Owner, len(r.sent().Release.Grants))
	r.refuses(refusal.Forbidden, "someone else", failure(r.ApproveExemption(ctx, ann, 1, Verdict{})))
	must(r.ApproveExemption(ctx, bob, 1, Verdict{}))(r)
	must(r.Exempt(ctx, root, bypass))(r)
	must(r.Exempt(ctx, ann, exemption("tenant", "c", 60)))(r)
	r.expect("2", len(r.sent().Release.Grants))
	r.pass(time.Hour)
	r.refuses(refusal.Conflict, "is expired", failure(r.ApproveExemption(ctx, bob, 3, Verdict{})))
	r.expect("1", len(r.sent().Release.Grants))
	must(r.RevokeExemption(ctx, ann, 2, Verdict{}))(r)
	r.expect("0 0 3", len(r.sent().Release.Grants), len(must(r.Exemptions(ctx, false))(r)), len(must(r.Exemptions(ctx, true))(r)))
	r.expect("[exemption_proposed exemption_approved exemption_expired]", r.actions(Filter{Subject: "exemption 1"}))
	r.expect("[exemption_proposed exemption_approved approval_bypassed exemption_revoked]", r.actions(Filter{Subject: "exemption 2"}))
}

func row(key string, cells ...string) Edit {
	e := Edit{Set: []policy.Row{{Key: key, Cells: map[string]string{}}}}
	for pair := range slices.Chunk(cells, 2) {
		e.Set[0].Cells[pair[0]] = pair[1]
	}
	return e
}

func testTables(r *rig) {
	ctx := r.Context()
	edit := func(e Edit) (Edited, error) { return r.EditTable(ctx, ann, "customers", e) }
	load := func(csv string, replace bool) (Edited, error) {
		return r.ImportTable(ctx, ann, "customers", Import{CSV: []byte(csv), Replace: replace})
	}
	r.refuses(refusal.NotFound, "propose one first", failure(edit(row("k0"))))
	proposal := must(r.Propose(ctx, ann, source(withTable)))(r)
	r.expect("true", strings.Contains(fmt.Sprint(proposal.Warnings), "table customers has no rows"))

	csv := "Key;Tenant;Rate: chat\r\n"
	for i := range 120 {
		csv += fmt.Sprintf("k%d;t%[1]d;\r\n", i)
	}
	r.expect("{customers 120 0 0 120 []} {customers 0 0 0 120 []}", must(load(csv, false))(r), must(load(csv, true))(r))
	before := r.sent()
	r.refuses(refusal.Invalid, "line 122", failure(load(csv+"k200;t;fast\r\n", true)))
	r.refuses(refusal.Invalid, "no rows", failure(load("key,tenant\n", true)))
	r.refuses(refusal.Invalid, "names no limit", failure(edit(row("k1", "rate:cat", "5/s"))))
	r.refuses(refusal.Invalid, "give the row's key", failure(edit(row(" "))))
	r.refuses(refusal.Invalid, "control character", failure(edit(row("a\x00"))))
	r.refuses(refusal.NotFound, "has no row", failure(edit(Edit{Set: row("new").Set, Remove: []string{"absent"}})))
	r.expect("120 true", len(before.Rows), r.sent().Revision == before.Revision)

	must(edit(row("k1", "Plan", "pro", "rate:chat", "5/s")))(r)
	must(edit(row("k1", "rate:chat", "")))(r)
	r.expect("map[plan:pro tenant:t1]", must(r.Row(ctx, "customers", "k1"))(r).Cells)
	r.expect("{customers 0 0 1 119 []}", must(edit(Edit{Remove: []string{"k2"}}))(r))
	changes := must(r.Watch(ctx, fleet.Cursor{Epoch: before.Epoch, Revision: before.Revision}))(r)
	slices.SortFunc(changes.Rows, func(a, b fleet.RowChange) int { return len(a.Cells) - len(b.Cells) })
	r.expect("<nil> false 2 true map[plan:pro tenant:t1]", changes.Release, changes.Whole, len(changes.Rows), changes.Rows[0].Cells == nil, changes.Rows[1].Cells)
	ahead := must(r.Watch(ctx, fleet.Cursor{Epoch: before.Epoch, Revision: 1000}))(r)
	r.expect("true 119", ahead.Whole, len(ahead.Rows))

	page := must(r.Rows(ctx, "customers", "", 100))(r)
	r.expect("19", len(must(r.Rows(ctx, "customers", page[99].Key, 100))(r)))
	r.expect("{customers 0 1 118 1 []} [{customers 1}]", must(load("key\nk1\n", true))(r), must(r.Tables(ctx))(r))
	r.expect("[table_imported table_edited table_edited table_edited table_imported]", r.actions(Filter{Subject: "table customers"}))
}

func respelling(r *rig) {
	plain := source(strings.Replace(withTable, "key: {header: X-Key, secret: true}, ", "", 1))
	r.apply(plain)
	hashed := r.approved(source(withTable))
	done := must(r.EditTable(r.Context(), ann, "customers", row("k", "remark", "a")))(r)
	r.expect(`[the policy does not use the column "remark"]`, done.Warnings)
	const why = "stored by key, and this version finds them by key (secret)"
	r.refuses(refusal.Conflict, why, r.promote(hashed, "enforce"))
	r.refuses(refusal.Conflict, why, failure(r.Apply(r.Context(), root, source(withTable))))
	r.refuses(refusal.Invalid, "as a cell does", failure(r.EditTable(r.Context(), ann, "customers", row("tenant=a"))))
	must(r.EditTable(r.Context(), ann, "customers", Edit{Remove: []string{"k"}}))(r)
	r.expect("<nil>", r.promote(hashed, "shadow"))
	r.refuses(refusal.Conflict, "is being rolled out", failure(r.EditTable(r.Context(), ann, "customers", row("k"))))
	r.expect("<nil>", r.promote(hashed, "enforce"))
}

func testTokens(r *rig) {
	ctx := r.Context()
	made := must(r.CreateToken(ctx, root, "ann", Editor))(r)
	r.expect("{ann editor} {admin admin}", must(r.Authenticate(ctx, made.Secret))(r), must(r.Authenticate(ctx, "root"))(r))
	r.refuses(refusal.Conflict, "revoke it first", failure(r.CreateToken(ctx, root, "ann", Admin)))
	r.refuses(refusal.Conflict, "own admin token", failure(r.CreateToken(ctx, root, "admin", Viewer)))
	r.refuses(refusal.Invalid, "cannot be a token's name", failure(r.CreateToken(ctx, root, "(weir)", Viewer)))
	r.refuses(refusal.Invalid, "role must be", failure(r.CreateToken(ctx, root, "bob", "owner")))
	must(r.open(r.options).RevokeToken(ctx, root, "sha256:"+authtoken.Digest(made.Secret)))(r)
	must(r.CreateToken(ctx, root, "ann", Viewer))(r)
	r.refuses(refusal.Unauthenticated, "revoked", failure(r.Authenticate(ctx, made.Secret)))
	r.refuses(refusal.Unauthenticated, "wrong", failure(r.Authenticate(ctx, authtoken.Digest(made.Secret))))
	r.refuses(refusal.Unauthenticated, "send the token", failure(r.Authenticate(ctx, "")))
}

// secrets looks through a backup, which has every table.
func secrets(r *rig) {
	ctx := r.Context()
	text := strings.Replace(withTable, "per: [tenant]", "per: [tenant, key], except: {key: [hush-1, 'hush-2']}", 1)
	r.apply(source(text))
	n := r.approved(source(strings.Replace(text, "60/min", "30/min", 1)))
	must(r.Promote(ctx, ann, n, Promotion{To: "canary", By: "key", Include: []string{"hush-3"}}))(r)
	must(r.Exempt(ctx, ann, exemption("key", "hush-4", 60)))(r)
	must(r.EditTable(ctx, ann, "customers", row("hush-5", "tenant", "visible")))(r)
	must(r.ImportTable(ctx, ann, "customers", Import{CSV: []byte("key\nhush-6")}))(r)
	secret := must(r.CreateToken(ctx, root, "ann", Editor))(r).Secret
	must(r.Propose(ctx, ann, source(strings.Replace(text, "hush-1", `"hush\x2d7"`, 1))))(r)
	r.refuses(refusal.Invalid, "write sha256:", failure(r.Propose(ctx, ann, source(strings.Replace(text, "[hush-1, 'hush-2']", "&s hush-8, user: *s", 1)))))
	r.refuses(refusal.Invalid, `did you mean "key"`, failure(r.Exempt(ctx, ann, exemption("Key", "hush-9", 60))))
	must(r.Rollback(ctx, ann, RollbackRequest{}))(r)
	open := must(r.Propose(ctx, ann, source("limits: [{name: chat, per: key, rate: 5/s}]")))(r).Number
	r.refuses(refusal.Conflict, "does not keep key secret", r.promote(open, "shadow"))
	var all bytes.Buffer
	err := r.Backup(ctx, root, &all)
	r.expect("<nil> true false false", err, strings.Contains(all.String(), "visible"), strings.Contains(all.String(), "hush"), strings.Contains(all.String(), secret))
}
