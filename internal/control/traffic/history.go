// Package traffic stores the counts of requests that nodes report, and sums them for charts and for
// the report on a version.
//
// It keeps two series. Points are the fleet's totals over a few seconds or minutes. Periods cover a
// minute or an hour, and are broken down by version, tenant, route and region. history.go stores
// both, summary.go sums them for the console, and evidence.go picks the periods that package impact
// compares.
package traffic

import (
	"database/sql"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/nodes"
	"github.com/weirhq/weir/internal/control/state"
)

// These are the lengths in seconds of points, which are the fleet's totals for charts, and of
// periods, which are counts by version, tenant, route and region.
const (
	finePoint    = int64(fleet.PointSpan / time.Second)
	coarsePoint  = 300
	finePeriod   = 60
	coarsePeriod = 3600
)

// FineHistory is how long counts are kept at their finest resolution in time. Older counts exist
// only in coarser steps.
const FineHistory = 6 * time.Hour

// Record adds the counts from one of a node's activity reports to the history. The argument sent is
// the node's clock at the report. If that clock is far off, Record shifts the counts to the control
// plane's time.
func Record(tx *state.Tx, s *fleet.Slice, sent time.Time) {
	var skew int64
	if tx.Now.Sub(sent).Abs() > nodes.ClockSlack {
		skew = tx.Now.Unix() - sent.Unix()
	}
	// No count may lie in the future, where it would outlast the history.
	corrected := func(seconds int64) int64 { return min(seconds+skew, tx.Now.Add(nodes.ClockSlack).Unix()) }
	const upsert = `INSERT INTO points (span, start, requests, denied, degraded, errors)
		VALUES ($1, $2, $3, $4, $5, $6) ON CONFLICT (span, start) DO UPDATE SET
		requests = points.requests + excluded.requests, denied = points.denied + excluded.denied,
		degraded = points.degraded + excluded.degraded, errors = points.errors + excluded.errors`
	for _, p := range s.Points {
		for _, span := range []int64{finePoint, coarsePoint} {
			tx.Exec(upsert, span, corrected(p.At)/span*span,
				db.BoundCount(p.Requests), db.BoundCount(p.Denied), db.BoundCount(p.Degraded), db.BoundCount(p.Errors))
		}
	}
	if len(s.Rows) > 0 {
		addToPeriod(tx, corrected(s.At.Unix()), finePeriod, s.Period)
	}
}

// addToPeriod adds counts to the stored period of span seconds that contains the Unix time at.
func addToPeriod(tx *state.Tx, at, span int64, more ...fleet.Period) {
	start := at / span * span
	var stored fleet.Period
	tx.Get(`SELECT sums FROM periods WHERE start = $1 AND span = $2`, []any{start, span}, db.JSON(&stored))
	var sums fleet.Sums
	for _, p := range append(more, stored) {
		sums.Add(p)
	}
	const upsert = `INSERT INTO periods (start, span, sums) VALUES ($1, $2, $3)
		ON CONFLICT (start, span) DO UPDATE SET sums = excluded.sums`
	tx.Exec(upsert, start, span, db.JSON(sums.Period(fleet.KeptRows)))
}

// eachPeriod calls visit for each stored minute or hour of counts that overlaps the time between
// from and to. It returns from and to, widened to the ends of the visited periods.
func eachPeriod(tx *state.Tx, from, to time.Time, visit func(fleet.Period)) (coveredFrom, coveredTo time.Time) {
	const query = `SELECT start, span, sums FROM periods
		WHERE start > $1 AND start + span > $2 AND start <= $3 ORDER BY start`
	first := from.Unix()
	last := to.Unix()
	tx.Each(query, []any{first - coarsePeriod, first, last}, func(rows *sql.Rows) error {
		var start, span int64
		var p fleet.Period
		err := rows.Scan(&start, &span, db.JSON(&p))
		first = min(first, start)
		last = max(last, start+span)
		visit(p)
		return err
	})
	return time.Unix(first, 0), time.Unix(last, 0)
}

// Prune deletes the counts that are older than history. It also merges the minutes of the oldest
// hour beyond FineHistory into one period.
func Prune(tx *state.Tx, history time.Duration) {
	oldest := tx.Now.Add(-history).Unix()
	oldestFine := tx.Now.Add(-FineHistory).Unix()
	tx.Exec(`DELETE FROM points WHERE start + span < $1 OR span = $2 AND start < $3`, oldest, finePoint, oldestFine)
	tx.Exec(`DELETE FROM periods WHERE start < $1 AND start + span < $1`, oldest)

	var firstMinute int64
	found := tx.Get(`SELECT start FROM periods WHERE span = $1 ORDER BY start LIMIT 1`, []any{finePeriod}, &firstMinute)
	if !found || firstMinute/coarsePeriod >= oldestFine/coarsePeriod {
		return
	}
	const inHour = `FROM periods WHERE span = $1 AND start < $2`
	hourEnd := firstMinute/coarsePeriod*coarsePeriod + coarsePeriod
	minutes := db.ListJSON[fleet.Period](tx.Tx, `SELECT sums `+inHour, finePeriod, hourEnd)
	addToPeriod(tx, firstMinute, coarsePeriod, minutes...)
	tx.Exec(`DELETE `+inHour, finePeriod, hourEnd)
}
