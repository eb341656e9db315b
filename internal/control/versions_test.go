package control

import (
	"errors"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/nodes"
	"github.com/weirhq/weir/internal/control/refusal"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/policy"
)

func approval(r *rig) {
	ctx := r.Context()
	r.apply(atRate(60))
	v := must(r.Propose(ctx, ann, atRate(30)))(r)
	r.expect("3 2 ann ops [chat: 60/min to 30/min, counters kept]", v.Number, v.Base, v.Author, v.Owner, v.Changes)
	r.refuses(refusal.Conflict, "not approved", r.promote(3, "enforce"))
	r.refuses(refusal.Conflict, "not approved", failure(r.Promote(ctx, root, 3, Promotion{To: "canary", By: "user", Percent: new(5.0)})))
	r.refuses(refusal.Forbidden, "someone else", failure(r.Approve(ctx, ann, 3, Verdict{})))
	r.refuses(refusal.Forbidden, "only an admin", failure(r.Approve(ctx, ann, 3, Verdict{SelfApprove: true, Reason: "alone"})))
	r.refuses(refusal.Invalid, "needs a --reason", failure(r.Approve(ctx, Actor{Name: "ann", Role: Admin}, 3, Verdict{SelfApprove: true, Reason: " "})))
	r.refuses(refusal.Forbidden, "someone else", failure(r.Approve(ctx, Actor{Name: "ann", Role: Admin}, 3, Verdict{})))
	r.refuses(refusal.NotFound, "no version 9", failure(r.Approve(ctx, bob, 9, Verdict{})))
	r.expect("<nil> [shadow enforced superseded]", r.promote(3, "shadow"), r.states())

	must(r.Reject(ctx, bob, 3, Verdict{}))(r)
	r.expect("<nil> [rejected enforced superseded]", r.sent().Release.Rollout, r.states())
	r.refuses(refusal.Conflict, "rejected by bob", failure(r.Approve(ctx, root, 3, Verdict{})))
	r.refuses(refusal.Conflict, "rejected by bob", r.promote(3, "shadow"))
	r.refuses(refusal.Conflict, "rollback", failure(r.Reject(ctx, bob, 2, Verdict{})))
	r.expect("<nil> 4", r.promote(r.approved(atRate(20)), "enforce"), r.sent().Release.Enforced.Number)
	r.expect("[version_proposed version_approved approval_bypassed version_enforced version_proposed version_promoted version_rejected rollout_ended "+
		"version_proposed version_approved version_enforced]", r.actions(Filter{}))
}

func invalidProposals(r *rig) {
	noReason, ownerless, late, control := atRate(1), atRate(1), atRate(1), atRate(1)
	noReason.Reason, ownerless.Source, late.EffectiveAt, control.Reason = "", "baseline: none\nlimits:\n  - {name: a, rate: 1/s}", time.Now().Add(-time.Hour), "a\x00b"
	never := atRate(1)
	never.EffectiveAt = time.Date(9999, 12, 31, 23, 59, 59, 0, time.FixedZone("", -5*3600))
	before := must(r.Entries(r.Context(), Filter{Most: 1}))(r).Head
	for want, p := range map[string]Proposal{
		`line 3: unknown key "rat"`:      source("limits:\n  - {name: a, rat: 1/s}"),
		"line 2: this is not valid YAML": source("limits: {a: b: c}"),
		`line 3: limit "a" has no owner`: ownerless,
		"line 2: nodes cannot read":      source("lookup: {by: k, file: /etc/hostname}\nlimits: []"),
		"line 2: the keys in that file":  source("jwt: {key: /etc/hostname}\nlimits: []"),
		"larger than 8 MiB":              source(strings.Repeat("#", 8<<20)),
		"give a reason":                  noReason, "has passed": late, "control character": control, "100 years off": never,
	} {
		r.refuses(refusal.Invalid, want, failure(r.Propose(r.Context(), ann, p)))
		r.refuses(refusal.Invalid, want, failure(r.Apply(r.Context(), root, p)))
	}
	r.expect("[enforced] true", r.states(), before == must(r.Entries(r.Context(), Filter{Most: 1}))(r).Head)
}

