package traffic

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/denials"
	"github.com/weirhq/weir/internal/control/nodes"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/limit/decision"
)

const (
	maxChartPoints = 300
	// listed is how many limits, tenants and keys a Summary names.
	listed = 20
	// unreported is how far back some node's counts may still be missing.
	unreported = fleet.ReportEvery + time.Second
)

// Summary is the whole fleet's traffic, over a span of time that ends now.
type Summary struct {
	// Step is the number of seconds from one point to the next.
	Step int64 `json:"step"`
	// Points end a little before now, so that every node has had time to report.
	Points []fleet.Point `json:"points"`
	// Limits and Tenants list the traffic of each limit and each tenant, with the most denials
	// first. They cover whole minutes, or whole hours for older counts.
	Limits  []fleet.LimitCount `json:"limits"`
	Tenants []TenantCount      `json:"tenants"`
	// Requests and Denied are the totals over the same time as Tenants.
	Requests int64 `json:"requests"`
	Denied   int64 `json:"denied"`
	// Wrong counts the denials in the summary's span that someone has marked as wrong.
	Wrong int64 `json:"marked_wrong"`
	// Keys sums the nodes' busiest keys of the last few seconds, whatever the span.
	Keys []decision.HotKey `json:"keys"`
}

// TenantCount is one tenant's traffic. Tenant is empty for the requests that had no tenant.
type TenantCount struct {
	Tenant   string `json:"tenant"`
	Requests int64  `json:"requests"`
	Denied   int64  `json:"denied"`
}

// Summarize returns the traffic of the last span of time.
func Summarize(tx *state.Tx, span time.Duration) (s Summary) {
	s.Step, s.Points = chart(tx, span)
	var sums fleet.Sums
	from, to := eachPeriod(tx, tx.Now.Add(-span), tx.Now.Add(nodes.ClockSlack), func(p fleet.Period) {
		for i := range p.Rows {
			// Drop every label but the tenant, so that the rows of one tenant add up.
			r := &p.Rows[i]
			r.RowKey = fleet.RowKey{Labels: decision.Labels{Tenant: r.Tenant}}
			r.Counts = fleet.Counts{Requests: r.Requests, Denied: r.Denied}
			s.Requests += r.Requests
			s.Denied += r.Denied
		}
		sums.Add(p)
		sums.Trim(10 * fleet.KeptRows)
	})
	top := sums.Period(listed)
	s.Limits = append([]fleet.LimitCount{}, top.Limits[:min(len(top.Limits), listed)]...)
	s.Tenants = []TenantCount{}
	for _, r := range top.Rows {
		s.Tenants = append(s.Tenants, TenantCount{r.Tenant, r.Requests, r.Denied})
	}
	slices.SortStableFunc(s.Tenants, func(a, b TenantCount) int { return cmp.Compare(b.Denied, a.Denied) })
	s.Wrong = int64(len(denials.MarkedWrong(tx, from, to)))
	s.Keys = hotKeys(tx)
	return s
}

// chart divides span into at most maxChartPoints steps, and returns a point for each, even if
// quiet.
func chart(tx *state.Tx, span time.Duration) (step int64, points []fleet.Point) {
	seconds := int64(span / time.Second)
	resolution := finePoint
	if span > FineHistory {
		resolution = coarsePoint
	}
	step = max((seconds+maxChartPoints*resolution-1)/(maxChartPoints*resolution), 1) * resolution
	end := tx.Now.Add(-unreported).Unix() / resolution * resolution
	points = make([]fleet.Point, seconds/step)
	start := end - int64(len(points))*step
	for i := range points {
		points[i].At = start + int64(i)*step
	}
	const query = `SELECT start, requests, denied, degraded, errors FROM points
		WHERE span = $1 AND start >= $2 AND start < $3`
	stored := db.List(tx.Tx, query, []any{resolution, start, end}, func(p *fleet.Point) []any {
		return []any{&p.At, &p.Requests, &p.Denied, &p.Degraded, &p.Errors}
	})
	for _, p := range stored {
		points[(p.At-start)/step].Add(p)
	}
	return step, points
}

// hotKeys sums the busiest keys of the nodes that are not silent, and returns the top of that list.
func hotKeys(tx *state.Tx) []decision.HotKey {
	type counter struct{ limit, key string }
	sums := map[counter]decision.HotKey{}
	for _, n := range nodes.ListDetails(tx) {
		if n.Detail == nil || n.IsSilent(tx.Now) {
			continue
		}
		for _, k := range n.Detail.Keys {
			c := counter{k.Limit, k.Key}
			sums[c] = decision.HotKey{
				Limit:           k.Limit,
				Key:             k.Key,
				PerSecond:       sums[c].PerSecond + k.PerSecond,
				DeniedPerSecond: sums[c].DeniedPerSecond + k.DeniedPerSecond,
			}
		}
	}
	return decision.HeaviestKeys(slices.AppendSeq([]decision.HotKey{}, maps.Values(sums)), listed)
}
