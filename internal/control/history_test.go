package control

import (
	"cmp"
	"crypto/sha256"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/control/access"
	"github.com/weirhq/weir/internal/control/commands"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/rollout"
	"github.com/weirhq/weir/internal/control/traffic"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/decision"
)

// reporter is a node's reports, on the rig's clock.
type reporter struct {
	*rig
	instance string
	number   int64
}

func (n *reporter) send(s fleet.Slice) {
	n.Helper()
	n.number++
	s.Number, s.At = n.number, cmp.Or(s.At, n.now())
	for range 2 { // as if the first answer were lost
		if err := n.Report(n.Context(), access.System, fleet.Report{Instance: n.instance, Status: fleet.Status{Name: n.instance}, Slice: &s, Sent: s.At}); err != nil {
			n.Fatal(err)
		}
	}
}

func (n *reporter) count(labels decision.Labels, requests, denied int64) {
	n.Helper()
	n.send(fleet.Slice{
		Points: []fleet.Point{{At: n.now().Unix(), Requests: requests, Denied: denied}},
		Period: fleet.Period{Rows: []fleet.Row{{RowKey: fleet.RowKey{Labels: labels}, Counts: fleet.Counts{Requests: requests, Denied: denied}}}},
	})
}

func (r *rig) rows(table string) (n int) {
	if err := r.db.QueryRowContext(r.Context(), `SELECT count(*) FROM `+table).Scan(&n); err != nil {
		r.Fatal(err)
	}
	return n
}

func (r *rig) charted(span time.Duration) string {
	traffic, sum := must(r.Traffic(r.Context(), span))(r), fleet.Point{}
	for _, p := range traffic.Points {
		sum.Add(p)
	}
	return fmt.Sprint(sum.Requests, sum.Denied, traffic.Tenants)
}

func history(r *rig) {
	a, b := &reporter{rig: r, instance: "a"}, &reporter{rig: r, instance: "b"}
	for range 5 {
		a.count(decision.Labels{Tenant: "quiet"}, 100, 0)
		b.count(decision.Labels{Tenant: "no\x00isy"}, 10, 7)
		r.pass(time.Minute)
	}
	const whole = "550 35 [{no\x00isy 50 35} {quiet 500 0}]"
	r.expect(whole, r.charted(time.Hour))

	r.pass(traffic.FineHistory + time.Hour)
	for range 2 {
		r.expect("<nil>", r.prune(r.Context()))
	}
	r.expect(whole+" 0 0 [] true", r.charted(24*time.Hour), r.charted(time.Hour), r.rows("periods") <= 2)

	// A clock that is years off must neither hide the counts nor make them last.
	wrong := r.now().AddDate(9, 0, 0)
	a.send(fleet.Slice{At: wrong, Points: []fleet.Point{{At: wrong.Unix(), Requests: 3}}, Denials: []fleet.Denial{denialAt(wrong, 1, nil)}})
	r.pass(time.Minute)
	r.expect("3 0 []", r.charted(time.Hour))

	r.pass(DefaultHistory + time.Hour)
	r.expect("<nil> 0 0 0", r.prune(r.Context()), r.rows("periods"), r.rows("points"), r.rows("denials"))
}

func denialAt(at time.Time, cause uint64, attributes map[string]string) fleet.Denial {
	id := decision.ID{Time: at.UnixMicro(), Node: 5, Cause: cause}
	return fleet.Denial{Explanation: decision.Explanation{Time: at, ID: id, PolicyVersion: 2, Limit: "chat", Key: "user=" + attributes["user"], Attributes: attributes}}
}

