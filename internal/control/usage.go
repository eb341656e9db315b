package control

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/limit/amount"
)

const (
	usageHours   = 400 * 24
	maxUsageRows = 100_000
	maxUsageText = 256
	// maxCount keeps a faulty report from making a sum overflow.
	maxCount = 1e16
)

func hourOf(t time.Time) int64 { return t.Unix() / 3600 }

func countColumns() []string {
	return []string{"calls", "estimated", "input", "cached", "cache_write", "output", "money"}
}

// takeUsage refuses none, since the node would send it for ever.
func (t *tx) takeUsage(batches []fleet.UsageBatch) {
	sums := map[fleet.UsageKey]fleet.UsageCounts{}
	for _, b := range batches {
		source := storable(b.Source, maxNameSize)
		taken := int64(0)
		t.get(`SELECT number FROM usage_sources WHERE source = $1`, with(source), &taken)
		if b.Number <= taken {
			continue
		}
		t.exec(
			`INSERT INTO usage_sources (source, number, hour) VALUES ($1, $2, $3) ON CONFLICT (source) DO UPDATE SET number = excluded.number, hour = excluded.hour`,
			source,
			b.Number,
			hourOf(t.at),
		)
		for _, u := range b.Rows {
			for _, text := range []*string{&u.Tenant, &u.Model, &u.Route, &u.Upstream, &u.Unit} {
				*text = storable(*text, maxUsageText)
			}
			for _, n := range []*int64{&u.Calls, &u.Estimated, &u.Input, &u.Cached, &u.CacheWrite, &u.Output, &u.Money} {
				*n = min(max(*n, 0), maxCount)
			}
			sums[u.UsageKey] = sums[u.UsageKey].Plus(u.UsageCounts)
		}
	}
	if len(sums) == 0 {
		return
	}
	for keys := range slices.Chunk(slices.Collect(maps.Keys(sums)), 25) {
		t.addUsage(keys, sums)
	}
	t.exec(`DELETE FROM model_usage WHERE hour < $1`, hourOf(t.at)-usageHours)
	t.exec(`DELETE FROM usage_sources WHERE hour < $1`, hourOf(t.at)-usageHours)
}

func (t *tx) addUsage(keys []fleet.UsageKey, sums map[fleet.UsageKey]fleet.UsageCounts) {
	var rows, additions []string
	var args []any
	for _, k := range keys {
		c := sums[k]
		places := []string{}
		for _, arg := range with(k.Hour, k.Tenant, k.Model, k.Route, k.Upstream, k.Unit, c.Calls, c.Estimated, c.Input, c.Cached, c.CacheWrite, c.Output, c.Money) {
			args = append(args, arg)
			places = append(places, fmt.Sprint("$", len(args)))
		}
		rows = append(rows, "("+strings.Join(places, ", ")+")")
	}
	for _, column := range countColumns() {
		additions = append(additions, fmt.Sprintf("%[1]s = model_usage.%[1]s + excluded.%[1]s", column))
	}
	const key = "hour, tenant, model, route, upstream, unit"
	t.exec(fmt.Sprintf(`INSERT INTO model_usage (%[1]s, %[2]s) VALUES %[3]s ON CONFLICT (%[1]s) DO UPDATE SET %[4]s`,
		key, strings.Join(countColumns(), ", "), strings.Join(rows, ", "), strings.Join(additions, ", ")), args...)
}

// UsageQuery picks and groups usage. By default it is this month's in UTC, by tenant and model.
type UsageQuery struct {
	Since, Until  time.Time
	Tenant, Model string
	// By has names with commas between.
	By string
}

// UsageReport has a span of whole hours, which takes in all that was asked for.
type UsageReport struct {
	Since time.Time  `json:"since"`
	Until time.Time  `json:"until"`
	By    []string   `json:"by"`
	Rows  []UsageRow `json:"usage"`
}

