package cli

import (
	"cmp"
	"encoding/csv"
	"fmt"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/spf13/cobra"

	"github.com/weirhq/weir/internal/base/csvutil"
	"github.com/weirhq/weir/internal/control"
)

func (a *app) usageCommand() *cobra.Command {
	var q control.UsageQuery
	format := "table"
	cmd := &cobra.Command{
		Use:   "usage",
		Short: "Show or export the tokens and cost of LLM calls, by tenant and model",
		Args:  cobra.NoArgs,
		Example: "  weir usage\n" +
			"  weir usage --tenant acme --by day,model --since 7d\n" +
			"  weir usage --since 2026-11-01 --until 2026-12-01 --format csv > november.csv",
	}
	f := cmd.Flags()
	f.Var(timeFlag{&q.Since, -1}, "since",
		"start at this time, or this long ago (default: the start of the month, in UTC)")
	f.Var(timeFlag{&q.Until, -1}, "until", "end before this time, or this long ago")
	f.StringVar(&q.Tenant, "tenant", "", "only the tenant with this `name`")
	f.StringVar(&q.Model, "model", "", "only the model with this `name`")
	f.StringVar(&q.By, "by", "tenant,model", "group by these `names`: day or hour, tenant, model, route, upstream")
	f.Var(oneOf(&format, "table", "csv"), "format", "the output format")
	return a.withAdmin(cmd, func(s *invocation) error {
		query := url.Values{"tenant": {q.Tenant}, "model": {q.Model}, "by": {q.By}}
		setSpan(query, q.Since, q.Until)
		report, err := get[control.UsageReport](s, "/v1/usage?"+query.Encode())
		if err == nil && format == "csv" && !s.json {
			return csv.NewWriter(s.out).WriteAll(usageRecords(report))
		}
		return s.show(report, err, func() { s.usageTable(report) })
	})
}

// usageKeys returns a row's value for each of the groups in by.
func usageKeys(by []string, u control.UsageRow) (keys []string) {
	texts := map[string]*string{
		"day":      new(u.Time.Format(time.DateOnly)),
		"hour":     new(formatTime(u.Time)),
		"tenant":   u.Tenant,
		"model":    u.Model,
		"route":    u.Route,
		"upstream": u.Upstream,
	}
	for _, name := range by {
		keys = append(keys, *cmp.Or(texts[name], new("")))
	}
	return keys
}

// usageRecords returns a usage report as the records of a CSV file, with a header.
func usageRecords(r control.UsageReport) [][]string {
	columns := []string{
		"calls", "estimated_calls", "input_tokens", "cached_input_tokens", "cache_write_tokens", "output_tokens",
		"tokens", "cost", "unit",
	}
	records := [][]string{slices.Concat(r.By, columns)}
	for _, u := range r.Rows {
		record := usageKeys(r.By, u)
		for i := range record {
			record[i] = csvutil.EscapeFormula(record[i])
		}
		cost := ""
		if u.Cost != nil {
			cost = u.Cost.String()
		}
		counts := strings.Fields(fmt.Sprint(u.Calls, u.Estimated, u.Input, u.Cached, u.CacheWrite, u.Output, u.Tokens))
		records = append(records, append(slices.Concat(record, counts), cost, csvutil.EscapeFormula(u.Unit)))
	}
	return records
}

func (s *invocation) usageTable(r control.UsageReport) {
	header := strings.ToUpper(strings.Join(r.By, "\t")) + "\tCALLS\tESTIMATED\tINPUT\tCACHED\tOUTPUT\tCOST"
	rows := rowsOf(r.Rows, func(u control.UsageRow) (cells []any) {
		for _, key := range usageKeys(r.By, u) {
			cells = append(cells, cmp.Or(key, "-"))
		}
		cost := "-"
		if u.Cost != nil {
			cost = u.Cost.String() + " " + u.Unit
		}
		return append(cells, u.Calls, u.Estimated, u.Input, u.Cached, u.Output, cost)
	})
	s.table(fmt.Sprintf("no usage from %s to %s", formatTime(r.Since), formatTime(r.Until)), header, rows)
}