func testDenials(r *rig) {
	r.apply(source("attributes: {key: {header: K, secret: true}}\nlimits: []"))
	n, at := &reporter{rig: r, instance: "a"}, r.now()
	one := denialAt(at, 1, map[string]string{"user": "<u>\n", "key": fmt.Sprintf("sha256:%x", sha256.Sum256([]byte("hush")))})
	flood := denialAt(at.Add(time.Millisecond), 2, map[string]string{"user": "noisy", "tenant": "t"})
	flood.Alike, flood.First, flood.Last = 99, at.Add(time.Second), at.Add(2*time.Second)
	n.send(fleet.Slice{Denials: []fleet.Denial{one, flood}})
	r.pass(time.Minute)

	r.expect("user=<u>\n true", must(r.Explain(r.Context(), one.ID))(r).Key, must(r.Explain(r.Context(), one.ID))(r).Like == decision.ID{})
	among := decision.ID{Time: flood.Last.UnixMicro(), Node: 5, Cause: 2, Serial: 9}
	x := must(r.Explain(r.Context(), among))(r)
	r.expect("user=noisy true true", x.Key, x.ID == among, x.Like == flood.ID)
	for _, id := range []decision.ID{{Time: among.Time + 1, Node: 5, Cause: 2}, {Time: among.Time, Node: 6, Cause: 2}, {Time: among.Time, Node: 5, Cause: 1}} {
		r.refuses(refusal.NotFound, "no denial with that id", failure(r.Explain(r.Context(), id)))
	}
	found := func(q DenialQuery) (causes []uint64) {
		for _, x := range must(r.Denials(r.Context(), q))(r).Denials {
			causes = append(causes, x.ID.Cause)
		}
		return causes
	}
	r.expect("[2 1] [2] [1] [1] []", found(DenialQuery{}), found(DenialQuery{Most: 1}), found(DenialQuery{Attributes: map[string]string{"user": "<u>\n"}}),
		found(DenialQuery{Attributes: map[string]string{"key": "hush"}}), found(DenialQuery{Limit: "other"}))

	n.count(decision.Labels{Version: 2}, 2000, 100)
	wrong := func() string {
		return fmt.Sprint(*must(r.Evidence(r.Context(), 2, 0))(r).Comparisons[0].All.Measures[1].New, must(r.Traffic(r.Context(), time.Hour))(r).Wrong)
	}
	r.refuses(refusal.Invalid, "give a reason", failure(r.MarkDenial(r.Context(), ann, one.ID, MarkRequest{})))
	for _, by := range []Actor{ann, bob} {
		r.expect("ann 0.5 1 1", must(r.MarkDenial(r.Context(), by, one.ID, MarkRequest{Reason: "why"}))(r).Wrong.By, wrong(), r.Marked())
	}
	must(r.MarkDenial(r.Context(), bob, one.ID, MarkRequest{Reason: "no", Undo: true}))(r)
	r.expect("0 0 [denial_marked_wrong denial_unmarked]", wrong(), r.actions(Filter{Action: "denial"}))
}

func denialsStayWithinTheirSize(r *rig) {
	options := r.newDatabase(r.T)
	options.denialsSize = 2000
	r.Plane = r.open(options)
	n := &reporter{rig: r, instance: "a"}
	for cause := range uint64(30) {
		n.send(fleet.Slice{Denials: []fleet.Denial{denialAt(r.now(), cause, nil)}})
	}
	kept := must(r.Denials(r.Context(), DenialQuery{Most: 100}))(r).Denials
	r.expect("29 true", kept[0].ID.Cause, len(kept) > 5 && len(kept) < 15)
}

func (r *rig) guardedCanary(version int64, percent float64, budget *float64) (run string) {
	r.Helper()
	return must(r.Promote(r.Context(), ann, version, Promotion{To: "canary", By: "tenant", Percent: &percent, ErrorBudget: budget}))(r).Rollout.Guard
}