// UsageRow has only the keys that it is grouped by, and a cost only with a unit.
type UsageRow struct {
	Time     time.Time `json:"time,omitzero"`
	Tenant   *string   `json:"tenant,omitempty"`
	Model    *string   `json:"model,omitempty"`
	Route    *string   `json:"route,omitempty"`
	Upstream *string   `json:"upstream,omitempty"`
	fleet.UsageCounts
	Tokens int64           `json:"tokens"`
	Cost   *amount.Decimal `json:"cost,omitempty"`
	Unit   string          `json:"unit,omitempty"`
}

func (q UsageQuery) groups() (by []string, err error) {
	choices := []string{"day", "hour", "tenant", "model", "route", "upstream"}
	for name := range strings.SplitSeq(cmp.Or(q.By, "tenant,model"), ",") {
		name = strings.ToLower(strings.TrimSpace(name))
		if !slices.Contains(choices, name) {
			return nil, invalid("usage cannot be grouped by %.64q; %s", name, yamlfile.Suggest(name, choices))
		}
		if !slices.Contains(by, name) {
			by = append(by, name)
		}
	}
	if slices.Contains(by, "day") && slices.Contains(by, "hour") {
		return nil, invalid("group usage by day or by hour, not both")
	}
	return by, nil
}

// Usage sums what the nodes have reported.
func (p *Plane) Usage(ctx context.Context, q UsageQuery) (r UsageReport, err error) {
	r.By, err = q.groups()
	if err != nil {
		return r, err
	}
	now := p.now()
	until := cmp.Or(q.Until, now.Add(time.Microsecond)).UTC()
	last := until.Add(-time.Microsecond)
	r.Since, r.Until = cmp.Or(
		q.Since,
		time.Date(last.Year(), last.Month(), 1, 0, 0, 0, 0, time.UTC),
	).UTC().Truncate(
		time.Hour,
	), last.Truncate(
		time.Hour,
	).Add(
		time.Hour,
	)
	if !r.Since.Before(r.Until) {
		return r, invalid("since must be before until")
	}
	err = p.read(ctx, func(t *tx) error {
		r.Rows = t.usage(q, r)
		if len(r.Rows) > maxUsageRows {
			return invalid("that is more than %d rows; ask for a shorter time, or group by less", maxUsageRows)
		}
		return nil
	})
	return r, err
}

func (t *tx) usage(q UsageQuery, r UsageReport) []UsageRow {
	var groups, sums []string
	for _, name := range r.By {
		groups = append(
			groups,
			cmp.Or(map[string]string{"hour": "hour * 3600000000", "day": "hour / 24 * 86400000000"}[name], name),
		)
	}
	for _, column := range countColumns() {
		sums = append(sums, "CAST(SUM("+column+") AS BIGINT)")
	}
	query := fmt.Sprintf(
		`SELECT %[1]s, %[2]s FROM model_usage WHERE hour >= $1 AND hour < $2 AND ($3 = '' OR tenant = $3) AND ($4 = '' OR model = $4)
		GROUP BY %[1]s ORDER BY %[1]s LIMIT %[3]d`,
		strings.Join(append(groups, "unit"), ", "),
		strings.Join(sums, ", "),
		maxUsageRows+1,
	)
	rows := list(
		t,
		query,
		with(hourOf(r.Since), hourOf(r.Until), storable(q.Tenant, maxUsageText), storable(q.Model, maxUsageText)),
		func(u *UsageRow) (fields []any) {
			for _, name := range r.By {
				fields = append(
					fields,
					map[string]any{"day": asTime{&u.Time}, "hour": asTime{&u.Time}, "tenant": &u.Tenant, "model": &u.Model, "route": &u.Route, "upstream": &u.Upstream}[name],
				)
			}
			return append(
				fields,
				&u.Unit,
				&u.Calls,
				&u.Estimated,
				&u.Input,
				&u.Cached,
				&u.CacheWrite,
				&u.Output,
				&u.Money,
			)
		},
	)
	for i := range rows {
		u := &rows[i]
		u.Tokens = u.Input + u.Output
		if u.Unit != "" {
			u.Cost = &amount.Decimal{Digits: u.Money, Decimals: fleet.MoneyDecimals}
			u.Money = 0
		}
	}
	return rows
}