func conflicts(r *rig) {
	first, second := r.approved(atRate(10)), r.approved(atRate(20))
	third := must(r.Propose(r.Context(), ann, atRate(30)))(r)
	r.expect("version 3 by ann is open on the same base; once one is enforced, the other conflicts", third.Warnings[0])
	r.expect("<nil>", r.promote(first, "shadow"))
	r.refuses(refusal.Conflict, "version 2 is being rolled out", r.promote(second, "enforce"))
	r.expect("<nil> [outdated outdated enforced superseded]", r.promote(first, "enforce"), r.states())
	r.refuses(refusal.Conflict, "based on version 1, and version 2 is now enforced", r.promote(second, "enforce"))
	r.refuses(refusal.Conflict, "conflict", failure(r.Approve(r.Context(), bob, third.Number, Verdict{})))
	stale := atRate(50)
	stale.Base = 1
	r.refuses(refusal.Conflict, "conflict", failure(r.Apply(r.Context(), root, stale)))
}

func twoCopies(r *rig) {
	r.apply(atRate(10))
	shown := must(r.Show(r.Context(), 0))(r)
	edited := func(rate string) Proposal {
		return Proposal{Document: policy.Document{Source: strings.NewReplacer("10/min", rate, "\n", "\r\n").Replace(shown.ForEditing())}, Reason: "why"}
	}
	r.expect("2 3 4", r.apply(Proposal{Document: policy.Document{Source: shown.ForEditing()}, Reason: "why"}), r.apply(edited("11/min")), r.apply(edited("12/min")))
	r.expect("true", must(r.Propose(r.Context(), ann, edited("12/min")))(r).Unchanged)
	shown.Source = strings.TrimSpace(shown.Source)
	other := edited("13/min")
	r.refuses(refusal.Conflict, "based on version 2, and version 4 is now enforced", failure(r.Propose(r.Context(), ann, other)))
	other.Base = 4
	r.expect("5 false", must(r.Propose(r.Context(), ann, other))(r).Number, strings.Contains(must(r.Show(r.Context(), 5))(r).Source, "based on"))
}

func emergency(r *rig) {
	later := atRate(5)
	later.EffectiveAt = time.Now().Add(time.Hour)
	r.apply(later)
	now := must(r.Apply(r.Context(), root, atRate(6)))(r)
	r.pass(2 * time.Hour)
	r.expect("[enforced outdated superseded] this ends the rollout of version 2 (scheduled)", r.states(), now.Warnings[len(now.Warnings)-1])
	must(r.Promote(r.Context(), ann, r.approved(atRate(1)), Promotion{To: "canary", By: "user", Percent: new(50.0)}))(r)
	r.expect("3 <nil>", r.apply(atRate(6)), r.sent().Release.Rollout)
}

func repeats(r *rig) {
	r.apply(atRate(10))
	for want, p := range map[string]Proposal{"2 true": atRate(10), "3 true": atRate(20)} {
		must(r.Propose(r.Context(), ann, p))(r)
		again := must(r.Propose(r.Context(), ann, p))(r)
		r.expect(want, again.Number, again.Unchanged)
	}
	r.expect("2 <nil> [proposed enforced superseded]", r.apply(atRate(10)), r.promote(2, "enforce"), r.states())
}

func canary(r *rig) {
	r.apply(atRate(60))
	n := r.approved(atRate(30))
	to := func(p Promotion) error {
		p.To = "canary"
		return failure(r.Promote(r.Context(), ann, n, p))
	}
	r.refuses(refusal.Invalid, "needs --by", to(Promotion{Percent: new(10.0)}))
	r.refuses(refusal.Invalid, "above 0", to(Promotion{By: "user"}))
	r.refuses(refusal.Invalid, "0 to 100", to(Promotion{By: "user", Percent: new(101.0)}))
	r.refuses(refusal.Conflict, "the rate of chat changes, and its per lacks plan", to(Promotion{By: "plan", Percent: new(10.0)}))
	r.refuses(refusal.Invalid, "for a canary", failure(r.Promote(r.Context(), ann, n, Promotion{To: "enforce", By: "user"})))
	r.expect("<nil> <nil>", to(Promotion{By: "tenant", Percent: new(10.0), Include: []string{" acme"}}), to(Promotion{Percent: new(50.0)}))
	rollout := r.sent().Release.Rollout
	r.expect("canary tenant 50 [acme]", rollout.Stage, rollout.By, rollout.Percent, rollout.Include)
}