func errorBudget(r *rig) {
	r.apply(atRate(60))
	v, a, b := r.approved(atRate(30)), &reporter{rig: r, instance: "a"}, &reporter{rig: r, instance: "b"}
	burn := func(n *reporter, run string, requests, extra int64) string {
		n.send(fleet.Slice{Burn: decision.Burn{Run: run, Requests: requests, Extra: extra}})
		return r.states()[0]
	}
	r.refuses(refusal.Invalid, "are for a canary", failure(r.Promote(r.Context(), ann, v, Promotion{To: "shadow", ErrorBudget: new(1.0)})))
	r.refuses(refusal.Invalid, "from 0 to 100", failure(r.Promote(r.Context(), ann, v, Promotion{To: "canary", By: "tenant", Percent: new(5.0), ErrorBudget: new(101.0)})))
	r.expect("canary", burn(a, r.guardedCanary(v, 5, nil), 100, 100))

	small := r.guardedCanary(v, 5, new(1.0))
	r.expect("canary canary &{{1000000 10 10000} {1000000 10 10000}}", burn(a, small, 10, 10), burn(b, small, 999_990, 0), must(r.Status(r.Context()))(r).Guard)
	large := r.guardedCanary(v, 50, nil)
	r.expect("canary canary rolled_back", burn(a, small, 100, 100), burn(a, large, 2000, 20), burn(b, large, 50, 1))
	status := must(r.Status(r.Context()))(r)
	r.expect("the canary denied 21 more of 2050 requests than version 2 would have, and its error budget of 1% allows 20 2 true", status.Burned.Reason, status.Version, r.sent().Release.Rollout == nil)
	r.expect("[error_budget_burned rollout_ended] <nil>", r.actions(Filter{Actor: access.System.Name}), r.verify(r.Plane))

	// A good day does not pay for a bad ten minutes.
	long := r.guardedCanary(v, 50, new(1.0))
	r.expect("canary <nil>", burn(a, long, 1e6, 0), must(r.Status(r.Context()))(r).Burned)
	r.pass(rollout.BurnWindow + time.Minute)
	r.expect("rolled_back", burn(a, long, 1000, 11))
}

func versionReport(r *rig) {
	n := &reporter{rig: r, instance: "a"}
	old := r.apply(atRate(60))
	n.count(decision.Labels{Version: old}, 9999, 9999)
	r.pass(2 * time.Hour)
	n.count(decision.Labels{Version: old, Tenant: "acme"}, 10_000, 100)
	v := r.approved(atRate(30))
	compared := func(version int64, window time.Duration) (words []string) {
		report := must(r.Evidence(r.Context(), version, window))(r)
		for _, c := range report.Comparisons {
			words = append(words, fmt.Sprint(c.Kind, " ", c.Old.Version, c.New.Version, c.All.OldRequests, c.All.NewRequests, " ", c.All.Measures[0].Verdict))
		}
		return append(words, report.Notes...)
	}
	r.expect("[version 3 has not been enforced, so there is no before and after version 3 has had no canary]", compared(v, 0))

	r.guardedCanary(v, 10, nil)
	n.count(decision.Labels{Version: old, Canary: v}, 9000, 90)
	r.pass(3 * time.Hour)
	r.guardedCanary(v, 20, nil)
	n.count(decision.Labels{Version: v, Canary: v}, 1000, 10)
	r.expect("[canary_and_rest 2 3 9000 1000 no_clear_change version 3 has not been enforced, so there is no before and after]", compared(0, 0))

	r.expect("<nil>", r.promote(v, "enforce"))
	n.count(decision.Labels{Version: v, Tenant: "acme"}, 2000, 200)
	r.pass(2 * time.Hour)
	n.count(decision.Labels{Version: v}, 5, 0)
	r.expect("[before_and_after 2 3 10000 2000 higher canary_and_rest 2 3 9000 1000 no_clear_change]", compared(0, 0))
	r.expect("before_and_after 2 3 19999 2005 lower", compared(v, 24*time.Hour)[0])

	brief := r.apply(atRate(20))
	r.pass(time.Minute)
	briefer := r.apply(atRate(10))
	r.pass(time.Second)
	must(r.Rollback(r.Context(), ann, RollbackRequest{}))(r)
	r.pass(time.Hour)
	c := must(r.Evidence(r.Context(), briefer, 0))(r).Comparisons[0]
	r.expect("true 1m0s 1s", c.Old.Version == brief, c.Old.To.Sub(c.Old.From).Round(time.Second), c.New.To.Sub(c.New.From).Round(time.Second))
}

func resets(r *rig) {
	for range commands.MaxResets {
		must(r.Reset(r.Context(), ann, decision.Counter{Limit: "a", Key: "user=u"}, decision.ID{}, "why"))(r)
	}
	r.refuses(refusal.Conflict, "100 counters have been reset", failure(r.Reset(r.Context(), ann, decision.Counter{}, decision.ID{}, "why")))
	r.pass(decision.ResetLife)
	must(r.Reset(r.Context(), ann, decision.Counter{Limit: "b"}, decision.ID{}, "why"))(r)
	r.expect("1 [counter_reset]", len(r.sent().Release.Resets), r.actions(Filter{Subject: "limit b", Actor: "ann"}))
}
