package control

import (
	"fmt"

	"github.com/weirhq/weir/internal/control/refusal"
)

func (r *rig) rollBack(actor Actor) error {
	return failure(r.Rollback(r.Context(), actor, RollbackRequest{}))
}

func rollback(r *rig) {
	back := func(from int64) (Rollback, error) { return r.Rollback(r.Context(), ann, RollbackRequest{From: from}) }
	r.refuses(refusal.Conflict, "no version was enforced before", failure(back(0)))
	r.apply(atRate(10))
	r.apply(atRate(20))
	r.expect("<nil>", r.promote(r.approved(atRate(30)), "shadow"))
	r.refuses(refusal.Conflict, "version 4, not 3", failure(back(3)))
	for _, want := range []string{"{3 4 shadow [] []}", "{2 3  [chat: 20/min to 10/min, counters kept] []}"} {
		r.expect(want, must(r.PreviewRollback(r.Context()))(r))
		done := must(back(0))(r)
		r.expect(want, done)
		r.expect("true <nil>", r.sent().Release.Enforced.Number == done.Version, r.sent().Release.Candidate)
	}
	r.refuses(refusal.Conflict, "only the starter policy", r.rollBack(root))
	r.refuses(refusal.Conflict, "conflict", r.promote(1, "enforce"))
	r.expect("[outdated rolled_back enforced superseded]", r.states())
	r.expect("5 2", r.apply(atRate(40)), must(back(5))(r).Version)
	r.expect("{2 3 [chat: 10/min to 20/min, counters kept]}", must(r.Diff(r.Context(), DiffRequest{To: 3}))(r))
	r.expect("{2 0 [chat: 10/min to 7/min, counters kept]}", must(r.Diff(r.Context(), DiffRequest{Document: atRate(7).Document}))(r))
	r.expect("<nil> 3", r.promote(3, "enforce"), r.sent().Release.Enforced.Number)
}

func weakening(r *rig) {
	keyed := func(unknown, limits string) Proposal {
		return source("lookup: {table: keys, by: key, unknown: " + unknown + "}\nlimits: [" + limits + "]")
	}
	canary := func(number int64) error {
		return failure(r.Promote(r.Context(), ann, number, Promotion{To: "canary", By: "key", Percent: new(50.0)}))
	}
	r.apply(keyed("allow", ""))
	strict := r.approved(keyed("deny", ""))
	r.expect("<nil> <nil> <nil>", canary(strict), r.rollBack(ann), r.promote(strict, "enforce"))
	r.refuses(refusal.Forbidden, "needs an admin: lookup changes", r.rollBack(ann))

	// An approval that a rollback has overruled does not let an editor open up again.
	open := r.approved(keyed("allow", ""))
	r.expect("<nil> <nil> <nil>", r.promote(open, "enforce"), r.rollBack(ann), r.promote(open, "shadow"))
	r.refuses(refusal.Forbidden, "was rolled back", r.promote(open, "enforce"))
	r.refuses(refusal.Forbidden, "was rolled back", canary(open))
	r.expect("<nil> <nil>", failure(r.Promote(r.Context(), root, open, Promotion{To: "enforce"})), r.rollBack(ann))

	limited := r.apply(keyed("deny", "{name: api, per: key, rate: 9/s}"))
	for cell, weakens := range map[string]string{"100/s": "[]", "0/s": "[limit api, which keeps some callers out, is removed]"} {
		must(r.ImportTable(r.Context(), ann, "keys", Import{CSV: []byte("key,rate:api\na,5/s\nb," + cell + "\n")}))(r)
		r.expect(fmt.Sprint(limited, " ", weakens), must(r.PreviewRollback(r.Context()))(r).From, must(r.PreviewRollback(r.Context()))(r).Weakens)
	}
}

func acknowledging(r *rig) {
	budgets := func(per string, acknowledge ...string) Proposal {
		p := source(fmt.Sprintf(`limits: [{name: a, per: %[1]s, rate: 9/month}, {name: "b's", per: %[1]s, rate: 9/day}]`, per))
		p.Acknowledge = acknowledge
		return p
	}
	r.apply(budgets("tenant"))
	r.refuses(refusal.Conflict, `--acknowledge a --acknowledge 'b'\''s'`, failure(r.Propose(r.Context(), ann, budgets("user"))))
	r.refuses(refusal.Conflict, "budget b's starts afresh, since its per changes", failure(r.Apply(r.Context(), root, budgets("user", "a"))))
	r.refuses(refusal.Invalid, `no budget named "c"`, failure(r.Apply(r.Context(), root, budgets("user", "a", "b's", "c"))))
	r.expect("[enforced superseded]", r.states())

	n := r.approved(budgets("user", "a", "b's"))
	r.expect("[a b's] [budget_loss_acknowledged budget_loss_acknowledged]", must(r.Show(r.Context(), n))(r).Acknowledged, r.actions(Filter{Action: "acknowledged"}))
	// An earlier release stored its proposals like this.
	must(r.db.ExecContext(r.Context(), `UPDATE standings SET acknowledged = 'null'`))(r)
	r.expect("2 <nil>", len(must(r.Show(r.Context(), n))(r).Unacknowledged), r.promote(n, "shadow"))
	r.refuses(refusal.Conflict, "--acknowledge a", r.promote(n, "enforce"))
	must(r.Promote(r.Context(), ann, n, Promotion{To: "canary", By: "user", Percent: new(5.0), Acknowledge: []string{"a", "b's"}}))(r)
	r.expect("<nil> 3", r.promote(n, "enforce"), r.apply(budgets("user", "a", "b's")))

	r.expect("a", must(r.Rollback(r.Context(), ann, RollbackRequest{}))(r).Changes[0].Budget)
	r.refuses(refusal.Conflict, "--acknowledge a", r.promote(n, "enforce"))
}
