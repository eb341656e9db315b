package control

import (
	"context"
	"database/sql"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
)

// DefaultHistory is how long counts of traffic are kept.
const DefaultHistory = 30 * 24 * time.Hour

// Spans are in seconds. What is older than fineHistory has only the longer of each pair.
const (
	finePoint, coarsePoint   = int64(fleet.PointSpan / time.Second), 300
	finePeriod, coarsePeriod = 60, 3600
	fineHistory              = 6 * time.Hour
	tidyEvery                = time.Minute
	// A node's clock counts unless it is further off than this.
	clockSlack = 30 * time.Second
)

// takeSlice refuses none, since the node would send it for ever. sent is the node's clock at the report.
func (t *tx) takeSlice(instance string, s *fleet.Slice, sent time.Time) {
	var taken int64
	t.get(`SELECT slice FROM nodes WHERE instance = $1`, with(instance), &taken)
	if s == nil || s.Number <= taken {
		return
	}
	t.exec(`UPDATE nodes SET slice = $1 WHERE instance = $2`, s.Number, instance)
	var skew int64
	if t.at.Sub(sent).Abs() > clockSlack {
		skew = t.at.Unix() - sent.Unix()
	}
	// Nothing may lie ahead, where it would outlast the retention.
	instant := func(seconds int64) int64 { return min(seconds+skew, t.at.Add(clockSlack).Unix()) }
	for _, p := range s.Points {
		for _, span := range []int64{finePoint, coarsePoint} {
			t.exec(
				`INSERT INTO points (span, start, requests, denied, degraded, errors) VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (span, start) DO UPDATE SET
				requests = points.requests + excluded.requests, denied = points.denied + excluded.denied,
				degraded = points.degraded + excluded.degraded, errors = points.errors + excluded.errors`,
				span,
				instant(p.At)/span*span,
				plausible(p.Requests),
				plausible(p.Denied),
				plausible(p.Degraded),
				plausible(p.Errors),
			)
		}
	}
	if len(s.Rows) > 0 {
		t.addToPeriod(instant(s.At.Unix()), finePeriod, s.Period)
	}
	t.takeIssuers(s.Issuers)
	t.takeDenials(s.Denials)
	t.takeBurn(s.Burn)
}

// plausible keeps a faulty report from making a sum overflow.
func plausible(count int64) int64 { return min(max(count, 0), 1e12) }

func (t *tx) addToPeriod(at, span int64, more ...fleet.Period) {
	var stored fleet.Period
	var sums fleet.Sums
	t.get(`SELECT sums FROM periods WHERE start = $1 AND span = $2`, with(at/span*span, span), asJSON{&stored})
	for _, p := range append(more, stored) {
		sums.Add(p)
	}
	t.exec(
		`INSERT INTO periods (start, span, sums) VALUES ($1, $2, $3) ON CONFLICT (start, span) DO UPDATE SET sums = excluded.sums`,
		at/span*span,
		span,
		asJSON{sums.Period(fleet.KeptRows)},
	)
}

// eachPeriod visits those that overlap the span, and gives the span widened to their ends.
func (t *tx) eachPeriod(from, to time.Time, visit func(fleet.Period)) (coveredFrom, coveredTo time.Time) {
	first := from.Unix()
	last := to.Unix()
	t.each(
		`SELECT start, span, sums FROM periods WHERE start > $1 AND start + span > $2 AND start <= $3 ORDER BY start`,
		with(from.Unix()-coarsePeriod, from.Unix(), to.Unix()),
		func(rows *sql.Rows) error {
			var start, span int64
			var p fleet.Period
			err := rows.Scan(&start, &span, asJSON{&p})
			first = min(first, start)
			last = max(last, start+span)
			visit(p)
			return err
		},
	)
	return time.Unix(first, 0), time.Unix(last, 0)
}

// tidy joins one old hour's minutes, and deletes what has had its time.
func (p *Plane) tidy(ctx context.Context) error {
	return p.change(ctx, system, func(t *tx) error {
		oldest := t.at.Add(-p.options.History)
		oldestFine := t.at.Add(-fineHistory).Unix()
		t.exec(
			`DELETE FROM points WHERE start + span < $1 OR span = $2 AND start < $3`,
			oldest.Unix(),
			finePoint,
			oldestFine,
		)
		t.exec(`DELETE FROM periods WHERE start < $1 AND start + span < $1`, oldest.Unix())
		t.exec(`DELETE FROM wrong_denials WHERE denied_at < $1`, oldest.UnixMicro())
		t.exec(`DELETE FROM issuers WHERE seen_at < $1`, oldest.UnixMicro())
		t.exec(`DELETE FROM denials WHERE taken_at < $1`, t.at.Add(-min(p.options.History, denialHistory)).UnixMicro())
		var hour int64
		if t.get(`SELECT start FROM periods WHERE span = $1 ORDER BY start LIMIT 1`, with(finePeriod), &hour) &&
			hour/coarsePeriod < oldestFine/coarsePeriod {
			const inHour = `FROM periods WHERE span = $1 AND start < $2`
			args := with(finePeriod, hour/coarsePeriod*coarsePeriod+coarsePeriod)
			t.addToPeriod(
				hour,
				coarsePeriod,
				list(t, `SELECT sums `+inHour, args, func(p *fleet.Period) []any { return with(asJSON{p}) })...)
			t.exec(`DELETE `+inHour, args...)
		}
		return nil
	})
}
