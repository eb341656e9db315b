package control

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/limit/engine"
	"github.com/weirhq/weir/internal/limit/policy"
)

const (
	maxChartPoints = 300
	listedTraffic  = 20
	// unreported is how far back some node's counts may still be missing.
	unreported = fleet.ReportEvery + time.Second
)

// Traffic is the whole fleet's, over a span that ends now.
type Traffic struct {
	// Step is the seconds from one point to the next. The points end where every node has had time to report.
	Step   int64         `json:"step"`
	Points []fleet.Point `json:"points"`
	// Limits and Tenants have the most denied first. They go by whole minutes, or hours where those are old.
	Limits  []fleet.LimitCount `json:"limits"`
	Tenants []TenantCount      `json:"tenants"`
	// Requests, Denied and Wrong, the denials marked so, are of the same time.
	Requests int64 `json:"requests"`
	Denied   int64 `json:"denied"`
	Wrong    int64 `json:"marked_wrong"`
	// Keys sums the nodes' heaviest of the last seconds, whatever the span.
	Keys []engine.HotKey `json:"keys"`
}

// TenantCount has no tenant for the requests that had none.
type TenantCount struct {
	Tenant   string `json:"tenant"`
	Requests int64  `json:"requests"`
	Denied   int64  `json:"denied"`
}

// Traffic sums what the nodes have reported.
func (p *Plane) Traffic(ctx context.Context, span time.Duration) (traffic Traffic, err error) {
	if span < time.Minute || span > max(p.options.History, time.Hour) {
		return traffic, invalid(
			"the span must be from a minute to %s (the control plane's --history)",
			policy.SpanWords(max(p.options.History, time.Hour)),
		)
	}
	err = p.read(ctx, func(t *tx) error {
		traffic.Step, traffic.Points = t.points(span)
		var sums fleet.Sums
		from, to := t.eachPeriod(t.at.Add(-span), t.at.Add(clockSlack), func(p fleet.Period) {
			for i := range p.Rows {
				r := &p.Rows[i]
				r.RowKey, r.Counts = fleet.RowKey{
					Labels: engine.Labels{Tenant: r.Tenant},
				}, fleet.Counts{
					Requests: r.Requests,
					Denied:   r.Denied,
				}
				traffic.Requests = traffic.Requests + r.Requests
				traffic.Denied = traffic.Denied + r.Denied
			}
			sums.Add(p)
			sums.Trim(10 * fleet.KeptRows)
		})
		top := sums.Period(listedTraffic)
		traffic.Limits = append([]fleet.LimitCount{}, top.Limits[:min(len(top.Limits), listedTraffic)]...)
		traffic.Tenants = []TenantCount{}
		for _, r := range top.Rows {
			traffic.Tenants = append(traffic.Tenants, TenantCount{r.Tenant, r.Requests, r.Denied})
		}
		slices.SortStableFunc(traffic.Tenants, func(a, b TenantCount) int { return cmp.Compare(b.Denied, a.Denied) })
		traffic.Wrong, traffic.Keys = int64(len(t.wrongDenials(from, to))), t.hotKeys()
		return nil
	})
	return traffic, err
}

// points has one for each step, even a quiet one.
func (t *tx) points(span time.Duration) (step int64, points []fleet.Point) {
	seconds := int64(span / time.Second)
	stored := finePoint
	if span > fineHistory {
		stored = coarsePoint
	}
	step = max((seconds+maxChartPoints*stored-1)/(maxChartPoints*stored), 1) * stored
	end := t.at.Add(-unreported).Unix() / stored * stored
	points = make([]fleet.Point, seconds/step)
	start := end - int64(len(points))*step
	for i := range points {
		points[i].At = start + int64(i)*step
	}
	for _, p := range list(t, `SELECT start, requests, denied, degraded, errors FROM points WHERE span = $1 AND start >= $2 AND start < $3`, with(stored, start, end),
		func(p *fleet.Point) []any { return with(&p.At, &p.Requests, &p.Denied, &p.Degraded, &p.Errors) }) {
		points[(p.At-start)/step].Add(p)
	}
	return step, points
}

func (t *tx) hotKeys() []engine.HotKey {
	sums := map[[2]string]engine.HotKey{}
	for _, n := range t.nodesInDetail() {
		if n.Detail == nil || t.at.Sub(n.SeenAt) > silentAfter {
			continue
		}
		for _, k := range n.Detail.Keys {
			sum := sums[[2]string{k.Limit, k.Key}]
			sums[[2]string{k.Limit, k.Key}] = engine.HotKey{
				Limit:           k.Limit,
				Key:             k.Key,
				PerSecond:       sum.PerSecond + k.PerSecond,
				DeniedPerSecond: sum.DeniedPerSecond + k.DeniedPerSecond,
			}
		}
	}
	return engine.Heaviest(slices.AppendSeq([]engine.HotKey{}, maps.Values(sums)), listedTraffic)
}

// NodeDetail is a node's whole last report. Detail is nil until it has sent one.
type NodeDetail struct {
	NodeStatus
	Detail *fleet.Detail `json:"detail,omitempty"`
}

// Nodes asks none of them.
func (p *Plane) Nodes(ctx context.Context) (nodes []NodeDetail, err error) {
	err = p.read(ctx, func(t *tx) error {
		nodes = t.nodesInDetail()
		return nil
	})
	return nodes, err
}

func (t *tx) nodesInDetail() []NodeDetail {
	nodes := []NodeDetail{}
	for _, status := range t.nodes() {
		n := NodeDetail{NodeStatus: status}
		t.get(`SELECT detail FROM nodes WHERE instance = $1`, with(status.instance), asJSON{&n.Detail})
		nodes = append(nodes, n)
	}
	return nodes
}
