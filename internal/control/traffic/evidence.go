package traffic

import (
	"cmp"
	"encoding/json"
	"fmt"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/audit"
	"github.com/weirhq/weir/internal/control/denials"
	"github.com/weirhq/weir/internal/control/impact"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/control/versions"
)

// timeline says when a version was last in canary, and when it was last enforced.
type timeline struct {
	// canaryTo is zero while the canary goes on.
	canaryFrom, canaryTo time.Time
	enforcedAt           time.Time
	// replaced is the version that was enforced until enforcedAt.
	replaced int64
	// enforcedSeq is the number of the audit entry that records the enforcement.
	enforcedSeq int64
}

// timelineOf reads a version's timeline from the audit log.
func timelineOf(tx *state.Tx, number int64) (t timeline) {
	for _, e := range audit.List(tx.Tx, audit.Filter{Subject: versions.Subject(number), Latest: true, Most: 1000}) {
		var details struct {
			To       any
			Replaces int64
		}
		_ = json.Unmarshal(e.Details, &details) // An entry without these fields matters only by its action.
		inCanary := !t.canaryFrom.IsZero() && t.canaryTo.IsZero()
		toCanary := e.Action == "version_promoted" && details.To == string(fleet.Canary)
		changesStage := e.Action == "version_promoted" || e.Action == "version_enforced" || e.Action == "rollout_ended"
		switch {
		case e.Node != "": // A node's event changes no stage.
		case toCanary && !inCanary:
			t.canaryFrom = e.Time
			t.canaryTo = time.Time{}
		case inCanary && !toCanary && changesStage:
			t.canaryTo = e.Time
		}
		if e.Action == "version_enforced" {
			t.enforcedAt = e.Time
			t.replaced = details.Replaces
			t.enforcedSeq = e.Seq
		}
	}
	return t
}

// Evidence compares the window of time after a version was enforced with the window before, and its
// canary with the rest of the traffic. The number 0 means the version in canary, if there is one,
// and otherwise the enforced version.
func Evidence(tx *state.Tx, stored versions.Store, number int64, window time.Duration) (impact.Report, error) {
	if number == 0 && tx.Rollout != nil && tx.Rollout.Stage == fleet.Canary {
		number = tx.Rollout.Version
	}
	v, err := stored.Get(cmp.Or(number, tx.Enforced))
	if err != nil {
		return impact.Report{}, err
	}
	r := impact.Report{Version: v.Number, Comparisons: []impact.Comparison{}, Notes: []string{}}
	note := func(text string) { r.Notes = append(r.Notes, fmt.Sprintf("version %d %s", v.Number, text)) }
	t := timelineOf(tx, v.Number)
	switch {
	case t.enforcedAt.IsZero():
		note("has not been enforced, so there is no before and after")
	case t.replaced == 0:
		note("is the first, so there is no before")
	default:
		r.Comparisons = append(r.Comparisons, beforeAndAfter(tx, v.Number, t, window))
	}
	if t.canaryFrom.IsZero() {
		note("has had no canary")
		return r, nil
	}
	to := cmp.Or(t.canaryTo, tx.Now)
	duringCanary := func(canary int64) bool { return canary == v.Number }
	rest := side(tx, v.Base, t.canaryFrom, to, duringCanary)
	canary := side(tx, v.Number, t.canaryFrom, to, duringCanary)
	r.Comparisons = append(r.Comparisons, impact.Compare(impact.CanaryAndRest, rest, canary))
	return r, nil
}

// beforeAndAfter compares the version with the given number and timeline to the version it
// replaced.
func beforeAndAfter(tx *state.Tx, number int64, t timeline, window time.Duration) impact.Comparison {
	// While a canary ran, the old version had only a part of the callers, so the "before" period
	// ends when the canary began.
	end := t.enforcedAt
	if t.canaryTo.Equal(t.enforcedAt) {
		end = t.canaryFrom
	}
	outsideCanary := func(canary int64) bool { return canary != number }
	before := side(tx, t.replaced, end.Add(-window), end, outsideCanary)
	after := side(tx, number, t.enforcedAt, t.enforcedAt.Add(window), outsideCanary)

	// Leave out the time before the old version was enforced, and after the new one was replaced.
	if began := timelineOf(tx, t.replaced).enforcedAt; began.After(before.From) && !began.After(before.To) {
		before.From = began
	}
	for _, action := range []string{"version_enforced", "version_rolled_back"} {
		later := audit.List(tx.Tx, audit.Filter{Action: action, After: t.enforcedSeq, Most: 1})
		if len(later) > 0 && number != tx.Enforced && later[0].Time.Before(after.To) {
			after.To = later[0].Time
		}
	}
	return impact.Compare(impact.BeforeAndAfter, before, after)
}

// side sums the requests that one version decided between two times. Rows are picked by version, so
// a stored period in which the version changed adds to the sums of both versions. includes further
// selects rows by the version that was then in canary.
func side(tx *state.Tx, version int64, from, to time.Time, includes func(canary int64) bool) impact.Side {
	var sums fleet.Sums
	add := func(key fleet.RowKey, counts *fleet.Counts) {
		if key.Version == version && includes(key.Canary) {
			key.Canary = 0
			sums.AddRow(key, counts)
		}
	}
	// A request is counted in the period of the report that brought it, which is a little later.
	coveredFrom, coveredTo := eachPeriod(tx, from, to.Add(2*fleet.ReportEvery), func(p fleet.Period) {
		for i := range p.Rows {
			add(p.Rows[i].RowKey, &p.Rows[i].Counts)
		}
		sums.Trim(10 * fleet.KeptRows)
	})
	for _, key := range denials.MarkedWrong(tx, coveredFrom, coveredTo) {
		add(key, &fleet.Counts{Wrong: 1})
	}
	if to.After(tx.Now) {
		to = tx.Now
	}
	return impact.Side{Version: version, From: from, To: to, Rows: sums.Period(sums.Len()).Rows}
}
