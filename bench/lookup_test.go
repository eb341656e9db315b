package bench

import (
	"fmt"
	"strings"
	"testing"

	"github.com/weirhq/weir"
	"github.com/weirhq/weir/internal/testenv"
)

// BenchmarkLookup has requests come with 10 keys of a small table, with 10 of a
// large one, and with all of the large one. They share one counter, so that only
// the table differs.
func BenchmarkLookup(b *testing.B) {
	asking := func(rows, asked int) contender {
		keys := newKeySet(rows)
		var table strings.Builder
		table.WriteString("api_key,tenant,plan,rate:api\n")
		for i, name := range keys.names {
			fmt.Fprintf(&table, "%s,tenant-%d,pro,1e9/365day\n", name, i)
		}
		limiter := newLimiter(b, fmt.Sprintf(`
attributes: {api_key: {header: X-API-Key, secret: true}}
lookup: {by: api_key, file: %q, unknown: deny}
limits: [{name: api, match: {plan: pro, tenant: "tenant-*"}, rate: 1/365day, algorithm: token_bucket}]`, testenv.File(b, "rows.csv", table.String())), weir.Config{})
		keys, ctx := keys.inOrder(func(n int) int { return n * 7919 % asked * (rows / asked) }), b.Context()
		return func(_, n int) bool {
			d, err := limiter.Allow(ctx, weir.Request{Attrs: weir.Attrs{"api_key", keys.at(n)}})
			return err == nil && d.Allowed && d.Limit == "api"
		}
	}
	results := race(b, 1, asking(10, 10), asking(manyKeys, 10), asking(manyKeys, manyKeys))
	b.ReportMetric(1e9/median(results[0].rates), "small-ns")
	b.ReportMetric(results[0].over(results[1]), "cost-ratio-ten-asked")
	b.ReportMetric(results[0].over(results[2]), "cost-ratio-all-asked")
}
