package control

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/impact"
)

// DefaultWindow is how long before and after a version a report looks.
const DefaultWindow = time.Hour

// life is when a version was last in canary, and last enforced. A span that has no end goes on.
type life struct {
	canaryFrom, canaryTo, enforcedAt time.Time
	// enforcedBy is the entry of the audit log.
	replaced, enforcedBy int64
}

func (t *tx) lifeOf(number int64) (l life) {
	for _, e := range t.entries(Filter{Subject: versionSubject(number), Latest: true, Most: 1000}) {
		var d struct {
			To       any
			Replaces int64
		}
		_ = json.Unmarshal(e.Details, &d) // an entry without them matters only by its action
		inCanary := !l.canaryFrom.IsZero() && l.canaryTo.IsZero()
		toCanary := e.Action == "version_promoted" && d.To == string(fleet.Canary)
		switch {
		case e.Node != "":
		case toCanary && !inCanary:
			l.canaryFrom = e.Time
			l.canaryTo = time.Time{}
		case inCanary && !toCanary && slices.Contains([]string{"version_promoted", "version_enforced", "rollout_ended"}, e.Action):
			l.canaryTo = e.Time
		}
		if e.Action == "version_enforced" {
			l.enforcedAt = e.Time
			l.replaced = d.Replaces
			l.enforcedBy = e.Seq
		}
	}
	return l
}

// Evidence reports on a version. With 0 that is the one in canary, and else the enforced one.
func (p *Plane) Evidence(ctx context.Context, number int64, window time.Duration) (r impact.Report, err error) {
	window = cmp.Or(window, DefaultWindow)
	if window < time.Minute {
		return r, invalid("the window must be at least a minute")
	}
	err = p.read(ctx, func(t *tx) error {
		if number == 0 && t.Rollout != nil && t.Rollout.Stage == fleet.Canary {
			number = t.Rollout.Version
		}
		v, err := t.version(cmp.Or(number, t.Enforced))
		if err != nil {
			return err
		}
		r = impact.Report{Version: v.Number, Comparisons: []impact.Comparison{}, Notes: []string{}}
		l := t.lifeOf(v.Number)
		switch {
		case l.enforcedAt.IsZero():
			r.Notes = append(
				r.Notes,
				fmt.Sprintf("version %d has not been enforced, so there is no before and after", v.Number),
			)
		case l.replaced == 0:
			r.Notes = append(r.Notes, fmt.Sprintf("version %d is the first, so there is no before", v.Number))
		default:
			// While a canary ran, the old version had only a part of the callers.
			before := l.enforcedAt
			if l.canaryTo.Equal(l.enforcedAt) {
				before = l.canaryFrom
			}
			outside := func(canary int64) bool { return canary != v.Number }
			old := t.side(l.replaced, before.Add(-window), before, outside)
			next := t.side(v.Number, l.enforcedAt, l.enforcedAt.Add(window), outside)
			t.narrowToLives(&old, &next, l)
			r.Comparisons = append(r.Comparisons, impact.Compare(impact.BeforeAndAfter, old, next))
		}
		if l.canaryFrom.IsZero() {
			r.Notes = append(r.Notes, fmt.Sprintf("version %d has had no canary", v.Number))
			return nil
		}
		to := cmp.Or(l.canaryTo, t.at)
		during := func(canary int64) bool { return canary == v.Number }
		r.Comparisons = append(
			r.Comparisons,
			impact.Compare(
				impact.CanaryAndRest,
				t.side(v.Base, l.canaryFrom, to, during),
				t.side(v.Number, l.canaryFrom, to, during),
			),
		)
		return nil
	})
	return r, err
}

// narrowToLives leaves out of the spans the time before the old version came, and after the next one went.
func (t *tx) narrowToLives(old, next *impact.Side, l life) {
	if began := t.lifeOf(old.Version).enforcedAt; began.After(old.From) && !began.After(old.To) {
		old.From = began
	}
	for _, action := range []string{"version_enforced", "version_rolled_back"} {
		if later := t.entries(
			Filter{Action: action, After: l.enforcedBy, Most: 1},
		); len(later) > 0 && next.Version != t.Enforced &&
			later[0].Time.Before(next.To) {
			next.To = later[0].Time
		}
	}
}

// side goes by the version that answered each request, so a period that spans a change counts for both.
func (t *tx) side(version int64, from, to time.Time, takes func(canary int64) bool) impact.Side {
	var sums fleet.Sums
	add := func(key fleet.RowKey, counts *fleet.Counts) {
		if key.Version == version && takes(key.Canary) {
			key.Canary = 0
			sums.AddRow(key, counts)
		}
	}
	// A request is in the period of the report that brought it.
	coveredFrom, coveredTo := t.eachPeriod(from, to.Add(2*fleet.ReportEvery), func(p fleet.Period) {
		for i := range p.Rows {
			add(p.Rows[i].RowKey, &p.Rows[i].Counts)
		}
		sums.Trim(10 * fleet.KeptRows)
	})
	for _, key := range t.wrongDenials(coveredFrom, coveredTo) {
		add(key, &fleet.Counts{Wrong: 1})
	}
	if to.After(t.at) {
		to = t.at
	}
	return impact.Side{Version: version, From: from, To: to, Rows: sums.Period(sums.Len()).Rows}
}
