package usage

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/weirhq/weir/internal/api/fleet"
	"github.com/weirhq/weir/internal/base/yamlfile"
	"github.com/weirhq/weir/internal/control/db"
	"github.com/weirhq/weir/internal/control/refusal"
	"github.com/weirhq/weir/internal/control/state"
	"github.com/weirhq/weir/internal/limit/amount"
)

// maxRows is the most rows that a Report may have.
const maxRows = 100_000

// Query selects and groups usage.
type Query struct {
	// Until defaults to now, and Since to the start of the month of Until, in UTC.
	Since, Until time.Time
	// Tenant and Model, if set, must match exactly.
	Tenant, Model string
	// By lists what to group by, with commas between: day or hour, tenant, model, route and
	// upstream. It defaults to "tenant,model".
	By string
}

// Report is the result of a Query.
type Report struct {
	// Since and Until are the query's times, widened to whole hours.
	Since time.Time `json:"since"`
	Until time.Time `json:"until"`
	By    []string  `json:"by"`
	Rows  []Row     `json:"usage"`
}

// Row is the usage of one group. Of its first five fields, only those that it is grouped by are
// set.
type Row struct {
	Time     time.Time `json:"time,omitzero"`
	Tenant   *string   `json:"tenant,omitempty"`
	Model    *string   `json:"model,omitempty"`
	Route    *string   `json:"route,omitempty"`
	Upstream *string   `json:"upstream,omitempty"`
	fleet.UsageCounts
	// Tokens is the sum of input and output.
	Tokens int64 `json:"tokens"`
	// Cost is an amount of Unit. It is nil for calls that have no price.
	Cost *amount.Decimal `json:"cost,omitempty"`
	Unit string          `json:"unit,omitempty"`
}

// NewReport checks a query, and returns its Report without the rows. It needs no database.
func NewReport(q Query, now time.Time) (r Report, err error) {
	r.By, err = parseGroups(cmp.Or(q.By, "tenant,model"))
	if err != nil {
		return r, err
	}
	last := now.UTC()
	if !q.Until.IsZero() {
		last = q.Until.UTC().Add(-time.Microsecond)
	}
	monthStart := time.Date(last.Year(), last.Month(), 1, 0, 0, 0, 0, time.UTC)
	r.Since = cmp.Or(q.Since, monthStart).UTC().Truncate(time.Hour)
	r.Until = last.Truncate(time.Hour).Add(time.Hour)
	if !r.Since.Before(r.Until) {
		return r, refusal.Invalid.New("since must be before until")
	}
	return r, nil
}

func parseGroups(list string) (groups []string, err error) {
	choices := []string{"day", "hour", "tenant", "model", "route", "upstream"}
	for name := range strings.SplitSeq(list, ",") {
		name = strings.ToLower(strings.TrimSpace(name))
		if !slices.Contains(choices, name) {
			suggestion := yamlfile.Suggest(name, choices)
			return nil, refusal.Invalid.New("usage cannot be grouped by %.64q; %s", name, suggestion)
		}
		if !slices.Contains(groups, name) {
			groups = append(groups, name)
		}
	}
	if slices.Contains(groups, "day") && slices.Contains(groups, "hour") {
		return nil, refusal.Invalid.New("group usage by day or by hour, not both")
	}
	return groups, nil
}

// Fill reads the rows of a report that NewReport made for q. It refuses a result that is too large.
func (r *Report) Fill(tx *state.Tx, q Query) error {
	var groups, sums []string
	for _, name := range r.By {
		groups = append(groups, groupExpression(name))
	}
	groups = append(groups, "unit")
	for _, column := range countColumns() {
		sums = append(sums, "CAST(SUM("+column+") AS BIGINT)")
	}
	const format = `SELECT %[1]s, %[2]s FROM model_usage
		WHERE hour >= $1 AND hour < $2 AND ($3 = '' OR tenant = $3) AND ($4 = '' OR model = $4)
		GROUP BY %[1]s ORDER BY %[1]s LIMIT %[3]d`
	query := fmt.Sprintf(format, strings.Join(groups, ", "), strings.Join(sums, ", "), maxRows+1)
	args := []any{
		HourOf(r.Since),
		HourOf(r.Until),
		db.Storable(q.Tenant, maxNameSize),
		db.Storable(q.Model, maxNameSize),
	}
	r.Rows = db.List(tx.Tx, query, args, func(u *Row) (fields []any) {
		for _, name := range r.By {
			fields = append(fields, u.groupField(name))
		}
		return append(fields, &u.Unit, &u.Calls, &u.Estimated, &u.Input, &u.Cached, &u.CacheWrite, &u.Output, &u.Money)
	})
	if len(r.Rows) > maxRows {
		return refusal.Invalid.New("that is more than %d rows; ask for a shorter time, or group by less", maxRows)
	}
	for i := range r.Rows {
		u := &r.Rows[i]
		u.Tokens = u.Input + u.Output
		if u.Unit != "" {
			u.Cost = &amount.Decimal{Digits: u.Money, Decimals: fleet.MoneyDecimals}
			u.Money = 0
		}
	}
	return nil
}

// groupExpression returns the SQL for a group's value. A time is in microseconds, as db.Time needs.
func groupExpression(group string) string {
	switch group {
	case "hour":
		return "hour * 3600000000"
	case "day":
		return "hour / 24 * 86400000000"
	}
	return group
}

// groupField returns the target that a group's value is scanned into.
func (u *Row) groupField(group string) any {
	switch group {
	case "tenant":
		return &u.Tenant
	case "model":
		return &u.Model
	case "route":
		return &u.Route
	case "upstream":
		return &u.Upstream
	}
	return db.Time(&u.Time)
}