func schedule(r *rig) {
	later := atRate(5)
	later.EffectiveAt = time.Now().Add(time.Hour)
	n := r.approved(later)
	r.refuses(refusal.Conflict, "may deny no one before", failure(r.Promote(r.Context(), ann, n, Promotion{To: "canary", By: "user", Percent: new(1.0)})))
	r.expect("<nil> <nil> [scheduled enforced]", r.promote(n, "shadow"), r.promote(n, "enforce"), r.states())
	sent := r.sent().Release
	r.expect("1 2 true", sent.Enforced.Number, sent.Candidate.Number, sent.Rollout.At.Equal(later.EffectiveAt.Truncate(time.Microsecond)))
	r.pass(time.Hour)
	r.expect("[enforced superseded] [version_enforced]", r.states(), r.actions(Filter{Actor: access.System.Name}))
}

func policyFile(r *rig) {
	options := r.newDatabase(r.T)
	options.File = "weir.yaml"
	r.Plane = r.open(options)
	for i, rate := range []int{1, 1, 2, 1} {
		d := atRate(rate).Document
		d.Source = strings.TrimPrefix(d.Source, "owner: ops")
		r.expect([]string{"1", "1", "2", "3"}[i], must(r.RecordFile(r.Context(), d, nil))(r).Version)
	}
	const why = "weir.yaml is the source of truth"
	r.refuses(refusal.Conflict, why, failure(r.Propose(r.Context(), ann, atRate(9))))
	r.refuses(refusal.Conflict, why, failure(r.Apply(r.Context(), root, atRate(9))))
	r.refuses(refusal.Conflict, why, failure(r.Rollback(r.Context(), root, RollbackRequest{})))
	r.refuses(refusal.Conflict, why, r.promote(2, "shadow"))

	options.File = ""
	other, report := r.open(options), fleet.Report{Instance: "i", Status: fleet.Status{Name: "pinned", HasFile: true}}
	r.expect("<nil>", r.Local().Report(r.Context(), report))
	r.refuses(refusal.Conflict, "pinned runs with --policy", failure(other.Apply(r.Context(), root, atRate(9))))
	r.pass(nodes.SilentAfter + time.Second)
	r.expect("<nil> <nil>", r.Report(r.Context(), Actor{Name: "fleet", Role: Node}, report), failure(other.Apply(r.Context(), root, atRate(9))))

	r.refuses(refusal.Conflict, "add --replace-version 4", failure(r.RecordFile(r.Context(), atRate(1).Document, nil)))
	options.File = "weir.yaml"
	options.ReplaceVersion = 4
	r.Plane = r.open(options)
	before := r.sent()
	must(r.RecordFile(r.Context(), source("lookup: {by: key, file: rows.csv}\nlimits: []").Document, []byte("key\nk")))(r)
	after := r.sent()
	r.expect("1 1", after.Revision-before.Revision, len(after.Rows))
	for _, c := range [][2]string{{"true", "key\na\x00b"}, {"false", "key\n"}} {
		must(r.RecordFile(r.Context(), after.Release.Enforced.Document, []byte(c[1])))(r)
		r.expect(c[0], r.sent().Release.Enforced.LacksRows)
	}
}

// severalPlanes start together on an empty database, and race to enforce versions of one base.
func severalPlanes(r *rig) {
	const racers = 6
	planes := []*Plane{r.Plane, r.open(r.options), r.open(r.options)}
	var proposing, racing sync.WaitGroup
	var winners atomic.Int64
	proposing.Add(racers)
	for i := range racers {
		racing.Go(func() {
			p := planes[i%len(planes)]
			v, err := p.Propose(r.Context(), ann, atRate(i+1))
			err = errors.Join(err, failure(p.Approve(r.Context(), bob, v.Number, Verdict{})))
			proposing.Done()
			proposing.Wait()
			if err != nil {
				r.Error(err)
			} else if _, err := p.Promote(r.Context(), ann, v.Number, Promotion{To: "enforce"}); err == nil {
				winners.Add(1)
			} else {
				r.refuses(refusal.Conflict, "conflict", err)
			}
		})
	}
	racing.Wait()
	r.expect("1 7 <nil>", winners.Load(), len(r.states()), r.verify(r.Plane))

	now, heard := r.sent(), make(chan fleet.State)
	go func() {
		s, _ := planes[1].Watch(r.Context(), fleet.Cursor{Epoch: now.Epoch, Revision: now.Revision, Wait: 30_000})
		heard <- s
	}()
	n := r.apply(atRate(99))
	if s := <-heard; s.Release == nil || s.Release.Enforced.Number != n {
		r.Errorf("another plane's watcher got %+v", s)
	}
}
